// The rotation planner. It plans the steps from whatever the graph holds to what a stage should hold, so the same call
// starts a stage, resumes it after a crash, and repairs what kubeadm undid.

import type { KeyObject } from "node:crypto";
import { MINUTE, YEAR } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { canSign } from "../../../core/issuance/issuing.ts";
import { authorityExpiry, issuedAt } from "../../../core/issuance/lifetime.ts";
import { nextKey, reissue } from "../../../core/issuance/reissue.ts";
import { repairsFor } from "../../../core/issuance/repair.ts";
import { canonicalBundle, missingFrom } from "../../../core/trust/bundle.ts";
import {
  type Authority,
  allOf,
  type Bundle,
  type Credential,
  find,
  type Material,
  sameContent,
  type TokenKeys,
  type TrustGraph,
  withMaterials,
} from "../../../core/trust/model.ts";
import { afterSteps, type Plan, restartsFor, type Step, waitForReloads } from "../../../core/trust/plan.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { keyId, publicHalf } from "../../../core/x509/key.ts";
import { isRotated, isRotationKey, matchesKeyId } from "./anchors.ts";
import {
  abortLeakWarning,
  containsCa,
  type Generation,
  isFinalStage,
  type Rotation,
  STAGE_RULES,
  type Stage,
  type Succession,
} from "./model.ts";
import { TOKEN_KEY } from "./targets.ts";

export interface StageRequest {
  readonly now: Date;
  /** Credentials that were obtained elsewhere, as a worker's are through the CSR API. */
  readonly issued?: readonly Credential[] | undefined;
  /** Credentials that the user has chosen to ignore. */
  readonly ignore?: readonly string[] | undefined;
  /** The key ids of other CAs and keys that `retire` drops too. */
  readonly dropCas?: readonly string[] | undefined;
  /** The stage that this run enters next. A restart that it would make anyway is deferred to it. */
  readonly next?: Stage | undefined;
  readonly keepKey?: ((credential: Credential) => boolean) | undefined;
  /** Whether a certificate that ended with its CA was meant to last that long, and was not cut short. */
  readonly isLongLived?: ((credential: Credential) => boolean) | undefined;
}

export interface StagePlan extends Plan {
  /** Credentials that need a certificate from the signer, whose key is not here. */
  readonly pending: readonly Credential[];
}

export const REASONS: Readonly<Record<Stage, string>> = {
  prepare: "the old CA still signs",
  trust: "trust both the old and the new keys",
  switch: "sign with the new keys",
  retire: "stop trusting the old keys",
  revert: "sign with the old keys again",
  withdraw: "stop trusting the new keys",
};

export async function planStage(
  graph: TrustGraph,
  rotation: Rotation,
  stage: Stage,
  request: StageRequest,
): Promise<StagePlan> {
  const signerTrust = planIncomingSignerTrust(graph, rotation, stage);
  const plan = await planWrite(afterSteps(graph, signerTrust), rotation, stage, request);
  return { ...plan, steps: [...signerTrust, ...plan.steps] };
}

/**
 * kubeadm leaves only the signing CA in a kubeconfig. Before the other CA starts to sign, it must be added to the
 * kubeconfig again, and the kubeconfig's reader must have loaded it.
 */
function planIncomingSignerTrust(graph: TrustGraph, rotation: Rotation, stage: Stage): Step[] {
  const { signer, other } = STAGE_RULES[stage];
  const changing = rotation.authorities.filter((succession) => {
    const authority = find(graph, "authority", succession.name);
    return authority && canSign(authority) && containsCa([authority.certificate], succession[other]);
  });
  const materials = allOf(graph, "bundle").flatMap((bundle) => {
    const { certificates } = bundle;
    const lacking = changing.filter(
      (each) => containsCa(certificates, each[other]) && !containsCa(certificates, each[signer]),
    );
    const added = lacking.map((each) => each[signer].certificate);
    return added.length > 0 ? [{ ...bundle, certificates: canonicalBundle([...certificates, ...added]) }] : [];
  });
  if (materials.length === 0) return [];
  const names = materials.map(({ name }) => name);
  const restarts = restartsFor(graph, names);
  const reason = "they lack the CA that is about to sign";
  return [{ action: "write", materials, reason }, ...restarts, ...waitForReloads(graph, names, restarts)];
}

/** The trust stores and service-account keys that a stage changes. */
export function trustChanges(
  graph: TrustGraph,
  rotation: Rotation,
  stage: Stage,
  dropCas: readonly string[] | undefined,
): (Bundle | TokenKeys)[] {
  return [...trustStores(graph, rotation, stage, dropCas), ...tokenKeys(graph, rotation, stage, dropCas)];
}

async function planWrite(
  graph: TrustGraph,
  rotation: Rotation,
  stage: Stage,
  request: StageRequest,
): Promise<StagePlan> {
  const { now, issued = [], ignore = [] } = request;
  const { signer, other } = STAGE_RULES[stage];
  const stores = trustChanges(graph, rotation, stage, request.dropCas);
  const incoming = rotation.authorities.flatMap((succession) => signerFor(graph, succession, stage));
  const signers = incoming.filter(
    ({ name }) => !rotation.authorities.some((each) => each.name === name && each.isBorrowed),
  );
  const trusting = withMaterials(graph, [...stores, ...incoming, ...issued]);

  const stale = rotation.authorities.flatMap((succession) =>
    allOf(trusting, "credential")
      .filter(
        ({ name, certificate }) => certificate.isSignedBy(succession[other].certificate) && !ignore.includes(name),
      )
      .map((credential) => ({ credential, from: succession[other], to: succession[signer], name: succession.name })),
  );
  if (isFinalStage(stage) && stale.length > 0)
    throw stillInUseError(
      stale.map(({ credential }) => credential),
      stage,
    );
  const originals = stale.filter(({ credential }) => !credential.copyOf);
  const reissued = await Promise.all(
    originals.flatMap(({ credential, from, to, name }) => {
      const authority = canSign(to) && find(trusting, "authority", name);
      return authority ? [reissueUnder(graph, credential, from, authority, request)] : [];
    }),
  );
  const named = new Set([...stale.map(({ credential }) => credential.name), ...issued.map(({ name }) => name)]);
  const renewed = withMaterials(trusting, reissued);
  const repairs = [undefined, named].flatMap((names) => repairsFor(renewed, names, now));
  const all = [...stores, ...signers, ...issued, ...reissued, ...repairs.map(({ material }) => material)];
  const materials = [...new Map(all.map((material) => [material.name, material])).values()];

  const changedNames = materials.filter((material) => !isReordered(graph, material)).map(({ name }) => name);
  const restarts = restartsFor(graph, changedNames);
  // A CA's file is also a bundle, which determines the other certificates that stay in the file.
  const ownFiles = allOf(trusting, "bundle").filter(
    (bundle) => signers.some(({ location }) => location.path === bundle.location.path) && !stores.includes(bundle),
  );
  const write = { action: "write", materials: [...materials, ...ownFiles], reason: REASONS[stage] } as const;
  return {
    steps: materials.length > 0 ? [write, ...restarts, ...waitForReloads(graph, changedNames, restarts)] : [],
    intends: ({ credential }) => ignore.includes(credential),
    pending: originals.filter(({ to }) => !canSign(to)).map(({ credential }) => credential),
  };
}

/** What a trust store should hold in a stage. A store that holds neither CA is not part of the rotation. */
export function trustFor(
  certificates: readonly Certificate[],
  succession: Succession,
  stage: Stage,
  dropChain = false,
): readonly Certificate[] {
  const { inactiveTrust } = STAGE_RULES[stage];
  const [signer, other] = [succession[STAGE_RULES[stage].signer], succession[STAGE_RULES[stage].other]];
  if (!containsCa(certificates, signer) && !containsCa(certificates, other)) return certificates;
  const present = ({ certificate }: Generation): Certificate =>
    certificates.find((each) => each.keyId === certificate.keyId) ?? certificate;
  const gone = inactiveTrust === "drop" ? [other.certificate, ...(dropChain ? other.chain : [])] : [];
  const wanted = [...certificates, present(signer), ...(inactiveTrust === "add" ? [present(other)] : [])];
  const leads =
    containsCa(certificates.slice(0, 1), signer) ||
    containsCa(certificates.slice(0, 1), other) ||
    containsCa(gone, { certificate: wanted[0] ?? signer.certificate });
  // kubeadm reads only the first certificate, so that is the signer.
  const next = canonicalBundle(
    [...(leads ? [present(signer)] : []), ...wanted].filter((certificate) => !containsCa(gone, { certificate })),
  );
  const isSame =
    next.length === certificates.length && next[0] === certificates[0] && missingFrom(certificates, next).length === 0;
  return isSame ? certificates : next;
}

function isDropped(id: string, rotation: Rotation, stage: Stage, dropCas: readonly string[] | undefined): boolean {
  return stage === "retire" && matchesKeyId(id, dropCas) && !isRotationKey(id, rotation);
}

/** One of the rotation's trust stores, without the other CAs that the user drops at `retire`. */
export function withoutDropped(
  certificates: readonly Certificate[],
  rotation: Rotation,
  stage: Stage,
  dropCas: readonly string[] | undefined,
): readonly Certificate[] {
  const kept = certificates.filter(({ keyId: id }) => !isDropped(id, rotation, stage, dropCas));
  return kept.length < certificates.length && isRotated(certificates, rotation) ? kept : certificates;
}

/**
 * An old CA's issuers are dropped from the files that authenticate clients. They stay in a kubeconfig, which may need
 * them to verify a named serving certificate.
 */
function trustStores(graph: TrustGraph, rotation: Rotation, stage: Stage, dropCas?: readonly string[]): Bundle[] {
  return allOf(graph, "bundle").flatMap((bundle) => {
    const certificates = rotation.authorities.reduce(
      (held, succession) => trustFor(held, succession, stage, bundle.location.entry === undefined),
      withoutDropped(bundle.certificates, rotation, stage, dropCas),
    );
    return certificates === bundle.certificates ? [] : [{ ...bundle, certificates }];
  });
}

/** No process cares about the order of its CAs. */
function isReordered(graph: TrustGraph, material: Material): boolean {
  const old = find(graph, "bundle", material.name)?.certificates;
  if (!old || material.kind !== "bundle") return false;
  return missingFrom(old, material.certificates).length + missingFrom(material.certificates, old).length === 0;
}

function signerFor(graph: TrustGraph, succession: Succession, stage: Stage): Authority[] {
  const wanted = succession[STAGE_RULES[stage].signer];
  const { certificate, chain, crossSigned, key, signer } = wanted;
  const authority = find(graph, "authority", succession.name);
  if (!authority || !canSign(wanted)) return [];
  if (canSign(authority) && authority.certificate.keyId === certificate.keyId) return [];
  return [{ ...authority, certificate, chain, crossSigned, key, signer }];
}

/** A certificate keeps its lifetime, unless the expiry of its CA had shortened it. */
async function reissueUnder(
  graph: TrustGraph,
  credential: Credential,
  from: Generation,
  to: Authority,
  { now, keepKey, isLongLived }: StageRequest,
): Promise<Credential> {
  const { certificate } = credential;
  const lifetime = certificate.notAfter.getTime() - issuedAt(certificate, from.certificate).getTime();
  const uncapped = isLongLived?.(credential) ? Math.max(lifetime, YEAR) : YEAR;
  const validity = certificate.notAfter >= authorityExpiry(from) ? uncapped : Math.max(lifetime, MINUTE);
  const key = await nextKey(graph, credential, { keepKey: keepKey?.(credential) });
  return reissue(credential, to, { key, validity, now });
}

function tokenKeys(graph: TrustGraph, rotation: Rotation, stage: Stage, dropCas?: readonly string[]): TokenKeys[] {
  const { tokens } = rotation;
  if (!tokens) return [];
  const { inactiveTrust } = STAGE_RULES[stage];
  const [signer, other] = [tokens[STAGE_RULES[stage].signer], tokens[STAGE_RULES[stage].other]];
  const has = (keys: readonly KeyObject[], key: KeyObject): boolean => keys.some((each) => keyId(each) === keyId(key));
  return allOf(graph, "token-keys").flatMap((stored) => {
    const kept = stored.keys.filter((key) => !isDropped(keyId(key), rotation, stage, dropCas));
    if (!has(stored.keys, signer) && !has(stored.keys, other) && kept.length === stored.keys.length) return [];
    const added = [signer, ...(inactiveTrust === "add" ? [other] : [])].filter((key) => !has(stored.keys, key));
    const accepted = [...kept, ...added.map(publicHalf)].filter(
      (key) => inactiveTrust !== "drop" || !has([other], key),
    );
    const signs = stored.keys[0]?.type === "private";
    const material = { ...stored, keys: signs ? [signer] : accepted };
    if (sameContent(material, stored)) return [];
    if (signs && signer.type !== "private") throw missingKeyError(TOKEN_KEY, rotation, stage);
    return [material];
  });
}

export function missingKeyError(name: string, rotation: Rotation, stage: Stage): KubetrustError {
  const isOldSigner = STAGE_RULES[stage].signer === "old";
  return new KubetrustError(
    `cannot ${stage}: the key of the ${isOldSigner ? "old" : "new"} ${name} is not on this node`,
    {
      fix: isOldSigner
        ? "go forward with: kubetrust rotate-ca --resume"
        : `go back with: kubetrust rotate-ca --abort${abortLeakWarning(rotation)}`,
      failure: "ca-unusable",
    },
  );
}

function stillInUseError(credentials: readonly Credential[], stage: Stage): KubetrustError {
  const names = credentials.map(({ name, location }) => (name === location.path ? name : `${name} (${location.path})`));
  return new KubetrustError(`cannot ${stage}: the CA to be removed has signed ${names.join(", ")}`, {
    fix: "give each a new certificate, or skip it with --ignore NAME",
    failure: "would-break-trust",
  });
}
