// Nodes and their requests for serving certificates, made under each kubelet's own name and rights.
import { leafIdentity } from "../../src/core/x509/identity.ts";
import { createCsr } from "../../src/core/x509/issue.ts";
import { canonicalIp } from "../../src/core/x509/names.ts";
import { ApiClient, type Connection } from "../../src/system/kube/client.ts";
import { newKey } from "../harness/pki.ts";

export const asKubelet = (admin: Connection, name: string) =>
  new ApiClient({
    ...admin,
    headers: { "Impersonate-User": `system:node:${name}`, "Impersonate-Group": "system:nodes" },
  });

export const listing = (...addresses: string[]) => ({
  addresses: addresses.map((address) => ({ type: "InternalIP", address })),
});

/** Each host is written as it is given. One that is an address is an IP SAN, unless it begins with `DNS:`. */
export function servingRequest(name: string, node: string, hosts: string[], spec = {}) {
  const sans = hosts.map((host) => ({ type: canonicalIp(host) ? "ip" : "dns", value: host.replace(/^DNS:/, "") }));
  const subject = { commonName: `system:node:${node}`, organizations: ["system:nodes"] };
  const request = btoa(createCsr(leafIdentity({ ...subject, sans, usages: ["server"] }), newKey()));
  const usages = ["digital signature", "server auth"];
  return { metadata: { name }, spec: { request, signerName: "kubernetes.io/kubelet-serving", usages, ...spec } };
}
