// The one advice for replacing a kubelet's serving certificate, which `status`, `doctor` and `renew` all give.
import { type Credential, find, hasMaterial, type TrustGraph } from "../trust/model.ts";
import { hasRole } from "../trust/roles.ts";
import { canSign } from "./issuing.ts";

/** `command` builds a kubetrust command from its words. What else must be done follows it as a shell comment. */
export function servingRenewalFix(
  graph: TrustGraph,
  { name, authority }: Credential,
  command: (...words: string[]) => string = (...words) => ["kubetrust", ...words].join(" "),
): string {
  if (canSign(find(graph, "authority", authority))) return command("renew", name);
  // A control plane without the CA's key signs no requests to the CSR API either.
  return hasMaterial(graph, "apiServer")
    ? `${command("csr", name)} # have your CA sign it, then install it with: kubetrust import`
    : `${command("renew", name)} # it waits until you run the kubectl certificate approve command that it prints`;
}

/** Whether this is a worker's serving certificate from the cluster CA. It counts as external, but nothing renews it. */
export function isUnattendedServing(graph: TrustGraph, credential: Credential): boolean {
  const { name, renewer, procedure, authority, certificate } = credential;
  if (!hasRole(graph, name, "kubeletServing") || renewer !== "external" || procedure) return false;
  return (
    !hasMaterial(graph, "apiServer") && find(graph, "authority", authority)?.certificate.subject === certificate.issuer
  );
}
