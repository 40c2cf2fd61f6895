// Checks whether a component could start with the files that its flags name. A running process may still hold in memory
// what is gone from disk.

import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { decodeText, shellQuote } from "../../core/base/text.ts";
import { parseKubeconfig, selectContext } from "../../core/kubeconfig/read.ts";
import { allOf, find } from "../../core/trust/model.ts";
import type { FlagChanges, Notice, Plan, Restart, Step } from "../../core/trust/plan.ts";
import { parsePem } from "../../core/x509/pem.ts";
import { statePath } from "../host/state-folder.ts";
import { readNode } from "../layouts/discover.ts";
import type { EtcdUnit } from "../layouts/etcd-unit.ts";
import { isStandalone } from "../layouts/kubelet-identity.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { manifestOf, podOf } from "../layouts/machine.ts";
import { GraphReader, type PemSource, sourceOf } from "../layouts/reader.ts";
import {
  type Component,
  flagOf,
  keyFlagOf,
  pathOnNode,
  type StaticPod,
  withRestartAnnotation,
} from "../layouts/static-pod.ts";
import { pendingRestarts } from "../transaction/pending-restarts.ts";
import { afterStep } from "../transaction/preview.ts";
import { processOf } from "./restart/request.ts";
import { accessFaults, settingFaults } from "./unit-startup.ts";

/** The flags whose files a component reads as it starts, by what the file must hold. */
interface StartupFlags {
  /** A certificate's flag, and its key's. */
  readonly pairs: readonly (readonly [string, string])[];
  readonly bundles: readonly string[];
  readonly kubeconfigs?: readonly string[];
  readonly privateKeys?: readonly string[];
  /** Files that hold no certificates or keys. They only have to exist. */
  readonly others?: readonly string[];
}

const SERVING = ["tls-cert-file", "tls-private-key-file"] as const;
const CLIENT_CAS = ["client-ca-file", "requestheader-client-ca-file"];
const KUBECONFIGS = ["kubeconfig", "authentication-kubeconfig", "authorization-kubeconfig"];

const STARTUP_FLAGS: Readonly<Record<Component, StartupFlags>> = {
  etcd: {
    pairs: ["", "peer-", "client-", "peer-client-"].map((kind) => [`${kind}cert-file`, `${kind}key-file`]),
    bundles: ["trusted-ca-file", "peer-trusted-ca-file"],
    others: ["config-file"],
  },
  "kube-apiserver": {
    pairs: [
      SERVING,
      ["etcd-certfile", "etcd-keyfile"],
      ["kubelet-client-certificate", "kubelet-client-key"],
      ["proxy-client-cert-file", "proxy-client-key-file"],
    ],
    bundles: [...CLIENT_CAS, "etcd-cafile", "kubelet-certificate-authority", "oidc-ca-file"],
    privateKeys: ["service-account-signing-key-file"],
    others: [
      "admission-control-config-file",
      "audit-policy-file",
      "audit-webhook-config-file",
      "authentication-config",
      "authentication-token-webhook-config-file",
      "authorization-config",
      "authorization-webhook-config-file",
      "egress-selector-config-file",
      "encryption-provider-config",
      "token-auth-file",
    ],
  },
  "kube-controller-manager": {
    pairs: [SERVING],
    bundles: [...CLIENT_CAS, "root-ca-file"],
    kubeconfigs: KUBECONFIGS,
    privateKeys: ["service-account-private-key-file"],
  },
  "kube-scheduler": { pairs: [SERVING], bundles: CLIENT_CAS, kubeconfigs: KUBECONFIGS, others: ["config"] },
};

/**
 * Refuses a plan that restarts a running component which could not start again. Each restart is checked against the
 * files and flags that the earlier steps leave, so a plan that repairs the fault passes.
 */
export function requireStartable(node: NodeGraph, { steps }: Plan): void {
  const isAtRisk = (step: Step): step is Restart =>
    step.action === "restart" && processOf(node, step.consumer) !== undefined;
  // No component reads a user's copy of admin.conf.
  let current: NodeGraph = { ...node, options: { ...node.options, alsoUpdate: [] } };
  for (const step of steps.slice(0, steps.findLastIndex(isAtRisk) + 1)) {
    const fault = isAtRisk(step) && faultAt(current, step);
    if (fault)
      throw new KubetrustError(`refusing to restart ${step.consumer}: ${fault.message}`, {
        fix: fault.fix,
        failure: "refused",
      });
    current = afterStep(current, step);
  }
}

/** Refuses a plan that restarts a running static pod whose manifest can't take the annotation that restarts it. */
export function requireEditableManifests(node: NodeGraph, { steps }: Plan): void {
  for (const step of steps) {
    if (step.action !== "restart" || processOf(node, step.consumer) === undefined) continue;
    const unread = node.unreadManifests?.get(step.consumer);
    if (unread)
      throw new KubetrustError(`refusing to restart ${step.consumer}: ${unread.message}`, {
        fix: unread.fix,
        failure: "refused",
      });
    const path = manifestOf(node, step.consumer);
    if (path === undefined) continue;
    try {
      withRestartAnnotation(node.files.readText(path) ?? "", path, new Date());
    } catch (error) {
      if (!(error instanceof InputError)) throw error;
      throw new KubetrustError(`refusing to restart ${step.consumer}: ${error.message}`, {
        fix: error.fix,
        failure: "refused",
      });
    }
  }
}

/** Why a running component must not be restarted now, with the fix. This is for restarts that are already pending. */
export function restartFault(node: NodeGraph, consumer: string): Notice | undefined {
  if (processOf(node, consumer) === undefined) return undefined;
  const current = readNode(
    node.files,
    { certDir: node.options.certDir, mayBeEmpty: node.options.certDir !== undefined },
    node.layout,
  );
  return faultAt(current, { action: "restart", consumer, reason: "it is pending" });
}

/** Checks a restart with both its own flags and those that are already pending. */
function faultAt(node: NodeGraph, restart: Restart): Notice | undefined {
  const { consumer } = restart;
  const pending = pendingRestarts(node.files).find((each) => each.consumer === consumer)?.flags;
  const faultWith = (flags: FlagChanges | undefined): Notice | undefined =>
    startFault(afterStep(node, { ...restart, flags }), consumer);
  const fault = faultWith(pending ? { ...pending, ...restart.flags } : restart.flags);
  if (!fault || !pending || faultWith(restart.flags)) return fault;
  const path = statePath(node.files, "owed.json");
  return { ...fault, fix: `that flag is pending in ${path}; if it is out of date, delete its "flags" entry there` };
}

/** The first reason why `consumer` would not start on these files, whether or not it runs now. */
function startFault(node: NodeGraph, consumer: string): Notice | undefined {
  const [fault] = startFaults(node, consumer);
  return fault && { message: `it could not start again, as ${fault.message}`, fix: fault.fix };
}

export interface StartFault extends Notice {
  /** The files that the component could not use. */
  readonly paths: readonly string[];
}

/** Every reason why `consumer` would not start on these files. */
export function startFaults(node: NodeGraph, consumer: string): StartFault[] {
  const pod = podOf(node, consumer);
  const files = new StartupFiles(node);
  if (consumer === "etcd" && node.etcdUnit)
    return unitFaults(node, node.etcdUnit, files).flatMap((fault) => fault ?? []);
  const faults = pod ? podFaults(node, pod, files) : consumer === "kubelet" ? kubeletFaults(node, files) : [];
  return faults.flatMap((fault) => fault ?? []);
}

type Faults = (StartFault | undefined)[];

function podFaults(node: NodeGraph, pod: StaticPod, files: StartupFiles): Faults {
  const { pairs, bundles, kubeconfigs = [], privateKeys = [], others = [] } = STARTUP_FLAGS[pod.component];
  const all = (flag: string): readonly string[] => pod.flags.get(flag) ?? [];
  /** Checks the files of one flag, if all of them are visible from here. */
  const checkFlag = (flag: string, values: readonly (string | undefined)[], check: Check): StartFault | undefined => {
    const [path = "", keyPath = path] = values.map((value) => (value && visiblePath(node, pod, value)) || "");
    const fault = path && keyPath ? check({ path }, { path: keyPath }) : undefined;
    return (
      fault && { message: `${fault.message} (see --${flag} in ${pod.path})`, fix: fault.fix, paths: [path, keyPath] }
    );
  };
  const each = (flags: readonly string[], check: Check): Faults =>
    flags.map((flag) => checkFlag(flag, [flagOf(pod, flag)], check));
  return [
    ...pairs.map((flags) =>
      checkFlag(
        flags[0],
        flags.map((flag) => flagOf(pod, flag)),
        files.pair,
      ),
    ),
    ...all("tls-sni-cert-key").map((value) => checkFlag("tls-sni-cert-key", value.split(/\s*[,:]\s*/, 2), files.pair)),
    ...each(bundles, files.bundle),
    ...each(kubeconfigs, files.kubeconfig),
    ...each(privateKeys, files.privateKey),
    ...all("service-account-key-file").map((value) => checkFlag("service-account-key-file", [value], files.anything)),
    ...each(others, files.anything),
    signerConflict(pod),
    ...signingFlagsOf(pod).map((flag) => {
      const keyFlag = keyFlagOf(flag);
      const external = `for an external CA, remove --${flag} and --${keyFlag} from ${pod.path}`;
      return checkFlag(flag, [flagOf(pod, flag), flagOf(pod, keyFlag)], (...pair) => files.signer(...pair, external));
    }),
  ];
}

/** An API server takes its service-account keys from an external signer or from files, and never from both. */
function signerConflict(pod: StaticPod): StartFault | undefined {
  if (!flagOf(pod, "service-account-signing-endpoint")) return undefined;
  const flags = [
    ...(flagOf(pod, "service-account-signing-key-file") ? ["--service-account-signing-key-file"] : []),
    ...(pod.flags.has("service-account-key-file") ? ["--service-account-key-file"] : []),
  ].join(" and ");
  if (!flags) return undefined;
  const message = `--service-account-signing-endpoint can't be combined with ${flags}`;
  return { message, fix: `remove ${flags} from ${pod.path}`, paths: [] };
}

function unitFaults(node: NodeGraph, unit: EtcdUnit, files: StartupFiles): Faults {
  const { pairs, bundles } = STARTUP_FLAGS.etcd;
  const checkSetting = (flags: readonly string[], check: Check): StartFault | undefined => {
    const [path, keyPath = path] = flags.map((flag) => flagOf(unit, flag));
    const fault = path && keyPath && check({ path }, { path: keyPath });
    if (!fault) return undefined;
    const message = `${fault.message} (see ${unit.origins.get(flags[0] ?? "")})`;
    return { message, fix: fault.fix, paths: [path, keyPath] };
  };
  return [
    ...settingFaults(node, unit),
    ...pairs.map((flags) =>
      flags.every((flag) => unit.flags.has(flag)) ? checkSetting(flags, files.pair) : undefined,
    ),
    ...bundles.map((flag) => checkSetting([flag], files.bundle)),
    ...accessFaults(node.files, unit, [...pairs.flat(), ...bundles]),
  ];
}

/** The controller-manager reads these only when it has become the leader, and only if its signing controller is on. */
export function signingFlagsOf(pod: StaticPod): string[] {
  const controllers = (pod.flags.get("controllers") ?? ["*"]).flatMap((list) => list.split(","));
  const signer = /^-?(csrsigning|certificatesigningrequest-signing-controller)$/;
  const choice = controllers.find((name) => signer.test(name));
  const signs = choice ? !choice.startsWith("-") : controllers.includes("*");
  return signs ? [...pod.flags.keys()].filter((flag) => /^cluster-signing-(.+-)?cert-file$/.test(flag)) : [];
}

/**
 * The node path for a flag's value, or undefined if the file can't be checked from here. The file may be part of the
 * pod's image. And in a container or under `--root`, a file that seems to be missing may just not be mounted or copied.
 */
function visiblePath(
  { files, certDir, options, layout }: NodeGraph,
  pod: StaticPod,
  value: string,
): string | undefined {
  const isIn = (path: string, folder: string): boolean => `${path}/`.startsWith(`${folder}/`);
  if (!pod.mounts.some(([inside]) => isIn(value, inside))) return undefined;
  const path = pathOnNode(pod, value);
  const seesAll = files.root === "/" && process.env.KUBERNETES_SERVICE_HOST === undefined;
  const isCertain = isIn(path, certDir) || (options.certDir === undefined && (seesAll || isIn(path, layout.configDir)));
  return isCertain || files.exists(path) ? path : undefined;
}

function kubeletFaults(node: NodeGraph, files: StartupFiles): Faults {
  const { kubelet, files: disk, damage } = node;
  const { clientCaFile, kubeconfig, bootstrapKubeconfig, servingCertificate, servingKey } = kubelet;
  const named = (path: string | undefined, check: Check, keyPath = path): StartFault | undefined => {
    if (!path || !keyPath) return undefined;
    const fault = check({ path }, { path: keyPath });
    return fault && { ...fault, paths: [path, keyPath] };
  };
  const unreadConfig = damage.find(({ name }) => name === kubelet.expectedConfigPath);
  // With a bootstrap kubeconfig, the kubelet requests a new credential if it can't use its own.
  const needsKubeconfig = !disk.exists(bootstrapKubeconfig) && kubelet.configPath !== undefined && !isStandalone(node);
  // The kubelet generates a serving certificate if neither of the two files exists.
  const serves = disk.exists(servingCertificate) || disk.exists(servingKey);
  return [
    unreadConfig && {
      message: unreadConfig.message,
      fix: unreadConfig.fix ?? `correct ${unreadConfig.name}`,
      paths: [unreadConfig.name],
    },
    named(clientCaFile, files.bundle),
    named(needsKubeconfig ? kubeconfig : undefined, files.kubeconfig),
    named(serves ? servingCertificate : undefined, files.pair, servingKey),
  ];
}

type Check = (source: PemSource, keySource: PemSource) => Notice | undefined;

/** Reads files as a component would. Each method returns the first fault that it finds. */
class StartupFiles {
  readonly #node: NodeGraph;
  /** By path. A component usually names one kubeconfig in three flags. */
  readonly #kubeconfigFaults = new Map<string, Notice | undefined>();

  constructor(node: NodeGraph) {
    this.#node = node;
  }

  #read(read: (reader: GraphReader) => Notice | string | undefined): Notice | undefined {
    const reader = new GraphReader(this.#node.files);
    const result = read(reader);
    // Go skips a malformed PEM block, so the component still starts.
    const damage = reader.graph([]).damage.find(({ code }) => code !== "malformed-pem");
    if (!damage) return typeof result === "string" ? undefined : result;
    const restore = `restore ${damage.location.path} from a backup; kubetrust doctor may suggest another fix`;
    return { message: damage.message, fix: damage.fix ?? restore };
  }

  readonly anything: Check = (source) => this.#read((reader) => reader.parse("file", source, () => undefined));
  readonly bundle: Check = (source) => this.#read((reader) => reader.bundle("bundle", source));
  readonly privateKey: Check = ({ path }) => this.#read((reader) => reader.tokenKeys("key", path, "private"));

  readonly pair: Check = (source, keySource) => {
    const fault = this.#read((reader) => {
      const name = reader.credential("pair", source, keySource, undefined);
      const pair = find(reader.graph([]), "credential", name);
      if (!pair?.key || pair.certificate.matchesKey(pair.key)) return undefined;
      const message = `the key in ${keySource.path} is not the key of the certificate in ${source.path}`;
      return { message, fix: `restore the matching key to ${keySource.path}` };
    });
    const own = allOf(this.#node, "credential").find(
      ({ location, renewer, procedure }) => location.path === source.path && renewer !== "external" && !procedure,
    );
    return fault && own ? { ...fault, fix: `first run: kubetrust renew ${shellQuote(own.name)}` } : fault;
  };

  readonly kubeconfig: Check = ({ path }) => {
    if (!this.#kubeconfigFaults.has(path)) this.#kubeconfigFaults.set(path, this.#kubeconfigFault(path));
    return this.#kubeconfigFaults.get(path);
  };

  #kubeconfigFault(path: string): Notice | undefined {
    return this.#read((reader) =>
      reader.parse("kubeconfig", { path }, (bytes) => {
        const { cluster, user } = selectContext(parseKubeconfig(decodeText(bytes), path));
        const trusted =
          cluster.authorities && sourceOf(cluster.authorities, "certificate-authority", path, cluster.name);
        if (trusted) reader.bundle("bundle", trusted);
        if (!user?.certificate) return undefined;
        const key = sourceOf(user.key ?? { data: "" }, "client-key", path, user.name);
        return this.pair(sourceOf(user.certificate, "client-certificate", path, user.name), key);
      }),
    );
  }

  /** `external` is the advice for running without the key. */
  signer(source: PemSource, keySource: PemSource, external: string): Notice | undefined {
    if (!this.#node.files.exists(keySource.path)) {
      const message = `its signing key ${keySource.path} does not exist`;
      const isInSigner = find(this.#node, "authority", this.#node.roles.clientCa)?.signer?.uri !== undefined;
      const mend = "the CA's key is in a signer, so first run kubetrust repair signer, with any --ca-key given here";
      return { message, fix: isInSigner ? mend : `put the key back; or, ${external}` };
    }
    const several = this.#read((reader) =>
      reader.parse("signer", source, (bytes) => {
        const { length } = parsePem(bytes, source.path).filter(({ label, flaw }) => label === "CERTIFICATE" && !flaw);
        const message = `it signs from ${source.path}, which holds ${length} certificates and must hold one`;
        return length > 1 ? { message, fix: "first run: kubetrust repair signer" } : undefined;
      }),
    );
    return several ?? this.pair(source, keySource);
  }
}
