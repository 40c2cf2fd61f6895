// needs: control-plane, haproxy, helm, nft
// takes: 520s
// run by: test:long
// One CARotation of everything, on three control-plane nodes and two workers, under reads and writes.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { parse } from "yaml";
import { CA_ROTATIONS, ROTATION_REPORTS } from "../../src/features/rotation/cluster/resources.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { Informer } from "../../src/system/kube/informer.ts";
import { assertNoErrors, logged } from "../agent/running.ts";
import { installChart, installedController } from "../harness/chart.ts";
import { API_ONLY, ok, readClient, repository, request, startRequestLoop } from "../harness/lab.ts";
import { certificateOf, certificatesIn, PKI, pairOf } from "../node/tree.ts";
import { assertStock, casIn, clusterInfo, pinOf, prints } from "./checks.ts";
import { declareRotation, filesOf, rotatingAgent, startLeanCluster, unwrapped } from "./driven.ts";

const AUTHORITIES = ["ca", "etcd/ca", "front-proxy-ca"];
const KEYS = [...AUTHORITIES, "sa"].map((name) => `${PKI}/${name}.key`);

test("five nodes rotate all three CAs and the service-account key, and lose no request", async (t) => {
  const cluster = await startLeanCluster(3, 2);
  t.after(() => cluster.stop());
  const { nodes, planes, workers, url } = cluster;
  const [first] = nodes;
  const stock = nodes.map(filesOf);
  const [oldAdmin, oldEtcd] = [readClient(first), pairOf(first, "etcd/healthcheck-client")];
  const newToken = async () => (await ok(first.kubectl(["create", "token", "default"]))).trim();
  const controllers = [await (await installChart(first, ["caRotation.enabled=true"])).start()];
  const oldToken = await newToken();
  const agents = new Map([...nodes, workers[0]].map((node) => [node, rotatingAgent(node)]));

  // All that crosses the API while the keys are handed over.
  const [published, watching] = [[], new AbortController()];
  const { client } = connect({ kubeconfig: first.path(first.adminKubeconfig) });
  for (const informer of [CA_ROTATIONS, ROTATION_REPORTS].map((kind) => new Informer(client, kind))) {
    informer.subscribe((object) => published.push(object));
    void informer.run(watching.signal);
  }
  t.after(() => watching.abort());

  const example = parse(
    /```yaml\n(.*?)```/s.exec(readFileSync(join(repository, "docs/guides/cluster-rotation.md"), "utf8"))[1],
  );
  const rotation = await declareRotation(first, example.metadata.name, { ...example.spec, until: "prepare" });
  await rotation.reaches("Held", /^no agent has reported from worker2 /);
  assert.ok(nodes.every((node) => !node.exists("/var/lib/kubetrust/rotation.json")));
  agents.set(workers[1], rotatingAgent(workers[1]));
  await rotation.reaches("Paused", /completed prepare/);
  watching.abort();
  t.diagnostic(`prepared after ${Math.round(process.uptime())} s`);

  // With a member down, neither an agent nor a person restarts another.
  await planes[2].stop("kube-apiserver");
  await planes[2].stop("etcd");
  await rotation.reaches("Paused");
  await rotation.patch({ until: "switch" });
  await rotation.reaches("Held", /^cp1: etcd would have no quorum .*: cp3$/);
  await agents.get(first).stop();
  const byHand = await first.kubetrust(["rotate-ca", "--yes", "--until", "trust", "--restart-timeout", "2s"]);
  assert.match(byHand.stderr, /error: etcd was not restarted: etcd would have no quorum .*: cp3\n/);
  assert.ok(planes.every(({ restarts }) => !restarts.includes("etcd") && !restarts.includes("kube-apiserver")));
  planes[2].start();
  await planes[2].ready();
  for (const plane of planes) plane.clearEvents();

  // The agent takes up the stage that the command left unfinished.
  const loop = await startRequestLoop(first, { server: url, writes: true, retry: true, interval: 150 });
  const earlier = agents.get(first);
  agents.set(first, rotatingAgent(first));
  const { joinPin } = await rotation.reaches("Paused", /completed switch/);
  t.diagnostic(`switched after ${Math.round(process.uptime())} s`);
  assert.equal(joinPin, pinOf(certificateOf(first, "ca")));
  const freshToken = await newToken();
  await rotation.patch({ until: null });
  const settling = await rotation.reaches(
    "Held",
    /^cp1: pods may still hold tokens from the earlier key until .*spec\.settle/,
  );
  assert.equal(settling.conditions.find(({ type }) => type === "Waiting").status, "True");
  // In that time, a kubelet would have refreshed the controller's token.
  await controllers[0].stop();
  controllers.push(await (await installedController(first)).start());
  await rotation.patch({ settle: "1s" });
  assert.equal((await rotation.reaches("Rotated")).completed, "5/5");

  await loop.stop();
  const { requests, rawFailed, failed, written, longestGap } = loop;
  t.diagnostic(JSON.stringify({ requests, rawFailed, failed, writes: written.length, longestGap }));
  const reports = (await rotation.admin((api) => api.list(ROTATION_REPORTS))).items;
  const writes = Object.fromEntries(reports.map(({ metadata }) => [metadata.name, metadata.generation]));
  t.diagnostic(`writes of each report: ${JSON.stringify(writes)}`);
  for (const agent of agents.values()) {
    await agent.stop();
    assert.deepEqual(logged(agent, "repaired a paused rotation"), []);
  }
  assert.deepEqual(await loop.lostWrites(), []);

  await t.test("a client that retries a broken connection once sees no failure", () =>
    assert.deepEqual(loop.failures, []),
  );

  await t.test("no agent logged an error", () => assertNoErrors(earlier, ...agents.values()));

  await t.test("each API server had left the load balancer before it or its etcd was told to stop", () => {
    for (const [index, node] of nodes.entries()) {
      const stops = planes[index].events.filter(
        ({ kind, component }) => kind === "restart" && API_ONLY.includes(component),
      );
      assert.equal(stops.length, 5);
      for (const { component, at } of stops) assert.ok(!cluster.wasUp(node, at), `${node.name} ${component}`);
    }
  });

  await t.test("one control-plane node restarts at a time", () => {
    const spans = nodes.flatMap((node, index) => {
      const ends = logged(agents.get(node), "completed a stage").map(({ time }) => Date.parse(time));
      const restarts = planes[index].events.filter(({ kind }) => kind === "restart");
      assert.equal(restarts.filter(({ component }) => component === "etcd").length, 2);
      return restarts.map(({ at }) => ({ node, from: at, to: ends.find((end) => end > at) }));
    });
    for (const a of spans)
      for (const b of spans) assert.ok(a.node === b.node || a.to <= b.from || b.to <= a.from, `${a.from} ${b.from}`);
  });

  await t.test("every node has the same new keys, in kubeadm's layout, and the old are refused", async () => {
    for (const [index, node] of nodes.entries()) {
      assertStock(node, stock[index], node.name);
      for (const path of KEYS)
        assert.ok(node.read(path) === first.read(path) && node.read(path) !== stock[0].read(path));
      const old = { cert: oldEtcd[0], key: oldEtcd[1], rejectUnauthorized: false };
      await assert.rejects(request(`https://${node.address}:2379/version`, old));
      const status = async (options) => (await request(`https://${node.address}:6443/api`, options)).status;
      const bearer = (token) => ({ ca: oldAdmin.options.ca, headers: { authorization: `Bearer ${token}` } });
      const answers = await Promise.all([oldAdmin.options, bearer(oldToken), bearer(freshToken)].map(status));
      assert.deepEqual(answers, [401, 401, 200]);
    }
    for (const worker of workers) {
      assert.deepEqual(casIn(worker), casIn(first));
      assert.ok(!worker.exists("/var/lib/kubetrust/rotation.json"));
      await ok(worker.kubectl(["get", "node", worker.name, "--kubeconfig", "/etc/kubernetes/kubelet.conf"]));
      // A worker that waits for its batch repeats its report as a heartbeat, once that is two minutes old.
      const times = logged(agents.get(worker), "completed a stage").map(({ time }) => Date.parse(time));
      const heartbeats = times.slice(1).filter((time, index) => time - times[index] >= 115_000).length;
      assert.ok(writes[worker.name] - heartbeats <= 7, JSON.stringify({ writes, heartbeats }));
    }
    const joiners = certificatesIn(atob((await clusterInfo(first))["certificate-authority-data"]));
    assert.deepEqual(prints(joiners), casIn(first));
  });

  await t.test("no new key was readable in the API, in a log or on a worker", () => {
    assert.equal(new Set(published.flatMap((each) => each?.report?.sealedFor ?? [])).size, 2);
    const logs = [...controllers, ...agents.values()].map(({ stderr }) => stderr);
    const readable = unwrapped(JSON.stringify([published, logs, workers.map((worker) => worker.snapshot())]));
    const lineOf = (path) => first.read(path).split("\n")[1];
    assert.ok(unwrapped(JSON.stringify(published)).includes(first.read(`${PKI}/ca.crt`).split("\n")[2]));
    for (const path of KEYS) assert.ok(!readable.includes(lineOf(path)), path);
    assert.ok(reports.every(({ report }) => report.ended && !report.sealed));
  });
});
