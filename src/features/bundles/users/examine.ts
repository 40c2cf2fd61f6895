// Finds the users of a kubeconfig that this cluster may renew, and the CAs that its entries for this cluster lack.
import type { KeyObject } from "node:crypto";
import { InputError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import type { ClusterEntry, UserEntry } from "../../../core/kubeconfig/read.ts";
import { canonicalBundle, missingFrom } from "../../../core/trust/bundle.ts";
import { locationsOf } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { type Certificate, type Certificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { parsePrivateKey } from "../../../core/x509/key.ts";
import { parsePem } from "../../../core/x509/pem.ts";
import { verifyChain } from "../../../core/x509/verify.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import type { FieldContent, UserKubeconfig } from "./file.ts";
import type { ClusterCas } from "./issuer.ts";

/** A user entry whose certificate this cluster's CA has signed, and whose key matches. */
export interface VerifiedUser {
  readonly file: UserKubeconfig;
  readonly entry: UserEntry;
  readonly certificate: Certificate;
  readonly key: KeyObject;
  readonly stored: { readonly certificate: FieldContent; readonly key: FieldContent };
}

/** The new CA data of a cluster entry. */
export interface CaUpdate {
  readonly file: UserKubeconfig;
  readonly entry: string;
  readonly certificates: readonly Certificate[];
  readonly added: readonly Certificate[];
  readonly removed: readonly Certificate[];
}

export interface Examined {
  readonly users: readonly VerifiedUser[];
  readonly updates: readonly CaUpdate[];
  readonly warnings: readonly Notice[];
}

/** Refuses a file that is the node's own, since those are renewed with their restarts. */
export function requireNotNodes(node: NodeGraph, path: string | undefined, what: string): void {
  const isAt = (other: string): boolean => node.files.realPath(other) === path;
  const credential = [...node.materials.values()].find(
    (each) => each.kind !== "bundle" && locationsOf(each).some((location) => isAt(location.path)),
  );
  const name = node.clients.find((client) => isAt(client.path))?.name ?? credential?.name;
  if (name === undefined) return;
  const where = node.files.root === "/" ? "" : ` --root ${shellQuote(node.files.root)}`;
  throw new InputError(`${what} is this node's own ${name}, and not a user's`, {
    fix: `the node's files are renewed, with the restarts that they need, by: kubetrust renew${where}`,
  });
}

/** It throws unless the file has a user to renew, and if a user of this cluster fails a check. */
export function examine(node: NodeGraph, file: UserKubeconfig, cas: ClusterCas, only?: readonly string[]): Examined {
  const { clusters, contexts } = file.config;
  const trust = new Map(clusters.map((cluster) => [cluster.name, trustedBy(file, cluster)]));
  const ownIds = [...[...cas.own, ...cas.server.slice(0, 1)].map(({ keyId }) => keyId), ...cas.leaked];
  const isOurs = (name: string): boolean =>
    trust.get(name)?.certificates.some(({ keyId }) => ownIds.includes(keyId)) ?? false;
  const usedWith = new Map<string | undefined, string[]>();
  for (const { user, cluster } of contexts) usedWith.set(user, [...(usedWith.get(user) ?? []), cluster]);

  const users: VerifiedUser[] = [];
  const skipped: (Notice & { readonly isExpected: boolean })[] = [];
  const entries = new Set(clusters.map(({ name }) => name).filter(isOurs));
  for (const entry of file.config.users.filter(({ name }) => only?.includes(name) ?? true)) {
    const used = usedWith.get(entry.name) ?? [];
    const isExpected = only !== undefined || used.some(isOurs);
    const verdict = verify(
      node,
      file,
      entry,
      cas,
      used.flatMap((name) => trust.get(name)?.certificates ?? []),
      isExpected,
    );
    if ("message" in verdict) {
      if (only) throw new InputError(verdict.message, verdict);
      skipped.push({ ...verdict, isExpected });
      continue;
    }
    users.push(verdict);
    // An entry that has lost the cluster's CA is known by its user.
    if (!used.some(isOurs)) for (const name of used) entries.add(name);
  }
  if (users.length === 0 && !only) {
    const cause = skipped.find(({ isExpected }) => isExpected) ?? skipped[0];
    throw new InputError(cause?.message ?? `${file.path} has no user`, cause);
  }

  const updates = clusters.flatMap((cluster): CaUpdate[] => {
    // CA data would turn off the host's trust store, and kubectl refuses it beside insecure-skip-tls-verify.
    if (!entries.has(cluster.name) || !cluster.authorities || cluster.insecureSkipTlsVerify || users.length === 0)
      return [];
    const { certificates: trusted = [], isFlawed } = trust.get(cluster.name) ?? {};
    const isSound = ({ keyId }: Certificate): boolean => !cas.leaked.includes(keyId);
    const wanted = cas.server.filter(isSound);
    const certificates = canonicalBundle([...wanted, ...trusted.filter(isSound)]);
    const [added, removed] = [missingFrom(trusted, certificates), missingFrom(certificates, trusted)];
    const changes = wanted.length > 0 && (added.length + removed.length > 0 || isFlawed);
    return changes ? [{ file, entry: cluster.name, certificates, added, removed }] : [];
  });
  const warnings = skipped
    .filter(({ isExpected }) => isExpected)
    .map(({ message, fix }) => ({ message: `skipped: ${message}`, fix }));
  return { users, updates, warnings };
}

/** `isFlawed` means that Go can't read all of the entry's CAs. */
function trustedBy(
  file: UserKubeconfig,
  { authorities }: ClusterEntry,
): { certificates: readonly Certificate[]; isFlawed: boolean } {
  try {
    if (!authorities) return { certificates: [], isFlawed: false };
    const { bytes, source } = file.read(authorities, "certificate-authority");
    return {
      certificates: parseCertificates(bytes, source),
      isFlawed: parsePem(bytes, source).some(({ flaw }) => flaw),
    };
  } catch (error) {
    if (error instanceof InputError) return { certificates: [], isFlawed: true };
    throw error;
  }
}

/**
 * Returns the user, or why it is none of this cluster's to renew. `trusted` are the CAs of the clusters that it is used
 * with, and `isExpected` says that one of those is this cluster.
 */
function verify(
  node: NodeGraph,
  file: UserKubeconfig,
  entry: UserEntry,
  cas: ClusterCas,
  trusted: readonly Certificate[],
  isExpected: boolean,
): VerifiedUser | Notice {
  const who = `user "${entry.name}" of ${file.path}`;
  if (!entry.certificate) {
    return {
      message: `${who} has ${entry.token ? "a token" : "a credential plugin, a token file or no credential"}, and no client certificate`,
      fix: "whoever issued that credential renews it; to update only the CAs, use: kubetrust kubeconfig sync",
    };
  }
  let stored: FieldContent;
  let certificates: Certificates;
  try {
    stored = file.read(entry.certificate, "client-certificate");
    certificates = parseCertificates(stored.bytes, stored.source);
  } catch (error) {
    if (isExpected || !(error instanceof InputError)) throw error;
    return { message: error.message, fix: error.fix };
  }
  const [certificate, ...chain] = certificates;
  const issuer = [...cas.accepted, ...trusted].find((ca) => certificate.isSignedBy(ca));
  if (issuer && cas.leaked.includes(issuer.keyId)) {
    throw new InputError(`the CA that signed ${who} has leaked, so anyone could have made this certificate`, {
      fix: `once the new CA signs, ${createAnew(certificate)}`,
    });
  }
  if (!cas.own.some((ca) => certificate.isSignedBy(ca))) return foreignNotice(who, certificate, chain, cas);

  for (const field of [entry.certificate, entry.key])
    requireNotNodes(node, file.referent(field), `the credential of ${who}`);
  if (certificate.isCA || !detailsOf(certificate).usages.includes("client"))
    throw new InputError(`"${certificate.subject}", of ${who}, is not a client certificate`);
  const withoutKey = `the person can renew it where their key is; or ${createAnew(certificate)} --csr FILE`;
  if (!entry.key) throw new InputError(`${who} has no client key`, { fix: withoutKey });
  try {
    const keyStored = file.read(entry.key, "client-key");
    const key = parsePrivateKey(keyStored.bytes, keyStored.source);
    if (certificate.matchesKey(key))
      return { file, entry, certificate, key, stored: { certificate: stored, key: keyStored } };
    throw new InputError(`${keyStored.source} is not the key of "${certificate.subject}", the certificate of ${who}`);
  } catch (error) {
    if (!(error instanceof InputError) || error.fix) throw error;
    throw new InputError(error.message, { cause: error, fix: withoutKey });
  }
}

function foreignNotice(who: string, certificate: Certificate, chain: readonly Certificate[], cas: ClusterCas): Notice {
  const { faults } = verifyChain(certificate, {
    intermediates: chain,
    roots: cas.accepted,
    usage: "client",
    now: new Date(),
  });
  if (!faults.some(({ code }) => code === "unknown-authority")) {
    return {
      message: `${who} is from "${certificate.issuer}", which the API server accepts, but which is not the cluster's CA`,
      fix: "ask that CA for a new certificate",
    };
  }
  return {
    message: `this cluster's CA did not sign ${who}: its issuer "${certificate.issuer}" is another cluster's CA, or a retired one`,
    fix: `renew it on its own cluster; if its CA was retired, ${createAnew(certificate)}`,
  };
}

/** The identity in this advice comes from a certificate that was not verified. */
function createAnew(certificate: Certificate): string {
  const { commonName, organizations } = detailsOf(certificate);
  const flags = [`--name=${commonName}`, ...organizations.map((group) => `--group=${group}`)].map(shellQuote);
  return `confirm the user's identity and groups, and run: kubetrust kubeconfig create user ${flags.join(" ")}`;
}
