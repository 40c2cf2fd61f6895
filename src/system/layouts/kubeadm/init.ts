// Plans all of kubeadm's certificates, keys and kubeconfigs. Valid files are kept, and a CA is never replaced.

import type { KeyObject } from "node:crypto";
import { createPublicKey } from "node:crypto";
import { join } from "node:path";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { requireCorrectClock } from "../../../core/issuance/clock.ts";
import { defectOf } from "../../../core/issuance/due.ts";
import { canSign, issue, selfSign } from "../../../core/issuance/issuing.ts";
import { nextKey, reissue } from "../../../core/issuance/reissue.ts";
import { hasSan } from "../../../core/issuance/selection.ts";
import { formatServer } from "../../../core/kubeconfig/read.ts";
import { formatKubeconfig } from "../../../core/kubeconfig/write.ts";
import { type Authority, allOf, type Credential, find, type Material } from "../../../core/trust/model.ts";
import type { CertificateFile, FileWrite } from "../../../core/trust/plan.ts";
import { restartsFor } from "../../../core/trust/plan.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import { authorityIdentity, type LeafProfile, leafIdentity } from "../../../core/x509/identity.ts";
import { formatPrivateKey, generateKey, type KeyType, parsePrivateKey, successorType } from "../../../core/x509/key.ts";
import { SignerError } from "../../../core/x509/signer.ts";
import { keyRecordWrite } from "../../signers/record.ts";
import { openSigner, readPublicKey } from "../../signers/signer.ts";
import type { InitItem, InitPlan, InitRequest } from "../installer.ts";
import type { NodeGraph } from "../layout.ts";
import { AUTHORITY_FILES, type AuthorityName, KUBERNETES_DIR, LEAVES, type LeafName } from "./names.ts";
import { AUTHORITY_SUBJECTS, type KubeconfigProfile, kubeconfigProfiles, leafProfiles } from "./profiles.ts";
import { requireJoinableTokenKey } from "./versions.ts";

type Part = InitItem & { readonly materials?: readonly Material[]; readonly files?: readonly CertificateFile[] };

export async function planInit(node: NodeGraph, request: InitRequest): Promise<InitPlan> {
  const planner = new InitPlanner(node, request);
  const leaves = Object.entries(leafProfiles(request)) as [LeafName, LeafProfile][];
  const hasAdmin = node.files.exists(join(KUBERNETES_DIR, "admin.conf"));
  const kubeconfigs = Object.entries(node.isDetached ? {} : kubeconfigProfiles(request)).filter(
    // Only the first node has super-admin.conf, and many administrators remove it there.
    ([name]) => name !== "super-admin.conf" || !hasAdmin || node.files.exists(join(KUBERNETES_DIR, name)),
  );
  const parts = await Promise.all([
    ...[...planner.authorities].map(async ([name, pending]): Promise<Part> => {
      const authority = await pending;
      return node.materials.has(name) ? { name, action: "kept" } : { name, action: "created", materials: [authority] };
    }),
    ...leaves
      .filter(([name]) => planner.authorities.has(LEAVES[name].authority))
      .map(([name, profile]) => planner.leaf(name, profile)),
    planner.tokenKeys(),
    ...kubeconfigs.map(([name, profile]) => planner.kubeconfig(name, profile)),
  ]);
  const materials = parts.flatMap((part) => part.materials ?? []);
  const files = [...parts.flatMap((part) => part.files ?? []), ...signerRecord(node, materials)];
  if (materials.length + files.length > 0) requireCorrectClock(node, request.now);
  const replaced = parts.filter(({ action }) => action === "replaced").map(({ name }) => name);
  const write = { action: "write", materials, files, reason: "missing or not valid" } as const;
  return {
    steps: materials.length + files.length > 0 ? [write, ...restartsFor(node, replaced)] : [],
    items: parts.map(({ name, action, reason }) => ({ name, action, reason })),
  };
}

/** Records the signers of new CAs, so that later commands need no `--ca-key`. */
function signerRecord({ files }: NodeGraph, materials: readonly Material[]): FileWrite[] {
  const entries = materials.flatMap((each) =>
    each.kind === "authority" && each.signer?.uri ? [[each.certificate.keyId, each.signer.uri] as const] : [],
  );
  if (new Map(entries).size < entries.length) {
    throw new InputError("two CAs are given the same key, so each one's clients would be accepted as the other's", {
      fix: "give each CA a key of its own",
    });
  }
  return entries.length > 0 ? [keyRecordWrite(files, entries)] : [];
}

class InitPlanner {
  readonly authorities: Map<AuthorityName, Promise<Authority>> = new Map();
  readonly #node: NodeGraph;
  readonly #request: InitRequest;
  readonly #keyType: KeyType;

  constructor(node: NodeGraph, request: InitRequest) {
    this.#node = node;
    this.#request = request;
    const ca = find(node, "authority", "ca");
    this.#keyType = request.keyType ?? (ca ? successorType(ca.certificate.publicKey) : "RSA-2048");
    const externalEtcd = request.externalEtcd || (node.pods.has("kube-apiserver") && !node.pods.has("etcd"));
    for (const name of Object.keys(AUTHORITY_FILES) as AuthorityName[]) {
      if (name !== "etcd-ca" || !externalEtcd) this.authorities.set(name, this.#authority(name));
    }
  }

  #locations(file: string): Pick<Credential, "location" | "keyLocation"> {
    const path = join(this.#node.certDir, file);
    return { location: { path: `${path}.crt` }, keyLocation: { path: `${path}.key` } };
  }

  async #authority(name: AuthorityName): Promise<Authority> {
    const node = this.#node;
    const { location, keyLocation } = this.#locations(AUTHORITY_FILES[name]);
    const [existing, damage] = [find(node, "authority", name), node.damage.find((each) => each.name === name)];
    if (existing && !damage) return existing;
    const orphan = allOf(node, "credential").find(
      (each) =>
        (each.name in LEAVES ? LEAVES[each.name as LeafName].authority : "ca") === name &&
        each.name !== "kubelet-serving" &&
        !each.name.startsWith("sni:"),
    );
    if (existing || orphan || node.files.exists(location.path) || node.files.exists(keyLocation.path)) {
      const cause = damage?.message ?? `${location.path} is missing, yet ${orphan?.location.path} was signed by it`;
      throw new KubetrustError(`${cause}, and init never replaces a CA`, {
        fix: damage?.fix ?? "restore the CA from another control-plane node or a backup",
        failure: "damaged",
      });
    }
    const { caValidity: validity, now } = this.#request;
    const order = { identity: authorityIdentity(AUTHORITY_SUBJECTS[name]), validity, now };
    const authority = { kind: "authority", name, location, keyLocation, chain: [] } as const;
    const uri = node.options.caKeys?.[name];
    if (uri === undefined) {
      const key = await generateKey(this.#keyType);
      return { ...authority, certificate: selfSign({ ...order, key }), key };
    }
    const key = await readPublicKey(uri);
    if (!key)
      throw new SignerError(uri, "missing-key", "there is no such key", { fix: "create it in the signer first" });
    const signer = openSigner(uri, key);
    return { ...authority, certificate: selfSign({ ...order, key }, signer), key: undefined, signer };
  }

  async #signer(name: AuthorityName, leaf: string): Promise<Authority> {
    const authority = await this.authorities.get(name);
    if (authority && canSign(authority)) return authority;
    throw new KubetrustError(`cannot issue ${leaf}: the key of ${name} is not on this node`, {
      fix: "put that certificate in place from the external CA, name its key with --ca-key, or run init where the key is",
      failure: "ca-unusable",
    });
  }

  async #issue(
    authority: AuthorityName,
    name: string,
    profile: LeafProfile,
  ): Promise<Omit<Credential, "location" | "keyLocation"> & { key: KeyObject }> {
    const [key, issuer] = await Promise.all([generateKey(this.#keyType), this.#signer(authority, name)]);
    const { validity, now } = this.#request;
    const certificate = issue({ identity: leafIdentity(profile), key, validity, now }, issuer);
    return { kind: "credential", name, certificate, chain: [], key, authority, renewer: "kubetrust" };
  }

  /** Keeps a credential that works, and otherwise reissues it with the identity that it has. */
  async #existing(credential: Credential, authority: AuthorityName, { sans = [] }: LeafProfile): Promise<Part> {
    const { name, renewer, copyOf } = credential;
    const { validity, now } = this.#request;
    const lacking = sans.find((san) => !hasSan(credential, san));
    const expected = renewer === "external" ? undefined : find(this.#node, "authority", credential.authority);
    const reason = defectOf(credential, expected, now) ?? (lacking && `it lacked the name ${lacking.value}`);
    if (!reason || copyOf) return { name, action: "kept" };
    const [key, issuer] = await Promise.all([nextKey(this.#node, credential, {}), this.#signer(authority, name)]);
    return {
      name,
      action: "replaced",
      reason,
      materials: [reissue(credential, issuer, { key, validity, now, addSans: sans })],
    };
  }

  #fresh(name: string): InitItem {
    const damage = this.#node.damage.find((each) => each.name === name && each.code !== "missing");
    return { name, action: damage ? "replaced" : "created", reason: damage?.message };
  }

  async leaf(name: LeafName, profile: LeafProfile): Promise<Part> {
    const { file, authority } = LEAVES[name];
    const existing = find(this.#node, "credential", name);
    if (existing) return this.#existing(existing, authority, profile);
    const stored = this.#locations(file);
    const elsewhere = this.#node.damage.find(
      (each) => each.name === name && each.location.path !== stored.location.path,
    );
    if (elsewhere)
      throw new KubetrustError(`${elsewhere.message}, and init writes only kubeadm's own paths`, {
        failure: "unsupported-layout",
      });
    return { ...this.#fresh(name), materials: [{ ...(await this.#issue(authority, name, profile)), ...stored }] };
  }

  async kubeconfig(name: string, profile: KubeconfigProfile): Promise<Part> {
    const client = this.#node.clients.find((each) => each.name === name);
    const existing = find(this.#node, "credential", client?.credential);
    if (existing) return this.#existing(existing, "ca", profile);
    if (client && !client.credential) return { name, action: "kept" };
    const { certificate, key } = await this.#issue("ca", name, profile);
    const ca = await this.#signer("ca", name);
    const trusted = find(this.#node, "bundle", this.#node.apiServer?.clientCa)?.certificates ?? [ca.certificate];
    const format = (certificates: readonly Certificate[]): string =>
      formatKubeconfig({
        clusterName: this.#request.clusterName,
        server: formatServer(profile.server),
        authorities: formatCertificates(certificates.slice(1)),
        userName: profile.commonName,
        credential: { certificate: formatCertificates(certificates.slice(0, 1)), key: formatPrivateKey(key) },
      });
    const file = { path: join(KUBERNETES_DIR, name), certificates: [certificate, ...trusted], format };
    return { ...this.#fresh(name), files: [file] };
  }

  async tokenKeys(): Promise<Part> {
    const { files, certDir } = this.#node;
    const [keyPath, publicPath] = [join(certDir, "sa.key"), join(certDir, "sa.pub")];
    const stored = files.read(keyPath);
    if (!stored && files.exists(publicPath)) {
      throw new KubetrustError(
        `${keyPath} is missing although sa.pub exists, and a new one would invalidate every token`,
        {
          fix: "restore it from another control-plane node or a backup",
          failure: "would-break-trust",
        },
      );
    }
    const key = stored ? parsePrivateKey(stored, keyPath) : await generateKey(this.#keyType);
    if (!stored) requireJoinableTokenKey(key, this.#request.version);
    if (files.exists(publicPath)) return { name: "sa", action: "kept" };
    const materials: Material[] = [
      { kind: "token-keys", name: "sa.pub", location: { path: publicPath }, keys: [createPublicKey(key)] },
    ];
    if (!stored) materials.push({ kind: "token-keys", name: "sa.key", location: { path: keyPath }, keys: [key] });
    return { name: "sa", action: "created", materials };
  }
}
