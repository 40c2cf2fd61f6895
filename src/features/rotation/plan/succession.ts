// The new CA is generated here or supplied by the user. The old CA cross-signs it where that is possible.

import type { KeyObject } from "node:crypto";
import { formatStamp, formatTime, MINUTE } from "../../../core/base/duration.ts";
import { InputError, KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { requireCorrectClock } from "../../../core/issuance/clock.ts";
import { issue, selfSign } from "../../../core/issuance/issuing.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import { type Authority, find, type TrustGraph } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { detailsOf, type Usage } from "../../../core/x509/details.ts";
import { authorityIdentity, identityOf, leafIdentity } from "../../../core/x509/identity.ts";
import { generateKey, type KeyType, keyId, successorType } from "../../../core/x509/key.ts";
import type { Signer } from "../../../core/x509/signer.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import {
  abortLeakWarning,
  containsCa,
  type Generation,
  type Rotation,
  STAGE_RULES,
  type Stage,
  type Succession,
} from "./model.ts";
import { trustedBy } from "./position.ts";

export interface SuccessionRequest {
  readonly validity: number;
  readonly keyType?: KeyType | undefined;
  readonly brought?: SuppliedAuthority | undefined;
  /** The new key, if that is in a signer. */
  readonly signer?: Signer | undefined;
  /** Whether the old CA should cross-sign the new one, for clients that kubetrust can't update. */
  readonly crossSign: boolean;
  readonly now: Date;
}

export interface SuppliedAuthority {
  readonly source: string;
  readonly certificates: readonly Certificate[];
  /** This is absent if the key is in a signer. */
  readonly key?: KeyObject | undefined;
}

/** `notCrossSigned` says why a wanted cross-signature could not be made. */
export async function createSuccessorCa(
  old: Authority,
  request: SuccessionRequest,
): Promise<Succession & { notCrossSigned?: string }> {
  const { name } = old;
  const { brought, now } = request;
  const next = brought ? adopt(old, brought, request.signer, now) : await generate(old, request);
  if (!request.crossSign) return { name, old, next };
  try {
    return { name, old, next: { ...next, crossSigned: crossSign(old, next, now) } };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return { name, old, next, notCrossSigned: messageOf(error) };
  }
}

/** Refuses a stage if the clock is implausible, or if the stage would leave the node with an expired signer. */
export function requireUsableDates(graph: TrustGraph, rotation: Rotation, stage: Stage, now: Date): void {
  const { authorities } = rotation;
  const newCas = authorities.map(({ next }) => next.certificate);
  requireCorrectClock(
    graph,
    now,
    stage === "revert" || stage === "withdraw" ? { leaving: newCas } : { incoming: newCas },
  );
  const ended = authorities.find(({ next }) => authorityExpiry(next) <= now);
  const isUsed = authorities.some(({ name, old }) => containsCa(trustedBy(graph, name), old));
  if (!ended || STAGE_RULES[stage].signer !== "next" || !isUsed) return;
  const signs = find(graph, "authority", ended.name)?.certificate.keyId === ended.next.certificate.keyId;
  const extension = signs ? `extend the CA with: kubetrust rotate-ca ${ended.name} --extend; or ` : "";
  throw new KubetrustError(
    `cannot ${stage}: the new ${ended.name} expired at ${formatTime(authorityExpiry(ended.next))}`,
    {
      fix: `check this machine's clock, which says ${formatTime(now)}; if it is right, ${extension}go back with: kubetrust rotate-ca --abort${abortLeakWarning(rotation)}`,
      failure: "ca-unusable",
    },
  );
}

/** The part of a CA's common name that its generated successors keep. */
export function baseName(certificate: Certificate): string {
  const { commonName } = detailsOf(certificate);
  return commonName.replace(/-\d{8}T\d{6}Z$/, "").slice(0, 47);
}

/** The new CA's name differs from the old one's, since some clients pick an issuer by name alone. */
export function successorName(old: Authority, now: Date): string {
  return `${baseName(old.certificate) || old.name}-${formatStamp(now)}`;
}

async function generate(old: Authority, { keyType, signer, validity, now }: SuccessionRequest): Promise<Generation> {
  const identity = authorityIdentity(successorName(old, now));
  if (signer)
    return { certificate: selfSign({ identity, key: signer.publicKey, validity, now }, signer), chain: [], signer };
  const key = await generateKey(keyType ?? successorType(old.certificate.publicKey));
  return { certificate: selfSign({ identity, key, validity, now }), chain: [], key };
}

/**
 * The CA's root is left out. Go accepts an intermediate as a trust anchor, and trusting the root would let its other
 * CAs issue cluster identities.
 */
function adopt(
  old: Authority,
  { source, certificates, key }: SuppliedAuthority,
  signer: Signer | undefined,
  now: Date,
): Generation {
  const certificate = certificates.find((each) =>
    signer ? each.keyId === keyId(signer.publicKey) : key && each.matchesKey(key),
  );
  if (!certificate) throw new InputError(`the new key is not the key of any certificate in ${source}`);
  if (certificate.keyId === old.certificate.keyId) {
    throw new InputError(`${source} has the key of the current ${old.name}`, { fix: "to install it, add --extend" });
  }
  // The trial below would pass a version 1 certificate, which Go takes as a root, though not once it is cross-signed.
  if (!detailsOf(certificate).basicConstraints?.cA) {
    throw new InputError(`${source} can't serve as ${old.name}: "${certificate.subject}" is not a CA`, {
      fix: "have it signed with the basic constraint CA:TRUE; for a file from --request, openssl x509 needs -copy_extensions copy",
    });
  }
  const next = { certificate, chain: [], key, signer };
  try {
    requireWorking(next, [certificate], now);
  } catch (cause) {
    throw new InputError(`${source} can't serve as ${old.name}: ${messageOf(cause)}`, { cause });
  }
  return next;
}

function crossSign(old: Authority, next: Generation, now: Date): Certificate[] {
  const { certificate } = next;
  const { subjectKeyId } = detailsOf(certificate);
  const validity = certificate.notAfter.getTime() - now.getTime();
  const crossed = issue(
    { identity: identityOf(certificate), key: certificate.publicKey, validity, now, subjectKeyId },
    old,
  );
  const crossSigned = [crossed, ...(old.crossSigned ?? [])];
  requireWorking({ ...next, crossSigned }, [old.certificate], now, ["server"]);
  return crossSigned;
}

/** Drafts a test certificate from `signer`, and throws if it does not verify. */
function requireWorking(
  signer: Generation,
  roots: readonly Certificate[],
  now: Date,
  usages: readonly Usage[] = ["server", "client"],
): void {
  const identity = leafIdentity({ commonName: "trial", usages });
  const order = { identity, key: signer.certificate.publicKey, validity: MINUTE, now };
  const leaf = issue(order, { ...signer, name: "it" });
  for (const usage of usages) {
    const [fault] = verifyChain(leaf, { intermediates: signer.crossSigned ?? [], roots, usage, now }).faults;
    if (fault) throw new KubetrustError(fault.message, { failure: "ca-unusable" });
  }
}

/** Signs the new CAs and their cross-signed certificates. Call it once the rotation is certain to begin. */
export async function signSuccessors({ authorities }: Rotation): Promise<void> {
  const drafts = authorities.flatMap(({ next }) => [next.certificate, ...(next.crossSigned ?? [])]);
  await Promise.all(drafts.map((draft) => draft.sign()));
}

/** The same rotation, with a preview in the place of each new CA that is not signed yet. */
export function previewOfRotation(rotation: Rotation): Rotation {
  const authorities = rotation.authorities.map(({ next, ...rest }) => {
    const crossSigned = next.crossSigned?.map((each) => each.preview());
    return { ...rest, next: { ...next, certificate: next.certificate.preview(), crossSigned } };
  });
  return { ...rotation, authorities };
}
