// Adds CAs to a stored bundle, whether that is a file or the key of an API object.
import { InputError } from "../../../core/base/errors.ts";
import { canonicalBundle, missingFrom } from "../../../core/trust/bundle.ts";
import { type Certificate, parseAllCertificates } from "../../../core/x509/certificate.ts";
import { parsePem } from "../../../core/x509/pem.ts";

export interface Additions {
  readonly certificates: readonly Certificate[];
  /** Drops the CAs that have ended before this time. */
  readonly dropBefore?: Date | undefined;
  readonly allowClientCa?: boolean | undefined;
}

export interface Appended {
  readonly certificates: readonly Certificate[];
  readonly added: readonly Certificate[];
  readonly dropped: readonly Certificate[];
  /** Whether the bundle gains or loses a CA, or has a malformed block that Kubernetes skips. */
  readonly changed: boolean;
}

/** Adds CAs to a bundle. It is rebuilt from its certificates, so a bundle with any other PEM block is refused. */
export function appendToBundle(stored: Buffer | undefined, name: string, additions: Additions): Appended {
  const blocks = stored?.toString().trim() ? parsePem(stored, name) : [];
  const other = blocks.find(({ label }) => label !== "CERTIFICATE");
  if (other) {
    throw new InputError(`${name} holds a "${other.label}" block, which a bundle would lose`, {
      fix: "add the CAs to a file or key that holds only certificates",
    });
  }
  const existing = stored && blocks.length > 0 ? parseAllCertificates(stored, name) : [];
  const certificates = unexpired(canonicalBundle([...existing, ...additions.certificates]), additions.dropBefore);
  const [added, dropped] = [missingFrom(existing, certificates), missingFrom(certificates, existing)];
  return {
    certificates,
    added,
    dropped,
    changed: added.length + dropped.length > 0 || blocks.some(({ flaw }) => flaw),
  };
}

/** Refuses to add a CA to a bundle that `verifiers` use to authenticate clients, unless `allowClientCa` is set. */
export function requireClientCaAllowed(
  name: string,
  verifiers: string,
  { added }: Appended,
  additions: Additions,
): void {
  if (added.length === 0 || additions.allowClientCa) return;
  throw new InputError(
    `${name} decides which clients are accepted by ${verifiers}: "${added[0]?.subject}" could issue a client certificate for any user there`,
    {
      fix: "to make clients trust a server, use kubetrust kubeconfig sync; if that CA is meant to sign clients, add --allow-client-ca",
    },
  );
}

/** Drops the certificates that expired before `time`, if it is given. Throws if the bundle would be empty. */
export function unexpired(certificates: readonly Certificate[], time: Date | undefined): Certificate[] {
  const kept = certificates.filter(({ notAfter }) => !time || notAfter >= time);
  if (kept.length === 0) throw new InputError("every certificate has expired, so the bundle would be empty");
  return kept;
}
