// Who signs a cluster's CertificateSigningRequests: the controller-manager while the CA's key is a file, and otherwise
// an agent. The controller-manager exits if its flags name a key that is gone, so they change with the key.
import { InputError } from "../../core/base/errors.ts";
import { type Authority, find } from "../../core/trust/model.ts";
import type { ConfigEdit, FlagChanges, Restart, Step } from "../../core/trust/plan.ts";
import { SIGNER_NAMES, type SignerName } from "../../core/trust/signer-names.ts";
import { type Certificate, parseCertificates } from "../../core/x509/certificate.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import type { SigningFlag } from "../layouts/machine.ts";
import { flagOf, keyFlagOf, pathOnNode, type StaticPod } from "../layouts/static-pod.ts";
import { probeSigner } from "../signers/probe.ts";
import { processOf } from "./restart/request.ts";
import { CONTROLLER_MANAGER } from "./signing-duration.ts";
import { signingFlagsOf } from "./startup.ts";

const DEFAULT_FLAG = "cluster-signing-cert-file";

/** The flags with which a signer has a CA of its own. They can't be combined with the default pair. */
const OWN_FLAGS: Readonly<Record<SignerName, string>> = {
  [SIGNER_NAMES.kubeletClient]: "cluster-signing-kubelet-client-cert-file",
  [SIGNER_NAMES.kubeletServing]: "cluster-signing-kubelet-serving-cert-file",
  [SIGNER_NAMES.client]: "cluster-signing-kube-apiserver-client-cert-file",
};

/** The CA from which this signer's certificates must come. */
export function authorityFor(node: NodeGraph, signer: SignerName): Authority | undefined {
  return find(node, "authority", signer === SIGNER_NAMES.kubeletServing ? node.roles.serverCa : node.roles.clientCa);
}

/** The signers that this node's controller-manager does not serve: they are off, or their key's file is gone. */
export function unservedSigners(node: NodeGraph): SignerName[] {
  const pod = node.pods.get(CONTROLLER_MANAGER);
  const working = node.signingFlags
    .filter(({ keyPath }) => keyPath !== undefined && node.files.exists(keyPath))
    .map(({ flag }) => flag)
    .filter((flag) => !pod || signingFlagsOf(pod).includes(flag));
  return Object.values(SIGNER_NAMES).filter(
    (name) => ![DEFAULT_FLAG, OWN_FLAGS[name]].some((f) => working.includes(f)),
  );
}

/** The signers whose requests this node's agent signs. It never answers for one whose flags name another CA. */
export function agentSigners(node: NodeGraph): SignerName[] {
  if (!node.apiServer || node.custody?.isReadOnly) return [];
  const isInSigner = (name: SignerName): boolean => authorityFor(node, name)?.signer?.uri !== undefined;
  // The agent asks this every few seconds, and on most nodes the answer needs no look at the disk.
  if (!Object.values(SIGNER_NAMES).some(isInSigner)) return [];
  const hasAnotherCa = (name: SignerName): boolean =>
    node.signingFlags.some(
      (each) => [DEFAULT_FLAG, OWN_FLAGS[name]].includes(each.flag) && signsWithAnother(node, each, ownCas(node)),
    );
  return unservedSigners(node).filter((name) => isInSigner(name) && !hasAnotherCa(name));
}

/** The flags that the controller-manager needs while the agent signs in its place. Otherwise there are none. */
export function movedKeyFlags(node: NodeGraph): FlagChanges {
  const isMoved = agentSigners(node).some((name) => {
    const authority = authorityFor(node, name);
    return authority && !node.files.exists(authority.keyLocation.path);
  });
  return isMoved && node.pods.has(CONTROLLER_MANAGER) ? signersOffFlags(node) : {};
}

/** The restart for a controller-manager whose flags still name the file of a key that has moved to a signer. */
export function mendingRestart(node: NodeGraph): Restart | undefined {
  const pod = node.pods.get(CONTROLLER_MANAGER);
  return pod && signingFlagsOf(pod).length > 0 ? signersRestart(node, movedKeyFlags(node)) : undefined;
}

/** A running controller-manager may hold the last copy of the key, so the signer must first show that it has that key. */
export async function requireMovedKeyWorks(node: NodeGraph): Promise<void> {
  if (processOf(node, CONTROLLER_MANAGER) === undefined) return;
  for (const signer of new Set(agentSigners(node).map((name) => authorityFor(node, name)?.signer))) {
    const error = signer && (await probeSigner(signer));
    if (error) throw error;
  }
}

/**
 * The flags that turn off the controller-manager's signers that use one of `cas`, which is by default the node's own
 * CA. They are left empty, as kubeadm leaves them for an external CA. A signer with another CA stays on. The result has
 * the flags that are empty already, so it is also what kubeadm-config must hold.
 */
export function signersOffFlags(node: NodeGraph, cas: readonly Certificate[] = ownCas(node)): FlagChanges {
  const others = node.signingFlags.filter((flag) => signsWithAnother(node, flag, cas)).map(({ flag }) => flag);
  const flags = [DEFAULT_FLAG, ...ownFlagsOf(node.pods.get(CONTROLLER_MANAGER))];
  const off = flags.filter((flag) => !others.includes(flag));
  return Object.fromEntries(off.flatMap((flag) => [flag, keyFlagOf(flag)]).map((flag) => [flag, ""]));
}

/** The flags that turn the empty signers on again, with these files of the node. */
export function signersOnFlags(node: NodeGraph, certificatePath: string, keyPath: string): FlagChanges {
  const pod = node.pods.get(CONTROLLER_MANAGER);
  const own = ownFlagsOf(pod);
  const empty = (own.length > 0 ? own : [DEFAULT_FLAG]).filter((flag) => !flagOf(pod, flag));
  return Object.fromEntries(
    empty.flatMap((flag) => [
      [flag, pathInPod(pod, certificatePath)],
      [keyFlagOf(flag), pathInPod(pod, keyPath)],
    ]),
  );
}

/** The restart that gives the controller-manager these flags. It is undefined if it has them, or has no manifest. */
export function signersRestart(node: NodeGraph, flags: FlagChanges): Restart | undefined {
  const pod = node.pods.get(CONTROLLER_MANAGER);
  const needed = Object.entries(flags).filter(([name, value]) => (flagOf(pod, name) ?? "") !== (value ?? ""));
  if (!pod || needed.length === 0) return undefined;
  const reason = needed.some(([, value]) => value)
    ? "it signs requests again"
    : "it can't start without the CA's key file, so the agent signs requests in its place";
  return { action: "restart", consumer: CONTROLLER_MANAGER, reason, flags: Object.fromEntries(needed) };
}

/** Gives these flags to the first restart of the controller-manager in `steps`, or adds a restart at their end. */
export function withSignerFlags(node: NodeGraph, steps: readonly Step[], flags: FlagChanges): Step[] {
  const restart = signersRestart(node, flags);
  if (!restart) return [...steps];
  const planned = steps.find(
    (step): step is Restart => step.action === "restart" && step.consumer === restart.consumer,
  );
  if (!planned) return [...steps, restart];
  const both = { flags: { ...planned.flags, ...restart.flags }, reason: `${planned.reason}; ${restart.reason}` };
  return steps.map((step) => (step === planned ? { ...planned, ...both } : step));
}

/** The edit that keeps these flags across an upgrade or a join. A value that is the distribution's default is removed. */
export function signersEdit(node: NodeGraph, flags: FlagChanges): ConfigEdit | undefined {
  const config = node.layout.storedConfigName;
  if (config === undefined || Object.keys(flags).length === 0) return undefined;
  const { certificate, key } = node.layout.usualAuthorityFiles(node.certDir, node.roles.clientCa ?? "");
  const usual: FlagChanges = { [DEFAULT_FLAG]: certificate, [keyFlagOf(DEFAULT_FLAG)]: key };
  const recorded = Object.entries(flags).map(([name, value]) => [name, value === usual[name] ? null : value]);
  const reason = "an upgrade or a join must keep the controller-manager's signing flags";
  return { action: "record", config, consumer: CONTROLLER_MANAGER, flags: Object.fromEntries(recorded), reason };
}

function ownAuthorities(node: NodeGraph): Authority[] {
  return Object.values(SIGNER_NAMES).flatMap((name) => authorityFor(node, name) ?? []);
}

function ownCas(node: NodeGraph): Certificate[] {
  return ownAuthorities(node).map(({ certificate }) => certificate);
}

function ownFlagsOf(pod: StaticPod | undefined): string[] {
  return [...(pod?.flags.keys() ?? [])].filter((flag) => /^cluster-signing-.+-cert-file$/.test(flag));
}

/** Another CA's files may be missing for a moment, or not mounted here. That does not make its signer one of `cas`. */
function signsWithAnother(node: NodeGraph, { path, keyPath }: SigningFlag, cas: readonly Certificate[]): boolean {
  if (keyPath === undefined) return false;
  const isOneOf = ({ keyId }: Certificate): boolean => cas.some((ca) => ca.keyId === keyId);
  const namesOwnKey = ownAuthorities(node).some((ca) => isOneOf(ca.certificate) && ca.keyLocation.path === keyPath);
  if (namesOwnKey && !node.files.exists(keyPath)) return false;
  try {
    const bytes = node.files.read(path);
    return bytes ? !parseCertificates(bytes, path).some(isOneOf) : !namesOwnKey;
  } catch (error) {
    if (error instanceof InputError) return !namesOwnKey;
    throw error;
  }
}

function pathInPod(pod: StaticPod | undefined, path: string): string {
  const candidates = (pod?.mounts ?? []).map(([inside, outside]) => inside + path.slice(outside.length));
  return candidates.find((each) => pod && pathOnNode(pod, each) === path) ?? path;
}
