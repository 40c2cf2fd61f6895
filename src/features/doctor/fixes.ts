// Builds the commands that findings print. Text from files enters them only through `shellQuote`, and never appears in
// a shell comment.

import { shellQuote } from "../../core/base/text.ts";
import { canSign } from "../../core/issuance/issuing.ts";
import { authorityExpiry } from "../../core/issuance/lifetime.ts";
import { addNameAdvice, adviceFor, distributionByIssuer, RENEW_ADVICE } from "../../core/trust/distribution.ts";
import { type Authority, allOf, type Credential, find, type Link, type Location } from "../../core/trust/model.ts";
import { hasRole } from "../../core/trust/roles.ts";
import { isRemote } from "../../system/layouts/cluster-trust.ts";
import { flagOf } from "../../system/layouts/static-pod.ts";
import type { Examination } from "./examination.ts";

/** A kubetrust command for the node that is being examined. */
export function command({ node }: Pick<Examination, "node">, ...words: readonly string[]): string {
  const { files, options, certDir } = node;
  const where = [
    ...(files.root === "/" ? [] : ["--root", files.root]),
    ...(options.certDir === undefined ? [] : ["--cert-dir", certDir]),
  ];
  return ["kubetrust", ...words, ...where].map(shellQuote).join(" ");
}

/** Quotes a node path as a shell argument for a program other than kubetrust. */
export function shellPath({ node }: Examination, path: string): string {
  return shellQuote(node.files.root === "/" ? path : node.files.hostPath(path));
}

/** The command that gives the cluster's CAs to the kubeconfig that reads `bundle`, or undefined if none reads it. */
export function syncFix(exam: Examination, bundle: string, ...flags: readonly string[]): string | undefined {
  const client = exam.node.clients.find((each) => each.bundle === bundle);
  const target = client && exam.lone ? [client.path, `--entry=${client.cluster.name}`] : [];
  return client && command(exam, "kubeconfig", "sync", ...target, ...exam.trustFlags, ...flags);
}

/** Whether kubetrust can sign this credential's successor on this node. */
export function isRenewable(exam: Examination, { renewer, authority }: Credential): boolean {
  const hasKey = canSign(find(exam.node, "authority", authority));
  return exam.distribution === "kubeadm" && hasKey && (renewer === "kubetrust" || renewer === "kubelet");
}

/** Whether a server's certificate is from a CA that is neither this cluster's nor named like a distribution's. */
function isOutside({ trust }: Examination, { certificate }: Credential): boolean {
  return !trust.clusterCa.some((ca) => certificate.isSignedBy(ca)) && !distributionByIssuer(certificate.issuer);
}

/** How a credential gets its next certificate. */
export function renewFix(exam: Examination, credential: Credential): string {
  const { name, renewer, location, keyLocation, certificate } = credential;
  const advice = adviceFor(RENEW_ADVICE, exam.distribution).join("; ");
  if (isRenewable(exam, credential)) {
    const authority = find(exam.node, "authority", credential.authority);
    // An expired CA can't sign. Extending it also renews the certificates that have expired.
    const isStuck = authority && authorityExpiry(authority) < exam.now && certificate.notAfter < exam.now;
    return isStuck ? extendFix(exam, authority, authority.location) : command(exam, "renew", name);
  }
  if (isRemote(credential) || name.startsWith("sni:")) {
    return isOutside(exam, credential)
      ? `have "${certificate.issuer}" issue a new certificate, and put it in place of ${location.path}`
      : advice;
  }
  if (exam.lone) return newKubeconfigFix(exam);
  if (exam.distribution !== "kubeadm") return advice;
  if (renewer === "nobody") {
    const pair = [location, keyLocation].map(({ path }) => shellPath(exam, path)).join(" ");
    return `rm ${pair} && systemctl restart kubelet # it makes a new pair when it starts`;
  }
  if (renewer === "kubelet" && hasRole(exam.node, name, "kubeletServing"))
    return "approve the kubelet's request: kubectl get csr";
  if (renewer === "kubelet") {
    const renew = command(exam, "renew", "kubelet");
    return `${renew} # once it has expired, add --token with one from a control-plane node's kubeadm token create`;
  }
  if (hasRole(exam.node, name, "kubeletServing") && !exam.node.apiServer) return command(exam, "renew", name);
  return requestFix(exam, name);
}

function requestFix(exam: Examination, ...words: readonly string[]): string {
  return `${command(exam, "csr", ...words)} # have your CA sign it, then install it with: kubetrust import`;
}

export function newKubeconfigFix({ distribution }: Examination): string {
  return distribution === "kubeadm"
    ? "get a new kubeconfig: on a control-plane node, run kubetrust kubeconfig create admin, user or bootstrap"
    : "get a new kubeconfig from the cluster's administrator";
}

/** How to replace a certificate with a wrong usage or chain. A renewal would copy the flaw. */
export function reissueFix(exam: Examination, credential: Credential): string {
  const isOurs = exam.distribution === "kubeadm" && !exam.lone && !isRemote(credential);
  return isOurs && canSign(find(exam.node, "authority", credential.authority))
    ? command(exam, "repair", "certificate", credential.name)
    : renewFix(exam, credential);
}

export function addNameFix(exam: Examination, credential: Credential, { name = "", presenter }: Link): string {
  if (isRenewable(exam, credential)) return command(exam, "renew", credential.name, `--add-san=${name}`);
  if (exam.distribution === "kubeadm" && exam.node.layout.names.certificates.includes(credential.name))
    return requestFix(exam, credential.name, `--add-san=${name}`);
  const isOwnServer = presenter === "kube-apiserver" && !isOutside(exam, credential);
  return isOwnServer && (isRemote(credential) || exam.distribution !== "kubeadm")
    ? adviceFor(addNameAdvice(shellQuote(name)), exam.distribution).join("; ")
    : `have "${credential.certificate.issuer}" issue it again with ${name} among its names, or dial one that it has`;
}

/** The command that recreates one of kubeadm's own files, for the node that the manifests describe. */
export function initFix(exam: Examination, lost: string): string | undefined {
  const { pods, clients } = exam.node;
  const pod = pods.get("kube-apiserver");
  const shared = clients.find(({ name }) => hasRole(exam.node, name, "admin", "kubeletKubeconfig"))?.cluster.server;
  const flags = {
    "advertise-address": flagOf(pod, "advertise-address"),
    "node-name": flagOf(pods.get("etcd"), "name"),
    "bind-port": flagOf(pod, "secure-port"),
    "service-cidr": flagOf(pod, "service-cluster-ip-range"),
    "control-plane-endpoint": URL.parse(shared ?? "")?.host,
    "kubernetes-version": pod?.version?.join("."),
  };
  if (!flags["advertise-address"]) return undefined;
  const words = Object.entries(flags).flatMap(([flag, value]) => (value ? [`--${flag}=${value}`] : []));
  const init = command(exam, "init", ...words);
  return hasRole(exam.node, lost, "apiServer") ? `${init} # add any extra SANs that it had with --san` : init;
}

export function extendFix(exam: Examination, authority: Authority | undefined, where: Location): string {
  if (!authority || !canSign(authority) || exam.distribution !== "kubeadm")
    return `get that CA's next certificate from its owner, and put it in ${where.path}`;
  // kubeadm's CAs expire together, and the API server does not recover until all of them are extended.
  const names = allOf(exam.node, "authority")
    .filter(
      (each) =>
        each.name === authority.name ||
        (canSign(each) && each.certificate.isSelfSigned && each.certificate.notAfter < exam.now),
    )
    .map(({ name }) => name);
  return command(exam, "rotate-ca", ...names, "--extend");
}
