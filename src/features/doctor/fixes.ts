// Builds the commands that findings print. Text from files enters them only through `shellQuote`, and never appears in
// a shell comment.

import { shellQuote } from "../../core/base/text.ts";
import { defectOf } from "../../core/issuance/due.ts";
import { canSign } from "../../core/issuance/issuing.ts";
import { servingRenewalFix } from "../../core/issuance/kubelet-serving.ts";
import { authorityExpiry } from "../../core/issuance/lifetime.ts";
import { usableKey } from "../../core/issuance/reissue.ts";
import { addNameAdvice, adviceFor, distributionByNames, RENEW_ADVICE } from "../../core/trust/distribution.ts";
import { type Authority, allOf, type Credential, find, type Link, type Location } from "../../core/trust/model.ts";
import { hasRole } from "../../core/trust/roles.ts";
import { formatPublicKey, keyId } from "../../core/x509/key.ts";
import type { Client } from "../../system/layouts/clients.ts";
import { isRemote } from "../../system/layouts/cluster-trust.ts";
import { kubeletCredential, ownNodeName } from "../../system/layouts/kubelet-identity.ts";
import { flagOf } from "../../system/layouts/static-pod.ts";
import { STAGE_RULES, trustsBoth } from "../rotation/plan/model.ts";
import { type Examination, knownRotation } from "./examination.ts";
import { lackingNames, rightfulMember } from "./repair/certificate.ts";
import { signingKeysOf } from "./repair/key.ts";
import { knownServer } from "./repair/kubelet.ts";

/** The commands of fixes that take `--ca-key`. */
const SIGNING_COMMANDS = /^(renew|init|doctor|rotate-ca|repair(?! cluster-info))\b/;

/** A kubetrust command for the node that is being examined. */
export function command({ node }: Pick<Examination, "node">, ...words: readonly string[]): string {
  const { files, options, certDir } = node;
  const where = [
    ...(files.root === "/" ? [] : ["--root", files.root]),
    ...(options.certDir === undefined ? [] : ["--cert-dir", certDir]),
    ...Object.entries(SIGNING_COMMANDS.test(words.join(" ")) ? (options.caKeys ?? {}) : {}).flatMap((entry) => [
      "--ca-key",
      entry.join("="),
    ]),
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

/** Like `syncFix`, for a kubeconfig that has no CA data. It gets some only if its entry is named. */
export function firstCaFix(exam: Examination, { path, cluster }: Client, ...flags: readonly string[]): string {
  return command(exam, "kubeconfig", "sync", path, `--entry=${cluster.name}`, ...exam.trustFlags, ...flags);
}

/** Whether every file that is examined is kubetrust's to change, as on a node of kubeadm's. */
export function isOurs({ node, lone, distribution }: Examination): boolean {
  return !lone && !node.custody && distribution === "kubeadm";
}

/** Whether kubetrust can sign this credential's successor on this node. */
export function isRenewable(exam: Examination, { renewer, authority, procedure }: Credential): boolean {
  const hasKey = canSign(find(exam.node, "authority", authority));
  const mayRenew = exam.distribution === (exam.node.custody?.distribution ?? "kubeadm") && !procedure;
  return mayRenew && hasKey && (renewer === "kubetrust" || renewer === "kubelet");
}

/** Whether a server's certificate is from a CA that is neither this cluster's nor named like a distribution's. */
function isOutside({ trust }: Examination, { certificate }: Credential): boolean {
  return !trust.clusterCa.some((ca) => certificate.isSignedBy(ca)) && !distributionByNames(certificate);
}

/** How a credential gets its next certificate. */
export function renewFix(exam: Examination, credential: Credential): string {
  const { name, renewer, location, certificate } = credential;
  if (credential.procedure) return credential.procedure;
  const advice = adviceFor(RENEW_ADVICE, exam.distribution).join("; ");
  if (isRenewable(exam, credential)) {
    const authority = find(exam.node, "authority", credential.authority);
    // An expired CA can't sign. Extending it also renews the certificates that have expired.
    const isStuck = authority && authorityExpiry(authority) < exam.now && certificate.notAfter < exam.now;
    return isStuck ? extendFix(exam, authority, authority.location) : command(exam, "renew", name);
  }
  if (isRemote(credential) || name.startsWith("sni:")) {
    return isOutside(exam, credential)
      ? `have "${certificate.issuer}" issue a new certificate, and save it as ${location.path}`
      : advice;
  }
  if (exam.lone) return newKubeconfigFix(exam);
  if (exam.node.custody) return `have "${certificate.issuer}" issue a new certificate, and save it as ${location.path}`;
  if (!isOurs(exam)) return advice;
  // Without its key the kubelet does not start, and that repair must not wait for an approval.
  if (renewer === "nobody") return usableKey(credential) ? servingFix(exam, credential) : servingPairFix(exam);
  if (renewer === "kubelet" && hasRole(exam.node, name, "kubeletServing"))
    return "approve the kubelet's request: kubectl get csr";
  if (renewer === "kubelet") {
    if (defectOf(credential, undefined, exam.now))
      return `${command(exam, "renew", "kubelet", "--token", "TOKEN")} ${TOKEN_HINT}${credential.certificate.notAfter < exam.now ? RECOVERY_HINT : ""}`;
    return command(exam, "renew", "kubelet");
  }
  if (hasRole(exam.node, name, "kubeletServing") && !exam.node.apiServer) return servingFix(exam, credential);
  return requestFix(exam, name);
}

function servingFix(exam: Examination, credential: Credential): string {
  return servingRenewalFix(exam.node, credential, (...words) => command(exam, ...words));
}

const TOKEN_HINT = "# get one on a control-plane node: kubeadm token create --ttl 10m";
const RECOVERY_HINT = "; agents that had --worker-recovery before the expiry need none";

/** How the kubelet gets a client certificate for this node's own name, and a kubeconfig, when a renewal can't help. */
export function kubeletFix(exam: Examination): string {
  const { node } = exam;
  const own = ownNodeName(node);
  const current = kubeletCredential(node);
  // Only the kubeconfig is lost, so no request is made.
  const isKept =
    current &&
    !defectOf(current, undefined, exam.now) &&
    !node.clients.some(({ name }) => hasRole(node, name, "kubeletKubeconfig"));
  const needsToken = !isKept && !canSign(find(node, "authority", node.roles.clientCa));
  const words = [
    `--node-name=${own?.name ?? "NODE_NAME"}`,
    ...(knownServer(node) ? [] : ["--server", "API_SERVER_URL"]),
    ...(needsToken ? ["--token", "TOKEN"] : []),
  ];
  return `${command(exam, "repair", "kubelet", ...words)}${needsToken ? ` ${TOKEN_HINT}` : ""}`;
}

/** The kubelet gets a new serving pair if it has neither file. The old files are kept under another name. */
export function servingPairFix(exam: Examination): string {
  const { files, kubelet } = exam.node;
  const { servingCertificate, servingKey, rotatesServing } = kubelet;
  const moves = [...new Set([servingCertificate, servingKey])]
    .filter((path) => files.exists(path))
    .map((path) => `mv --backup=numbered ${shellPath(exam, path)} ${shellPath(exam, `${path}.old`)}`);
  const next = rotatesServing ? "then approve its request: kubectl get csr" : "it makes a new pair when it starts";
  // Under --root, systemctl would restart this machine's kubelet, which is another one.
  return files.root === "/"
    ? `${moves.map((move) => `${move} && `).join("")}systemctl restart kubelet # ${next}`
    : `${moves.join(" && ")} # then restart that node's kubelet; ${next}`.trim();
}

/** The fix for a lost signing key, or undefined if `path` is not the file of one. */
export function keyFix(exam: Examination, path: string): string | undefined {
  const key = signingKeysOf(exam.node).find((each) => each.path === path);
  const copy = "# that key's file, from another control-plane node or a backup";
  return key && `${command(exam, "repair", "key", key.name, "--from", "KEY_FILE")} ${copy}`;
}

/** Makes the API server accept the tokens that a key signs and, during a rotation, those of its other key. */
export function publicKeyFix(exam: Examination, keyPath: string, publicPath: string): string {
  const [from, to] = [keyPath, publicPath].map((path) => shellPath(exam, path));
  const state = knownRotation(exam);
  const other = state && trustsBoth(state.stage) ? state.rotation.tokens?.[STAGE_RULES[state.stage].other] : undefined;
  const held = allOf(exam.node, "token-keys").find(({ location }) => location.path === publicPath)?.keys ?? [];
  const isLost = other && !held.some((key) => keyId(key) === keyId(other));
  const addOther = isLost ? `echo ${btoa(formatPublicKey(other))} | base64 -d >>${to} && ` : "";
  return `openssl pkey -pubout -in ${from} >>${to} && ${addOther}${command(exam, "restart", "kube-apiserver")}`;
}

/** How a certificate gets the subject that its job needs. */
export function subjectFix(exam: Examination, { name, certificate, procedure }: Credential): string {
  if (procedure) return procedure;
  return canSign(find(exam.node, "authority", exam.node.layout.expectedAuthority(name)))
    ? command(exam, "repair", "certificate", name, "--reset-subject")
    : `have "${certificate.issuer}" issue ${name} again with that subject, then install it with: kubetrust import`;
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
  const mayReissue = isOurs(exam) ? !isRemote(credential) : isRenewable(exam, credential);
  return mayReissue && canSign(find(exam.node, "authority", credential.authority))
    ? command(exam, "repair", "certificate", credential.name)
    : renewFix(exam, credential);
}

export function addNameFix(exam: Examination, credential: Credential, { name = "", presenter }: Link): string {
  const additions = [...new Set([...lackingNames(exam.node, credential), name])].map((each) => `--add-san=${each}`);
  if (credential.renewer === "nobody") return command(exam, "renew", credential.name);
  // Adding this node's names to another member's certificate would give a certificate for both.
  if (isRenewable(exam, credential) && rightfulMember(exam.node, credential)) return subjectFix(exam, credential);
  if (isRenewable(exam, credential)) return command(exam, "renew", credential.name, ...additions);
  const procedures = exam.lone ? undefined : exam.node.custody?.procedures;
  if (procedures && credential.procedure)
    return presenter === "kube-apiserver" ? procedures.addName(shellQuote(name)) : credential.procedure;
  if (isOurs(exam) && exam.node.layout.names.certificates.includes(credential.name))
    return requestFix(exam, credential.name, ...additions);
  const isOwnServer = presenter === "kube-apiserver" && !isOutside(exam, credential);
  return isOwnServer && (isRemote(credential) || exam.distribution !== "kubeadm")
    ? adviceFor(addNameAdvice(shellQuote(name)), exam.distribution).join("; ")
    : `have "${credential.certificate.issuer}" issue it again with ${name} among its names, or connect to a name that it has`;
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
  const isExternalEtcds =
    !pods.has("etcd") && hasRole(exam.node, exam.node.layout.expectedAuthority(lost), "etcdServerCa");
  if (!flags["advertise-address"] || isExternalEtcds) return undefined;
  const words = Object.entries(flags).flatMap(([flag, value]) => (value ? [`--${flag}=${value}`] : []));
  const init = command(exam, "init", ...words);
  return hasRole(exam.node, lost, "apiServer") ? `${init} # add any extra SANs that it had with --san` : init;
}

export function extendFix(
  exam: Examination,
  authority: Authority | undefined,
  where: Location,
  ...flags: readonly string[]
): string {
  if (authority && exam.node.custody) return exam.node.custody.procedures.replaceCa;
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
  return command(exam, "rotate-ca", ...names, "--extend", ...flags);
}
