// Finds trust bundles that lack a CA, or that trust too much.
import { formatTime, YEAR } from "../../../core/base/duration.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { strippedChain } from "../../../core/issuance/repair.ts";
import { linkFaults } from "../../../core/trust/links.ts";
import { find } from "../../../core/trust/model.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { coversHost } from "../../../core/x509/names.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import { servingCredential } from "../../../system/layouts/api-server.ts";
import { clientTrustOf, outsideAuthorities } from "../../../system/layouts/client-trust.ts";
import { type Diagnosis, type Examination, HOST_STORE } from "../examination.ts";
import { command, extendFix, firstCaFix, isRenewable, renewFix, shellPath, syncFix } from "../fixes.ts";

/** Finds kubeconfigs that work with today's server name, but would fail with another name or after the next change. */
export function checkDrift(exam: Examination): Diagnosis[] {
  const { node, now, wanted, lone, trustFlags } = exam;
  if (lone && trustFlags.length === 0) return [];
  return node.clients.flatMap(({ path, bundle: name, credential }): Diagnosis[] => {
    const bundle = find(node, "bundle", name);
    if (!bundle) return [];
    // If the server refuses this client, the CA that the client lacks may be one that does not belong on the node.
    const faults = node.links
      .filter((link) => link.bundle === name || link.credential === credential)
      .flatMap((link) => linkFaults(node, link, now));
    const lacking = wanted.filter(
      (ca) => ca.notAfter > now && !bundle.certificates.some((each) => each.keyId === ca.keyId),
    );
    if (lacking.length === 0 || faults.some(({ code }) => code === "unknown-authority")) return [];
    const names = lacking.map(({ subject }) => `"${subject}"`).join(", ");
    const message = `${path} lacks ${names}, which the API server's clients should all trust`;
    return [
      { code: "bundle-drift", severity: "warning", subject: path, message, fix: syncFix(exam, bundle.name) ?? "" },
    ];
  });
}

export function checkClientTrust(exam: Examination): Diagnosis[] {
  return clientTrustOf(exam.node).flatMap(({ bundle, verifiers }) =>
    outsideAuthorities(exam.node, bundle, exam.trust).map(({ certificate, servesNamed }): Diagnosis => {
      const { path } = bundle.location;
      const role = servesNamed ? "the CA of a named serving certificate" : "the issuer of the cluster's CA";
      return {
        code: "outside-ca-in-client-trust",
        severity: servesNamed ? "error" : "warning",
        subject: path,
        message: `${path} holds "${certificate.subject}", ${role}: a certificate from it can authenticate as any user to ${verifiers.join(" and ")}`,
        fix: command(exam, "repair", "client-trust", path, ...exam.trustFlags),
      };
    }),
  );
}

export function checkCrossSigned(exam: Examination): Diagnosis[] {
  const serving = find(exam.node, "credential", exam.node.apiServer?.serving);
  const crossSigned = find(exam.node, "authority", serving?.authority)?.crossSigned ?? [];
  const [sent] = (serving?.chain ?? []).filter((each) => crossSigned.some((crossed) => crossed.equals(each)));
  if (!serving) return [];
  if (!sent) {
    if (!strippedChain(exam.node, serving, exam.now)) return [];
    const message = `the API server no longer sends its CA cross-signed by "${crossSigned[0]?.issuer}", which kubeadm's renewal and upgrade remove. Pods and other clients that know only that earlier CA fail at their next connection`;
    const fix = command(exam, "renew", serving.name, "--if-due");
    return [{ code: "cross-signed-missing", severity: "warning", subject: serving.location.path, message, fix }];
  }
  return [
    {
      code: "cross-signed-chain",
      severity: "warning",
      subject: serving.location.path,
      message: `the API server sends its CA cross-signed by "${sent.issuer}", for clients that know only that earlier CA. Such clients show no error today, but they still trust the earlier key, and will fail at ${formatTime(sent.notAfter)}`,
      fix: `${command(exam, "rotate-ca", "--drop-cross-signed", "--yes")} # once the rotation is done, and pods and kubeconfigs have the new CA`,
    },
  ];
}

export function checkInsecure(exam: Examination): Diagnosis[] {
  return exam.node.clients
    .filter(({ cluster }) => cluster.insecureSkipTlsVerify)
    .map((client) => {
      const { path, cluster, bundle } = client;
      const edit = `kubectl --kubeconfig ${shellPath(exam, path)} config set-cluster --insecure-skip-tls-verify=false -- ${shellQuote(cluster.name)}`;
      const sync = firstCaFix(exam, client);
      return {
        code: "insecure-skip-verify",
        severity: bundle ? "error" : "warning",
        subject: path,
        message: bundle
          ? `${path} has both a CA and insecure-skip-tls-verify, which Kubernetes clients refuse`
          : `${path} has insecure-skip-tls-verify, so it gives its credential to any server that answers`,
        fix: bundle ? edit : `${edit} && ${sync}${exam.wanted.length > 0 ? "" : " --cluster-ca CA_FILE"}`,
      };
    });
}

/** Without CA data, a client uses the host's trust store. With `--live`, its handshake makes that a link. */
export function checkHostStoreClients(exam: Examination): Diagnosis[] {
  const { node, now } = exam;
  const { apiServer } = node;
  if (!apiServer || exam.isLive) return [];
  return node.clients.flatMap((client): Diagnosis[] => {
    const { path, cluster, bundle, consumer: verifier = client.name } = client;
    const name = cluster.tlsServerName ?? URL.parse(cluster.server)?.hostname ?? "";
    const served = find(node, "credential", servingCredential(apiServer, name));
    // A name that this API server's certificate lacks may belong to a proxy, with a public certificate.
    if (bundle || cluster.insecureSkipTlsVerify || !served || !coversHost(served.certificate.sans, name)) return [];
    const roots = exam.hostStore().flatMap(({ certificates }) => certificates);
    const { faults } = verifyChain(served.certificate, { intermediates: served.chain, roots, usage: "server", now });
    if (!faults.some(({ code }) => code === "unknown-authority")) return [];
    return [
      {
        code: "unknown-authority",
        severity: "error",
        subject: path,
        message: `${path} has no CA, and the host's trust store lacks "${served.certificate.issuer}"`,
        fix: firstCaFix(exam, client),
        links: [
          { presenter: "kube-apiserver", credential: served.name, verifier, bundle: HOST_STORE, usage: "server", name },
        ],
      },
    ];
  });
}

/** Python 3.13 turned on OpenSSL's strict checks, which refuse a chain that Go accepts without key identifiers. */
export function checkKeyIdentifiers(exam: Examination): Diagnosis[] {
  const serving = find(exam.node, "credential", exam.node.apiServer?.serving);
  const authority = find(exam.node, "authority", serving?.authority);
  if (!serving || !authority || !serving.certificate.isSignedBy(authority.certificate)) return [];
  const hasCaId = detailsOf(authority.certificate).subjectKeyId !== undefined;
  if (hasCaId && detailsOf(serving.certificate).authorityKeyId) return [];
  const subject = (hasCaId ? serving : authority).location.path;
  const renew = renewFix(exam, serving);
  // An extension is refused unless it ends later.
  const years = Math.floor((authority.certificate.notAfter.getTime() - exam.now.getTime()) / YEAR) + 1;
  const extend = extendFix(exam, authority, authority.location, ...(years > 10 ? [`--validity=${years}y`] : []));
  return [
    {
      code: "missing-key-identifier",
      severity: "warning",
      subject,
      message: `${subject} has no ${hasCaId ? "authority" : "subject"} key identifier, so Python 3.13 and other strict clients refuse the API server`,
      fix: hasCaId ? renew : isRenewable(exam, serving) ? `${extend} && ${renew}` : extend,
    },
  ];
}
