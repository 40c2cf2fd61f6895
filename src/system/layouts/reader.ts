import type { KeyObject } from "node:crypto";
import { dirname, relative, resolve } from "node:path";
import { KubetrustError } from "../../core/base/errors.ts";
import { decodeBase64 } from "../../core/base/text.ts";
import type { PemField } from "../../core/kubeconfig/read.ts";
import { issuersOf } from "../../core/trust/bundle.ts";
import type {
  Authority,
  Credential,
  Damage,
  Link,
  Location,
  Material,
  Reload,
  Renewer,
  TrustGraph,
} from "../../core/trust/model.ts";
import type { Roles } from "../../core/trust/roles.ts";
import { type Certificate, type Certificates, parseCertificates } from "../../core/x509/certificate.ts";
import { keyId, parsePrivateKey, parsePublicKeys } from "../../core/x509/key.ts";
import { parsePem } from "../../core/x509/pem.ts";
import type { Signer } from "../../core/x509/signer.ts";
import type { NodeFiles } from "../host/files.ts";
import { chooseSigner } from "../signers/choice.ts";
import { type KeyRecord, keyRecordPath, readKeyRecord } from "../signers/record.ts";
import { openSigner } from "../signers/signer.ts";

/** The file beside a CA's `X.crt` that holds that CA cross-signed by earlier CAs, for the API server to send. */
export function crossSignedPath(certificatePath: string): string {
  return `${certificatePath.replace(/\.(crt|pem)$/, "")}-cross-signed.crt`;
}

/** The material name for a file: its relative path in the certificate folder, and its absolute path elsewhere. */
export function materialName(certDir: string, path: string): string {
  return path.startsWith(`${certDir}/`) ? relative(certDir, path) : path;
}

/** Where the key of a CA's certificate is, or would be: `ca.key` or `ca-key.pem`, in the same folder. */
export function keyBeside(files: NodeFiles, certificatePath: string): string {
  const stem = certificatePath.replace(/\.(crt|pem)$/, "");
  const usual = certificatePath.endsWith(".pem") ? `${stem}-key.pem` : `${stem}.key`;
  return [`${stem}.key`, `${stem}-key.pem`].find((path) => files.exists(path)) ?? usual;
}

/** Whether a CA signs elsewhere. One whose key file is damaged is not external, though it can't sign. */
export function isExternal(files: NodeFiles, { signer, keyLocation }: Authority): boolean {
  return !signer && !files.exists(keyLocation.path);
}

/** A file, or base64 that a kubeconfig embeds. */
export interface PemSource extends Location {
  readonly embedded?: { readonly field: string; readonly data: string };
}

export function sourceOf(field: PemField, fieldName: string, kubeconfig: string, entry: string): PemSource {
  if ("path" in field) return { path: resolve(dirname(kubeconfig), field.path) };
  return { path: kubeconfig, entry, embedded: { field: `${fieldName}-data`, data: field.data } };
}

function locationOf({ path, entry }: Location): Location {
  return entry === undefined ? { path } : { path, entry };
}

interface ParsedCertificates {
  readonly certificates: Certificates;
  /** Why Go skips one of the blocks. */
  readonly flaw: string | undefined;
}

/** Builds a node's graph. A file that can't be read is recorded as `Damage`, and the other files are still read. */
export class GraphReader {
  readonly files: NodeFiles;
  readonly materials: Map<string, Material> = new Map();
  readonly #damage: Damage[] = [];
  readonly #links = new Map<string, Link>();
  readonly #reloads = new Map<string, Map<string, Reload>>();
  /** Each stored item is one material, however many flags name it. */
  readonly #names = new Map<string, string>();
  /** Maps each resolved path to the first path that led to it. */
  readonly #paths = new Map<string, string>();
  readonly #parsed = new Map<string, ParsedCertificates>();
  readonly #previews: readonly Certificate[];
  readonly #caKeys: ReadonlyMap<string, string>;
  #record: KeyRecord | undefined;

  constructor(files: NodeFiles, previews: readonly Certificate[] = [], caKeys: Readonly<Record<string, string>> = {}) {
    this.#caKeys = new Map(Object.entries(caKeys));
    this.files = files;
    this.#previews = previews;
  }

  /** `order` is the order in which consumers restart. */
  graph(order: readonly string[], roles: Roles = {}): TrustGraph {
    const consumers = order.flatMap((name) => {
      const reloads = this.#reloads.get(name);
      return reloads ? [{ name, reloads }] : [];
    });
    return { materials: this.materials, consumers, links: [...this.#links.values()], damage: this.#damage, roles };
  }

  link(link: Link): void {
    this.#links.set(JSON.stringify(link), link);
  }

  /** Records that a process reads a material. If it has two uses for one file, the slower reload applies. */
  reads(consumer: string, material: string, reload: Reload): void {
    const reloads = this.#reloads.get(consumer) ?? new Map<string, Reload>();
    const known = reloads.get(material) ?? 0;
    reloads.set(material, known === "restart" || reload === "restart" ? "restart" : Math.max(known, reload));
    this.#reloads.set(consumer, reloads);
  }

  report(damage: Damage): void {
    if (!this.#damage.some(({ name, message }) => name === damage.name && message === damage.message))
      this.#damage.push(damage);
  }

  /** The result of `read`, or undefined once its failure is recorded. */
  attempt<T>(name: string, location: Location, read: () => T): T | undefined {
    try {
      return read();
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      this.report({ name, location: locationOf(location), code: "unreadable", message: error.message, fix: error.fix });
      return undefined;
    }
  }

  parse<T>(name: string, source: PemSource, parse: (bytes: Buffer, shownAs: string) => T): T | undefined {
    return this.attempt(name, source, () => {
      const shownAs = source.embedded ? `${source.embedded.field} in ${source.path}` : source.path;
      const bytes = source.embedded ? decodeBase64(source.embedded.data, shownAs) : this.files.read(source.path);
      if (bytes) return parse(bytes, shownAs);
      this.report({ name, location: locationOf(source), code: "missing", message: `${source.path} does not exist` });
      return undefined;
    });
  }

  #certificates(name: string, source: PemSource): Certificates | undefined {
    return this.parse(name, source, (bytes, shownAs) => {
      const text = bytes.toString("latin1");
      const parsed: ParsedCertificates = this.#parsed.get(text) ?? {
        certificates: this.withPreviews(parseCertificates(bytes, shownAs)),
        flaw: parsePem(bytes, shownAs).find((block) => block.flaw)?.flaw,
      };
      this.#parsed.set(text, parsed);
      const { certificates, flaw } = parsed;
      const message = `Kubernetes ignores a certificate in ${shownAs}: ${flaw}`;
      if (flaw) this.report({ name, location: locationOf(source), code: "malformed-pem", message });
      return certificates;
    });
  }

  /** Replaces each parsed certificate that is one of the previews, so that it counts as signed. */
  withPreviews([first, ...others]: Certificates): Certificates {
    const known = (read: Certificate): Certificate => this.#previews.find((each) => each.equals(read)) ?? read;
    return [known(first), ...others.map(known)];
  }

  /** Calls `read` the first time that a source is seen, and returns the name that it was given then. */
  #once(kind: Material["kind"], name: string, source: PemSource, read: () => Material | undefined): string {
    const id = `${kind} ${this.attempt(name, source, () => this.files.realPath(source.path)) ?? source.path} ${source.entry}`;
    const known = this.#names.get(id);
    if (known !== undefined) return known;
    this.#names.set(id, name);
    const material = read();
    if (material) this.materials.set(name, material);
    return name;
  }

  /** Planners compare paths to detect a shared file, so all symbolic links to one file get the same path. */
  #shared(name: string, source: Location): Location {
    if (source.entry !== undefined) return locationOf(source);
    const real = this.attempt(name, source, () => this.files.realPath(source.path)) ?? source.path;
    const path = this.#paths.get(real) ?? source.path;
    this.#paths.set(real, path);
    return { path };
  }

  bundle(name: string, source: PemSource): string {
    return this.#once("bundle", name, source, () => {
      const certificates = this.#certificates(name, source);
      return certificates && { kind: "bundle", name, location: locationOf(source), certificates };
    });
  }

  tokenKeys(name: string, path: string, half: "private" | "public"): string {
    return this.#once("token-keys", name, { path }, () => {
      const parse =
        half === "public"
          ? parsePublicKeys
          : (bytes: Buffer, shownAs: string): KeyObject[] => [parsePrivateKey(bytes, shownAs)];
      const keys = this.parse(name, { path }, parse);
      return keys && { kind: "token-keys", name, location: this.#shared(name, { path }), keys };
    });
  }

  #keyRecord(): KeyRecord {
    const path = keyRecordPath(this.files);
    this.#record ??= this.attempt(path, { path }, () => readKeyRecord(this.files)) ?? new Map();
    return this.#record;
  }

  /**
   * Reads a CA. Its certificate is the one in the file that matches the key, or the first if there is no key or the
   * node's record has a signer for that one. A signer signs in place of a key file, and a CA with neither is external.
   * With a `given` signer, the key file is not read. No signer is contacted.
   */
  authority(name: string, path: string, keyPath: string, given?: Signer): void {
    const certificates = this.#certificates(name, { path });
    if (!certificates) return;
    const hasKeyFile = !given && this.files.exists(keyPath);
    const key = hasKeyFile ? this.parse(name, { path: keyPath }, parsePrivateKey) : undefined;
    const latest = (accepts: (each: Certificate) => boolean): Certificate | undefined =>
      certificates.filter(accepts).sort((a, b) => b.notAfter.getTime() - a.notAfter.getTime())[0];
    const matching = latest((each) => (given ? each.keyId === keyId(given.publicKey) : !!key && each.matchesKey(key)));
    const lowest =
      certificates.find(
        (each) => !certificates.some((other) => other.keyId !== each.keyId && other.isSignedBy(each)),
      ) ?? certificates[0];
    const record = this.#keyRecord();
    const chosen = (given || !record.has(lowest.keyId) ? matching : undefined) ?? lowest;
    const signer = given
      ? matching && given
      : chooseSigner(chosen, record, this.#caKeys.get(name), chosen === matching);
    const certificate = (signer && latest((each) => each.keyId === chosen.keyId)) ?? chosen;
    if ((key ?? given) && !matching) {
      this.report({
        name,
        location: { path: keyPath },
        code: "key-mismatch",
        message: `${keyPath} is not the key of any certificate in ${path}`,
        fix: signer
          ? `remove ${keyPath}, since this CA's key is at ${signer.uri}`
          : `restore the matching key, or remove ${keyPath} to treat this CA as external`,
      });
    }
    const crossPath = crossSignedPath(path);
    const crossSigned = this.files.exists(crossPath) ? this.#certificates(crossPath, { path: crossPath }) : undefined;
    this.materials.set(name, {
      kind: "authority",
      name,
      location: { path },
      keyLocation: this.#shared(name, { path: keyPath }),
      certificate,
      chain: certificates.length > 1 ? issuersOf(certificate, certificates) : [],
      crossSigned: crossSigned?.[0].keyId === certificate.keyId ? crossSigned : undefined,
      key: matching?.keyId === certificate.keyId ? key : undefined,
      signer,
    });
    this.#applyMisplacedKeys();
  }

  /**
   * A setting that names the key of another CA of this node is a mistake, and not one from before a rotation. It is
   * applied, so that it fails as a wrong key, and the key's file does not sign in its place.
   */
  #applyMisplacedKeys(): void {
    const authorities = [...this.materials.values()].filter((each) => each.kind === "authority");
    for (const authority of authorities) {
      const setting = this.#caKeys.get(authority.name);
      if (setting === undefined || authority.signer || !authorities.some(({ signer }) => signer?.uri === setting))
        continue;
      this.materials.set(authority.name, {
        ...authority,
        signer: openSigner(setting, authority.certificate.publicKey),
      });
    }
  }

  /** `expected` is the authority that signs such a credential in the machine's layout. */
  credential(
    name: string,
    source: PemSource,
    keySource: PemSource,
    expected: string | undefined,
    extra: Partial<Credential> = {},
  ): string {
    return this.#once("credential", name, source, () => {
      const [certificate, ...chain] = this.#certificates(name, source) ?? [];
      if (!certificate) return undefined;
      const authorities = [...this.materials.values()].filter((each) => each.kind === "authority");
      const usual = authorities.find((each) => each.name === expected);
      const authority =
        [usual, ...authorities].find((each) => each && certificate.isSignedBy(each.certificate)) ?? usual;
      return {
        kind: "credential",
        name,
        location: this.#shared(name, source),
        keyLocation: this.#shared(name, keySource),
        certificate,
        chain,
        key: this.parse(name, keySource, parsePrivateKey),
        authority: authority?.name,
        renewer: this.#renewer(certificate.issuer, authority),
        ...extra,
      };
    });
  }

  /** A certificate whose issuer has another name is left to that CA to renew, since other clients may trust only it. */
  #renewer(issuer: string, authority: Authority | undefined): Renewer {
    if (!authority || isExternal(this.files, authority)) return "external";
    const stored = this.#certificates(authority.name, authority.location) ?? [];
    const predecessors = authority.crossSigned?.map((each) => each.issuer) ?? [];
    return [...stored.map((each) => each.subject), ...predecessors].includes(issuer) ? "kubetrust" : "external";
  }
}
