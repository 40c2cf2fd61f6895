// The ServiceAccount as which the agent signs. It may not approve a request or sign for any other signer, so the API
// server stops what a fault here would let through. admin.conf only sets it up and asks for its tokens, and nothing is
// stored, so it works again as soon as admin.conf has been renewed.
import { setTimeout as sleep } from "node:timers/promises";
import { HOUR, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { stringAt, valueAt } from "../../../core/base/yaml.ts";
import { labelled } from "../../../core/trust/labels.ts";
import { SIGNER_NAMES } from "../../../core/trust/signer-names.ts";
import { ApiClient } from "../../../system/kube/client.ts";
import { type ApiObject, resource } from "../../../system/kube/resources.ts";
import { nodeClient, nodeConnection } from "../../../system/node/api-client.ts";
import { SIGNING_LEASE } from "../../../system/node/signing-agent.ts";
import type { WatchedNode } from "../../../system/runtime/agent/watched-node.ts";

const { namespace, name } = SIGNING_LEASE;
const RBAC = "rbac.authorization.k8s.io";
const [CERTIFICATES, COORDINATION] = ["certificates.k8s.io", "coordination.k8s.io"];
const ACCOUNTS = resource("v1", "ServiceAccount");
const TOKEN_LIFETIME = HOUR;

const CLUSTER_RULES = [
  { apiGroups: [CERTIFICATES], resources: ["certificatesigningrequests"], verbs: ["list", "watch"] },
  { apiGroups: [CERTIFICATES], resources: ["certificatesigningrequests/status"], verbs: ["update"] },
  { apiGroups: [CERTIFICATES], resources: ["signers"], resourceNames: Object.values(SIGNER_NAMES), verbs: ["sign"] },
];
/** The right to create can't be limited to one name, so the administrator creates the Lease. */
const LEASE_RULES = [
  { apiGroups: [COORDINATION], resources: ["leases"], resourceNames: [name], verbs: ["get", "update"] },
];

export class SigningAccount {
  /** It authenticates as the account, and follows the CAs of admin.conf through a rotation. */
  readonly client: ApiClient;
  readonly #node: WatchedNode;
  #token: { readonly value: Promise<string>; readonly until: number } | undefined;

  /** It throws if the node has no valid administrator's credential now. */
  constructor(node: WatchedNode) {
    this.#node = node;
    this.client = new ApiClient({
      ...nodeConnection(node.graph, "administrator"),
      certificate: undefined,
      key: undefined,
      reloadCa: (): string => nodeConnection(node.graph, "administrator").ca ?? "",
      refresh: async (refused): Promise<{ token: string }> => {
        if (refused) this.reset();
        return { token: await this.token() };
      },
    });
  }

  /** Makes the next request set the account up again, as when someone has deleted one of its objects. */
  reset(): void {
    this.#token = undefined;
  }

  token(): Promise<string> {
    if (this.#token && performance.now() < this.#token.until) return this.#token.value;
    const token = { value: this.#setUp(), until: performance.now() + TOKEN_LIFETIME / 2 };
    this.#token = token;
    token.value.catch(() => this.#token === token && this.reset());
    return token.value;
  }

  async #setUp(): Promise<string> {
    const administrator = nodeClient(this.#node.graph, "administrator");
    try {
      try {
        await grantRights(administrator);
        await waitForRights(administrator);
      } catch (error) {
        // An admission webhook that is down blocks even a write that changes nothing, and its pod may be on a node that
        // waits for a certificate. So the rights that were granted earlier must be enough.
        if (!(await waitForRights(administrator))) throw error;
      }
      return await requestToken(administrator);
    } finally {
      administrator.close();
    }
  }
}

async function grantRights(client: ApiClient): Promise<void> {
  const [local, global] = [labelled({ namespace, name }, "agent"), labelled({ name }, "agent")];
  const subjects = [{ kind: "ServiceAccount", namespace, name }];
  for (const [kind, metadata, rules] of [
    ["ClusterRole", global, CLUSTER_RULES],
    ["Role", local, LEASE_RULES],
  ] as const) {
    await client.apply(resource(`${RBAC}/v1`, kind), { metadata, rules });
    const roleRef = { apiGroup: RBAC, kind, name };
    await client.apply(resource(`${RBAC}/v1`, `${kind}Binding`), { metadata, roleRef, subjects });
  }
  await client.apply(ACCOUNTS, { metadata: local, automountServiceAccountToken: false });
  await client.apply(resource(`${COORDINATION}/v1`, "Lease"), { metadata: local });
}

/** Whether the account has its rights, after a short wait: the authorizer learns of new bindings through a cache. */
async function waitForRights(client: ApiClient): Promise<boolean> {
  const user = `system:serviceaccount:${namespace}:${name}`;
  const deadline = performance.now() + 2 * SECOND;
  for (const resourceAttributes of [
    { group: CERTIFICATES, resource: "certificatesigningrequests", verb: "list" },
    { group: COORDINATION, resource: "leases", namespace, name, verb: "get" },
  ]) {
    const review = { metadata: { name: "" }, spec: { user, resourceAttributes } };
    const ask = (): Promise<ApiObject> =>
      client.create(resource("authorization.k8s.io/v1", "SubjectAccessReview"), review);
    while (valueAt(await ask(), "status", "allowed") !== true) {
      if (performance.now() > deadline) return false;
      await sleep(100);
    }
  }
  return true;
}

async function requestToken(client: ApiClient): Promise<string> {
  const request = {
    apiVersion: "authentication.k8s.io/v1",
    kind: "TokenRequest",
    metadata: { namespace, name },
    spec: { expirationSeconds: TOKEN_LIFETIME / SECOND },
  };
  const token = stringAt(await client.create(ACCOUNTS, request, { subresource: "token" }), "status", "token");
  if (token) return token;
  throw new KubetrustError(`the API server gave no token for the ServiceAccount ${namespace}/${name}`);
}
