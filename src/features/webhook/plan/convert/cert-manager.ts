// Decides which of cert-manager's Certificates kubetrust can issue instead, and which Issuers are then left over.

import { parseDuration } from "../../../../core/base/duration.ts";
import { InputError } from "../../../../core/base/errors.ts";
import { listAt, type Mapping, stringAt, valueAt } from "../../../../core/base/yaml.ts";
import { certificateNames, requestedKeyType, unsupportedRequest } from "./certificate-spec.ts";
import { type Claim, KEEP_CERT_MANAGER, type Obstacle } from "./claim.ts";
import { CERT_MANAGER, groupOf, type ManifestSet, nameOf } from "./manifest-set.ts";
import { extraNames, servicesNamed } from "./service-names.ts";

const secretOf = (certificate: Mapping): string => stringAt(certificate, "spec", "secretName") ?? "";
const stays = (reason: string, fix: string = KEEP_CERT_MANAGER): Obstacle => ({ reason, fix });

/** What cainjector's annotations name: a Certificate or a Secret, as `NAMESPACE/NAME`. */
export function injectionSources(set: ManifestSet, certificate: Mapping): [string, string][] {
  const namespace = set.namespaceOf(certificate);
  return [
    [`${CERT_MANAGER}/inject-ca-from`, `${namespace}/${nameOf(certificate)}`],
    [`${CERT_MANAGER}/inject-ca-from-secret`, `${namespace}/${secretOf(certificate)}`],
  ];
}

function issuerOf(set: ManifestSet, certificate: Mapping): Mapping | undefined {
  const at = (field: string): string | undefined => stringAt(certificate, "spec", "issuerRef", field);
  if ((at("group") || CERT_MANAGER) !== CERT_MANAGER) return undefined;
  return set.find(CERT_MANAGER, at("kind") || "Issuer", set.namespaceOf(certificate), at("name") ?? "");
}

const isKind = (object: Mapping, kind: string): boolean => object.kind === kind && groupOf(object) === CERT_MANAGER;

/** Whether all of a Certificate's names are kubebuilder's placeholders. */
function isUnfilled(certificate: Mapping): boolean {
  return certificateNames(certificate).length === 0 && listAt(certificate, "spec", "dnsNames").length > 0;
}

/** The objects that name an Issuer, or a Certificate's Secret. */
function usersOf(set: ManifestSet, object: Mapping): readonly Mapping[] {
  const namespace: string = set.namespaceOf(object);
  return object.kind === "Issuer"
    ? set.usersOf("Issuer", namespace, nameOf(object))
    : set.usersOf("Secret", namespace, secretOf(object));
}

/** Whether the Certificate's Secret holds the CA of an Issuer. */
function isAuthority(set: ManifestSet, certificate: Mapping): boolean {
  const secret = secretOf(certificate);
  return (
    usersOf(set, certificate).some((user) => isKind(user, "Issuer")) ||
    set.all(CERT_MANAGER, "ClusterIssuer").some((issuer) => stringAt(issuer, "spec", "ca", "secretName") === secret)
  );
}

interface Signer {
  /** The Issuers and the Certificates of their CAs, from the nearest up. */
  readonly chain: readonly Mapping[];
  /** The Secret of a CA that the manifests do not generate. It goes on signing. */
  readonly caSecret?: string | undefined;
  readonly obstacle?: Obstacle | undefined;
}

/** Far more than any real hierarchy has. It also ends a loop of Issuers. */
const MAX_CHAIN = 16;

function signerOf(set: ManifestSet, certificate: Mapping, below: readonly Mapping[] = []): Signer {
  const issuer = issuerOf(set, certificate);
  const blocked = (reason: string, fix?: string): Signer => ({ chain: below, obstacle: stays(reason, fix) });
  if (!issuer) {
    const name = stringAt(certificate, "spec", "issuerRef", "name");
    const fix = `${KEEP_CERT_MANAGER}; or, if that is a self-signed or CA Issuer, give its manifest too`;
    return blocked(`its issuer "${name}" is not in the manifests`, fix);
  }
  const chain = [...below, issuer];
  if (valueAt(issuer, "spec", "selfSigned") !== undefined) return { chain };
  const caSecret = stringAt(issuer, "spec", "ca", "secretName");
  if (caSecret === undefined) return blocked(`${set.describe(issuer)} is neither self-signed nor a CA`);
  if (issuer.kind !== "Issuer") return blocked(`the CA of ${set.describe(issuer)} is in cert-manager's namespace`);
  if (chain.length > MAX_CHAIN) return blocked("its chain of Issuers has no root");
  const users = set.usersOf("Secret", set.namespaceOf(issuer), caSecret);
  const parent = users.find((user) => isKind(user, "Certificate") && secretOf(user) === caSecret);
  if (!parent && below.length === 0) return { chain, caSecret };
  if (!parent) return blocked(`its CA is issued under the one in the Secret ${caSecret}`);
  const client = users.find((user) => groupOf(user) !== CERT_MANAGER);
  if (client) return blocked(`${set.describe(client)} reads its CA's Secret ${caSecret}, and would not trust another`);
  return signerOf(set, parent, [...chain, parent]);
}

/** kubebuilder leaves the names of its metrics Certificate unfilled, so the Service is known by its purpose. */
function metricsService(set: ManifestSet, certificate: Mapping): string[] {
  const namespace = set.namespaceOf(certificate);
  const [only, another] = set
    .all("", "Service")
    .filter((service) => set.namespaceOf(service) === namespace && /metrics/.test(nameOf(service)));
  return only && !another ? [`${namespace}/${nameOf(only)}`] : [];
}

/** The Services that a Certificate with unfilled names is for: those of the targets that ask for its CA. */
function injectedServices(set: ManifestSet, certificate: Mapping): string[] {
  const sources = injectionSources(set, certificate);
  const targets = set.targets.filter(({ annotations }) => sources.some(([key, value]) => annotations[key] === value));
  return [...new Set(targets.flatMap(({ service }) => service ?? []))];
}

/** A certificate that the API server never sees may have clients and uses that the manifests do not show. */
function doubtWithoutTarget(
  certificate: Mapping,
  { chain, caSecret }: Signer,
  isMetrics: boolean,
): Obstacle | undefined {
  if (caSecret === undefined && chain.length > 1) {
    return stays("no webhook calls its Service, and its peers may rely on the CA that they share");
  }
  if (isMetrics || listAt(certificate, "spec", "usages").includes("server auth")) return undefined;
  return stays(
    "no webhook calls its Service, and it may be a client's certificate too",
    `${KEEP_CERT_MANAGER}; or, if only a server uses it, give it the usage "server auth"`,
  );
}

function validityOf(certificate: Mapping): { validity?: number; obstacle?: Obstacle } {
  const duration = stringAt(certificate, "spec", "duration");
  try {
    return duration === undefined ? {} : { validity: parseDuration(duration) };
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    return { obstacle: stays(error.message, "correct its duration") };
  }
}

export function certificateClaims(set: ManifestSet): Claim[] {
  const leaves = set.all(CERT_MANAGER, "Certificate").filter((each) => !isAuthority(set, each));
  return leaves.map((certificate): Claim => {
    const [namespace, secret] = [set.namespaceOf(certificate), secretOf(certificate)];
    const names = certificateNames(certificate);
    const isMetrics = /metrics/.test([nameOf(certificate), secret, ...names].join());
    const unfilled = (): string[] => (isMetrics ? metricsService : injectedServices)(set, certificate);
    const services = isUnfilled(certificate) ? unfilled() : servicesNamed(set, namespace, names);
    const signer = signerOf(set, certificate);
    const unsupported = unsupportedRequest(certificate);
    const { validity, obstacle: badDuration } = validityOf(certificate);
    const isCalled = services.some((service) => set.targetsOf(service).length > 0);
    const sans = extraNames(services[0], names);
    return {
      subject: set.describe(certificate),
      services,
      request: { namespace, secret, caSecret: signer.caSecret, sans, validity, keyType: requestedKeyType(certificate) },
      replaces: [certificate],
      obstacle:
        signer.obstacle ??
        (unsupported === undefined ? badDuration : stays(unsupported)) ??
        (isCalled || services.length === 0 ? undefined : doubtWithoutTarget(certificate, signer, isMetrics)),
    };
  });
}

/** Whether a Certificate names nothing real and nothing reads its Secret, as in kubebuilder's unused scaffolding. */
export function isScaffolding(set: ManifestSet, certificate: Mapping): boolean {
  return isUnfilled(certificate) && usersOf(set, certificate).every((user) => user === certificate);
}

/**
 * Returns the Issuers and CA Certificates that only the removed Certificates needed. A ClusterIssuer is never among
 * them, because the manifests cannot show who else uses it.
 */
export function unusedIssuers(
  set: ManifestSet,
  removed: readonly Mapping[],
  isInjected: (certificate: Mapping) => boolean,
): Mapping[] {
  const gone = new Set(removed);
  const above = new Set(
    removed.filter((each) => isKind(each, "Certificate")).flatMap((each) => signerOf(set, each).chain),
  );
  const isUnused = (object: Mapping): boolean => {
    const isFree = usersOf(set, object).every((user) => user === object || gone.has(user));
    return isFree && (object.kind === "Issuer" || (object.kind === "Certificate" && !isInjected(object)));
  };
  for (let size = -1; size !== gone.size; ) {
    size = gone.size;
    for (const object of above) if (isUnused(object)) gone.add(object);
  }
  return [...above].filter((object) => gone.has(object));
}

/** Why an object of cert-manager that is no serving certificate stays. */
export function whyKept(set: ManifestSet, object: Mapping, removed: ReadonlySet<Mapping>): Obstacle {
  if (object.kind === "ClusterIssuer") {
    return stays("other namespaces may use it", `${KEEP_CERT_MANAGER}; or, if none does, remove it from the manifests`);
  }
  const user = usersOf(set, object).find((each) => each !== object && !removed.has(each));
  return stays(user ? `${set.describe(user)} uses it` : "it is not part of a certificate that was converted");
}
