// A stage's plan for a kubeadm node: the graph's plan, and the files and flags that the graph does not hold.

import { KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { allOf, type Credential, find } from "../../../core/trust/model.ts";
import {
  afterSteps,
  type FileWrite,
  type Notice,
  type Restart,
  restartsFor,
  type Step,
} from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey } from "../../../core/x509/key.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { SigningFlag } from "../../../system/layouts/machine.ts";
import { crossSignedPath } from "../../../system/layouts/reader.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import { mayBeRunning, processOf } from "../../../system/node/restart/request.ts";
import { earlierCredentials } from "../etcd/earlier.ts";
import { externalEtcdCa, signsFrom } from "../etcd/part.ts";
import { changed, withFiles, withKeyFiles } from "../keys/files.ts";
import {
  flagsWithKey,
  withManagerFlags,
  withoutPendingFlags,
  withSignersOff,
  withSignersOn,
} from "../keys/request-signing.ts";
import { isRotated } from "../plan/anchors.ts";
import {
  containsCa,
  type Generation,
  isFinalStage,
  type Rotation,
  STAGE_RULES,
  type Stage,
  type Succession,
  usesSigner,
} from "../plan/model.ts";
import { trustedBy } from "../plan/position.ts";
import { missingKeyError, planStage, type StagePlan, type StageRequest } from "../plan/stage.ts";
import { CLUSTER_CA, ofClusterCa } from "../plan/targets.ts";

const MANAGER = "kube-controller-manager";

/** The controller-manager exits if its signing file has two certificates, so it reads `ca.crt.signer` meanwhile. */
export const SIGNER_SUFFIX = ".signer";

export async function planNodeStage(
  node: NodeGraph,
  rotation: Rotation,
  stage: Stage,
  request: StageRequest,
): Promise<StagePlan> {
  const [damage] = node.damage.filter(({ name }) => !request.ignore?.includes(name));
  if (damage) {
    throw new KubetrustError(`cannot rotate: ${damage.message}`, {
      fix: damage.fix ?? `repair it, or skip it with --ignore ${shellQuote(damage.name)}`,
      failure: "damaged",
    });
  }
  const keyless = rotation.authorities.find(({ name, [STAGE_RULES[stage].signer]: wanted }) => {
    const authority = find(node, "authority", name);
    return (
      signsFrom(node, name) &&
      authority &&
      canSign(authority) &&
      !canSign(wanted) &&
      !containsCa([authority.certificate], wanted)
    );
  });
  if (keyless) throw missingKeyError(keyless.name, rotation, stage);
  if (stage === "switch" && !request.ignore?.some((name) => hasRole(node, name, "kubeletKubeconfig")))
    requireOwnKubeletFile(node, rotation);
  const external = externalEtcdCa(node, rotation);
  // kubespray gives etcd's certificates their CA's lifetime, and sets up nothing that renews them.
  const isExternalEtcds = ({ authority }: Credential): boolean =>
    authority !== undefined && authority === external?.name;
  // etcd rereads its files for each connection, and two renames are not atomic.
  const keepKey = (credential: Credential): boolean =>
    !rotation.compromised &&
    (isExternalEtcds(credential) ||
      hasRole(node, credential.name, "etcdServer", "etcdPeer", "etcdClient", "etcdProbe"));
  const issued = [...(request.issued ?? []), ...(stage === "revert" && external ? earlierCredentials(node) : [])];
  const plan = await planStage(node, rotation, stage, { keepKey, isLongLived: isExternalEtcds, ...request, issued });
  const cluster = ofClusterCa(rotation.authorities);
  const signer = cluster?.[STAGE_RULES[stage].signer];
  const steps = withKeyFiles(node, rotation, stage, plan.steps);
  if (!cluster || !signer || !canSign(signer)) return { ...plan, steps };
  if (!signer.key) {
    const served = withFiles(steps, isFinalStage(stage) ? [] : changed(node, [crossSignedFile(node, signer)]));
    return { ...plan, steps: withoutPendingFlags(node, withSignersOff(node, cluster, served)) };
  }
  const signingFile = (find(node, "authority", CLUSTER_CA)?.location.path ?? "") + SIGNER_SUFFIX;
  const flags = flagsWithKey(node, cluster, stage, signingFile);
  const signing = withSigningFiles(withManagerFlags(node, flags), cluster, stage, steps, request);
  const all = withSignersOn(node, flags, signing);
  return { ...plan, steps: usesSigner(cluster) ? withoutPendingFlags(node, all) : all };
}

/** Adds the files and flags with which the controller-manager signs, in a stage whose cluster CA has a key file. */
function withSigningFiles(
  node: NodeGraph,
  cluster: Succession,
  stage: Stage,
  steps: readonly Step[],
  request: StageRequest,
): Step[] {
  const signer = cluster[STAGE_RULES[stage].signer];
  const flags = node.signingFlags.filter((flag) => signsWith(node, flag, cluster));
  const shared = flags.filter(({ path }) => isBundle(node, path));
  const separate = flags.filter((flag) => !shared.includes(flag));
  if (isFinalStage(stage)) return withFlagsRestored(node, steps, separate);

  const moved = node.pods.has(MANAGER) ? shared.map((flag) => ({ ...flag, path: flag.path + SIGNER_SUFFIX })) : [];
  if (moved.length < shared.length && processOf(node, MANAGER)) {
    throw new KubetrustError(
      `${MANAGER} has no manifest here, and would fail to start with a second certificate in ${shared[0]?.path}`,
      { failure: "unsupported-layout" },
    );
  }
  const fileMount = moved.find(({ path }) =>
    node.pods.get(MANAGER)?.mounts.some(([, outside]) => outside + SIGNER_SUFFIX === path),
  );
  if (fileMount) {
    throw new KubetrustError(
      `${MANAGER} mounts its signing certificate as a single file, so it would not see ${fileMount.path}`,
      {
        fix: "mount the folder instead, as kubeadm does",
        failure: "unsupported-layout",
      },
    );
  }
  const files = changed(node, [...signerFiles(node, [...separate, ...moved], signer), crossSignedFile(node, signer)]);
  // The controller-manager's restart must come first, or it would start with its new flags while the API server is
  // down.
  const restartsNext = steps.find((step) => step.action === "restart")?.consumer === MANAGER;
  // Until trust, the CA's file holds one certificate, and the controller-manager can go on signing from it.
  const first = [...copySigner(node, moved), ...(request.next === "trust" ? [] : useSigner(node, moved, restartsNext))];
  const writes = steps.some(({ action }) => action === "write");
  const left = writes ? files : files.filter(({ path }) => !moved.some((flag) => flag.path === path));
  return [...first, ...withFiles(steps, left)];
}

/**
 * Why the kubelet's own certificate file will not be rotated, if so. `kubeadm init` leaves an earlier cluster's file in
 * place.
 */
export function strayKubeletNotice(node: NodeGraph, { authorities }: Rotation): Notice | undefined {
  const [cluster, kubelet] = [ofClusterCa(authorities), find(node, "credential", node.roles.kubeletClient)];
  if (!cluster || !kubelet) return undefined;
  const cas = [cluster.old.certificate, cluster.next.certificate, ...trustedBy(node, CLUSTER_CA)];
  if (cas.some((ca) => [kubelet.certificate, ...kubelet.chain].some((each) => each.isSignedBy(ca)))) return undefined;
  return {
    message: `${kubelet.location.path} is not signed by this cluster's CA, and may be left from an earlier cluster`,
    fix: "give the kubelet a certificate of this cluster first: kubetrust renew kubelet",
  };
}

/** At `switch`, a kubelet.conf that embeds a certificate is pointed at the kubelet's own file. */
function requireOwnKubeletFile(node: NodeGraph, rotation: Rotation): void {
  const isEmbedded = allOf(node, "credential").some(({ copyOf }) => hasRole(node, copyOf, "kubeletClient"));
  const stray = isEmbedded ? strayKubeletNotice(node, rotation) : undefined;
  if (stray)
    throw new KubetrustError(`cannot switch: ${stray.message}`, { fix: stray.fix, failure: "would-break-trust" });
}

function signsWith(node: NodeGraph, { path }: SigningFlag, { old, next }: Succession): boolean {
  const bytes = node.files.read(path);
  if (!bytes) return path.endsWith(SIGNER_SUFFIX);
  const certificates = parseCertificates(bytes, path);
  return containsCa(certificates, old) || containsCa(certificates, next);
}

function isBundle(node: NodeGraph, path: string): boolean {
  const real = node.files.realPath(path);
  return allOf(node, "bundle").some(({ location }) => node.files.realPath(location.path) === real);
}

function signerFiles(node: NodeGraph, flags: readonly SigningFlag[], { certificate, key }: Generation): FileWrite[] {
  const own = find(node, "authority", CLUSTER_CA);
  const group = own && node.files.realPath(own.location.path);
  return flags.flatMap(({ path, keyPath }) => [
    { path, content: certificate.pem, mode: 0o644, group },
    ...(key && keyPath && keyPath !== own?.keyLocation.path
      ? [{ path: keyPath, content: formatPrivateKey(key), group }]
      : []),
  ]);
}

function crossSignedFile(node: NodeGraph, { crossSigned }: Generation): FileWrite {
  const path = crossSignedPath(find(node, "authority", CLUSTER_CA)?.location.path ?? "");
  return { path, content: crossSigned && formatCertificates(crossSigned), mode: 0o644 };
}

/** The controller-manager's own values of these flags, with `edit` applied. */
function flagValues(
  node: NodeGraph,
  flags: readonly SigningFlag[],
  edit: (value: string) => string,
): Record<string, string> {
  return Object.fromEntries(flags.map(({ flag }) => [flag, edit(flagOf(node.pods.get(MANAGER), flag) ?? "")]));
}

function copySigner(node: NodeGraph, moved: readonly SigningFlag[]): Step[] {
  const content = find(node, "authority", CLUSTER_CA)?.certificate.pem;
  const files = changed(
    node,
    moved.map(({ path }) => ({ path, content, mode: 0o644 })),
  );
  return files.length > 0 ? [{ action: "write", materials: [], files, reason: "a file with only the signing CA" }] : [];
}

/** The flags change before the second CA is added, so the controller-manager can start after a crash at any point. */
function useSigner(node: NodeGraph, moved: readonly SigningFlag[], isInterim: boolean): Step[] {
  if (moved.length === 0) return [];
  const flags = flagValues(node, moved, (value) => value + SIGNER_SUFFIX);
  return [{ action: "restart", consumer: MANAGER, flags, isInterim, reason: "it can't sign from a file with two CAs" }];
}

function withFlagsRestored(node: NodeGraph, steps: readonly Step[], separate: readonly SigningFlag[]): Step[] {
  const after = allOf(afterSteps(node, steps), "bundle");
  const ours = separate.filter(({ path }) =>
    after.some(({ location, certificates }) => location.path + SIGNER_SUFFIX === path && certificates.length === 1),
  );
  if (ours.length === 0) return [...steps];
  const flags = flagValues(node, ours, (value) => value.slice(0, -SIGNER_SUFFIX.length));
  const isRestart = (step: Step): step is Restart => step.action === "restart" && step.consumer === MANAGER;
  if (steps.some(isRestart)) return steps.map((step) => (isRestart(step) ? { ...step, flags } : step));
  return [...steps, { action: "restart", consumer: MANAGER, flags, reason: "it signs from kubeadm's file again" }];
}

/** The plan, with a restart of every running process that may hold an earlier content of the rotated files. */
export function withAllRestarts(node: NodeGraph, plan: StagePlan, rotation: Rotation): StagePlan {
  const signers = rotation.authorities.flatMap(({ old, next }) => [old.certificate, next.certificate]);
  const rotated = [
    ...allOf(node, "bundle").filter(({ certificates }) => isRotated(certificates, rotation)),
    ...allOf(node, "credential").filter(({ certificate }) => signers.some((ca) => certificate.isSignedBy(ca))),
    ...(rotation.tokens ? allOf(node, "token-keys") : []),
  ];
  const planned = new Set(plan.steps.flatMap((step) => (step.action === "restart" ? step.consumer : [])));
  const restarts = restartsFor(
    node,
    rotated.map(({ name }) => name),
  )
    .filter(({ consumer }) => !planned.has(consumer) && mayBeRunning(node, consumer))
    .map((restart) => ({ ...restart, reason: "it may not have loaded the rotated files" }));
  return { ...plan, steps: [...plan.steps, ...restarts] };
}
