// Asks the running servers whom they accept, with throw-away client certificates that belong to no group.
import { MINUTE, SECOND } from "../../input/duration.ts";
import { KubetrustError } from "../../input/errors.ts";
import { issue } from "../../trust/issuing.ts";
import { authorityEnd, reloadDelay } from "../../trust/lifetime.ts";
import { type Generation, type Rotation, STANCES, type Stage } from "../../trust/rotation/model.ts";
import { leafIdentity } from "../../x509/identity.ts";
import { generateKey } from "../../x509/key.ts";
import type { NodeGraph } from "../discover.ts";
import { statusOf } from "../handshake.ts";
import { untilFine } from "../restart.ts";
import { endpointOf } from "../servers.ts";

const VERIFIERS: Readonly<Record<string, string>> = { ca: "kube-apiserver", "etcd-ca": "etcd" };

async function accepts(node: NodeGraph, server: string, generation: Generation): Promise<boolean> {
  const key = await generateKey("ECDSA-P256");
  const identity = leafIdentity({ commonName: "kubetrust:probe", usages: ["client"] });
  const certificate = issue({ identity, key, validity: MINUTE, now: new Date() }, { ...generation, name: "the CA" });
  const dial = { host: "", port: 0, ...endpointOf(node, server), credential: { certificate, chain: [], key } };
  // etcd refuses in the handshake, and the API server in its answer.
  if (server === "etcd") return statusOf(dial, "/version").then(Boolean, () => false);
  return (await statusOf(dial, "/api")) !== 401;
}

/** Throws unless the servers among `running` accept clients of just those CAs that the stage trusts. */
export async function probeStage(
  node: NodeGraph,
  rotation: Rotation,
  stage: Stage,
  running: readonly string[],
): Promise<void> {
  const { signer, other, theOther } = STANCES[stage];
  const checks = rotation.authorities.flatMap((succession) => {
    const server = VERIFIERS[succession.name] ?? "";
    const sides = theOther === "leave" ? [signer] : [signer, other];
    return (running.includes(server) ? sides : [])
      .filter((side) => succession[side].key && authorityEnd(succession[side]) > new Date())
      .map((side) => async (): Promise<string | undefined> => {
        const expected = side === signer || theOther === "add";
        if ((await accepts(node, server, succession[side])) === expected) return undefined;
        return `${server} ${expected ? "refuses" : "still accepts"} clients of the ${side === "old" ? "old" : "new"} ${succession.name}`;
      });
  });
  for (const check of checks) {
    const complaint = await untilFine(check, reloadDelay(node, node.apiServer?.clientCa ?? "") + 20 * SECOND);
    if (complaint)
      throw new KubetrustError(`after ${stage}, ${complaint}`, {
        fix: "restart it with kubetrust restart NAME, then run rotate-ca again",
      });
  }
}
