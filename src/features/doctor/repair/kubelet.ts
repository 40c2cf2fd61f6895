import { YEAR } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { requireCorrectClock } from "../../../core/issuance/clock.ts";
import { defectOf } from "../../../core/issuance/due.ts";
import { canSign, issue } from "../../../core/issuance/issuing.ts";
import { parseServer } from "../../../core/kubeconfig/read.ts";
import { editKubeconfig, formatKubeconfig } from "../../../core/kubeconfig/write.ts";
import { type Authority, allOf, type Credential, find } from "../../../core/trust/model.ts";
import type { CertificateFile, Plan } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { leafIdentity } from "../../../core/x509/identity.ts";
import { formatPrivateKey, generateKey } from "../../../core/x509/key.ts";
import { ApiClient, ApiError, type Connection } from "../../../system/kube/client.ts";
import { requestKubeletCertificate } from "../../../system/kube/kubelet-csr.ts";
import { kubeletCredential, kubeletSubject, ownNodeName } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph, Subject } from "../../../system/layouts/layout.ts";
import { linkCurrent } from "../../../system/node/kubelet-store.ts";
import { signingDurationOf } from "../../../system/node/signing-duration.ts";

export interface KubeletRepair {
  readonly nodeName?: string | undefined;
  readonly token?: string | undefined;
  readonly server?: string | undefined;
  readonly csrTimeout?: number | undefined;
  /** Sends no request, and makes no link. */
  readonly dryRun?: boolean | undefined;
  readonly progress?: ((message: string) => void) | undefined;
}

type Pair = Pick<Credential, "certificate" | "chain"> & { readonly key: NonNullable<Credential["key"]> };

/** The API server's address, from any kubeconfig on the node that dials the cluster's shared endpoint. */
export function knownServer(node: NodeGraph): string | undefined {
  const roles = ["kubeletKubeconfig", "kubeletBootstrap", "admin"] as const;
  return roles.flatMap((role) => node.clients.find(({ name }) => hasRole(node, name, role)) ?? [])[0]?.cluster.server;
}

export async function planKubelet(node: NodeGraph, request: KubeletRepair, now: Date): Promise<Plan> {
  const { kubelet } = node;
  if (kubelet.configPath === undefined || kubelet.openShift)
    throw new InputError("this machine has no kubelet that kubeadm set up");
  const subject = kubeletSubject(nameFor(node, request.nodeName));
  const authority = find(node, "authority", node.roles.clientCa);
  if (!authority)
    throw new KubetrustError("this node lacks its cluster's CA", { fix: "kubetrust doctor", failure: "damaged" });
  const client = node.clients.find(({ name }) => hasRole(node, name, "kubeletKubeconfig"));
  const server = request.server ?? knownServer(node);
  if (server === undefined)
    throw new InputError("no kubeconfig here names the API server", { fix: "give --server https://HOST:6443" });
  parseServer(server);
  const clusterCas = allOf(node, "bundle").find(({ location }) => location.path === authority.location.path)
    ?.certificates ?? [authority.certificate];
  const trusted = find(node, "bundle", client?.bundle)?.certificates ?? clusterCas;
  const tlsServerName = client?.cluster.tlsServerName;

  const current = kubeletCredential(node);
  // A token is given for a new certificate. The API server may refuse one that is sound by this node's stale CA.
  const kept =
    current && request.token === undefined && isSound(current, subject, clusterCas, now) ? current : undefined;
  const usesStore = kubelet.rotatesClient && find(node, "credential", node.roles.kubeletKubeconfig) === undefined;
  const isWhole = client?.cluster.server === server && client.credential !== undefined;
  if (kept && isWhole) return { steps: [] };
  const connection = { server, tlsServerName, ca: formatCertificates(trusted), token: request.token };
  const pair = kept?.key
    ? { ...kept, key: kept.key }
    : await newPair(node, authority, subject, connection, request, now);

  const key = pair ? formatPrivateKey(pair.key) : "";
  const own = pair ? [pair.certificate, ...pair.chain] : [];
  const store: CertificateFile = {
    path: kubelet.currentClient,
    certificates: own,
    format: (signed) => formatCertificates(signed) + key,
  };
  const kubeconfig: CertificateFile = {
    path: kubelet.kubeconfig,
    certificates: own,
    format: (signed) => {
      const [clusterName, entry] = [client?.cluster.name ?? "default-cluster", "default-auth"];
      const credential = { certificate: formatCertificates(signed), key };
      const text = formatKubeconfig({
        clusterName,
        server,
        tlsServerName,
        authorities: connection.ca,
        userName: entry,
        credential,
      });
      const fields = kubelet.rotatesClient ? (["client-certificate", "client-key"] as const) : [];
      return editKubeconfig(
        text,
        kubelet.kubeconfig,
        fields.map((field) => ({ entry, field, path: store.path })),
      );
    },
  };
  const writesStore = kubelet.rotatesClient && kept?.name !== node.roles.kubeletClient;
  if (writesStore && !request.dryRun) linkCurrent(node.files, node.kubelet.currentClient, now);
  const files = [...(writesStore ? [store] : []), ...(isWhole && usesStore ? [] : [kubeconfig])];
  const reason = kept
    ? "the kubelet had no usable kubeconfig"
    : `the kubelet had no usable certificate for ${subject.commonName}`;
  return {
    steps: [
      { action: "write", materials: [], files, reason },
      { action: "restart", consumer: "kubelet", reason: "it does not reload its kubeconfig" },
    ],
  };
}

/** The name never comes from the certificate that is being replaced, which may be another node's. */
function nameFor(node: NodeGraph, given: string | undefined): string {
  const own = ownNodeName(node);
  if (given !== undefined && own?.isCertain && given !== own.name)
    throw new InputError(
      `this kubelet registers as ${own.name}, so a certificate for ${given} would be another node's`,
    );
  const name = given ?? (own?.isCertain ? own.name : undefined);
  if (name === undefined)
    throw new InputError("the files here do not confirm this node's name", { fix: "give it with --node-name" });
  if (!/^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$/.test(name))
    throw new InputError(`"${name}" is not a valid name for a Node`);
  return name;
}

function isSound(credential: Credential, subject: Subject, cas: readonly Certificate[], now: Date): boolean {
  const { commonName, organizations, usages } = detailsOf(credential.certificate);
  return (
    !defectOf(credential, undefined, now) &&
    commonName === subject.commonName &&
    subject.organizations.every((group) => organizations.includes(group)) &&
    usages.includes("client") &&
    cas.some((ca) => credential.certificate.isSignedBy(ca))
  );
}

/** Signs here if the CA's key is on this node, and otherwise through the CSR API, where a dry run gives nothing. */
async function newPair(
  node: NodeGraph,
  authority: Authority,
  subject: Subject,
  connection: Connection,
  { dryRun, csrTimeout: timeout, progress }: KubeletRepair,
  now: Date,
): Promise<Pair | undefined> {
  const identity = leafIdentity({ ...subject, usages: ["client"] });
  // This is the type of key that the kubelet itself makes.
  const key = await generateKey("ECDSA-P256");
  if (canSign(authority)) {
    requireCorrectClock(node, now);
    const validity = (node.kubelet.rotatesClient ? signingDurationOf(node) : undefined) ?? YEAR;
    return { certificate: issue({ identity, key, validity, now }, authority), chain: [], key };
  }
  if (connection.token === undefined) {
    throw new InputError("this node has no CA key, so the request needs a bootstrap token", {
      fix: "on a control-plane node, run kubeadm token create --ttl 10m; then give that here with --token",
    });
  }
  if (dryRun) return undefined;
  const client = new ApiClient(connection);
  const order = { key, identity, usage: "client", timeout, progress } as const;
  const [certificate, ...chain] = await requestKubeletCertificate(client, order)
    .catch((error: unknown) => {
      if (!(error instanceof ApiError && error.status === 401)) throw error;
      throw new KubetrustError(
        "the API server refuses this token: it has expired, is mistyped, or is another cluster's",
        {
          fix: "on a control-plane node, get a new one with: kubeadm token create --ttl 10m",
          failure: "api-denied",
        },
      );
    })
    .finally(() => client.close());
  return { certificate, chain: chain.filter((each) => !each.isSelfSigned), key };
}
