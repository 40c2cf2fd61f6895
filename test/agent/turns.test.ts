// needs: control-plane, haproxy
// takes: 90s
// Three control-plane nodes, each with an etcd member, behind HAProxy.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { type Cluster, ok, type Process, startCluster, startRequestLoop, until } from "../harness/lab.ts";
import { logged, restarted, startAgent } from "./running.ts";

const BOTH = ["kube-controller-manager", "kube-scheduler"];
let cluster: Cluster;
before(async () => {
  cluster = await startCluster({ workers: 0 });
});
after(() => cluster.stop());

const holder = () =>
  ok(
    cluster.nodes[0].kubectl([
      "-n",
      "kube-system",
      "get",
      "lease",
      "kubetrust-agent",
      "-o",
      "jsonpath={.spec.holderIdentity}",
    ]),
  );

/** From the first process that was told to stop, as the kubelet saw it, until the last new one was healthy. */
function assertOneAtATime(agents: Map<number, Process>): void {
  const spans = [...agents].map(([index, agent]) => ({
    from: cluster.planes[index].events.find(({ kind }) => kind === "restart").at,
    to: Math.max(Date.parse(logged(agent, "restarted").at(-1).time), cluster.planes[index].events.at(-1).at),
  }));
  spans.sort((a, b) => a.from - b.from);
  for (const [index, span] of spans.slice(1).entries()) assert.ok(span.from >= spans[index].to, JSON.stringify(spans));
}

test("nodes that renew at the same moment restart one at a time, and a holder that is killed blocks nobody", async () => {
  const { nodes, planes } = cluster;
  const loop = await startRequestLoop(nodes[0], { server: cluster.url, writes: true, interval: 200 });
  // It gets the Lease, and hangs in its first restart.
  const doomed = startAgent(nodes[0], ["--validity", "1h", "--restart-command", "exec sleep 300 2>&- >&-"]);
  await until(async () => (await holder()).startsWith("cp1_"), "cp1 to hold the Lease");
  const agents = new Map([1, 2].map((index) => [index, startAgent(nodes[index], ["--validity", "1h"])]));
  for (const agent of agents.values()) await agent.printed(/it is the turn of cp1_.*holding restarts/);
  assert.deepEqual(
    planes.flatMap(({ restarts }) => restarts),
    [],
  );

  doomed.kill();
  await until(async () => /^cp[23]_/.test(await holder()), "another node to take the Lease over", 120_000);
  agents.set(0, startAgent(nodes[0], ["--validity", "1h"]));
  for (const agent of agents.values()) await restarted(agent, "kube-scheduler");
  assertOneAtATime(agents);
  assert.deepEqual(
    planes.map(({ restarts }) => restarts),
    [BOTH, BOTH, BOTH],
  );
  await until(async () => (await holder()) === "", "the Lease to be released");
  assert.deepEqual((await loop.stop()).failures, []);
  for (const agent of agents.values()) {
    await agent.stop();
    assert.deepEqual(
      logged(agent).filter(({ level }) => level !== "info"),
      [],
    );
  }
});

test("with the API out of reach, a node renews and restarts without the Lease", async () => {
  const [node, plane] = [cluster.nodes[1], cluster.planes[1]];
  await cluster.haproxy.stop(0);
  plane.clearEvents();
  const result = await node.kubetrust(["agent", "--once", "--validity", "30m"]);
  assert.equal(result.status, 0, result.stderr);
  assert.match(result.stderr, /the Lease can't be reached.*going ahead without the Lease/s);
  assert.deepEqual(plane.restarts, BOTH);
});
