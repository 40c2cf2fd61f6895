// needs: control-plane, haproxy, helm
// takes: 280s
// run by: test:long
// One control-plane node and a worker: a rotation by hand, and the guards and side ways of a CARotation.
import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { rmSync, writeFileSync } from "node:fs";
import { after, before, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Registry } from "prom-client";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { CA_ROTATIONS, ROTATION_REPORTS } from "../../src/features/rotation/cluster/resources.ts";
import { signKeyRequest, signOffer } from "../../src/features/rotation/cluster/sealing.ts";
import { Informer } from "../../src/system/kube/informer.ts";
import { ENDPOINT_SLICES, PODS } from "../../src/system/kube/resources.ts";
import { CustomResourceStore } from "../../src/system/runtime/controller/declared.ts";
import { assertNoErrors, startAgent } from "../agent/running.ts";
import { installChart, installedController } from "../harness/chart.ts";
import { createWorker, ok, registerNode, run, scratch, until } from "../harness/lab.ts";
import { makeAuthority, newKey } from "../harness/pki.ts";
import { CURRENT, certificateOf, PKI, trustedBy } from "../node/tree.ts";
import { assertStock, casIn, pinOf, prints } from "./checks.ts";
import { declareRotation, filesOf, rotatingAgent, startLeanCluster, withKubeconfig } from "./driven.ts";

const MANAGER = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
const STATE = "/var/lib/kubetrust/rotation.json";
let cluster;
let node;
let worker;
let stock;
before(async () => {
  cluster = await startLeanCluster(1, 1);
  [[node], [worker]] = [cluster.nodes, cluster.workers];
  stock = filesOf(node);
});
after(() => cluster.stop());

const rotate = (on, ...args) => on.kubetrust(["rotate-ca", "--yes", ...args]);
const asKubelet = (on, args, options?) => on.kubectl([...args, "--kubeconfig=/etc/kubernetes/kubelet.conf"], options);

const annotate = (name, value) =>
  ok(node.kubectl(["annotate", "--overwrite", "node", name, `kubetrust.dev/rotation=${value}`]));
const annotationOf = (name) =>
  ok(node.kubectl(["get", "node", name, "-o", "jsonpath={.metadata.annotations.kubetrust\\.dev/rotation}"]));

async function carryPublicPart(to = worker) {
  to.write("/root/rotation.json", await ok(rotate(node, "--export-public", "-")));
}

/** Approves the kubelets' requests, as an administrator would, until `command` has ended. */
async function approving<T>(command: Promise<T>): Promise<T> {
  const ended = command.then(() => true);
  while (!(await Promise.race([ended, sleep(500)]))) {
    const listing = ["get", "csr", "-o", "name", "--field-selector=spec.signerName=kubernetes.io/kubelet-serving"];
    const names = (await ok(node.kubectl(listing))).split("\n").filter(Boolean);
    if (names.length > 0) await node.kubectl(["certificate", "approve", ...names]);
  }
  return await command;
}

async function assertFollows(each) {
  assert.deepEqual(casIn(each), casIn(node));
  assert.ok(certificateOf(each, CURRENT).verify(certificateOf(node, "ca").publicKey));
  assert.ok(!each.exists(STATE));
  await ok(asKubelet(each, ["get", "node", each.name]));
}

test("by hand, each node waits for the other, and an agent keeps the paused stage whole", async () => {
  const old = casIn(node);
  const oldCa = scratch();
  writeFileSync(`${oldCa}/ca.crt`, node.read(`${PKI}/ca.crt`));
  await ok(approving(worker.kubetrust(["renew", "kubelet-serving"])));
  const alone = await rotate(node);
  assert.equal(alone.status, 1);
  assert.match(alone.stderr, /these have not completed trust: worker1\n/);
  await carryPublicPart();
  assert.match(
    (await rotate(worker, "--from", "rotation.json")).stderr,
    /cannot switch yet: requests are still signed as/,
  );

  const atRest = node.snapshot();
  await ok(node.kubetrust(["agent", "--once"]));
  const written = Object.entries(node.snapshot()).filter(([path, content]) => content !== atRest[path]);
  assert.deepEqual(
    written.map(([path]) => path).filter((path) => !path.includes("reserve")),
    [],
  );
  await ok(node.kubeadm(["certs", "renew", "admin.conf", "--config", node.kubeadmConfig]));
  await ok(node.kubeadm(["init", "phase", "control-plane", "controller-manager", "--config", node.kubeadmConfig]));
  assert.doesNotMatch(node.read(MANAGER), /ca\.crt\.signer/);
  const agent = startAgent(node, []);
  await agent.printed(/repaired a paused rotation/);
  await agent.stop();
  assertNoErrors(agent);
  assert.match(node.read(MANAGER), /ca\.crt\.signer/);
  assert.deepEqual(prints(trustedBy(node, "admin.conf")), casIn(node));

  assert.match((await rotate(node)).stderr, /these have not completed switch: worker1\n/);
  assert.match((await approving(rotate(worker))).stderr, /no control-plane node has completed retire yet/);
  assert.match(
    await ok(rotate(node, "--settle", "1s")),
    /^This node has retired the old ca; worker1 must still retire it\./,
  );
  await ok(rotate(worker));
  assert.notDeepEqual(casIn(node), old);
  assertStock(node, stock);
  await assertFollows(worker);

  const serving = worker.path("/var/lib/kubelet/pki/kubelet.crt");
  const asOldClient = () => run(["openssl", "verify", "-CAfile", `${oldCa}/ca.crt`, "-untrusted", serving, serving]);
  await ok(asOldClient());
  await ok(approving(worker.kubetrust(["renew", "kubelet-serving"])));
  await ok(asOldClient());
  await ok(rotate(worker, "--drop-cross-signed"));
  assert.match((await asOldClient()).stderr, /unable to get local issuer/);
  // The tests below have nobody to approve a serving certificate.
  rmSync(serving);
});

test("by hand, only signed progress moves a rotation on, and an abort waits for the workers that need it", async () => {
  const old = casIn(node);
  await ok(rotate(node, "--until", "trust"));
  await carryPublicPart();
  await ok(rotate(worker, "--from", "rotation.json", "--until", "trust"));
  const genuine = await annotationOf("cp1");
  const [id, , time] = genuine.split(" ");
  const metadata = { name: "cp2", labels: { "node-role.kubernetes.io/control-plane": "" } };
  await ok(
    node.kubectl(["create", "-f", "-"], { stdin: JSON.stringify({ apiVersion: "v1", kind: "Node", metadata }) }),
  );
  for (const forged of [`${id} trust ${time}`, genuine]) {
    await annotate("cp2", forged);
    assert.match(
      (await rotate(node, "--resume")).stderr,
      /not completed trust: cp2 \(the progress of cp2 is not signed/,
    );
  }
  await ok(node.kubectl(["delete", "node", "cp2"]));
  await ok(rotate(node, "--resume", "--until", "switch"));

  const late = await createWorker(node, { name: "joiner", address: "198.51.100.27", ownNetwork: true });
  await registerNode(node, late);
  await annotate("worker1", `${id} retire ${time}`);
  const held = await rotate(node, "--abort", "--settle", "1s");
  assert.match(held.stderr, /have not gone back to the old signer: joiner\n/);
  assert.equal(casIn(node).length, 2);
  await carryPublicPart(late);
  await ok(rotate(late, "--from", "rotation.json", "--until", "prepare"));
  await until(
    async () => /has completed withdraw yet/.test((await rotate(late, "--abort")).stderr),
    "the old CA to sign",
  );
  assert.match(await ok(rotate(node, "--resume", "--settle", "1s")), /^Aborted/);
  assert.deepEqual(casIn(node), old);
  for (const each of [worker, late]) {
    await ok(rotate(each, "--abort"));
    await assertFollows(each);
  }
  await ok(node.kubectl(["delete", "node", "joiner"]));
});

test("with agents", async (t) => {
  const chart = await installChart(node, ["caRotation.enabled=true"]);
  const everyAgent = [];
  const agentOn = (each) => everyAgent[everyAgent.push(rotatingAgent(each)) - 1];
  const agents = [node, worker].map(agentOn);
  const old = casIn(node);
  const rotation = await declareRotation(node, "first", { until: "switch" });
  const reportOf = async (name) => (await rotation.admin((api) => api.get(ROTATION_REPORTS, { name })))?.report;
  const kubeletKey = createPrivateKey(worker.read(CURRENT));
  /** As a controller that has been taken over, with the rights that the chart gives it. */
  const dictate = (status) =>
    withKubeconfig(chart.kubeconfig, (api) =>
      api.jsonPatch(CA_ROTATIONS, { name: "first" }, [{ op: "add", path: "/status", value: status }], {
        subresource: "status",
      }),
    );
  const orders = { observedGeneration: 1, stage: "prepare", controlPlanes: ["cp1"], signedProgress: true };

  await t.test("only a node itself writes its report, and no worker reads one or gives orders", async () => {
    const stdin = (name) =>
      JSON.stringify({
        apiVersion: ROTATION_REPORTS.apiVersion,
        kind: ROTATION_REPORTS.kind,
        metadata: { name },
        report: { rotation: rotation.id, stage: "retire" },
      });
    const create = ["create", "--raw", "/apis/kubetrust.dev/v1alpha1/carotationreports?dryRun=All", "-f", "-"];
    const refusal = /written only by the node whose name it has/;
    await until(
      async () => refusal.test((await asKubelet(worker, create, { stdin: stdin("cp1") })).stderr),
      "the policy",
    );
    await ok(asKubelet(worker, create, { stdin: stdin("worker1") }));
    assert.match((await node.kubectl(create, { stdin: stdin("worker1") })).stderr, refusal);
    await dictate(orders);
    await until(() => reportOf("cp1"), "cp1's report");
    // kubectl would read the object first, which a worker may not.
    const kubeconfig = worker.read("/etc/kubernetes/kubelet.conf").replaceAll(CURRENT, worker.path("/root/pair.pem"));
    worker.write("/root/pair.pem", worker.read(CURRENT));
    worker.write("/root/kubeconfig", kubeconfig);
    await withKubeconfig(worker.path("/root/kubeconfig"), async (api) => {
      await assert.rejects(api.mergePatch(ROTATION_REPORTS, { name: "cp1" }, { report: { complete: true } }), refusal);
      await assert.rejects(api.get(ROTATION_REPORTS, { name: "cp1" }), { status: 403 });
      await assert.rejects(api.mergePatch(CA_ROTATIONS, { name: "first" }, { spec: { abort: true } }), { status: 403 });
    });
  });

  await t.test("a controller that has a worker's key too can't make a node trust its CA", async () => {
    const [certificate] = parseCertificates(node.read(`${PKI}/ca.crt`), "ca.crt");
    const authorities = [{ name: "ca", old: { certificate, chain: [] }, next: makeAuthority("theirs") }];
    const offer = await signOffer({ id: rotation.id, compromised: false, authorities }, kubeletKey);
    await dictate({ ...orders, stage: "trust", workers: "trust", offer });
    await until(async () => /offer in the API is not signed/.test((await reportOf("worker1")).problem), "a refusal");
    assert.deepEqual([casIn(worker), worker.exists(STATE)], [old, false]);
  });

  await t.test("nor get the new key, nor skip the wait for a node", async () => {
    await dictate({ ...orders, turn: "cp1" });
    const offer = await until(async () => (await reportOf("cp1")).offer, "cp1 to make the new CA", 120_000);
    await dictate({ ...orders, offer, request: await signKeyRequest(rotation.id, newKey(), kubeletKey) });
    await until(async () => /request in the API is not signed/.test((await reportOf("cp1")).problem), "a refusal");
    assert.equal((await reportOf("cp1")).sealed, undefined);
    await dictate({ ...orders, offer, stage: "retire", turn: "cp1" });
    await until(async () => /not completed trust: worker1/.test((await reportOf("cp1")).problem), "a hold", 120_000);
  });

  await t.test("a status that was worked out from an older version is refused", async () => {
    const stale = await rotation.read();
    await dictate({ ...stale.status, turn: undefined });
    await withKubeconfig(chart.kubeconfig, async (client) => {
      const context = { client, registry: new Registry(), inform: (kind) => new Informer(client, kind) };
      const rotations = new CustomResourceStore(context, CA_ROTATIONS, undefined);
      await assert.rejects(rotations.store(stale, { stage: "switch" }, { ifUnchanged: true }), { status: 409 });
    });
    assert.equal((await rotation.read()).status.turn, undefined);
  });

  let controller = await chart.start();
  await t.test("a report that is deleted, or whose Node registers again, is written anew", async () => {
    await rotation.reaches("Paused", /completed switch/);
    await rotation.admin((api) => api.delete(ROTATION_REPORTS, { name: "cp1" }));
    await ok(node.kubectl(["delete", "node", "worker1"]));
    await registerNode(node, worker);
    await until(() => reportOf("cp1"), "cp1's report");
    await until(async () => / switch /.test(await annotationOf("worker1")), "worker1's annotation");
    assert.equal((await rotation.reaches("Paused")).completed, "2/2");
  });

  await t.test("a worker that joins after switch takes part, and an abort brings all back", async () => {
    await (await declareRotation(node, "eager", {})).reaches("Queued");
    await rotation.admin((api) => api.delete(CA_ROTATIONS, { name: "eager" }));
    await assert.rejects(rotation.patch({ targets: ["sa"] }), /cannot change/);
    const late = await createWorker(node, { name: "late", address: "198.51.100.29", ownNetwork: true });
    await registerNode(node, late);
    await rotation.reaches("Held", /no agent has reported from late /);
    const agent = agentOn(late);
    await rotation.reaches("Paused");
    await rotation.patch({ abort: true, settle: "1s" });
    await rotation.reaches("Aborted");
    await agent.stop();
    assert.deepEqual(casIn(node), old);
    for (const each of [worker, late]) await assertFollows(each);
  });

  await t.test("a leaked CA's successor reaches a node only by hand, and an absent node can be given up", async () => {
    const second = await declareRotation(node, "second", { compromised: true, until: "trust" });
    await second.reaches("Held", /no agent has reported from late /);
    await second.patch({ ignore: ["late"] });
    const byHand = await second.reaches("Held", /^worker1: it needs the new CA by hand/);
    assert.equal(byHand.conditions.find(({ type }) => type === "Waiting").status, "False");
    assert.ok(!worker.exists(STATE));
    await carryPublicPart();
    await ok(rotate(worker, "--from", "rotation.json", "--until", "prepare"));
    await second.reaches("Paused", /completed trust/);
    await controller.stop();
    controller = await (await installedController(node)).start();
    await second.patch({ until: "switch" });
    await second.reaches("Paused", /completed switch/);
    await agents[1].stop();
    await second.patch({ until: null, settle: "1s" });
    await second.reaches("Progressing", /waiting for worker1 to complete retire/);
    await second.patch({ progressDeadline: "1s" });
    await second.reaches("Held", /^no progress on worker1 for 1s/);
    await second.patch({ progressDeadline: null });
    // This one has never known the old CA.
    const last = await createWorker(node, { name: "last", address: "198.51.100.28", ownNetwork: true });
    await registerNode(node, last);
    agents.splice(1, 1, agentOn(worker), agentOn(last));
    await second.reaches("Rotated");
    assert.notDeepEqual(casIn(node), old);
    assert.ok(!node.exists(`${PKI}/ca-cross-signed.crt`));
    assertStock(node, stock);
    await assertFollows(worker);
    assert.match(await ok(node.kubectl(["get", "carotation", "second"])), /second +\["ca"\] +Rotated +retire +3\/3 /);
  });

  await t.test("a worker waits for a Service's other endpoint, and its batch for its pod", async () => {
    const batched = await declareRotation(node, "batched", { until: "prepare", ignore: ["late"], maxUnavailable: 2 });
    for (const maxUnavailable of [0, "0%", "101%", "two"])
      await assert.rejects(batched.patch({ maxUnavailable }), { status: 422 });
    const metadata = { namespace: "default", name: "web", labels: { "kubernetes.io/service-name": "web" } };
    const setEndpoints = (ready) => {
      const endpoints = [
        { addresses: ["192.0.2.201"], nodeName: "worker1" },
        { addresses: ["192.0.2.202"], nodeName: "last", conditions: { ready } },
      ];
      return batched.admin((api) => api.apply(ENDPOINT_SLICES, { metadata, addressType: "IPv4", endpoints }));
    };
    const setReady = (status) => {
      const conditions = [{ type: "Ready", status, lastTransitionTime: new Date() }];
      const patch = { status: { phase: "Running", startTime: "2020-01-01T00:00:00Z", conditions } };
      return batched.admin((api) => api.mergePatch(PODS, metadata, patch, { subresource: "status" }));
    };
    const containers = [{ name: "web", image: "web", readinessProbe: { tcpSocket: { port: 80 } } }];
    await batched.admin((api) => api.create(PODS, { metadata, spec: { nodeName: "worker1", containers } }));
    await setReady("True");
    await setEndpoints(false);
    await batched.reaches("Paused");
    await batched.patch({ until: "trust" });
    await batched.reaches("Progressing", /ready endpoint on another node: default\/web on worker1$/);
    assert.equal(casIn(worker).length, 1);
    await setEndpoints(true);
    await until(() => casIn(worker).length === 2, "worker1 to trust the new CA", 60_000);
    await setReady("False");
    await batched.patch({ progressDeadline: "1s" });
    const { batch } = await batched.reaches("Held", /Ready again: default\/web on worker1 \(fix/);
    assert.deepEqual(batch.nodes, ["worker1"]);
    await batched.admin((api) => api.delete(PODS, metadata));
    await batched.patch({ progressDeadline: null });
    await batched.reaches("Paused");
    await batched.patch({ abort: true });
    await batched.reaches("Aborted");
  });

  await t.test("a node that was taken back by hand stays so", async () => {
    const third = await declareRotation(node, "third", { targets: ["front-proxy-ca"], until: "prepare" });
    await third.reaches("Paused");
    await agents[0].stop();
    await ok(rotate(node, "--abort"));
    await third.patch({ until: null });
    agents[0] = agentOn(node);
    await third.reaches("Aborted", /aborted by hand/);
    assertStock(node, stock);
  });

  await t.test("a leaked key that is in use again is replaced only by a rotation with compromised", async () => {
    const spec = { targets: ["front-proxy-ca"], until: "prepare" };
    // This is what a rotation with compromised leaves, once a backup has brought the old files back.
    const keyIds = [pinOf(certificateOf(node, "front-proxy-ca")).replace("sha256:", "")];
    node.write("/var/lib/kubetrust/leaked-keys.json", JSON.stringify({ version: 1, keyIds }));
    const ordinary = await declareRotation(node, "ordinary", spec);
    await ordinary.reaches("Held", /signs with a key that has leaked: front-proxy-ca .*spec\.compromised/);
    assert.ok(!node.exists(STATE));
    await ordinary.patch({ abort: true });
    await ordinary.reaches("Aborted");
    await (await declareRotation(node, "again", { ...spec, compromised: true })).reaches("Paused");
  });
  for (const each of [controller, ...agents]) await each.stop();
  assertNoErrors(...everyAgent);
});
