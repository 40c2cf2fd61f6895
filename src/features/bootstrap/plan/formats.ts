// Builds the documents that carry a node's content. Each depends only on its arguments.
import { InputError } from "../../../core/base/errors.ts";
import { formatYaml, type Mapping } from "../../../core/base/yaml.ts";
import { canonicalBundle } from "../../../core/trust/bundle.ts";
import { formatCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey } from "../../../core/x509/key.ts";
import { hasJinja } from "./config/jinja.ts";
import { CONFIG_KEY, USER_CONFIG_KEY } from "./config/provider.ts";
import { contentHash, formatMode, type NodeContent } from "./content.ts";
import { type BootstrapRole, type ClusterInputs, type InputKeyPair, required } from "./inputs.ts";

export const HASH_ANNOTATION = "kubetrust.dev/content-hash";
export const CLUSTER_LABEL = "cluster.x-k8s.io/cluster-name";
export const CLUSTER_SECRET_TYPE = "cluster.x-k8s.io/secret";

const base64 = (text: string): string => Buffer.from(text).toString("base64");

export function cloudConfig({ files }: NodeContent): string {
  const header = files.some(({ text }) => hasJinja(text)) ? "## template: jinja\n" : "";
  const entries = files.map(({ path, mode, text }) => ({
    path,
    owner: "root:root",
    permissions: formatMode(mode),
    content: text,
  }));
  return `${header}#cloud-config\n${formatYaml({ write_files: entries })}`;
}

export function ignitionConfig({ files, units }: NodeContent, version = "3.2.0"): Mapping {
  const template = files.find(({ text }) => hasJinja(text));
  if (template) {
    throw new InputError(`${template.path} holds Jinja, which Ignition would write to the node as it is`, {
      fix: "replace the Jinja with its value, or use the format cloud-init",
    });
  }
  const entries = files.map(({ path, mode, text }) => ({
    path,
    mode,
    overwrite: true,
    contents: { source: `data:text/plain;charset=utf-8;base64,${base64(text)}` },
  }));
  return {
    ignition: { version },
    storage: { files: entries },
    ...(units.length > 0 && {
      systemd: { units: units.map(({ name, text }) => ({ name, enabled: true, contents: text })) },
    }),
  };
}

export function machineConfig(content: NodeContent, role: BootstrapRole, ignitionVersion: string | undefined): Mapping {
  // OpenShift calls the control-plane pool `master`.
  const pool = role === "worker" ? "worker" : "master";
  return {
    apiVersion: "machineconfiguration.openshift.io/v1",
    kind: "MachineConfig",
    metadata: {
      name: `99-${pool}-kubetrust`,
      labels: { "machineconfiguration.openshift.io/role": pool },
      annotations: { [HASH_ANNOTATION]: contentHash(content) },
    },
    spec: { config: ignitionConfig(content, ignitionVersion) },
  };
}

/** Builds the ConfigMap for HyperShift's `NodePool.spec.config`, which reads the key `config`. */
export function nodePoolConfigMap({ name, namespace }: ClusterInputs, config: string, hash: string): Mapping {
  return {
    apiVersion: "v1",
    kind: "ConfigMap",
    metadata: { name: `${name}-kubetrust`, namespace, annotations: { [HASH_ANNOTATION]: hash } },
    data: { config },
  };
}

export function configSecretName(cluster: string): string {
  return `${cluster}-bootstrap-config`;
}

/** The merge patch for a CK8sControlPlane. It removes `content`, which the provider would prefer. */
export function controlPlanePatch(cluster: string): string {
  const contentFrom = { secret: { name: configSecretName(cluster), key: CONFIG_KEY } };
  return JSON.stringify({ spec: { spec: { bootstrapConfig: { content: null, contentFrom } } } });
}

export function clusterApiSecrets(inputs: ClusterInputs, config: string, userConfig: string, hash: string): Mapping[] {
  const { name: cluster, namespace } = inputs;
  const secret = (name: string, data: Record<string, string>, annotations?: Mapping): Mapping => ({
    apiVersion: "v1",
    kind: "Secret",
    metadata: { name, namespace, labels: { [CLUSTER_LABEL]: cluster }, annotations },
    type: CLUSTER_SECRET_TYPE,
    data: Object.fromEntries(Object.entries(data).map(([key, text]) => [key, base64(text)])),
  });
  const authority = (suffix: string, field: string, given: InputKeyPair | undefined): Mapping => {
    const { source, certificates, key } = required(given, "both CAs", field);
    return secret(`${cluster}-${suffix}`, {
      "tls.crt": formatCertificates(canonicalBundle(certificates)),
      "tls.key": formatPrivateKey(required(key, `the key of ${source}, which the provider signs with`, `${field}.key`)),
    });
  };
  return [
    authority("ca", "cas.root", inputs.rootCa),
    authority("cca", "cas.client", inputs.clientCa),
    secret(
      configSecretName(cluster),
      { [CONFIG_KEY]: config, [USER_CONFIG_KEY]: userConfig, "patch.json": controlPlanePatch(cluster) },
      { [HASH_ANNOTATION]: hash },
    ),
  ];
}
