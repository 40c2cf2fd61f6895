// A cluster's CAs and certificates, in memory and as the files that a cluster document names.
import { generateKeyPairSync } from "node:crypto";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { stringify } from "yaml";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";

export const HOST = "api.demo.example.com";
export const TOKEN = "abcdef.0123456789abcdef";

/** As Canonical's provider makes them: RSA, one name for both, and no intermediate below. */
function providerCa(name: string) {
  const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey;
  return makeAuthority(name, { key, commonName: "kubernetes", pathLength: 0 });
}

export const root = providerCa("root");
export const client = providerCa("client");
export const kube = makeAuthority("kube-ca");
export const corporate = makeAuthority("corporate");
export const issuing = makeAuthority("issuing", { issuer: corporate });
export const named = makeCredential("named", issuing, { sans: [HOST] });

export const pem = (...holders) => holders.map(({ certificate }) => certificate.pem).join("");
export const keyPem = ({ key }) => formatPrivateKey(key);
export const example = (name: string) =>
  readFileSync(new URL(`../../examples/bootstrap/${name}`, import.meta.url), "utf8");

export function clusterYaml(fields = {}): string {
  const document = { apiVersion: "kubetrust.dev/v1alpha1", kind: "ClusterBootstrap", name: "demo", endpoint: HOST };
  return stringify({ ...document, ...fields }, { version: "1.1" });
}

/** The CAs at their default paths, a named certificate with its chain, and a token. */
export const FILES = {
  "tls/root-ca.crt": pem(root),
  "tls/root-ca.key": keyPem(root),
  "tls/client-ca.crt": pem(client),
  "tls/client-ca.key": keyPem(client),
  "tls/kube-ca.crt": pem(kube),
  "named.crt": pem(named, issuing, corporate),
  token: `${TOKEN}\n`,
};

/** Writes each file whose text is not undefined, and returns the folder. */
export function writeFiles(folder: string, files: Record<string, string | undefined>): string {
  for (const [name, text] of Object.entries(files)) {
    if (text === undefined) continue;
    mkdirSync(dirname(join(folder, name)), { recursive: true });
    writeFileSync(join(folder, name), text);
  }
  return folder;
}

/** The files of an Ignition config by path. Independent of the product's reader. */
export function ignitionFiles(config): Record<string, string> {
  return Object.fromEntries(
    config.storage.files.map(({ path, contents }) => [path, atob(contents.source.split(",")[1])]),
  );
}

/** All that a render without a warning says: when its certificates end. */
export const ONLY_ENDS = /^((each of )?the (CA|certificate) ".*" expires at \S+, in \w+\n)+$/;
