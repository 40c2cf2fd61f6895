// What a kubelet's certificates say about its node.
import { KubetrustError } from "../../core/base/errors.ts";
import { type Credential, find } from "../../core/trust/model.ts";
import { detailsOf } from "../../core/x509/details.ts";
import { type Identity, leafIdentity } from "../../core/x509/identity.ts";
import { canonicalIp, parseSan, type San } from "../../core/x509/names.ts";
import type { NodeGraph } from "./discover.ts";
import { flagOf } from "./static-pod.ts";

const USER_PREFIX = "system:node:";

/** The client credential that the kubelet uses: the one that it rotates, or else the one in kubelet.conf. */
export function kubeletCredential(node: NodeGraph): Credential | undefined {
  return find(node, "credential", "kubelet-client") ?? find(node, "credential", "kubelet.conf");
}

/** The name of the Node object, which need not be the hostname. */
export function nodeNameOf(node: NodeGraph): string {
  const certificate = kubeletCredential(node)?.certificate;
  const user = certificate ? detailsOf(certificate).commonName : "";
  if (user.startsWith(USER_PREFIX)) return user.slice(USER_PREFIX.length);
  throw new KubetrustError(`the kubelet has no client certificate for ${USER_PREFIX}NAME to tell this node's name`);
}

/** The node's addresses, as far as its files tell. */
export function addressesOf({ kubelet, pods }: NodeGraph): San[] {
  return [...kubelet.nodeIps, kubelet.address, flagOf(pods.get("kube-apiserver"), "advertise-address")]
    .flatMap((text) => canonicalIp(text ?? "") ?? [])
    .filter((value) => value !== "0.0.0.0" && value !== "::")
    .map((value) => ({ type: "ip", value }));
}

/** What a kubelet itself asks for, and all that the `kubelet-serving` signer accepts. */
export function servingIdentity(nodeName: string, sans: readonly San[]): Identity {
  return leafIdentity({
    commonName: USER_PREFIX + nodeName,
    organizations: ["system:nodes"],
    sans: [parseSan(nodeName), ...sans],
    usages: ["server"],
  });
}
