// Reads and creates a certificate and its key, in two files or in one Secret.

import type { KeyObject } from "node:crypto";
import { existsSync, rmSync, writeFileSync } from "node:fs";
import { dirname } from "node:path";
import { YEAR } from "../../core/base/duration.ts";
import { InputError } from "../../core/base/errors.ts";
import { selfSign } from "../../core/issuance/issuing.ts";
import { readCertificates } from "../../core/x509/formats/input.ts";
import { authorityIdentity } from "../../core/x509/identity.ts";
import { formatPrivateKey, generateKey, parsePrivateKey } from "../../core/x509/key.ts";
import { makeFolder } from "../../system/host/make-folder.ts";
import { causeOf } from "../../system/host/read-file.ts";
import type { ApiClient } from "../../system/kube/client.ts";
import { SECRETS } from "../../system/kube/resources.ts";
import { CA_KEYS, type ClusterAccess, ifPresent, parseReference, readSource } from "../../system/kube/sources.ts";
import { CLUSTER_LABEL, CLUSTER_SECRET_TYPE } from "./plan/formats.ts";
import type { InputKeyPair } from "./plan/inputs.ts";

export interface PairSource {
  readonly certificate: string;
  readonly key?: string | undefined;
}

/** The default location of a certificate's key. A ConfigMap has none. */
function usualKey(certificate: string): string | undefined {
  const reference = parseReference(certificate);
  if (!reference) return `${certificate.replace(/\.(crt|cer|pem|der|p7b|p7c)$/, "")}.key`;
  const key = (reference.key ?? "tls").replace(/\.crt$/, "");
  return reference.kind === "secret" ? `secret:${reference.namespace}/${reference.name}:${key}.key` : undefined;
}

/** Reads a certificate and, with `withKey`, its key. A named key must exist, but one at the default place need not. */
export async function readPair(pair: PairSource, withKey: boolean, access: ClusterAccess): Promise<InputKeyPair> {
  // In a Secret that has both, ca.crt is the issuer of tls.crt, which is the one that goes with the key.
  const { source, bytes } = await readSource(
    pair.certificate,
    ["tls.crt", ...CA_KEYS.filter((key) => key !== "tls.crt")],
    access,
  );
  const certificates = readCertificates(bytes, source);
  const readKey = async (from: string): Promise<KeyObject | undefined> => {
    const content = await readSource(from, ["tls.key"], access);
    return content.bytes.length > 0 || pair.key ? parsePrivateKey(content.bytes, content.source) : undefined;
  };
  const from = pair.key ?? (bytes.includes("PRIVATE KEY-----") ? pair.certificate : usualKey(source));
  if (!withKey || from === undefined) return { source, certificates };
  return { source, certificates, key: await (pair.key ? readKey(from) : ifPresent(readKey(from))) };
}

export interface NewAuthority {
  readonly commonName: string;
  /** The name of the cluster that it is for. */
  readonly cluster: string;
  readonly now: Date;
}

/** Creates and stores a CA, without overwriting anything. Returns false if another writer created the Secret first. */
export async function createAuthority(
  pair: PairSource,
  { commonName, cluster, now }: NewAuthority,
  client: () => Promise<ApiClient>,
): Promise<boolean> {
  const reference = parseReference(pair.certificate);
  const keyPath = pair.key ?? usualKey(pair.certificate) ?? "";
  if (reference ? reference.kind !== "secret" || reference.key || pair.key : parseReference(keyPath)) {
    throw new InputError(`cannot store a new CA in ${pair.certificate}`, {
      fix: "name two files, or one whole Secret: secret:NS/NAME",
    });
  }
  // The snap reads only RSA keys.
  const key = await generateKey("RSA-2048");
  const { pem } = await selfSign({ identity: authorityIdentity(commonName), key, validity: 10 * YEAR, now }).sign();
  if (!reference) {
    storeInFiles(pair.certificate, pem, keyPath, formatPrivateKey(key));
    return true;
  }
  const metadata = { namespace: reference.namespace, name: reference.name, labels: { [CLUSTER_LABEL]: cluster } };
  const stringData = { "tls.crt": pem, "tls.key": formatPrivateKey(key) };
  try {
    await (await client()).create(SECRETS, { metadata, type: CLUSTER_SECRET_TYPE, stringData });
    return true;
  } catch (error) {
    if ((await import("../../system/kube/client.ts")).isConflict(error)) return false;
    throw error;
  }
}

function storeInFiles(certificatePath: string, certificate: string, keyPath: string, key: string): void {
  if (existsSync(keyPath)) {
    throw new InputError(`${keyPath} exists without ${certificatePath}, and a CA is never replaced`, {
      fix: "restore the certificate, or remove the key if no cluster uses it",
    });
  }
  const written: string[] = [];
  for (const [path, text, mode] of [
    [keyPath, key, 0o600],
    [certificatePath, certificate, 0o644],
  ] as const) {
    try {
      makeFolder(dirname(path), 0o700);
      writeFileSync(path, text, { mode, flag: "wx", flush: true });
      written.push(path);
    } catch (cause) {
      for (const each of written) rmSync(each);
      throw new InputError(`cannot write ${path}: ${causeOf(cause)}`, { cause });
    }
  }
}
