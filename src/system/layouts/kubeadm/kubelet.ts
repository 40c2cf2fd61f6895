import { dirname, join, resolve } from "node:path";
import { KubetrustError } from "../../../core/base/errors.ts";
import { decodeText } from "../../../core/base/text.ts";
import { isMapping, parseYaml, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { editYaml } from "../../../core/base/yaml-edit.ts";
import type { FileWrite } from "../../../core/trust/plan.ts";
import type { NodeFiles } from "../../host/files.ts";
import type { ServingSwitch } from "../installer.ts";
import type { KubeletSettings } from "../machine.ts";
import { GraphReader } from "../reader.ts";
import { type Flags, flagOf, parseFlags } from "../static-pod.ts";
import { KUBERNETES_DIR } from "./names.ts";

const FLAG_FILES = ["/var/lib/kubelet/kubeadm-flags.env", "/etc/default/kubelet", "/etc/sysconfig/kubelet"];
const KUBELET_CONF = join(KUBERNETES_DIR, "kubelet.conf");

const FIELD = "serverTLSBootstrap";
/** The deprecated form of that field. Like every flag, it overrides the files. */
const FLAG = "rotate-server-certificates";
const GATE = "RotateKubeletServerCertificate";
const SERVING_STORE = "kubelet-server-current.pem";
/** A link to a parent folder must not make the search for drop-ins endless. */
const MAX_DEPTH = 8;

/** The kubelet's command line and configuration files. */
interface Sources {
  readonly process: { readonly flags: Flags };
  readonly openShift: boolean;
  readonly path: string;
  readonly config: unknown;
  /** The files of `--config-dir`. Each overrides those before it. */
  readonly dropIns: readonly { readonly path: string; readonly config: unknown }[];
  readonly certDir: string;
}

function dropInPaths(reader: GraphReader, folder: string, depth = 0): string[] {
  const names = reader.attempt(folder, { path: folder }, () => reader.files.list(folder)) ?? [];
  return names.flatMap((name) => {
    const path = join(folder, name);
    const inside = depth < MAX_DEPTH ? dropInPaths(reader, path, depth + 1) : [];
    return inside.length === 0 && name.endsWith(".conf") ? [path] : inside;
  });
}

function readSources(reader: GraphReader): Sources {
  const { files } = reader;
  const text = (path: string): string => reader.attempt(path, { path }, () => files.readText(path)) ?? "";
  const lines = FLAG_FILES.flatMap((path) => text(path).match(/^KUBELET_\w+=.*$/gm) ?? []);
  const process = {
    flags: parseFlags(lines.flatMap((line) => line.replace(/^\w+=/, "").split(/[\s"']+/)).filter(Boolean)),
  };

  // OpenShift keeps the kubelet's configuration where kubeadm keeps its kubeconfig.
  const openShift = files.exists(KUBELET_CONF)
    ? /\bkind"?: *"?KubeletConfiguration/.test(text(KUBELET_CONF))
    : files.exists("/var/lib/kubelet/kubeconfig");
  const path = flagOf(process, "config") ?? (openShift ? KUBELET_CONF : "/var/lib/kubelet/config.yaml");
  const parse = (file: string): unknown =>
    reader.parse(file, { path: file }, (bytes) => parseYaml(decodeText(bytes), file).value);
  const folder = flagOf(process, "config-dir");
  return {
    process,
    openShift,
    path,
    config: files.exists(path) ? parse(path) : undefined,
    dropIns: (folder ? dropInPaths(reader, folder) : []).map((file) => ({ path: file, config: parse(file) })),
    certDir: flagOf(process, "cert-dir") ?? "/var/lib/kubelet/pki",
  };
}

/** The content of the last file that sets a field. */
function setterOf({ config, dropIns }: Sources, ...field: string[]): unknown {
  return dropIns.findLast((each) => valueAt(each.config, ...field) !== undefined)?.config ?? config;
}

export function readKubeletSettings(reader: GraphReader): KubeletSettings {
  const sources = readSources(reader);
  const { process, openShift, path, config, certDir } = sources;
  const fieldOf = (...field: string[]): unknown => valueAt(setterOf(sources, ...field), ...field);
  const pathFrom = (flag: string, ...field: string[]): string | undefined => {
    const value = flagOf(process, flag) ?? stringAt(fieldOf(...field));
    return value && resolve(dirname(path), value);
  };
  const isOn = (flag: string, field: string): boolean => String(flagOf(process, flag) ?? fieldOf(field)) === "true";

  const rotatesServing = isOn(FLAG, FIELD);
  const rotated = rotatesServing ? join(certDir, SERVING_STORE) : undefined;
  return {
    configPath: config === undefined ? undefined : path,
    expectedConfigPath: path,
    openShift,
    kubeconfig: flagOf(process, "kubeconfig") ?? (openShift ? "/var/lib/kubelet/kubeconfig" : KUBELET_CONF),
    bootstrapKubeconfig:
      flagOf(process, "bootstrap-kubeconfig") ??
      join(KUBERNETES_DIR, openShift ? "kubeconfig" : "bootstrap-kubelet.conf"),
    manifestsDir: pathFrom("pod-manifest-path", "staticPodPath") ?? join(KUBERNETES_DIR, "manifests"),
    clientCaFile: pathFrom("client-ca-file", "authentication", "x509", "clientCAFile"),
    rotatesClient: config === undefined || isOn("rotate-certificates", "rotateCertificates"),
    currentClient: join(certDir, "kubelet-client-current.pem"),
    rotatesServing,
    servingCertificate: rotated ?? pathFrom("tls-cert-file", "tlsCertFile") ?? join(certDir, "kubelet.crt"),
    servingKey: rotated ?? pathFrom("tls-private-key-file", "tlsPrivateKeyFile") ?? join(certDir, "kubelet.key"),
    address: flagOf(process, "address") ?? stringAt(fieldOf("address")),
    hostnameOverride: flagOf(process, "hostname-override"),
    nodeIps: flagOf(process, "node-ip")?.split(",") ?? [],
    port: Number(flagOf(process, "port") ?? fieldOf("port") ?? 10250),
  };
}

/** Throws if a KubeletConfiguration has a setting that does not go with `serverTLSBootstrap`. */
function requireNoConflict(config: unknown, source: string): void {
  if (stringAt(config, "tlsCertFile")) {
    throw new KubetrustError(`${source} sets tlsCertFile, and a kubelet may continue to serve that file`, {
      fix: "remove tlsCertFile and tlsPrivateKeyFile there, without restarting the kubelet",
      failure: "unsupported-layout",
    });
  }
  if (valueAt(config, "featureGates", GATE) === false) {
    throw new KubetrustError(`${source} turns off ${GATE}, and a kubelet needs that for ${FIELD}`, {
      fix: "remove that feature gate there",
      failure: "unsupported-layout",
    });
  }
}

/** A KubeletConfiguration with `serverTLSBootstrap` on, or without it. Everything else is kept. */
export function withServerTlsBootstrap(text: string, source: string, isOn: boolean): string {
  return editYaml(text, source, (config) => {
    if (isOn) {
      requireNoConflict(config, source);
      config[FIELD] = true;
    } else if (config[FIELD] === true) delete config[FIELD];
  });
}

function requireNoOverridingFlag({ process }: Sources, isOn: boolean): void {
  const overrides = process.flags.has(FLAG) && (flagOf(process, FLAG) === "true") !== isOn;
  const isGated = process.flags.get("feature-gates")?.some((gates) => gates.includes(`${GATE}=false`));
  const flag = [
    overrides && `--${FLAG}`,
    isOn && flagOf(process, "tls-cert-file") && "--tls-cert-file",
    isOn && isGated && `--feature-gates=${GATE}=false`,
  ].find(Boolean);
  if (!flag) return;
  throw new KubetrustError(`the kubelet has the flag ${flag}, which overrides ${FIELD}`, {
    fix: `remove it from ${FLAG_FILES.join(" or ")}, without restarting the kubelet`,
    failure: "unsupported-layout",
  });
}

export function servingSwitch(files: NodeFiles): ServingSwitch {
  const reader = new GraphReader(files);
  const sources = readSources(reader);
  const { path, config, dropIns, certDir } = sources;
  function edits(isOn: boolean): FileWrite[] {
    const [damage] = reader.graph([]).damage;
    if (damage) throw new KubetrustError(damage.message, { fix: damage.fix, failure: "damaged" });
    if (!isMapping(config)) {
      throw new KubetrustError(`the kubelet's configuration was not found at ${path}`, {
        fix: `give its path as --config in ${FLAG_FILES.join(" or ")}`,
        failure: "unsupported-layout",
      });
    }
    requireNoOverridingFlag(sources, isOn);
    for (const each of isOn ? dropIns : []) requireNoConflict(each.config, each.path);
    const overriding = dropIns.filter((each) => valueAt(each.config, FIELD) !== undefined);
    return [path, ...overriding.map((each) => each.path)].flatMap((file) => {
      const before = files.readText(file) ?? "";
      const content = withServerTlsBootstrap(before, file, isOn);
      return content === before ? [] : [{ path: file, content }];
    });
  }
  return { store: join(certDir, SERVING_STORE), edits };
}
