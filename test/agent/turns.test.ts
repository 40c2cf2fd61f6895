// needs: control-plane, haproxy, nft
// takes: 160s
// run by: test:long
// Three control-plane nodes, each with an etcd member, behind HAProxy.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { parse } from "yaml";
import {
  type Cluster,
  ok,
  type Process,
  program,
  request,
  startCluster,
  startRequestLoop,
  until,
} from "../harness/lab.ts";
import { assertNoErrors, logged, restarted, startAgent } from "./running.ts";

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
  for (const agent of agents.values()) await agent.printed(/cp1_\S* holds the restart Lease.*holding restarts/);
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
  assertNoErrors(doomed);
  for (const agent of agents.values()) {
    await agent.stop();
    assert.deepEqual(
      logged(agent).filter(({ level }) => level !== "info"),
      [],
    );
  }
});

const firewallOf = (node) => ok(node.run(["nft", "list", "ruleset"]));
const isReachable = (node) =>
  request(`https://${node.address}:6443/readyz`, { rejectUnauthorized: false }).then(
    () => true,
    () => false,
  );

/** The rules in force when the restart is asked for. The restart then fails, so the server goes on running. */
async function firewallAtRestart(node, ...args: string[]): Promise<string> {
  node.write("/run/ruleset", "no restart was asked for");
  const command = "nft list ruleset >/run/ruleset; false";
  await node.kubetrust(["restart", "kube-apiserver", "--restart-command", command, ...args]);
  return node.read("/run/ruleset");
}

test("an API server's port opens again by itself when kubetrust is killed while it is closed", async () => {
  const [node, plane] = [cluster.nodes[2], cluster.planes[2]];
  plane.clearEvents();
  const killed = node.spawn(["kubetrust", "restart", "kube-apiserver"]);
  await killed.printed(/out of its load balancer/);
  assert.equal(await isReachable(node), false);
  killed.kill();
  await until(() => isReachable(node), "the port to open", 15_000);
  await until(() => cluster.wasUp(node, Date.now()), "HAProxy to take the server back");
  assert.deepEqual(plane.restarts, []);
});

test("an API server leaves the load balancer before it stops, and busy clients need no retry", async () => {
  const [node, plane] = [cluster.nodes[2], cluster.planes[2]];
  const options = { server: cluster.url, writes: true, interval: 20 };
  const loops = await Promise.all([1, 2, 3].map(() => startRequestLoop(node, options)));
  const manifest = () => parse(node.read("/etc/kubernetes/manifests/kube-apiserver.yaml")).spec;
  const stock = manifest();
  // The restart that the killed run left owed.
  const restart = node.spawn(["kubetrust", "restart"]);
  const { at } = await until(() => plane.events.find(({ kind }) => kind === "restart"), "the restart");
  for (const loop of loops) await loop.more(20);
  for (const loop of loops) assert.deepEqual((await loop.stop()).failures, []);
  assert.equal(cluster.wasUp(node, at), false);
  await ok(restart.wait());
  assert.deepEqual([await firewallOf(node), await isReachable(node), manifest()], ["", true, stock]);
  await plane.ready();
});

test("a failed restart opens the port, and it stays open with --no-drain, without nft, or with a shutdown delay", async () => {
  const [node, plane] = [cluster.nodes[2], cluster.planes[2]];
  assert.match(await firewallAtRestart(node), /6443/);
  assert.equal(await firewallOf(node), "");
  assert.equal(await firewallAtRestart(node, "--no-drain"), "");

  // Without nft, the restart goes ahead and says what that costs.
  node.install("nft", "echo 'Operation not permitted' >&2; exit 1");
  const { stderr } = await node.kubetrust(["restart", "kube-apiserver", "--restart-command", "false"]);
  assert.match(stderr, /a few requests may fail: cannot run nft: Operation not permitted\n.*command exited with 1/s);
  node.install("nft", `exec ${program("nft")} "$@"`);

  plane.grace = 0;
  node.setFlags("kube-apiserver", { "shutdown-delay-duration": "10s" });
  await plane.ready();
  assert.equal(await firewallAtRestart(node), "");
});

test("with the API out of reach, a node renews and restarts without the Lease", async () => {
  const [node, plane] = [cluster.nodes[1], cluster.planes[1]];
  await cluster.haproxy.stop(0);
  plane.clearEvents();
  const result = await node.kubetrust(["agent", "--once", "--validity", "30m"]);
  assert.equal(result.status, 0, result.stderr);
  assert.match(result.stderr, /the Lease can't be reached.*going ahead without the Lease/s);
  assert.deepEqual(plane.restarts, BOTH);
  assertNoErrors(result);
});

test("there is no drain where the node holds the cluster's address, or no other API server answers", async () => {
  const [[node], [, ...others]] = [cluster.nodes, cluster.planes];
  const [path, stock] = ["/etc/kubernetes/admin.conf", node.read("/etc/kubernetes/admin.conf")];
  await ok(node.run(["ip", "address", "add", "198.51.100.99/32", "dev", "eth0"]));
  node.write(path, stock.replace(cluster.url, "https://198.51.100.99:6443"));
  assert.equal(await firewallAtRestart(node), "");
  node.write(path, stock.replace(cluster.url, "https://198.51.100.98:6443"));
  assert.match(await firewallAtRestart(node), /6443/);
  // Their addresses stay in the Service, since they get no chance to remove them.
  for (const plane of others) process.kill(plane.pid("kube-apiserver"), "SIGSTOP");
  assert.equal(await firewallAtRestart(node), "");
});
