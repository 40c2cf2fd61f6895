// Learns by handshakes which CAs each member of an external etcd accepts, and which has signed what it presents.

import { MINUTE } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { canSign, issue } from "../../../core/issuance/issuing.ts";
import { type Credential, find, withMaterials } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { identityOf } from "../../../core/x509/identity.ts";
import { generateKey } from "../../../core/x509/key.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { listMembers } from "../../../system/host/etcd-api.ts";
import { type EtcdDial, memberAccepts } from "../../../system/host/etcd-client.ts";
import { type Dial, handshake } from "../../../system/host/handshake.ts";
import { hasEtcdMember } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { commandLineOf } from "../../../system/layouts/machine.ts";
import { etcdClient, etcdDial, etcdEndpointAt, etcdUrls } from "../../../system/layouts/servers.ts";
import { flagOf, httpsUrls } from "../../../system/layouts/static-pod.ts";
import { signingError } from "../../../system/signers/probe.ts";
import type { Generation, Succession } from "../plan/model.ts";
import { earlierCredentials } from "./earlier.ts";

export interface Member {
  readonly name: string;
  readonly clientUrls: readonly string[];
  readonly peerUrls: readonly string[];
}

/** Tries this machine's own member, and then each that its API server dials. */
export async function withEtcd<T>(node: NodeGraph, use: (dial: EtcdDial) => Promise<T>): Promise<T> {
  const servers = etcdUrls(flagOf(node.pods.get("kube-apiserver"), "etcd-servers"));
  let failure: unknown = new KubetrustError("no setting on this machine has a member's address");
  for (const dial of [
    ...(hasEtcdMember(node) ? [etcdDial(node)] : []),
    ...servers.map((url) => ({ ...etcdEndpointAt(url), credential: etcdClient(node) })),
  ]) {
    try {
      return await use(dial);
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      failure = error;
    }
  }
  throw failure;
}

function isOwn(node: NodeGraph, { name, peerUrls }: Member): boolean {
  const own = commandLineOf(node, "etcd");
  const urls = flagOf(own, "initial-advertise-peer-urls")?.split(",") ?? [];
  return name === flagOf(own, "name") || peerUrls.some((url) => urls.includes(url));
}

/** The members on other hosts, as etcd lists them now. */
export async function otherMembers(node: NodeGraph): Promise<Member[]> {
  const members = await withEtcd(node, listMembers);
  return members.filter((member) => !isOwn(node, member)).sort((a, b) => (a.name < b.name ? -1 : 1));
}

/** The members on other hosts, as this machine's settings name them. That list may be out of date. */
export function configuredMembers(node: NodeGraph): Member[] {
  const initial = (flagOf(commandLineOf(node, "etcd"), "initial-cluster") ?? "").split(",").flatMap((entry) => {
    const [, name, url] = /^([^=]+)=(.+)$/.exec(entry.trim()) ?? [];
    return name && url ? { name, clientUrls: [], peerUrls: [url] } : [];
  });
  if (hasEtcdMember(node)) return initial.filter((member) => !isOwn(node, member));
  const servers = httpsUrls(flagOf(node.pods.get("kube-apiserver"), "etcd-servers"));
  return servers.map(({ host, href }) => ({ name: host, clientUrls: [href], peerUrls: [] }));
}

/** What the handshakes with one member showed, on all of its ports that this machine uses. */
export interface Sighting {
  readonly name: string;
  /** Why it could not be examined. */
  readonly error?: string | undefined;
  /** For each CA: whether every port accepts its clients. It is undefined if no such client could be made here. */
  readonly accepts: Readonly<Record<"old" | "next", boolean | undefined>>;
  /** For each CA: whether it has signed the certificate of any port. */
  readonly presents: Readonly<Record<"old" | "next", boolean>>;
}

/** The credential with which this machine dials one kind of port, from each CA. */
type Clients = Record<"own" | "old" | "next", Dial["credential"]>;

/** A member may accept only certain names, and checks a peer's address against its SANs, so the identity is copied. */
async function clientFrom(own: readonly Credential[], generation: Generation): Promise<Dial["credential"]> {
  const [now, [model]] = [new Date(), own];
  if (timeFault(generation.certificate, now)) return undefined;
  const isFrom = ({ certificate }: Credential): boolean =>
    certificate.isSignedBy(generation.certificate) && !timeFault(certificate, now);
  if (!canSign(generation) || !model) return own.find(isFrom);
  const key = await generateKey("ECDSA-P256");
  const order = { identity: identityOf(model.certificate), key, validity: 10 * MINUTE, now };
  const draft = issue(order, { ...generation, name: "the CA" });
  // A signer that is away must not prevent an abort, and the machine may have a certificate of that CA.
  return (await signingError(() => draft.sign())) ? own.find(isFrom) : { certificate: draft, chain: [], key };
}

async function clientsLike(
  node: NodeGraph,
  own: Credential | undefined,
  { old, next }: Succession,
): Promise<Clients | undefined> {
  if (!own || ![old, next].some(({ certificate }) => own.certificate.isSignedBy(certificate))) return undefined;
  const earlier = find(withMaterials(node, earlierCredentials(node)), "credential", own.name) ?? own;
  return { own, old: await clientFrom([own, earlier], old), next: await clientFrom([own], next) };
}

async function examinePort(url: URL, clients: Clients): Promise<{ leaf: Certificate } & Sighting["accepts"]> {
  const dial = (credential: Dial["credential"]): Dial => ({ ...etcdEndpointAt(url), credential });
  const [old, next] = await Promise.all(
    [clients.old, clients.next].map((credential) => credential && memberAccepts(dial(credential))),
  );
  // The handshake comes last, so that a member which was down a moment ago is not taken to refuse a CA.
  const [leaf] = await handshake(dial(old ? clients.old : next ? clients.next : clients.own));
  const again = (seen: boolean | undefined, side: "old" | "next"): Promise<boolean> | boolean | undefined =>
    seen === false ? memberAccepts(dial(clients[side])) : seen;
  return { leaf, old: await again(old, "old"), next: await again(next, "next") };
}

/** Only a member dials the peer ports, which may be closed to other machines. */
export async function examineMembers(
  node: NodeGraph,
  members: readonly Member[],
  succession: Succession,
): Promise<Sighting[]> {
  const peerClient = find(node, "credential", "etcd-peer-client") ?? find(node, "credential", node.roles.etcdPeer);
  const [asClient, asPeer] = await Promise.all(
    [etcdClient(node), peerClient].map((own) => clientsLike(node, own, succession)),
  );
  return await Promise.all(
    members.map(async ({ name, clientUrls, peerUrls }): Promise<Sighting> => {
      const examine = (urls: readonly string[], clients: Clients | undefined): ReturnType<typeof examinePort>[] => {
        const secure = httpsUrls(urls.join());
        if (!clients || secure.length === 0) return [];
        const first = Promise.any(secure.map((url) => examinePort(url, clients)));
        return [first.catch(({ errors }: AggregateError) => Promise.reject(errors[0]))];
      };
      try {
        const ports = await Promise.all([...examine(clientUrls, asClient), ...examine(peerUrls, asPeer)]);
        if (ports.length === 0) throw new KubetrustError("it has no https URL that this machine has a certificate for");
        const accepts = (side: "old" | "next"): boolean | undefined =>
          ports.some((port) => port[side] === undefined) ? undefined : ports.every((port) => port[side]);
        const presents = (side: "old" | "next"): boolean =>
          ports.some(({ leaf }) => leaf.isSignedBy(succession[side].certificate));
        return {
          name,
          accepts: { old: accepts("old"), next: accepts("next") },
          presents: { old: presents("old"), next: presents("next") },
        };
      } catch (error) {
        const accepts = { old: undefined, next: undefined };
        return { name, error: messageOf(error), accepts, presents: { old: false, next: false } };
      }
    }),
  );
}
