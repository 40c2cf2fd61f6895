import type { KeyObject } from "node:crypto";
import { InputError, KubetrustError } from "../input/errors.ts";
import { decodeBase64, decodeText } from "../input/text.ts";
import { isMapping, listAt, type Mapping, stringAt, valueAt } from "../input/yaml.ts";
import { type Certificate, type Certificates, formatCertificates, parseCertificates } from "../x509/certificate.ts";
import { formatPrivateKey, parsePrivateKey } from "../x509/key.ts";
import { canonicalBundle, missingFrom } from "./bundle.ts";
import { annotationsOf, type Injector, serviceCaMarks } from "./webhook-targets.ts";

const STATE_VERSION = 1;

/** The last thing that was seen to be done in a CA rotation. The next step waits from `since`. */
export interface Progress {
  readonly phase: "published" | "switched";
  readonly since: Date;
}

export interface KeyPair {
  readonly certificate: Certificate;
  readonly chain: readonly Certificate[];
  readonly key: KeyObject;
}

/** The content of the CA Secret. */
export interface WebhookCa extends KeyPair {
  /** Former CAs, which targets trust until no server can be presenting a certificate of theirs. */
  readonly retiring: readonly Certificate[];
  readonly progress: Progress | undefined;
}

/** What a Secret holds, or why that can't be used, as a clause that follows "since". */
export type Reading<T> =
  { readonly value: T; readonly fault?: undefined } | { readonly value?: undefined; readonly fault: string };

const encode = (text: string): string => Buffer.from(text).toString("base64");

function bytesAt(secret: unknown, key: string): Buffer {
  const text = stringAt(secret, "data", key);
  if (text === undefined) throw new InputError(`the Secret has no ${key}`);
  return decodeBase64(text, key);
}

function attempt<T>(read: () => T): Reading<T> {
  try {
    return { value: read() };
  } catch (error) {
    if (error instanceof InputError) return { fault: error.message };
    throw error;
  }
}

/** The certificates of a base64 field. A placeholder, or anything else that is no bundle, has none. */
export function certificatesIn(base64: string | undefined): readonly Certificate[] {
  if (!base64) return [];
  return attempt((): Certificates => parseCertificates(decodeBase64(base64, "caBundle"), "caBundle")).value ?? [];
}

function readPair(secret: unknown, certificateKey: string, keyKey: string): Reading<KeyPair> {
  if (secret === undefined) return { fault: "the Secret does not exist" };
  return attempt((): KeyPair => {
    const [certificate, ...chain] = parseCertificates(bytesAt(secret, certificateKey), certificateKey);
    const key = parsePrivateKey(bytesAt(secret, keyKey), keyKey);
    if (!certificate.matchesKey(key)) throw new InputError(`${keyKey} is not the key of ${certificateKey}`);
    return { certificate, chain, key };
  });
}

/** Damaged state counts as none, which only makes a rotation's wait start again. */
function readProgress(secret: unknown): Progress | undefined {
  let state: unknown;
  try {
    state = JSON.parse(decodeText(bytesAt(secret, "state.json")));
  } catch {
    return undefined;
  }
  const version = valueAt(state, "version");
  if (typeof version === "number" && version > STATE_VERSION) {
    throw new KubetrustError(
      `Secret ${stringAt(secret, "metadata", "name")} holds state of version ${version}, from a later kubetrust`,
      { fix: "upgrade kubetrust here" },
    );
  }
  const phase = stringAt(state, "phase");
  const since = new Date(stringAt(state, "since") ?? Number.NaN);
  return (phase === "published" || phase === "switched") && !Number.isNaN(since.getTime())
    ? { phase, since }
    : undefined;
}

export function readCaSecret(secret: unknown): Reading<WebhookCa> {
  const progress = readProgress(secret);
  const { value, fault } = readPair(secret, "ca.crt", "ca.key");
  if (!value) return { fault };
  if (!value.certificate.isCA) return { fault: "ca.crt is not a CA" };
  const retiring = missingFrom([value.certificate], certificatesIn(stringAt(secret, "data", "retiring.crt")));
  return { value: { ...value, retiring, progress } };
}

/** Its readers look for `cert`, `key` and `ca`, so those keys are kept in step with the usual ones. */
const hasCertgenKeys = (secret: unknown): boolean =>
  ["ca", "cert", "key"].every((key) => valueAt(secret, "data", key) !== undefined);

export function readServingSecret(secret: unknown): Reading<KeyPair> {
  const usual = readPair(secret, "tls.crt", "tls.key");
  return !usual.value && hasCertgenKeys(secret) ? readPair(secret, "cert", "key") : usual;
}

/** Every CA that a Secret names, whatever else is wrong with it. */
export function authoritiesIn(secret: unknown): Certificate[] {
  return ["ca.crt", "retiring.crt", "ca"].flatMap((key) => certificatesIn(stringAt(secret, "data", key)));
}

/** The caBundle of every target, in base64. */
export function caBundleOf({ certificate, retiring }: WebhookCa): string {
  return encode(formatCertificates(canonicalBundle([certificate, ...retiring])));
}

export function secretOwner(secret: unknown): Injector | undefined {
  const annotations = annotationsOf(secret);
  if ("cert-manager.io/certificate-name" in annotations) return "cert-manager";
  if (serviceCaMarks(annotations).length > 0) return "service-ca";
  const isOurs = valueAt(secret, "data", "tls.crt") !== undefined && valueAt(secret, "data", "ca.crt") !== undefined;
  const renamedKeys = valueAt(secret, "data", "ca") !== undefined && valueAt(secret, "data", "tls.crt") !== undefined;
  return !isOurs && (hasCertgenKeys(secret) || renamedKeys) ? "kube-webhook-certgen" : undefined;
}

/** A Secret as a manifest or an API object. */
export interface SecretObject extends Mapping {
  readonly metadata: Mapping & { readonly name: string; readonly namespace: string };
  readonly type: string;
  readonly data: Readonly<Record<string, string>>;
}

interface Place {
  readonly namespace: string;
  readonly name: string;
}

/** All else in a stored Secret stays, but for service-ca's claim. So does its type, which the API never lets change. */
function secretWith(
  stored: unknown,
  { name, namespace }: Place,
  type: string,
  data: Record<string, string | undefined>,
): SecretObject {
  const mappingAt = (key: string): Mapping => {
    const found = valueAt(stored, key);
    return isMapping(found) ? found : {};
  };
  const metadata = { name, namespace, labels: { "app.kubernetes.io/managed-by": "kubetrust" } };
  const kept = { ...(isMapping(valueAt(stored, "metadata")) ? mappingAt("metadata") : metadata) } as Mapping;
  const annotations = annotationsOf(stored);
  const marks = serviceCaMarks(annotations);
  if (marks.length > 0) {
    kept.annotations = Object.fromEntries(Object.entries(annotations).filter(([key]) => !marks.includes(key)));
    kept.ownerReferences = listAt(kept, "ownerReferences").filter((owner) => stringAt(owner, "kind") !== "Service");
  }
  const entries = Object.entries({ ...mappingAt("data"), ...data }).filter(([, value]) => typeof value === "string");
  return {
    apiVersion: "v1",
    kind: "Secret",
    metadata: { ...kept, name, namespace },
    type: stored === undefined ? type : (stringAt(stored, "type") ?? "Opaque"),
    data: Object.fromEntries(entries.sort(([a], [b]) => (a < b ? -1 : 1))) as Record<string, string>,
  };
}

export function formatKeyPair({ certificate, chain, key }: KeyPair): { cert: string; key: string } {
  return { cert: formatCertificates([certificate, ...chain]), key: formatPrivateKey(key) };
}

export function formatCaSecret(stored: unknown, place: Place, ca: WebhookCa): SecretObject {
  const { cert, key } = formatKeyPair(ca);
  return secretWith(stored, place, "Opaque", {
    "ca.crt": encode(cert),
    "ca.key": encode(key),
    "retiring.crt": ca.retiring.length > 0 ? encode(formatCertificates(ca.retiring)) : undefined,
    "state.json": encode(JSON.stringify({ version: STATE_VERSION, ...ca.progress })),
  });
}

export function formatServingSecret(stored: unknown, place: Place, leaf: KeyPair, caBundle: string): SecretObject {
  const pem = formatKeyPair(leaf);
  const [cert, key] = [encode(pem.cert), encode(pem.key)];
  return secretWith(stored, place, "kubernetes.io/tls", {
    "tls.crt": cert,
    "tls.key": key,
    "ca.crt": caBundle,
    ...(hasCertgenKeys(stored) && { cert, key }),
    ...(valueAt(stored, "data", "ca") !== undefined && { ca: caBundle }),
  });
}
