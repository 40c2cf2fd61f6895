// Probes which CAs the running servers accept, with temporary client certificates that belong to no group.

import { MINUTE, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { canSign, issue } from "../../../core/issuance/issuing.ts";
import { authorityExpiry, reloadDelay } from "../../../core/issuance/lifetime.ts";
import { type Credential, find, hasMaterial } from "../../../core/trust/model.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import { identityOf, leafIdentity } from "../../../core/x509/identity.ts";
import { generateKey } from "../../../core/x509/key.ts";
import { timeFault } from "../../../core/x509/verify.ts";
import { memberAccepts } from "../../../system/host/etcd-client.ts";
import type { Dial } from "../../../system/host/handshake.ts";
import { statusOf } from "../../../system/host/handshake.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { endpointOf, etcdClient } from "../../../system/layouts/servers.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import { pollUntilHealthy } from "../../../system/node/restart/request.ts";
import { signingError } from "../../../system/signers/probe.ts";
import { type Generation, type Rotation, STAGE_RULES, type Stage } from "../plan/model.ts";
import { CLUSTER_CA, ETCD_CA, FRONT_PROXY_CA } from "../plan/targets.ts";

const API = "kube-apiserver";
const PROBE_USER = "kubetrust:probe";

/** The server that checks its clients against an authority. Undefined if this node runs none. */
function verifierOf(node: NodeGraph, authority: string): string | undefined {
  if (authority === ETCD_CA) return hasMaterial(node, "etcdServer") ? "etcd" : undefined;
  const isUsed = authority === CLUSTER_CA || userHeader(node) !== undefined;
  return node.apiServer && isUsed ? API : undefined;
}

/** The header in which a front proxy names its user. */
function userHeader(node: NodeGraph): string | undefined {
  return flagOf(node.pods.get(API), "requestheader-username-headers")?.split(",")[0] || undefined;
}

type Client = NonNullable<Dial["credential"]>;

function proxyOf(node: NodeGraph, authority: string): Credential | undefined {
  return authority === FRONT_PROXY_CA ? find(node, "credential", node.roles.frontProxyClient) : undefined;
}

/** The certificate is a draft. One signature serves all the tries, which is kind to a signer. */
async function draftClient(
  node: NodeGraph,
  server: string,
  authority: string,
  generation: Generation,
  patience: number,
): Promise<Client> {
  // The API server accepts a front proxy's headers only if its certificate has an allowed name.
  const proxy = proxyOf(node, authority);
  const commonName = proxy ? detailsOf(proxy.certificate).commonName : PROBE_USER;
  const key = await generateKey("ECDSA-P256");
  // A member may accept only clients with certain names.
  const model = server === "etcd" && node.etcdUnit && etcdClient(node);
  const identity = model ? identityOf(model.certificate) : leafIdentity({ commonName, usages: ["client"] });
  const certificate = issue(
    { identity, key, validity: patience + MINUTE, now: new Date() },
    { ...generation, name: "the CA" },
  );
  // A client of an intermediate CA may send it, and is then accepted through any CA above it.
  const chain = generation.certificate.isSelfSigned ? [] : [generation.certificate, ...generation.chain];
  return { certificate, chain, key };
}

async function accepts(node: NodeGraph, server: string, authority: string, credential: Client): Promise<boolean> {
  const dial = { host: "", port: 0, ...endpointOf(node, server), credential };
  // etcd refuses a client in the TLS handshake, and the API server in its HTTP response.
  if (server === "etcd") return memberAccepts(dial);
  return (await statusOf(dial, "/api", proxyOf(node, authority) && { [userHeader(node) ?? ""]: PROBE_USER })) !== 401;
}

/**
 * Throws unless the servers among `running` accept clients of exactly those CAs that the stage trusts. Returns what
 * could not be checked.
 */
export async function probeStage(
  node: NodeGraph,
  rotation: Rotation,
  stage: Stage,
  running: readonly string[],
): Promise<string[]> {
  const { signer, other, inactiveTrust } = STAGE_RULES[stage];
  const unchecked = new Set<string>();
  for (const succession of rotation.authorities) {
    const server = verifierOf(node, succession.name);
    if (!server) continue;
    for (const side of inactiveTrust === "leave" ? [signer] : [signer, other]) {
      const [generation, which] = [succession[side], `the ${side === "old" ? "old" : "new"} ${succession.name}`];
      const now = new Date();
      // No server accepts a CA outside its validity period.
      if (authorityExpiry(generation) <= now || timeFault(generation.certificate, now)) continue;
      if (!running.includes(server)) unchecked.add(`${server} is not running here, so only its files were checked`);
      else if (!canSign(generation))
        unchecked.add(`${server} was not tested with a client of ${which}, whose key is not on this node`);
      else {
        const patience = reloadDelay(node, node.apiServer?.clientCa) + 20 * SECOND;
        const client = await draftClient(node, server, succession.name, generation, patience);
        // A key may have been disabled in its signer, and an abort must be possible while the new signer is away.
        const unsigned = await signingError(() => client.certificate.sign());
        if (unsigned) {
          unchecked.add(`${server} was not tested with a client of ${which}: ${unsigned.message}`);
          continue;
        }
        const expected = side === signer || inactiveTrust === "add";
        const check = async (): Promise<string | undefined> =>
          (await accepts(node, server, succession.name, client)) === expected
            ? undefined
            : `${server} ${expected ? "refuses" : "still accepts"} clients of ${which}`;
        const failure = await pollUntilHealthy(check, patience);
        if (!failure) continue;
        throw new KubetrustError(`after ${stage}, ${failure}`, {
          fix: `kubetrust restart ${server}, and then: kubetrust rotate-ca --resume`,
          failure: "restart-failed",
        });
      }
    }
  }
  return [...unchecked];
}
