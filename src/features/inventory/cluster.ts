// Lists every TLS Secret and caBundle of a cluster, whoever manages it. No private key is kept.
import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { decodeBase64 } from "../../core/base/text.ts";
import { type Certificate, parseCertificates } from "../../core/x509/certificate.ts";
import { parsePrivateKey } from "../../core/x509/key.ts";
import { type ApiClient, ApiError, type ListOptions } from "../../system/kube/client.ts";
import { type ApiObject, type Resource, SECRETS, type Secret } from "../../system/kube/resources.ts";
import { TARGET_RESOURCES } from "../webhook/ensure.ts";
import { certificatesIn, secretOwner } from "../webhook/plan/secrets.ts";
import { targetsIn, type WebhookTarget } from "../webhook/plan/targets.ts";

interface Stored {
  /** The list is empty if there are no certificates, or if they cannot be read. */
  readonly certificates: readonly Certificate[];
  /** Why they cannot be read. */
  readonly damage: string | undefined;
}

export interface TlsSecret extends Stored {
  readonly namespace: string;
  readonly name: string;
  readonly managedBy: string | undefined;
  /** Its `ca.crt`. */
  readonly authorities: readonly Certificate[];
  /** Why `tls.key` does not match the certificate. */
  readonly keyFault: string | undefined;
}

export interface CaBundle extends Stored {
  readonly target: WebhookTarget;
}

export interface Inventory {
  readonly secrets: readonly TlsSecret[];
  readonly caBundles: readonly CaBundle[];
  /** The kinds that the caller may not list. The others are still covered. */
  readonly refused: readonly { readonly resource: Resource; readonly error: ApiError }[];
}

/** With a `namespace`, this reads only its Secrets and the caBundles that point at its Services. */
export async function readInventory(client: ApiClient, namespace: string | undefined): Promise<Inventory> {
  const refused: { resource: Resource; error: ApiError }[] = [];
  async function collect<T>(resource: Resource, options: ListOptions, read: (item: ApiObject) => T[]): Promise<T[]> {
    const found: T[] = [];
    try {
      for await (const { items } of client.pages(resource, { pageSize: 100, ...options })) {
        found.push(...items.flatMap(read));
      }
    } catch (error) {
      if (!(error instanceof ApiError) || error.status !== 403) throw error;
      refused.push({ resource, error });
    }
    return found;
  }
  const bundlesIn = (object: ApiObject): CaBundle[] =>
    targetsIn(object)
      .filter(({ service }) => namespace === undefined || service?.startsWith(`${namespace}/`))
      .map((target) => ({ target, ...readCertificates(target.caBundle, "its caBundle") }));
  const [secrets, ...caBundles] = await Promise.all([
    collect(SECRETS, { namespace, fieldSelector: "type=kubernetes.io/tls" }, (secret) => [readSecret(secret)]),
    ...TARGET_RESOURCES.map((resource) => collect(resource, {}, bundlesIn)),
  ]);
  refused.sort((a, b) => a.resource.plural.localeCompare(b.resource.plural));
  return { secrets, caBundles: caBundles.flat(), refused };
}

function readCertificates(base64: string | undefined, source: string): Stored {
  try {
    return { certificates: base64 ? parseCertificates(decodeBase64(base64, source), source) : [], damage: undefined };
  } catch (error) {
    if (!(error instanceof InputError)) throw error;
    return { certificates: [], damage: error.message };
  }
}

function readSecret(secret: Secret): TlsSecret {
  const { metadata, data = {} } = secret;
  const { certificates, damage } = readCertificates(data["tls.crt"], "its tls.crt");
  const [leaf] = certificates;
  const isOurs = metadata.annotations?.["kubetrust.dev/managed-by"] !== undefined;
  return {
    namespace: metadata.namespace ?? "",
    name: metadata.name,
    managedBy: secretOwner(secret) ?? (isOurs ? "kubetrust" : metadata.labels?.["app.kubernetes.io/managed-by"]),
    certificates,
    damage: damage ?? (leaf ? undefined : "its tls.crt is empty"),
    authorities: certificatesIn(data["ca.crt"]),
    keyFault: leaf && keyFaultOf(leaf, data["tls.key"] ?? ""),
  };
}

function keyFaultOf(leaf: Certificate, base64: string): string | undefined {
  try {
    const key = parsePrivateKey(decodeBase64(base64, "its tls.key"), "its tls.key");
    return leaf.matchesKey(key) ? undefined : "its tls.key is not the key of its tls.crt";
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return error.message;
  }
}

/** For each caBundle, the TLS Secrets of its Service's namespace whose certificate has the name that is dialled. */
export function servingSecrets({ secrets }: Inventory): (target: WebhookTarget) => readonly TlsSecret[] {
  const byName = new Map<string, TlsSecret[]>();
  for (const secret of secrets) {
    for (const name of new Set(secret.certificates[0]?.sans.map(({ value }) => value.toLowerCase()))) {
      const key = `${secret.namespace}/${name}`;
      if (!byName.get(key)?.push(secret)) byName.set(key, [secret]);
    }
  }
  return ({ service, host }): TlsSecret[] =>
    [host, host.replace(/^[^.]*/, "*")].flatMap((name) => byName.get(`${service?.split("/")[0]}/${name}`) ?? []);
}
