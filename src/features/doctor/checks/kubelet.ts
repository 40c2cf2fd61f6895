// Checks a kubelet's identity, and compares a worker's files with each other, since no link on a worker covers them.

import { allOf, type Bundle, type Credential, find } from "../../../core/trust/model.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { timeFault, verifyChain } from "../../../core/x509/verify.ts";
import {
  isStandalone,
  kubeletCredential,
  kubeletSubject,
  ownNodeName,
} from "../../../system/layouts/kubelet-identity.ts";
import type { Diagnosis, Examination } from "../examination.ts";
import { command, extendFix, isOurs, kubeletFix, servingPairFix, syncFix } from "../fixes.ts";

export function checkKubelet(exam: Examination): Diagnosis[] {
  const { node } = exam;
  if (!isOurs(exam) || node.isDetached || !node.kubelet.configPath) return [];
  const credential = kubeletCredential(node);
  return [
    ...lostFiles(exam),
    ...(credential ? checkIdentity(exam, credential) : []),
    ...(credential && !node.apiServer ? checkWorker(exam, credential) : []),
  ];
}

function lostFiles(exam: Examination): Diagnosis[] {
  const { files, kubelet } = exam.node;
  const lost = (subject: string, effect: string, fix: string): Diagnosis[] =>
    files.exists(subject)
      ? []
      : [{ code: "missing", severity: "error", subject, message: `${subject} does not exist, ${effect}`, fix }];
  if (files.exists(kubelet.bootstrapKubeconfig) || isStandalone(exam.node)) return [];
  return [
    ...lost(kubelet.kubeconfig, "and the kubelet has no bootstrap kubeconfig to get another with", kubeletFix(exam)),
    ...(kubelet.rotatesServing
      ? lost(
          kubelet.servingCertificate,
          "so kubectl logs and exec fail for this node",
          "approve the kubelet's request: kubectl get csr",
        )
      : files.exists(kubelet.servingKey)
        ? lost(
            kubelet.servingCertificate,
            "and the kubelet does not start unless both the certificate and its key exist",
            servingPairFix(exam),
          )
        : []),
  ];
}

/** The Node authorizer grants a kubelet its rights by its group, and only for the node in its user name. */
function checkIdentity(exam: Examination, { certificate, location }: Credential): Diagnosis[] {
  const { commonName, organizations } = detailsOf(certificate);
  const own = ownNodeName(exam.node);
  const wanted = kubeletSubject(own?.name ?? "");
  const isNode =
    commonName.startsWith(kubeletSubject("").commonName) &&
    wanted.organizations.every((group) => organizations.includes(group));
  if (organizations.includes("system:masters") || (isNode && (!own || commonName === wanted.commonName))) return [];
  const lead = `the kubelet's certificate is issued to "${certificate.subject}"`;
  const isCertain = !isNode || own?.isCertain;
  const renamed = `if this machine was renamed, give the kubelet --hostname-override with its earlier name; otherwise run: `;
  return [
    {
      code: "wrong-subject",
      severity: isCertain ? "error" : "warning",
      subject: location.path,
      message: !isNode
        ? `${lead}, which is not a node's identity, so the API server refuses its requests`
        : isCertain
          ? `${lead}, which is another node: this one is ${own?.name}`
          : `${lead}, and this machine's hostname is ${own?.name}. Unless a unit file overrides that, the API server refuses the kubelet from its next start`,
      fix: `${isCertain ? "" : renamed}${kubeletFix(exam)}`,
    },
  ];
}

/** The client CA file, the kubeconfig's CA and the client certificate all come from one CA. Two can outvote the third. */
function checkWorker(exam: Examination, credential: Credential): Diagnosis[] {
  const { node, now } = exam;
  const { certificate, chain, location } = credential;
  const clientCa = allOf(node, "bundle").find((each) => each.location.path === node.kubelet.clientCaFile);
  const serverCa = find(
    node,
    "bundle",
    node.clients.find(({ name }) => hasRole(node, name, "kubeletKubeconfig"))?.bundle,
  );
  const signs = (bundle: Bundle | undefined): boolean | undefined =>
    bundle &&
    !verifyChain(certificate, { intermediates: chain, roots: bundle.certificates, usage: "client", now }).faults.some(
      ({ code }) => code === "unknown-authority",
    );
  const found: Diagnosis[] = [];
  const add = (code: string, severity: Diagnosis["severity"], subject: string, message: string, fix: string): number =>
    found.push({ code, severity, subject, message, fix });

  if (!detailsOf(certificate).usages.includes("client")) {
    const message = `"${certificate.subject}" does not allow client authentication`;
    add("wrong-usage", "error", location.path, message, kubeletFix(exam));
  }
  if (clientCa && signs(clientCa) === false && signs(serverCa)) {
    const message = `the kubelet checks the API server's requests against ${clientCa.location.path}, which lacks the CA of its own certificate and kubeconfig`;
    add(
      "unknown-authority",
      "error",
      clientCa.location.path,
      message,
      command(exam, "repair", "ca", node.roles.clientCa ?? ""),
    );
  }
  // A cluster may sign kubelets' certificates with a CA of their own, so only the API server's answer is certain.
  if (signs(clientCa) === false && signs(serverCa) === false && !exam.isLive) {
    const message = `the kubelet's certificate is from "${certificate.issuer}", a CA that this node does not know; --live checks whether the API server accepts it`;
    add("unknown-authority", "warning", location.path, message, kubeletFix(exam));
  }
  for (const bundle of new Set([clientCa, serverCa])) {
    const faults = bundle?.certificates.map((ca) => timeFault(ca, now)) ?? [];
    const [fault] = faults;
    const isLinked = node.links.some((link) => link.bundle === bundle?.name);
    if (!bundle || !fault || !faults.every(Boolean) || isLinked) continue;
    const sync = exam.wanted.some((ca) => !timeFault(ca, now)) ? syncFix(exam, bundle.name) : undefined;
    add(fault.code, "error", bundle.location.path, fault.message, sync ?? extendFix(exam, undefined, bundle.location));
  }
  return found;
}
