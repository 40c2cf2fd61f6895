// Renews people's certificates through the CSR API, for a machine that does not have the CA's key.

import { createHash, randomBytes } from "node:crypto";
import { formatDuration, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { valueAt } from "../../../core/base/yaml.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { labelled } from "../../../core/trust/labels.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { type ServerTrustInputs, serverTrust } from "../../../core/trust/server-trust.ts";
import { type Certificate, type Certificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { leafIdentity } from "../../../core/x509/identity.ts";
import { createCsr } from "../../../core/x509/issue.ts";
import { formatPrivateKey, keyId } from "../../../core/x509/key.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { ApiClient, ApiError, type Connection, isConflict } from "../../../system/kube/client.ts";
import { REQUESTS, waitForCertificate } from "../../../system/kube/kubelet-csr.ts";
import { CONFIG_MAPS, type ConfigMap } from "../../../system/kube/resources.ts";
import { AUTHENTICATION, CLUSTER_INFO, readPublished } from "../../../system/node/cluster-steps.ts";
import { CA_ROTATIONS, type CARotation, involvesWorkers } from "../../rotation/cluster/resources.ts";
import { type ClusterCas, isSameLine, lowest, type Order, type UserIssuer } from "./issuer.ts";

const SIGNER = "kubernetes.io/kube-apiserver-client";
const SHORTEST = 10 * MINUTE;

export interface Requester {
  readonly connection: Connection;
  /** The file whose credential makes the requests. */
  readonly source: string;
  /** The cluster's CAs, if this machine is one of its control-plane nodes. */
  readonly cas?: ClusterCas | undefined;
}

export interface CsrApiOptions {
  readonly given: ServerTrustInputs;
  /** The ids of the keys that this machine knows to have leaked. */
  readonly leaked: readonly string[];
  /** False leaves the approval to somebody else, even if the requester has the right. */
  readonly approve: boolean;
  readonly timeout: number;
  readonly progress: (message: string) => void;
}

export async function csrApiIssuer(requester: Requester, options: CsrApiOptions): Promise<UserIssuer> {
  const { connection, source } = requester;
  if (connection.insecureSkipTlsVerify) {
    throw new InputError(
      `${source} has insecure-skip-tls-verify, so the CAs that its server publishes can't be trusted`,
      {
        fix: "give a kubeconfig that verifies the server with --kubeconfig",
      },
    );
  }
  const client = new ApiClient(connection);
  const rights = await Promise.all([
    isAllowed(client, { verb: "create" }),
    isAllowed(client, { verb: "get" }),
    isAllowed(client, { verb: "update", subresource: "approval" }),
    ...[SIGNER, "kubernetes.io/*"].map((name) => isAllowed(client, { verb: "approve", resource: "signers", name })),
  ]);
  const [mayCreate, mayGet, mayUpdate, ...forSigner] = rights;
  if (!mayCreate || !mayGet) {
    throw new KubetrustError(`the user of ${source} may not create and get certificatesigningrequests`, {
      fix: "have an administrator grant those two verbs with a ClusterRole, or give their kubeconfig with --kubeconfig",
      failure: "api-denied",
    });
  }
  const approves = options.approve && mayUpdate === true && forSigner.includes(true);
  const { cas, warnings } = requester.cas
    ? { cas: requester.cas, warnings: [] }
    : await readCas(client, connection, options);
  return {
    via: "csr-api",
    description: `through the CSR API of ${client.server}, as the user of ${source}, ${approves ? "who also approves" : "and wait for someone else to approve it"}`,
    cas,
    warnings,
    client,
    async check(order: Order): Promise<void> {
      requireAdmissible(order);
      if (!requester.cas && new Set(cas.own.map((ca) => ca.keyId)).size > 1)
        await requireStillAccepted(connection, order);
    },
    issue: (order) => request(client, order, cas, approves, options),
  };
}

async function isAllowed(client: ApiClient, attributes: Readonly<Record<string, string>>): Promise<boolean> {
  const resourceAttributes = { group: "certificates.k8s.io", resource: REQUESTS.plural, ...attributes };
  const review = await client.json({
    method: "POST",
    path: "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
    body: { apiVersion: "authorization.k8s.io/v1", kind: "SelfSubjectAccessReview", spec: { resourceAttributes } },
    action: "ask the API server what this user may do",
  });
  return valueAt(review, "status", "allowed") === true;
}

/** Resolves to undefined for what the requester may not read, or the cluster does not have. */
async function ifReadable<T>(reading: Promise<T>): Promise<T | undefined> {
  try {
    return await reading;
  } catch (error) {
    if (error instanceof ApiError && [401, 403, 404].includes(error.status ?? 0)) return undefined;
    throw error;
  }
}

/** The CAs that the cluster publishes for verifying its API server. kubeadm shows cluster-info only to the anonymous. */
async function readServerCas(
  client: ApiClient,
  { server, ca, tlsServerName, proxy }: Connection,
): Promise<readonly Certificate[]> {
  const ref = { namespace: "kube-public", name: "kube-root-ca.crt" };
  const pem = (await ifReadable(client.get<ConfigMap>(CONFIG_MAPS, ref)))?.data?.["ca.crt"];
  if (pem) return parseCertificates(pem, ref.name);
  const anonymous = new ApiClient({ server, ca, tlsServerName, proxy });
  const published = await ifReadable(readPublished(anonymous, [CLUSTER_INFO])).finally(() => anonymous.close());
  return published?.bundles.flatMap(({ certificates }) => certificates) ?? [];
}

/** Asks the cluster for its CAs. The requester's own kubeconfig does not count, since it may hold a retired one. */
async function readCas(
  client: ApiClient,
  connection: Connection,
  { given, leaked }: CsrApiOptions,
): Promise<{ cas: ClusterCas; warnings: Notice[] }> {
  const [published, authentication, rotations] = await Promise.all([
    readServerCas(client, connection),
    ifReadable(readPublished(client, [AUTHENTICATION])),
    ifReadable(client.list<CARotation>(CA_ROTATIONS)),
  ]);
  requireNoLeak(rotations?.items ?? []);
  const clusterCa = [...given.clusterCa, ...published];
  const accepted = authentication?.bundles.find(({ use }) => use === "client")?.certificates ?? clusterCa;
  if (accepted.length === 0) {
    throw new InputError("this user may read none of the ConfigMaps in which the cluster publishes its CA", {
      fix: "give that CA with --cluster-ca",
    });
  }
  const shared = accepted.filter((ca) => clusterCa.some(({ keyId }) => keyId === ca.keyId));
  // Some distributions sign clients with a CA that signs no server.
  const candidates = lowest(shared.length > 0 ? shared : accepted);
  // The cluster's CA comes first in a bundle. One of another name may be an outside CA, unless the user has named it.
  const own = candidates.filter(
    (ca) => isSameLine(ca, candidates[0] ?? ca) || given.clusterCa.some(({ keyId }) => keyId === ca.keyId),
  );
  const rotating = {
    message:
      "the cluster has more than one CA, as in a rotation, and from here it can't be checked whether a key has leaked, or which CA signs",
    fix: "run kubetrust rotate-ca --status on a control-plane node; a certificate from before switch must be renewed again",
  };
  return {
    cas: { own, accepted, server: serverTrust({ ...given, clusterCa }), leaked },
    warnings: new Set(candidates.map((ca) => ca.keyId)).size > 1 ? [rotating] : [],
  };
}

/** A CARotation does not say which key is the old one, so nothing is renewed until the leaked key is gone. */
function requireNoLeak(rotations: readonly CARotation[]): void {
  const deciding = rotations
    .filter((each) => involvesWorkers(each) && (each.spec.compromised || each.status?.state === "Rotated"))
    .sort((a, b) => String(a.metadata.creationTimestamp).localeCompare(String(b.metadata.creationTimestamp)))
    .at(-1);
  if (!deciding || deciding.status?.state === "Rotated") return;
  throw new InputError(
    `CARotation ${deciding.metadata.name} says that the CA's key has leaked, so its signature proves nothing`,
    {
      fix: "once that rotation has switched, confirm the user's identity, and run on a control-plane node: kubetrust kubeconfig create user",
    },
  );
}

/**
 * A published bundle may outlast a CA's retirement, since the API server only ever adds to its own. So where there are
 * several CAs, the API server is asked whether it accepts the old certificate.
 */
async function requireStillAccepted(
  { server, ca, tlsServerName, proxy }: Connection,
  { old, oldKey }: Order,
): Promise<void> {
  const fault = timeFault(old, new Date());
  if (fault) {
    throw new InputError(
      `the cluster publishes several CAs, and it can't be asked whether "${old.issuer}" is retired: ${fault.message}`,
      {
        fix: "run this on a control-plane node, without --kubeconfig",
      },
    );
  }
  const client = new ApiClient({
    server,
    ca,
    tlsServerName,
    proxy,
    certificate: old.pem,
    key: formatPrivateKey(oldKey),
  });
  try {
    await isAllowed(client, { verb: "get" });
  } catch (cause) {
    if (!(cause instanceof ApiError && cause.status === 401)) throw cause;
    throw new InputError(`the API server no longer accepts "${old.subject}": its CA "${old.issuer}" is retired`, {
      cause,
      fix: "confirm the user's identity, and run on a control-plane node: kubetrust kubeconfig create user",
    });
  } finally {
    client.close();
  }
}

function requireAdmissible({ old, key, validity }: Order): void {
  const onNode = "run this on a control-plane node that has the CA's key, without --csr-api and --kubeconfig";
  if (detailsOf(old).organizations.includes("system:masters"))
    throw new InputError(`the API server refuses every request for system:masters, the group of "${old.subject}"`, {
      fix: onNode,
    });
  if (validity < SHORTEST) {
    throw new InputError(`the CSR API issues no certificate for as little as ${formatDuration(validity)}`, {
      fix: `give --validity ${formatDuration(SHORTEST)} or more`,
    });
  }
  if (key.asymmetricKeyType === "ed25519")
    throw new InputError("kubetrust can't sign a request with an Ed25519 key", { fix: `add --new-key, or ${onNode}` });
}

async function request(
  client: ApiClient,
  { old, key, validity }: Order,
  cas: ClusterCas,
  approves: boolean,
  options: CsrApiOptions,
): Promise<Certificates> {
  const { rawSubject } = detailsOf(old);
  // A request that waits for another has a name that the next run finds again. One that is approved here has a random
  // name, so that what is approved is never an object that somebody else has made.
  const digest = createHash("sha256")
    .update([old.fingerprint, keyId(key), validity].join())
    .digest();
  const name = `kubetrust-user-${(approves ? randomBytes(8) : digest.subarray(0, 8)).toString("hex")}`;
  const csr = createCsr({ ...leafIdentity({ commonName: "", usages: ["client"] }), rawSubject }, key);
  const spec = {
    request: Buffer.from(csr).toString("base64"),
    signerName: SIGNER,
    usages: ["digital signature", "client auth"],
    expirationSeconds: Math.min(Math.round(validity / SECOND), 2 ** 31 - 1),
  };
  try {
    const created = await client.create(REQUESTS, { metadata: labelled({ name }, "request"), spec });
    const conditions = [
      { type: "Approved", status: "True", reason: "KubetrustRenew", message: `renews serial ${old.serialNumber}` },
    ];
    if (approves) await client.replace(REQUESTS, { ...created, status: { conditions } }, { subresource: "approval" });
  } catch (error) {
    if (approves || !isConflict(error)) throw error;
    options.progress(`continuing with the earlier request ${name}`);
  }

  const retry = `have it approved with kubectl certificate approve ${name}, and run this again; with a new key, that makes a new request`;
  const [certificate, ...sent] = await waitForCertificate(client, REQUESTS, name, options, retry);
  const identity = (each: Certificate): string =>
    JSON.stringify([detailsOf(each).commonName, [...new Set(detailsOf(each).organizations)].sort()]);
  if (!certificate.matchesKey(key) || identity(certificate) !== identity(old)) {
    throw new KubetrustError(
      `the certificate of request ${name} is for another key or identity: "${certificate.subject}"`,
      {
        fix: `nothing was changed; have the request removed: kubectl delete csr ${name}`,
      },
    );
  }
  return [certificate, ...issuersOf(certificate, [...sent, ...cas.accepted]).filter((each) => !each.isSelfSigned)];
}
