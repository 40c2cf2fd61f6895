// Implements `kubeconfig create`. Every kind of kubeconfig gets the same CAs, and its own kind of credential.

import type { KeyObject } from "node:crypto";
import { formatTime, later } from "../../core/base/duration.ts";
import { InputError } from "../../core/base/errors.ts";
import { type Installed, installedCa, installedLeaf } from "../../core/issuance/installed.ts";
import { canSign, type Issuer, issue } from "../../core/issuance/issuing.ts";
import { authorityExpiry } from "../../core/issuance/lifetime.ts";
import { usableKey } from "../../core/issuance/reissue.ts";
import { parseServer } from "../../core/kubeconfig/read.ts";
import { formatKubeconfig } from "../../core/kubeconfig/write.ts";
import { issuersOf } from "../../core/trust/bundle.ts";
import { find } from "../../core/trust/model.ts";
import type { Notice } from "../../core/trust/plan.ts";
import { hasRole } from "../../core/trust/roles.ts";
import { requireCovered, type ServerTrustInputs, serverTrust } from "../../core/trust/server-trust.ts";
import { type Certificate, type Certificates, formatCertificates } from "../../core/x509/certificate.ts";
import type { SigningRequest } from "../../core/x509/csr.ts";
import { detailsOf } from "../../core/x509/details.ts";
import { leafIdentity } from "../../core/x509/identity.ts";
import { formatPrivateKey, generateKey, type KeyType, successorType } from "../../core/x509/key.ts";
import { timeFault, verifyChain } from "../../core/x509/verify.ts";
import { servingCredential } from "../../system/layouts/api-server.ts";
import { clusterTrust, isForeign } from "../../system/layouts/cluster-trust.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";

/** Certificates with the key of one of them. */
export interface Pair {
  readonly source: string;
  readonly certificates: Certificates;
  readonly key: KeyObject;
}

export interface Signing {
  /** The default is the administrator. */
  readonly user?: { readonly commonName: string; readonly organizations: readonly string[] } | undefined;
  readonly validity: number;
  readonly keyType?: KeyType | undefined;
  /** The default is the node's client CA. */
  readonly signer?: Pair | undefined;
  /** The person's own request. Only its public key is used, and `keyPath` is where they keep the private one. */
  readonly csr?: (SigningRequest & { readonly source: string; readonly keyPath: string }) | undefined;
}

export interface CreateRequest {
  /** The default is the server in the node's own kubeconfigs. */
  readonly server?: string | undefined;
  readonly tlsServerName?: string | undefined;
  readonly clusterName: string;
  readonly given: ServerTrustInputs;
  readonly credential: { readonly token: string } | { readonly pair: Pair } | Signing;
  readonly now: Date;
}

interface CertificateWithKey {
  readonly certificate: Certificate;
  readonly chain: readonly Certificate[];
  readonly key: KeyObject;
}

interface Created {
  readonly text: string;
  readonly installed: Installed[];
  readonly warnings: Notice[];
  /** The client certificate, if it is a new one. */
  readonly issued?: Certificate | undefined;
}

export async function createKubeconfig(machine: NodeGraph, request: CreateRequest): Promise<Created> {
  const { clusterName, given, credential, now } = request;
  const node = isForeign(machine, given) ? undefined : machine;
  const trust = clusterTrust(machine, given);
  if (trust.clusterCa.length === 0) {
    const damage = machine.damage.find(({ name }) => hasRole(machine, name, "serverCa"));
    throw new InputError(damage?.message ?? "the cluster's CA is not on this machine", {
      fix: damage?.fix ?? "give it with --cluster-ca, or check --root",
    });
  }
  const unread = node?.damage.find(({ name }) => name.startsWith("sni:") && !node.materials.has(name));
  if (unread) throw new InputError(`cannot tell the CA of a named certificate: ${unread.message}`, unread);

  const usual = node?.clients.find(({ name }) =>
    hasRole(node, name, "admin", "kubeletKubeconfig", "kubeletBootstrap"),
  )?.cluster;
  const typed = request.server?.trim() ?? usual?.server;
  if (typed === undefined)
    throw new InputError("there is no kubeconfig here to take the server from", { fix: "give --server" });
  const tlsServerName = request.tlsServerName ?? (request.server === undefined ? usual?.tlsServerName : undefined);
  const { host } = parseServer(typed);
  const authorities = serverTrust(trust);
  const warnings = checkServer(node, trust, tlsServerName ?? host, authorities, now);
  const base = {
    clusterName,
    server: typed.includes("://") ? typed : `https://${typed}`,
    tlsServerName,
    authorities: formatCertificates(authorities),
  };
  const installed = authorities.map((each) => installedCa(each, node));
  if ("token" in credential)
    return { text: formatKubeconfig({ ...base, userName: "kubelet-bootstrap", credential }), installed, warnings };

  const { certificate, chain, key, isNew } =
    "pair" in credential
      ? { ...clientOf(credential.pair), isNew: false }
      : await signClient(node, credential, now, warnings);
  const accepted = find(machine, "bundle", node?.apiServer?.clientCa)?.certificates;
  const roots = accepted ?? [certificate];
  const [fault] = verifyChain(certificate, { intermediates: chain, roots, usage: "client", now }).faults;
  if (fault) throw new InputError(`the API server would refuse this client certificate: ${fault.message}`);
  const csr = "pair" in credential ? undefined : credential.csr;
  const pem = {
    certificate: formatCertificates([certificate, ...chain]),
    key: csr ? { path: csr.keyPath } : formatPrivateKey(key),
  };
  return {
    issued: isNew ? certificate : undefined,
    text: formatKubeconfig({ ...base, userName: detailsOf(certificate).commonName || "client", credential: pem }),
    installed: [
      installedLeaf(
        "the client certificate",
        certificate,
        issuersOf(certificate, [...chain, ...roots, ...authorities]),
      ),
      ...installed,
    ],
    warnings,
  };
}

/** Refuses a name that the server has no certificate for, and warns of any other fault of that certificate. */
function checkServer(
  node: NodeGraph | undefined,
  trust: ServerTrustInputs,
  name: string,
  roots: readonly Certificate[],
  now: Date,
): Notice[] {
  const own = node?.apiServer && find(node, "credential", servingCredential(node.apiServer, name));
  const ownPaths = node?.apiServer?.named.map(({ credential }) => node.materials.get(credential)?.location.path) ?? [];
  const serving = [
    ...(own ? [[own.certificate, ...own.chain] as const] : []),
    // The named certificate that the API server itself would select is already included above.
    ...trust.named.filter(({ source }) => !ownPaths.includes(source)).map(({ certificates }) => certificates),
  ];
  if (serving.length === 0) return [{ message: `no serving certificate is known here, so ${name} was not checked` }];
  requireCovered(
    name,
    serving.map((certificates) => ({ certificates })),
  );
  const verdicts = serving.map(([leaf, ...intermediates]) =>
    verifyChain(leaf, { intermediates, roots, usage: "server", name, now }),
  );
  const { faults = [] } = verdicts.find((each) => !each.faults.some(({ code }) => code === "name-mismatch")) ?? {};
  return faults.map(({ message }) => ({
    message: `this kubeconfig will refuse its server: ${message}`,
    fix: "kubetrust doctor",
  }));
}

export function clientOf({ source, certificates, key }: Pair): CertificateWithKey {
  const certificate = certificates.find((each) => each.matchesKey(key));
  if (!certificate) throw new InputError(`the key that was given is not the key of any certificate in ${source}`);
  return { certificate, chain: issuersOf(certificate, certificates), key };
}

async function signClient(
  node: NodeGraph | undefined,
  signing: Signing,
  now: Date,
  warnings: Notice[],
): Promise<CertificateWithKey & { readonly isNew: boolean }> {
  const { user, validity, keyType, signer, csr } = signing;
  const issuer: Issuer | undefined = signer
    ? { name: signer.source, ...clientOf(signer) }
    : node && find(node, "authority", node.roles.clientCa);
  const admin = node && find(node, "credential", node.roles.admin);
  if (!issuer || !canSign(issuer)) {
    const key = !user && admin && !timeFault(admin.certificate, now) ? usableKey(admin) : undefined;
    if (!admin || !key) {
      throw new InputError(
        node?.damage.find(({ name }) => hasRole(node, name, "clientCa"))?.message ??
          "the key of the cluster's CA is not here",
        {
          fix: "give the CA that signs clients with --signer and --signer-key, or its key's URI with --ca-key",
        },
      );
    }
    warnings.push({
      message: "the CA's key is not here, so this holds admin.conf's own certificate, with its lifetime",
    });
    return { ...admin, key, isNew: false };
  }
  // From 1.29 on, kubeadm's administrator is in a group whose access comes from a role binding, and can be revoked.
  const subject =
    user ??
    (admin ? detailsOf(admin.certificate) : { commonName: "kubernetes-admin", organizations: ["system:masters"] });
  const { commonName, organizations } = subject;
  if (organizations.includes("system:masters")) {
    warnings.push({ message: "system:masters bypasses authorization, and a client certificate can't be revoked" });
  }
  const end = authorityExpiry(issuer);
  if (csr) warnings.push(...differences(csr, subject));
  const key = csr?.publicKey ?? (await generateKey(keyType ?? successorType(issuer.certificate.publicKey)));
  const certificate = await issue(
    { identity: leafIdentity({ commonName, organizations, usages: ["client"] }), key, validity, now },
    issuer,
  ).sign();
  if (later(now, validity) > end)
    warnings.push({ message: `the certificate expires early, with its CA, at ${formatTime(end)}` });
  return { certificate, chain: issuer.certificate.isSelfSigned ? [] : [issuer.certificate], key, isNew: true };
}

/** What a request asks for and does not get. */
function differences(csr: NonNullable<Signing["csr"]>, granted: NonNullable<Signing["user"]>): Notice[] {
  const describe = ({ commonName, organizations }: typeof granted): string => {
    const groups = [...new Set(organizations)].sort().map((group) => JSON.stringify(group));
    return `the user ${JSON.stringify(commonName)} in ${groups.join(", ") || "no group"}`;
  };
  const identity = {
    message: `${csr.source} asks for ${describe(csr)}, but the certificate is for ${describe(granted)}`,
    fix: "--name and --group decide; check that this is the right person's request before you send the kubeconfig",
  };
  const extras = { message: `${csr.source} also asks for these, which were left out: ${csr.extras.join(", ")}` };
  return [...(describe(csr) === describe(granted) ? [] : [identity]), ...(csr.extras.length > 0 ? [extras] : [])];
}
