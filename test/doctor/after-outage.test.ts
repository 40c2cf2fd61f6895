// needs: kubernetes
// takes: 10s
import assert from "node:assert/strict";
import { test } from "node:test";
import { MINUTE } from "../../src/core/base/duration.ts";
import { withRestartAnnotation } from "../../src/system/layouts/static-pod.ts";
import { createNode, createWorker, type LabNode, ok } from "../harness/lab.ts";
import { CURRENT, json, redate } from "../node/tree.ts";
import { expireKubeletServing } from "../runbooks/kubelet.ts";
import { doctor, lastResort } from "./fixtures.ts";

const stock = await createNode({ kubelet: true });
const waiting = async (node: LabNode) =>
  (await doctor(node, "--live")).filter(({ fix }) => fix.includes("probably still starting"));

test("status names the renewal of expired certificates, and that renewal names the other nodes", async () => {
  const node = stock.clone();
  for (const name of ["apiserver", "admin.conf"]) redate(node, name, -400, -35);
  assert.deepEqual((await json(node, "status")).warnings[0], {
    message: "2 certificates have expired",
    fix: "kubetrust renew",
  });
  const reminds = async (...flags: string[]) =>
    /^other nodes .* run: kubetrust doctor$/m.test((await node.kubetrust(["renew", ...flags])).stderr);
  assert.deepEqual([await reminds("--dry-run"), await reminds(), await reminds()], [false, true, false]);
  assert.doesNotMatch((await node.kubetrust(["status"])).stderr, /expired/);
});

test("status and doctor give one fix for an expired self-signed certificate, with the approval on a worker", async () => {
  const [node, worker] = [stock.clone(), await createWorker(stock)];
  for (const machine of [node, worker]) {
    expireKubeletServing(machine);
    const [{ fix }] = await doctor(machine);
    assert.match(fix, /^kubetrust renew kubelet-serving/);
    assert.equal(fix.includes("kubectl certificate approve"), machine === worker);
    assert.ok((await json(machine, "status")).warnings.at(-1).fix.startsWith(fix));
  }
  redate(node, CURRENT, -400, -35);
  worker.write(CURRENT, node.read(CURRENT));
  assert.match((await worker.kubetrust(["status"])).stderr, /kubelet-client has expired\n {2}fix: kubetrust doctor/);
});

test("just after a change, silent components are errors whose fix is to wait, unless the kubelet is stopped", async () => {
  const node = stock.clone();
  const before = await doctor(node, "--live");
  assert.ok(before.length > 4 && before.every(({ fix }) => fix === lastResort(fix)));
  await ok(node.kubetrust(["renew", "admin.conf"]));
  assert.deepEqual(
    (await waiting(node)).map((each) => ({ ...each, fix: lastResort(each.fix) })),
    before,
  );
  node.setKubeletUnit("stopped");
  assert.deepEqual(await waiting(node), []);
});

test("a restart counts as a change for four minutes", async () => {
  const node = stock.clone();
  const manifest = "/etc/kubernetes/manifests/etcd.yaml";
  const restarted = (minutes: number) => {
    node.write(manifest, withRestartAnnotation(node.read(manifest), manifest, new Date(Date.now() - minutes * MINUTE)));
    return waiting(node);
  };
  assert.match((await restarted(1))[0].fix, /^repeat this command in a minute: .* changed this node 1m/);
  assert.deepEqual(await restarted(5), []);
  assert.deepEqual(await restarted(-5), []);
});
