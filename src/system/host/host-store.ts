// The host's trust store, which a Go client reads only if its kubeconfig names no CA.
import { join } from "node:path";
import { InputError } from "../../core/base/errors.ts";
import { type Certificates, parseCertificates } from "../../core/x509/certificate.ts";
import type { NodeFiles } from "./files.ts";

export interface StoreFile {
  readonly path: string;
  readonly certificates: Certificates;
}

/** Go reads the first of these that exists, and every file in the folders. */
const BUNDLES = [
  "/etc/ssl/certs/ca-certificates.crt",
  "/etc/pki/tls/certs/ca-bundle.crt",
  "/etc/ssl/ca-bundle.pem",
  "/etc/pki/tls/cacert.pem",
  "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
  "/etc/ssl/cert.pem",
];
const FOLDERS = ["/etc/ssl/certs", "/etc/pki/tls/certs"];
/** Where administrators put a CA for the store to be built from. */
const SOURCES = ["/usr/local/share/ca-certificates", "/etc/pki/ca-trust/source/anchors"];

/** A trust store may hold files that are not certificates. They are skipped, as in Go. */
function unlessUnreadable<T>(read: () => T[]): T[] {
  try {
    return read();
  } catch (error) {
    if (error instanceof InputError) return [];
    throw error;
  }
}

/** The files of the store, the smallest first. `withSources` adds those that it is built from. */
export function readHostStore(files: NodeFiles, withSources = false): StoreFile[] {
  const { SSL_CERT_FILE, SSL_CERT_DIR } = files.root === "/" ? process.env : {};
  const folders = [...(withSources ? SOURCES : []), ...(SSL_CERT_DIR ? SSL_CERT_DIR.split(":") : FOLDERS)];
  const paths = [
    ...folders.flatMap((folder) => unlessUnreadable(() => files.list(folder).map((name) => join(folder, name)))),
    ...(SSL_CERT_FILE ? [SSL_CERT_FILE] : BUNDLES.filter((path) => files.exists(path)).slice(0, 1)),
  ];
  return [...new Set(paths.flatMap((path) => unlessUnreadable(() => [files.realPath(path)])))]
    .flatMap((path) =>
      unlessUnreadable(() => [{ path, certificates: parseCertificates(files.read(path) ?? "", path) }]),
    )
    .sort((a, b) => a.certificates.length - b.certificates.length);
}
