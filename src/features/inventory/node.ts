// Builds the `status` report of a node. The JSON is a superset of `kubeadm certs check-expiration -o json`.

import { formatTime, SECOND } from "../../core/base/duration.ts";
import { shellQuote } from "../../core/base/text.ts";
import { canSign } from "../../core/issuance/issuing.ts";
import { isUnattendedServing, servingRenewalFix } from "../../core/issuance/kubelet-serving.ts";
import { authorityExpiry, credentialDueAt, effectiveExpiry } from "../../core/issuance/lifetime.ts";
import { type Authority, allOf, type Credential, find, type Renewer } from "../../core/trust/model.ts";
import type { Notice } from "../../core/trust/plan.ts";
import { hasRole } from "../../core/trust/roles.ts";
import type { Certificate } from "../../core/x509/certificate.ts";
import { dueNotices } from "../../system/layouts/custody.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { tokenSignerOf } from "../../system/layouts/machine.ts";
import { isExternal } from "../../system/layouts/reader.ts";
import { LOOPBACK, loopbackDueAt } from "../../system/node/loopback.ts";
import { isInterrupted } from "../../system/transaction/commit.ts";
import { pendingRestarts } from "../../system/transaction/pending-restarts.ts";

export interface CertificateFacts {
  readonly expirationDate: string;
  /** In seconds; negative once it has expired. */
  readonly residualTime: number;
  readonly notBefore: string;
  readonly subject: string;
  readonly issuer: string;
  readonly serialNumber: string;
  readonly fingerprint: string;
  readonly keyType: string;
  readonly sans: readonly string[];
}

interface Stored extends CertificateFacts {
  readonly name: string;
  readonly path: string;
  readonly externallyManaged: boolean;
  readonly missing: false;
  /** The earliest expiry in the certificate's chain. */
  readonly effectiveExpirationDate: string;
}

interface AuthorityStatus extends Stored {
  /** The file that holds the CA's key, if there is one. */
  readonly keyPath: string | null;
  /** The URI of the CA's key in an HSM or Vault. The signer is not asked. */
  readonly signer: string | null;
}

export interface CredentialStatus extends Stored {
  readonly caName: string;
  readonly renewalDue: string;
  readonly renewedBy: Renewer;
}

/** kubeadm lists the names that it knows even where the node has no such file. */
interface Missing {
  readonly name: string;
  readonly expirationDate: null;
  readonly residualTime: 0;
  readonly externallyManaged: false;
  readonly missing: true;
}

export interface CertificateReport {
  readonly kind: "CertificateExpirationInfo";
  readonly apiVersion: "output.kubeadm.k8s.io/v1alpha3";
  readonly certificates: readonly (CredentialStatus | Missing)[];
  readonly certificateAuthorities: readonly (AuthorityStatus | Missing)[];
  readonly kubeconfigs: readonly {
    readonly name: string;
    readonly path: string;
    readonly server: string;
    /** Its name among `certificates`. */
    readonly clientCertificate: string | null;
    /** `caName` is the node's CA of that key, if there is one. */
    readonly certificateAuthorities: readonly (CertificateFacts & { readonly caName: string | null })[];
  }[];
  /** The certificate in the running API server's memory, which only a restart renews. */
  readonly loopbackCertificate: (CertificateFacts & { readonly name: string; readonly renewalDue: string }) | null;
  /** The name of the node's layout, such as kubeadm or K3s. */
  readonly layout: string;
  /** The socket of the external signer of service-account tokens, if the API server has one. */
  readonly tokenSigner: string | null;
  /** Files that could not be read or parsed. */
  readonly errors: readonly (Notice & { readonly name: string; readonly path: string })[];
  readonly warnings: readonly Notice[];
  readonly owedRestarts: readonly { readonly component: string; readonly reason: string; readonly since: string }[];
}

export function factsOf(certificate: Certificate, now: Date): CertificateFacts {
  const { notAfter, notBefore, subject, issuer, serialNumber, fingerprint, keyType, sans } = certificate;
  return {
    expirationDate: formatTime(notAfter),
    residualTime: Math.trunc((notAfter.getTime() - now.getTime()) / SECOND),
    notBefore: formatTime(notBefore),
    subject,
    issuer,
    serialNumber,
    fingerprint,
    keyType,
    sans: sans.map(({ value }) => value),
  };
}

export function statusOfNode(node: NodeGraph, now: Date, loopback?: Certificate): CertificateReport {
  const { names } = node.layout;
  const authorities = allOf(node, "authority");
  const credentials = allOf(node, "credential").map((credential) => credentialStatus(node, credential, now));
  const withMissing = <T extends Stored>(found: readonly T[], usual: readonly string[]): (T | Missing)[] => [
    ...usual
      .toSorted()
      .flatMap((name) => found.find((each) => each.name === name) ?? (node.apiServer ? missing(name) : [])),
    ...found.filter(({ name }) => !usual.includes(name)),
  ];
  // Any user may read the certificates, but only root the state folder.
  const canSeeState =
    node.files.root === "/" || !node.damage.some(({ message }) => message.endsWith("permission denied"));
  return {
    kind: "CertificateExpirationInfo",
    apiVersion: "output.kubeadm.k8s.io/v1alpha3",
    certificates: withMissing(credentials, [...names.certificates, ...names.kubeconfigs]),
    certificateAuthorities: withMissing(
      authorities.map((authority) => ({
        ...stored(node, authority, authorityExpiry(authority), now),
        keyPath: authority.key ? authority.keyLocation.path : null,
        signer: authority.signer?.uri ?? null,
      })),
      names.authorities,
    ),
    kubeconfigs: node.clients.map(({ name, path, cluster, credential, bundle }) => ({
      name,
      path,
      server: cluster.server.replace(/\/\/.*@/, "//"),
      clientCertificate: credential ?? null,
      certificateAuthorities: (find(node, "bundle", bundle)?.certificates ?? []).map((certificate) => ({
        caName: authorities.find((each) => each.certificate.keyId === certificate.keyId)?.name ?? null,
        ...factsOf(certificate, now),
      })),
    })),
    loopbackCertificate: loopback
      ? { name: LOOPBACK, ...factsOf(loopback, now), renewalDue: formatTime(loopbackDueAt(loopback)) }
      : null,
    layout: node.layout.name,
    tokenSigner: tokenSignerOf(node) ?? null,
    errors: node.damage.map(({ name, location, message, fix }) => ({ name, path: location.path, message, fix })),
    warnings: [...warningsOf(node, now), ...(canSeeState && isInterrupted(node.files) ? [INTERRUPTED] : [])],
    owedRestarts: (canSeeState ? pendingRestarts(node.files) : []).map(({ consumer, reason, since }) => ({
      component: consumer,
      reason,
      since,
    })),
  };
}

const INTERRUPTED: Notice = {
  message: "a change is under way, or was interrupted",
  fix: "finish or undo it with: kubetrust restart",
};

function missing(name: string): Missing {
  return { name, expirationDate: null, residualTime: 0, externallyManaged: false, missing: true };
}

function stored(node: NodeGraph, material: Authority | Credential, end: Date, now: Date): Stored {
  const { name, certificate, location } = material;
  return {
    name,
    ...factsOf(certificate, now),
    externallyManaged:
      material.kind === "authority"
        ? isExternal(node.files, material)
        : ["external", "distribution"].includes(material.renewer),
    missing: false,
    path: location.path,
    effectiveExpirationDate: formatTime(end),
  };
}

function credentialStatus(node: NodeGraph, credential: Credential, now: Date): CredentialStatus {
  const { name, renewer } = credential;
  const { layout } = node;
  const authority =
    credential.authority ?? (layout.names.certificates.includes(name) ? layout.expectedAuthority(name) : "");
  return {
    ...stored(node, credential, effectiveExpiry(node, credential), now),
    caName: renewer === "nobody" ? "" : authority,
    renewalDue: formatTime(credentialDueAt(node, credential)),
    renewedBy: hasRole(node, credential.copyOf, "kubeletClient") ? "nobody" : renewer,
  };
}

function warningsOf(node: NodeGraph, now: Date): Notice[] {
  const { custody } = node;
  const ca = find(node, "authority", node.roles.serverCa)?.certificate;
  const expiredAuthorities = allOf(node, "authority")
    .filter((authority) => authorityExpiry(authority) < now)
    .map(({ name }) => ({
      message: `${name} has expired, so nothing that it signed is accepted`,
      fix: custody?.procedures.replaceCa ?? `kubetrust rotate-ca ${name} --extend`,
    }));
  const credentials = allOf(node, "credential").flatMap(
    ({ name, certificate, key, keyLocation, copyOf, procedure }): Notice[] => {
      if (key && !certificate.matchesKey(key)) {
        return [
          {
            message: `${keyLocation.path} does not hold the key of ${name}`,
            fix: procedure ?? `kubetrust renew ${shellQuote(name)}`,
          },
        ];
      }
      const source = find(node, "credential", copyOf);
      if (source?.renewer !== "kubelet" || certificate.notAfter > now) return [];
      const message = `${name} embeds an expired certificate instead of naming ${source.location.path}, which the kubelet rotates`;
      return [{ message, fix: "kubetrust renew --if-due" }];
    },
  );
  const earlier = node.clients.filter(({ bundle }) => {
    const trusted = find(node, "bundle", bundle)?.certificates ?? [];
    return trusted.some((each) => each.subject === ca?.subject) && !trusted.some((each) => each.keyId === ca?.keyId);
  });
  return [
    ...(custody?.hazards ?? []).map(({ message, fix }) => ({ message, fix })),
    ...expiredAuthorities,
    ...expiredNotices(node, now),
    ...dueNotices(node, now),
    ...credentials,
    ...earlier.map(({ path }) => ({
      message: `${path} embeds an earlier CA: it has the same subject as ca, but a different key`,
      fix: custody?.isReadOnly ? custody.procedures.renew : "kubetrust kubeconfig sync",
    })),
    ...servingNotices(node),
  ];
}

/** Says what to run for expired certificates. Those that have a notice of their own, or whose CA has, are left out. */
function expiredNotices(node: NodeGraph, now: Date): Notice[] {
  const expired = allOf(node, "credential").filter((each) => {
    const authority = find(node, "authority", each.authority);
    const hasExpiredCa = authority !== undefined && authorityExpiry(authority) < now;
    return each.certificate.notAfter < now && !each.copyOf && !each.procedure && !hasExpiredCa;
  });
  const renewable = expired.filter(
    ({ renewer, authority }) => renewer !== "external" && canSign(find(node, "authority", authority)),
  );
  const others = expired.filter(
    (each) => !renewable.includes(each) && each.renewer !== "nobody" && !isUnattendedServing(node, each),
  );
  const notice = ([first, ...rest]: readonly Credential[], fix: string): Notice[] => {
    if (!first) return [];
    return [
      { message: rest.length > 0 ? `${rest.length + 1} certificates have expired` : `${first.name} has expired`, fix },
    ];
  };
  return [
    ...notice(renewable, "kubetrust renew"),
    ...notice(others, "kubetrust doctor # it prints the steps, as this node cannot sign a replacement"),
  ];
}

function servingNotices(node: NodeGraph): Notice[] {
  const serving = find(node, "credential", node.roles.kubeletServing);
  if (!serving || node.custody) return [];
  const { name, renewer, certificate } = serving;
  const own = servingRenewalFix(node, serving);
  const fix = `${own}${own.includes("#") ? ";" : " #"} for the whole cluster: kubetrust kubelet-serving enable`;
  if (renewer === "nobody")
    return [{ message: `${name} is self-signed, so no client can verify this kubelet, and nothing renews it`, fix }];
  if (!isUnattendedServing(node, serving)) return [];
  const message = `nothing on this node renews ${name}, so you must: it is valid until ${formatTime(certificate.notAfter)}, and is listed as external only because the CA's key is not here`;
  return [{ message, fix }];
}
