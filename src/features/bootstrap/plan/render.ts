import { InputError } from "../../../core/base/errors.ts";
import { formatJson } from "../../../core/base/text.ts";
import { formatYaml, type Mapping } from "../../../core/base/yaml.ts";
import { formatServer } from "../../../core/kubeconfig/read.ts";
import { formatKubeconfig } from "../../../core/kubeconfig/write.ts";
import { canonicalBundle, distinct } from "../../../core/trust/bundle.ts";
import { serverTrust } from "../../../core/trust/server-trust.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey } from "../../../core/x509/key.ts";
import { checkRender } from "./check.ts";
import { formatConfig } from "./config/config.ts";
import { contentHash, type NodeContent, type NodeFile } from "./content.ts";
import {
  cloudConfig,
  clusterApiSecrets,
  controlPlanePatch,
  ignitionConfig,
  machineConfig,
  nodePoolConfigMap,
} from "./formats.ts";
import { type ClusterInputs, isSnapFormat, type RenderTarget, required, roleOf } from "./inputs.ts";
import { nodePoolContent } from "./nodepool.ts";
import { SNAP_CONFIG_PATH, snapConfig, withSortedNames } from "./snap.ts";

const CA_PATH = "/etc/kubernetes/ca.crt";
/** OpenShift's machine-config server adds a file of its own at this path to every config that it serves. */
const KUBECONFIG_PATH = "/etc/kubernetes/kubeconfig";

export interface Rendered {
  /** The document. */
  readonly text: string;
  /** The hash of the files and units that it puts on a node. Formats that carry the same ones have the same hash. */
  readonly hash: string;
  /** The complete config of Canonical Kubernetes, where the document holds one. */
  readonly config?: string | undefined;
  /** For `nodepool`: the MachineConfig alone, as the ConfigMap's key `config` holds it. */
  readonly machineConfig?: string | undefined;
  /** Whether `text` may hold a private key, a token or the user's config, and so belongs only in a Secret. */
  readonly holdsSecrets: boolean;
  readonly warnings: readonly string[];
}

/**
 * Renders a node's document, both for first boot and for later updates. `now` affects only the trust checks, so the
 * output depends only on the content of the inputs.
 */
export function render(given: ClusterInputs, target: RenderTarget, now: Date): Rendered {
  const { format } = target;
  const role = roleOf(target);
  const inputs = format === "nodepool" || isSnapFormat(format) ? { ...given, credential: undefined } : given;
  const { rootCa, clientCa, clusterCas = [], named = [], serverCas = [], credential } = inputs;
  if (format !== "nodepool") required(rootCa, "the root CA", "cas.root");
  const snap =
    role === "worker" ? undefined : isSnapFormat(format) ? required(inputs.snap, "a config", "config") : inputs.snap;
  const config = snap && snapConfig(inputs, snap);

  // If two certificates of one CA tie, the first is chosen, so they are sorted to make that choice deterministic.
  const cluster = [...canonicalBundle(rootCa?.certificates ?? []), ...sorted(clusterCas)];
  const extra = sorted(serverCas);
  const served = named.map((each) => ({ ...each, authorities: sorted(each.authorities ?? []) }));
  const trusted = serverTrust({ clusterCa: cluster, named: served, extra });
  const clientTrust = canonicalBundle([...cluster, ...(clientCa?.certificates ?? [])]);
  const warnings = [
    ...(snap ? [...snap.settings.warnings, ...snap.user.warnings] : []),
    ...checkRender({ inputs, format, config, trusted, clientTrust, now }),
  ];

  const kubeconfigPath = inputs.kubeconfigPath ?? KUBECONFIG_PATH;
  const configText = config && formatConfig(config);
  const files: NodeFile[] = configText ? [{ path: SNAP_CONFIG_PATH, mode: 0o400, text: configText }] : [];
  let units: NodeContent["units"] = [];
  if (format !== "nodepool" && !isSnapFormat(format)) {
    files.push({ path: CA_PATH, mode: 0o644, text: formatCertificates(clientTrust) });
    if (credential && format === "machineconfig" && kubeconfigPath === KUBECONFIG_PATH) {
      // Ignition refuses a config that has one path twice, so the CAs are added to the server's file on the node.
      const addition = nodePoolContent(sorted(trusted), kubeconfigPath);
      files.push(...addition.files);
      units = addition.units;
      warnings.push(
        `OpenShift writes ${kubeconfigPath} itself, so the kubelet's credential is left out, and a unit adds the CAs ` +
          "to that file; to write a kubeconfig elsewhere, set kubelet.kubeconfigPath",
      );
    } else if (credential)
      files.push({ path: kubeconfigPath, mode: 0o600, text: bootstrapKubeconfig(inputs, credential, trusted) });
    else if (named.length + extra.length > 0) {
      warnings.push(
        "the named certificates' CAs go in the bootstrap kubeconfig, which needs kubelet.token or kubelet.certificate",
      );
    }
    if (new Set(files.map(({ path }) => path)).size < files.length) {
      throw new InputError(`the bootstrap kubeconfig cannot be at ${kubeconfigPath}: another file is there`);
    }
  }
  const content =
    format === "nodepool" ? nodePoolContent(outsideCas(trusted, cluster), kubeconfigPath) : { files, units };
  const holdsSecrets = config !== undefined || credential !== undefined;
  return {
    ...wrap(content, inputs, target),
    hash: contentHash(content),
    config: configText,
    holdsSecrets,
    warnings: [...new Set(warnings)],
  };
}

function sorted(certificates: readonly Certificate[]): Certificate[] {
  return distinct(certificates).sort((a, b) => (a.fingerprint < b.fingerprint ? -1 : 1));
}

/** The CAs that a worker's kubeconfigs lack. They already have the cluster's own CAs. */
function outsideCas(trusted: readonly Certificate[], cluster: readonly Certificate[]): Certificate[] {
  const outside = sorted(trusted.filter((each) => !cluster.some((own) => own.equals(each))));
  if (outside.length > 0) return outside;
  throw new InputError("the format nodepool has no CA to add to the workers' kubeconfigs", {
    fix: "list a certificate from an outside CA under namedCertificates, or that CA under cas.server",
  });
}

function bootstrapKubeconfig(
  { name, endpoint }: ClusterInputs,
  credential: NonNullable<ClusterInputs["credential"]>,
  trusted: readonly Certificate[],
): string {
  return formatKubeconfig({
    clusterName: name,
    server: formatServer(required(endpoint, "the API server's endpoint", "endpoint")),
    authorities: formatCertificates(trusted),
    userName: "kubelet-bootstrap",
    credential:
      "token" in credential
        ? credential
        : {
            certificate: formatCertificates(distinct(credential.certificates)),
            key: formatPrivateKey(required(credential.key, `the key of ${credential.source}`, "kubelet.key")),
          },
  });
}

function wrap(
  content: NodeContent,
  inputs: ClusterInputs,
  target: RenderTarget,
): Pick<Rendered, "text" | "machineConfig"> {
  const config = content.files[0]?.text ?? "";
  const forPool = (): Mapping => machineConfig(content, roleOf(target), target.ignitionVersion);
  switch (target.format) {
    case "k8s-snap":
      return { text: config };
    case "cluster-api": {
      const user = formatConfig(withSortedNames(inputs.snap?.user.config ?? {}));
      const secrets = clusterApiSecrets(inputs, config, user, contentHash(content)).map(formatYaml);
      const header = `# The merge patch that points the CK8sControlPlane at this config:\n# ${controlPlanePatch(inputs.name)}\n`;
      return { text: header + secrets.join("---\n") };
    }
    case "cloud-init":
      return { text: cloudConfig(content) };
    case "ignition":
      return { text: `${formatJson(ignitionConfig(content, target.ignitionVersion), 2)}\n` };
    case "machineconfig":
      return { text: formatYaml(forPool()) };
    case "nodepool": {
      const inner = formatYaml(forPool());
      return { text: formatYaml(nodePoolConfigMap(inputs, inner, contentHash(content))), machineConfig: inner };
    }
  }
}
