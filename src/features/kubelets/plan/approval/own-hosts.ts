// Tells a control-plane node's own names and addresses from those that stand for every API server. kubeadm's
// configuration holds both kinds, and a node lists a virtual address as its own while it holds it.

import type { ApiHosts } from "./api-hosts.ts";
import type { Claimant, NodeClaims } from "./claims.ts";
import { addressOf } from "./hosts.ts";

interface Asker {
  readonly node: Claimant<NodeClaims>;
  readonly api: ApiHosts;
  readonly controlPlaneCount: number;
  nodesWith(term: string): readonly Claimant<NodeClaims>[];
}

/** `host` is the Node's name or an address, and is among the API's shared hosts. */
export function isOwnApiHost(host: string, asker: Asker): boolean {
  const { node, api, controlPlaneCount, nodesWith } = asker;
  if (!node.claims.isControlPlane) return false;
  const isName: boolean = addressOf(host) === undefined;
  const isDialled: boolean = api.dialled.includes(host);
  if (isName && !isDialled) return true;
  // One address that is advertised for several control-plane nodes is a virtual one, whichever of them has it now.
  if (api.advertised.size === 1 && controlPlaneCount > 1) return false;
  const listed: string[] = node.claims.hosts.filter((each: string) => api.advertised.has(each));
  if (isDialled) return isSoleServerAt(isName ? listed[0] : host, asker);
  if (api.advertised.has(host)) return true;
  // This is a further address in certSANs. If nodes dial a load balancer's name, it may be what that name resolves to.
  const isKnown = (each: string): boolean =>
    addressOf(each) !== undefined || nodesWith(each).some(({ claims }) => claims.isControlPlane);
  return listed.length > 0 && api.dialled.every(isKnown);
}

/** Whether an API server advertises this address, and every other API server is that of another control-plane Node. */
function isSoleServerAt(address: string | undefined, { node, api, nodesWith }: Asker): boolean {
  if (address === undefined || !api.advertised.has(address)) return false;
  const isAnother = ({ metadata, claims }: Claimant<NodeClaims>): boolean =>
    claims.isControlPlane && metadata.name !== node.metadata.name;
  return [...api.advertised].every((each: string) => each === address || nodesWith(each).some(isAnother));
}
