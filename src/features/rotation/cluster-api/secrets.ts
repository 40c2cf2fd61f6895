// Reads a workload cluster's Secrets into a graph, and stores the materials that a plan has changed.
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { decodeBase64, decodeText } from "../../../core/base/text.ts";
import { type PemField, parseKubeconfig } from "../../../core/kubeconfig/read.ts";
import { editKubeconfig, type KubeconfigChange } from "../../../core/kubeconfig/write.ts";
import { graphOf, locationsOf, type Material, type TrustGraph } from "../../../core/trust/model.ts";
import type { Write } from "../../../core/trust/plan.ts";
import { keysInSecret } from "../../../core/trust/secret-keys.ts";
import { formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey, formatPublicKey, keyId, parsePrivateKey, parsePublicKeys } from "../../../core/x509/key.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import type { ClusterObjects } from "../../../system/kube/cluster-api/objects.ts";
import {
  CERTIFICATE_FIELD,
  CLUSTER_SECRET_TYPE,
  KEY_FIELD,
  KUBECONFIG_FIELD,
  type Purpose,
  referenceTo,
  secretOf,
} from "../../../system/kube/cluster-api/secrets.ts";
import { SECRETS, type Secret } from "../../../system/kube/resources.ts";
import { CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA, TOKEN_KEY } from "../plan/targets.ts";

const PURPOSE_OF: Readonly<Record<string, Purpose>> = {
  [CLUSTER_CA]: "ca",
  [ETCD_CA]: "etcd",
  [FRONT_PROXY_CA]: "proxy",
  [TOKEN_KEY]: "sa",
};

export interface ClusterSecrets {
  /** Its authorities have the names of the targets. All other materials are named by their places. */
  readonly graph: TrustGraph;
  /** These are by target, and in the order in which they are written. */
  readonly objects: ReadonlyMap<string, Secret>;
}

const pathOf = ({ metadata }: Secret, field: string): string => `${referenceTo(metadata)}:${field}`;
const bytesOf = ({ data }: Secret, field: string): Buffer => Buffer.from(data?.[field] ?? "", "base64");

/** Reads the Secrets of these targets, and with the cluster CA the kubeconfig. */
export async function readSecrets(
  { client, ref }: ClusterObjects,
  targets: readonly string[],
): Promise<ClusterSecrets> {
  const objects = new Map<string, Secret>();
  const materials: Material[] = [];
  // The kubeconfig goes first. Cluster API makes a missing one anew from the CA's Secret, and the next stage finds it.
  const kubeconfig = targets.includes(CLUSTER_CA) && (await client.get<Secret>(SECRETS, secretOf(ref, "kubeconfig")));
  if (kubeconfig) {
    objects.set("kubeconfig", kubeconfig);
    materials.push(...kubeconfigMaterials(kubeconfig));
  }
  for (const [target, purpose] of Object.entries(PURPOSE_OF).filter(([name]) => targets.includes(name))) {
    const secret = await client.get<Secret>(SECRETS, secretOf(ref, purpose));
    if (!secret) throw new InputError(`the management cluster has no ${referenceTo(secretOf(ref, purpose))}`);
    objects.set(target, secret);
    materials.push(...(target === TOKEN_KEY ? tokenMaterials(secret) : authorityMaterials(secret, target)));
  }
  return { graph: graphOf(materials, [], []), objects };
}

/** Cluster API signs with the first certificate, and gives a machine all of them. */
function authorityMaterials(secret: Secret, name: string): Material[] {
  const [location, keyLocation] = [{ path: pathOf(secret, CERTIFICATE_FIELD) }, { path: pathOf(secret, KEY_FIELD) }];
  const certificates = parseCertificates(bytesOf(secret, CERTIFICATE_FIELD), location.path);
  const key = secret.data?.[KEY_FIELD] ? parsePrivateKey(bytesOf(secret, KEY_FIELD), keyLocation.path) : undefined;
  if (key && !certificates[0].matchesKey(key)) {
    throw new InputError(`${keyLocation.path} is not the key of the first certificate in ${CERTIFICATE_FIELD}`, {
      fix: `see what is wrong with: kubetrust doctor ${referenceTo(secret.metadata)}`,
    });
  }
  return [
    { kind: "authority", name, location, keyLocation, certificate: certificates[0], chain: [], key },
    { kind: "bundle", name: location.path, location, certificates },
  ];
}

function tokenMaterials(secret: Secret): Material[] {
  const [accepted, signing] = [pathOf(secret, CERTIFICATE_FIELD), pathOf(secret, KEY_FIELD)];
  const keys = parsePublicKeys(bytesOf(secret, CERTIFICATE_FIELD), accepted);
  const key = parsePrivateKey(bytesOf(secret, KEY_FIELD), signing);
  return [
    { kind: "token-keys", name: accepted, location: { path: accepted }, keys },
    { kind: "token-keys", name: signing, location: { path: signing }, keys: [key] },
  ];
}

/** A token or a credential plugin does not depend on a CA, and a file that a field names is not kubetrust's to reach. */
function kubeconfigMaterials(secret: Secret): Material[] {
  const path = pathOf(secret, KUBECONFIG_FIELD);
  const { clusters, users } = parseKubeconfig(decodeText(bytesOf(secret, KUBECONFIG_FIELD)), path);
  const embedded = (field: PemField | undefined): Buffer | undefined =>
    field && "data" in field ? decodeBase64(field.data, path) : undefined;
  // Cluster API renews the kubeconfig only in a Secret of its own type.
  const renewer = secret.type === CLUSTER_SECRET_TYPE ? "external" : "nobody";
  const bundles = clusters.flatMap(({ name: entry, authorities }): Material[] => {
    const [pem, name] = [embedded(authorities), `${path} (cluster ${entry})`];
    return pem ? [{ kind: "bundle", name, location: { path, entry }, certificates: parseCertificates(pem, name) }] : [];
  });
  const credentials = users.flatMap(({ name: entry, ...user }): Material[] => {
    const [pem, keyPem, name] = [embedded(user.certificate), embedded(user.key), `${path} (user ${entry})`];
    if (!pem || !keyPem) return [];
    const [[certificate, ...chain], key] = [parseCertificates(pem, name), parsePrivateKey(keyPem, name)];
    const location = { path, entry };
    return [{ kind: "credential", name, location, keyLocation: location, certificate, chain, key, renewer }];
  });
  return [...bundles, ...credentials];
}

/** The Secrets that a write changes, each with its part of the materials. */
export function changedSecrets({ objects }: ClusterSecrets, { materials }: Write): [Secret, Material[]][] {
  return [...objects.values()].flatMap((secret): [Secret, Material[]][] => {
    const own = materials.filter((each) => locationsOf(each).some(({ path }) => path.startsWith(pathOf(secret, ""))));
    return own.length > 0 ? [[secret, own]] : [];
  });
}

function fieldsOf(secret: Secret, materials: readonly Material[]): Record<string, string> {
  const fields: Record<string, string> = {};
  const edits: KubeconfigChange[] = [];
  for (const material of materials) {
    const { entry } = material.location;
    if (material.kind === "token-keys") {
      const [first] = material.keys;
      if (first?.type === "private") fields[KEY_FIELD] = formatPrivateKey(first);
      else fields[CERTIFICATE_FIELD] = material.keys.map(formatPublicKey).join("");
    } else if (material.kind === "bundle") {
      const pem = formatCertificates(material.certificates);
      if (entry === undefined) fields[CERTIFICATE_FIELD] = pem;
      else edits.push({ entry, field: "certificate-authority", pem });
    } else if (material.key && entry === undefined) fields[KEY_FIELD] = formatPrivateKey(material.key);
    else if (material.key && entry !== undefined) {
      const pem = formatCertificates([material.certificate, ...material.chain]);
      edits.push({ entry, field: "client-certificate", pem });
      edits.push({ entry, field: "client-key", pem: formatPrivateKey(material.key) });
    }
  }
  if (edits.length === 0) return fields;
  const text = decodeText(bytesOf(secret, KUBECONFIG_FIELD));
  return { [KUBECONFIG_FIELD]: editKubeconfig(text, pathOf(secret, KUBECONFIG_FIELD), edits) };
}

export interface SecretWriteOptions {
  /** The ids of the CAs' and service-account keys that may leave a Secret, because the node has a copy. */
  readonly discards?: readonly string[] | undefined;
  readonly annotations?: Readonly<Record<string, string>> | undefined;
}

/** Writes each Secret in one request, so that a key and its certificate change together. Returns their references. */
export async function writeSecrets(
  client: ApiClient,
  secrets: ClusterSecrets,
  write: Write,
  { discards = [], annotations }: SecretWriteOptions = {},
): Promise<string[]> {
  const changed = changedSecrets(secrets, write);
  for (const [secret, materials] of changed) {
    const replaced = materials.flatMap(({ name }) => {
      const before = secrets.graph.materials.get(name);
      return before?.kind === "credential" && before.key ? keyId(before.key) : [];
    });
    const encoded = Object.entries(fieldsOf(secret, materials)).map(([field, text]) => [
      field,
      Buffer.from(text).toString("base64"),
    ]);
    const patch = {
      metadata: { resourceVersion: secret.metadata.resourceVersion, annotations },
      data: Object.fromEntries(encoded),
    };
    await client.mergePatch(SECRETS, secret.metadata, patch, { discards: [...discards, ...replaced] });
  }
  return changed.map(([{ metadata }]) => referenceTo(metadata));
}

/** Finds out ahead of a rotation what would stop it halfway: a missing right, or a key that only the Secret has. */
export async function requireWritable(
  client: ApiClient,
  { objects }: ClusterSecrets,
  keysOnNode: readonly string[],
): Promise<void> {
  for (const [target, secret] of objects) {
    const reference = referenceTo(secret.metadata);
    if (secret.immutable)
      throw new KubetrustError(`${reference} is immutable, so the rotation can't update it`, { failure: "refused" });
    const isOnlyCopy = keysInSecret(secret).some(({ id, field }) => field === KEY_FIELD && !keysOnNode.includes(id));
    if (isOnlyCopy && target !== "kubeconfig") {
      throw new KubetrustError(`${reference} holds a private key that this node lacks, and switch would destroy it`, {
        fix: "put that key beside its certificate on this node",
        failure: "would-break-trust",
      });
    }
    await client.mergePatch(SECRETS, secret.metadata, {}, { dryRun: true });
  }
}
