// Plans `repair certificate`, for a certificate whose flaw a renewal would copy.

import { YEAR } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { requireCorrectClock } from "../../../core/issuance/clock.ts";
import { issue } from "../../../core/issuance/issuing.ts";
import { chainFor, nextKey } from "../../../core/issuance/reissue.ts";
import { allOf, type Credential, find } from "../../../core/trust/model.ts";
import { type Plan, writeAndRestart } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { type Identity, leafIdentity, withSans } from "../../../core/x509/identity.ts";
import { coversHost, parseSan, type San } from "../../../core/x509/names.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";

export interface CertificateRepair {
  /** Give it the subject that the distribution does, in place of its own. */
  readonly resetSubject?: boolean | undefined;
}

/** The names under which a certificate's clients dial it, and which it lacks. */
export function lackingNames({ links }: NodeGraph, { name, certificate }: Credential): string[] {
  const dialled = links.flatMap((link) => (link.credential === name ? (link.name ?? []) : []));
  return [...new Set(dialled)].filter((host) => !coversHost(certificate.sans, host));
}

/**
 * This etcd member's name, if the certificate was issued to another member. kubeadm puts the member's name in both the
 * common name and the SANs.
 */
export function rightfulMember(node: NodeGraph, { name, certificate }: Credential): string | undefined {
  const etcd = node.pods.get("etcd");
  // With this flag, all members must have the same common name.
  if (flagOf(etcd, "peer-cert-allowed-cn")) return undefined;
  const member = hasRole(node, name, "etcdServer", "etcdPeer") ? flagOf(etcd, "name") : undefined;
  const isOthers =
    member && !coversHost(certificate.sans, member) && coversHost(certificate.sans, detailsOf(certificate).commonName);
  return isOthers ? member : undefined;
}

/** Reissues a certificate from its expected CA, with the same subject and SANs, and only the usages its links need. */
export async function planCertificate(
  node: NodeGraph,
  name: string,
  now: Date,
  request: CertificateRepair = {},
): Promise<Plan> {
  const credential = find(node, "credential", name);
  if (!credential) {
    const damage = node.damage.find((each) => each.name === name);
    if (damage) {
      const fix = damage.fix ?? "kubetrust doctor";
      throw new InputError(`cannot issue ${name}: ${damage.message}`, { fix, failure: "damaged" });
    }
    const names = allOf(node, "credential").map((each) => each.name);
    throw new InputError(`this node has no certificate named "${name}"`, { fix: suggestion(name, names) });
  }
  const hasPeerCa = hasRole(node, name, "etcdPeer") && node.roles.etcdPeerCa;
  const expected = hasPeerCa || node.layout.expectedAuthority(name);
  const authority = find(node, "authority", expected);
  if (!authority) throw new InputError(`cannot issue ${name}: ${expected} is not on this node`);
  const identity = request.resetSubject ? usualIdentity(node, credential) : sameIdentity(node, credential);
  requireCorrectClock(node, now);
  const key = await nextKey(node, credential, {});
  const certificate = issue({ identity, key, validity: YEAR, now }, authority);
  const chain = chainFor(certificate, credential.chain, authority, now);
  const reason = request.resetSubject
    ? `it was issued to "${credential.certificate.subject}", and is now issued to "${certificate.subject}"`
    : "its issuer or key usages were wrong";
  return { steps: writeAndRestart(node, [{ ...credential, certificate, key, chain }], reason) };
}

function sameIdentity(node: NodeGraph, { name, certificate }: Credential): Identity {
  const { rawSubject, alternativeNames, usages: had } = detailsOf(certificate);
  const needed = node.links.flatMap((link) => (link.credential === name && link.usage !== "token" ? [link.usage] : []));
  // etcd's gateway dials its own server, with the serving certificate.
  const usages = hasRole(node, name, "etcdServer")
    ? (["server", "client"] as const)
    : [...new Set(needed.length > 0 ? needed : had)];
  return { ...leafIdentity({ commonName: name, usages }), rawSubject, alternativeNames };
}

function usualIdentity(node: NodeGraph, credential: Credential): Identity {
  const member = rightfulMember(node, credential);
  const subject = member ? { commonName: member } : node.layout.usualSubject?.(node, credential.name);
  if (!subject) throw new InputError(`${credential.name} has no default subject to reset to`);
  const identity = {
    ...sameIdentity(node, credential),
    rawSubject: leafIdentity({ ...subject, usages: [] }).rawSubject,
  };
  if (!member) return identity;
  // The other member's name and address go. kubeadm lists that address first, before the loopback and any extra ones.
  const { sans, commonName } = detailsOf(credential.certificate);
  const isDialled = ({ value }: San): boolean =>
    node.links.some((link) => link.credential === credential.name && link.name === value);
  const address = sans
    .filter(({ type }) => type === "ip")
    .slice(0, 1)
    .filter((san) => !isDialled(san) && !/^(127\.|::1$)/.test(san.value));
  return withSans(identity, [member, ...lackingNames(node, credential)].map(parseSan), [
    parseSan(commonName),
    ...address,
  ]);
}
