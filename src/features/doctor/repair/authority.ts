// Plans `repair ca`, which puts back a CA's certificate from the node's own evidence: the CA's key, the certificates
// that it has signed, and the copies that kubeconfigs embed.

import { createPublicKey, type KeyObject } from "node:crypto";
import { YEAR } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { selfSign } from "../../../core/issuance/issuing.ts";
import { parseServer, verifiedName } from "../../../core/kubeconfig/read.ts";
import { allOf, type Bundle, find } from "../../../core/trust/model.ts";
import { type Plan, writeAndRestart } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { authorityIdentity, identityOf } from "../../../core/x509/identity.ts";
import { keyId, parsePrivateKey } from "../../../core/x509/key.ts";
import { timeFault, verifyChain } from "../../../core/x509/verify.ts";
import { handshake } from "../../../system/host/handshake.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { GraphReader, keyBeside, materialName } from "../../../system/layouts/reader.ts";
import { leakedIds } from "../../rotation/node/leaked.ts";
import { type RotationState, readRotation } from "../../rotation/node/state.ts";
import { STAGE_RULES, trustsBoth } from "../../rotation/plan/model.ts";

/** The lifetime that kubeadm gives a CA. */
const CA_VALIDITY = 10 * YEAR;

export interface Recovery extends Plan {
  readonly path: string;
  readonly certificate: Certificate;
  /** Where the certificate comes from, as a clause. */
  readonly origin: string;
  /** The other CAs that the file holds, if neither a key nor a server's certificate on this node says which is right. */
  readonly rivals: readonly Certificate[];
}

/** Whether Go takes `ca` as the issuer of `leaf`, which compares the names byte by byte. */
function isIssuer(ca: Certificate, leaf: Certificate): boolean {
  return leaf.isSignedBy(ca) && detailsOf(ca).rawSubject.equals(detailsOf(leaf).rawIssuer);
}

/** The key of a CA whose certificate, at `path`, can't be read. */
function keyPathOf({ layout, certDir, files }: NodeGraph, name: string, path: string): string {
  const usual = layout.usualAuthorityFiles(certDir, name).key;
  return files.exists(usual) ? usual : keyBeside(files, path);
}

/** Returns undefined if the CA's file is right, or if the node has no evidence of what it should hold. */
export function planRecovery(node: NodeGraph, name: string, now: Date): Recovery | undefined {
  const authority = find(node, "authority", name);
  const path = (authority ?? node.damage.find((each) => each.name === name))?.location.path;
  if (!path) return undefined;
  const keyPath = authority?.keyLocation.path ?? keyPathOf(node, name, path);
  const stored = new GraphReader(node.files).parse(name, { path: keyPath }, parsePrivateKey);
  const own = allOf(node, "credential")
    .filter((each) => node.layout.expectedAuthority(each.name) === name && !hasRole(node, each.name, "kubeletServing"))
    .filter((each) => !each.name.startsWith("sni:"))
    .map(({ certificate }) => certificate);
  const signed = stored ? own.filter((leaf) => leaf.isSignedWith(createPublicKey(stored))) : [];
  const key = signed.length > 0 ? stored : undefined;
  // A key and a certificate that fit each other were put there on purpose, even if they have signed nothing here.
  if (!key && authority?.key) return undefined;
  const leaves = key ? signed : own;
  const fits = (ca: Certificate): boolean => leaves.some((leaf) => isIssuer(ca, leaf));

  const bundleName = materialName(node.certDir, path);
  const held = find(node, "bundle", bundleName)?.certificates ?? [];
  if (held.some((ca) => fits(ca) && !timeFault(ca, now))) return undefined;
  const votes = (ca: Certificate): number => own.filter((leaf) => isIssuer(ca, leaf)).length;
  // It is the key that is out of date, along with a few certificates that were left behind.
  if (key && held.some((ca) => ca.keyId !== keyId(key) && votes(ca) >= signed.length)) return undefined;
  const copies = [
    ...allOf(node, "bundle").flatMap(({ certificates, location }) => certificates.map((ca) => ({ ca, location }))),
    ...allOf(node, "credential").flatMap(({ chain, location }) => chain.map((ca) => ({ ca, location }))),
  ];
  const [copy] = copies
    .filter(({ ca }) => fits(ca) && !timeFault(ca, now))
    .sort(
      ({ ca: a }, { ca: b }) =>
        votes(b) - votes(a) || Number(b.isSelfSigned) - Number(a.isSelfSigned) || +b.notAfter - +a.notAfter,
    );
  // An expired CA with no later copy is not lost. It must be extended.
  if (!copy && held.some(fits)) return undefined;
  const reencoded = key && held.find((ca) => ca.keyId === keyId(key) && !timeFault(ca, now));
  const useCopy = copy && !(reencoded && reencoded.notAfter > copy.ca.notAfter);
  const [leaf] = leaves.toSorted((a, b) => +b.notAfter - +a.notAfter);
  const certificate = useCopy ? copy.ca : key && leaf && recreated(key, leaf, reencoded, now);
  if (!certificate) return undefined;
  const state = readRotation(node.files);
  const isNew = held.length > 0 && !held.some((ca) => ca.keyId === certificate.keyId);
  if (isNew && leakedIds(node.files, state?.rotation).includes(certificate.keyId)) return undefined;

  // A file with one certificate had it replaced. A bundle keeps the other CAs that it holds.
  const others = held.length > 1 ? held.filter((ca) => ca.keyId !== certificate.keyId) : [];
  const certificates = withRotation(state, [certificate, ...others]);
  const bundle: Bundle = { kind: "bundle", name: bundleName, location: { path }, certificates };
  const origin = useCopy ? `${copy.location.path} has a copy` : `it can be rebuilt from ${keyPath}`;
  return {
    steps: writeAndRestart(node, [bundle], `it lacked the CA that signed this node's certificates, and ${origin}`),
    path,
    certificate,
    origin,
    rivals: !key && !node.apiServer && isNew ? held : [],
  };
}

/** Adds the rotation's other CA, from which other nodes may have their certificates. */
function withRotation(state: RotationState | undefined, cas: readonly Certificate[]): readonly Certificate[] {
  if (!state || !trustsBoth(state.stage)) return cas;
  const { signer, other } = STAGE_RULES[state.stage];
  const isHeld = ({ keyId }: Certificate): boolean => cas.some((ca) => ca.keyId === keyId);
  const both = state.rotation.authorities
    .map((succession) => [succession[signer].certificate, succession[other].certificate])
    .find((pair) => pair.some(isHeld));
  return [...cas, ...(both ?? []).filter((ca) => !isHeld(ca))];
}

/** A self-signed certificate with the name and key identifier that the CA's leaves expect. */
function recreated(key: KeyObject, leaf: Certificate, earlier: Certificate | undefined, now: Date): Certificate {
  const { rawIssuer, authorityKeyId } = detailsOf(leaf);
  const identity = { ...(earlier ? identityOf(earlier) : authorityIdentity("")), rawSubject: rawIssuer };
  const left = (earlier ?? leaf).notAfter.getTime() - now.getTime();
  const validity = earlier ? left : Math.max(left, CA_VALIDITY);
  return selfSign({ identity, key, validity, now, subjectKeyId: authorityKeyId });
}

/** Nothing is put back over a certificate and key that fit each other, but neither is the node sound. */
function refuseForeignPair(node: NodeGraph, name: string): void {
  const authority = find(node, "authority", name);
  const own = allOf(node, "credential").filter((each) => each.authority === name);
  if (!authority?.key || own.length === 0 || own.some((each) => each.certificate.isSignedBy(authority.certificate)))
    return;
  const [path, keyPath] = [authority.location.path, authority.keyLocation.path];
  throw new KubetrustError(
    `${path} signed none of this node's certificates, but ${keyPath} is its key, so it may have been put there on purpose`,
    {
      fix: "if it was not, restore both from a backup or another control-plane node; otherwise run: kubetrust doctor",
      failure: "refused",
    },
  );
}

export async function planAuthority(node: NodeGraph, name: string, now: Date): Promise<Plan> {
  const { authorities } = node.layout.names;
  if (!authorities.includes(name))
    throw new InputError(`"${name}" is not the name of a CA`, { fix: suggestion(name, authorities) });
  const recovery = planRecovery(node, name, now);
  if (!recovery) refuseForeignPair(node, name);
  const damage = node.damage.find((each) => each.name === name && !node.materials.has(name));
  if (!recovery && damage) {
    throw new KubetrustError(
      `${damage.message}, and this node has no copy or key of a CA that signed its certificates`,
      {
        fix: `copy ${damage.location.path} from a control-plane node or a backup`,
        failure: "damaged",
      },
    );
  }
  if (recovery && recovery.rivals.length > 0) await requireServerAgrees(node, recovery, now);
  return recovery ?? { steps: [] };
}

/** On a worker, the kubelet's own files may be the stale ones. The API server's certificate decides. */
async function requireServerAgrees(node: NodeGraph, { path, certificate, rivals }: Recovery, now: Date): Promise<void> {
  const cluster = node.clients.find(({ consumer }) => consumer === "kubelet")?.cluster;
  if (!cluster)
    throw new KubetrustError(`the kubelet has no kubeconfig, so nothing shows that ${path} is wrong`, {
      failure: "refused",
    });
  const name = verifiedName(cluster);
  const [leaf, ...intermediates] = await handshake({ ...parseServer(cluster.server), serverName: name });
  const faultUnder = (roots: readonly Certificate[]): string | undefined =>
    verifyChain(leaf, { intermediates, roots, usage: "server", name, now }).faults[0]?.message;
  const fault = faultUnder([certificate]);
  // A retired CA still verifies the server, through the cross-signed one that is sent after a rotation.
  if (!fault && faultUnder(rivals)) return;
  const reason = fault
    ? `the kubelet's CA does not verify the API server, as ${fault}`
    : "it verifies the API server, so it is the kubelet's own files that are out of date";
  throw new KubetrustError(`leaving ${path} as it is: ${reason}`, {
    fix: "kubetrust doctor --live",
    failure: "refused",
  });
}
