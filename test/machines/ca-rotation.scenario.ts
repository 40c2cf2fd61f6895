// needs: machines, helm
// takes: 2400s
import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { assertNoErrors } from "../agent/running.ts";
import { deployChart } from "../harness/machines/chart.ts";
import type { Machine } from "../harness/machines/machine.ts";
import { installKubetrust } from "../harness/machines/product.ts";
import { rotate } from "../harness/machines/rotation.ts";
import { agentLog, assertHealthy, scenario } from "../harness/machines/scenario.ts";
import { assertLogsWork, assertNewServiceWorks, startWitnesses } from "../harness/machines/witnesses.ts";
import { ok } from "../harness/process.ts";

const SPEC = { targets: ["ca", "etcd-ca", "front-proxy-ca", "sa"], settle: "1m" };
const KEYS = ["ca", "etcd/ca", "front-proxy-ca", "sa"].map((name) => `/etc/kubernetes/pki/${name}.key`);

async function startAgent(machine: Machine): Promise<void> {
  await installKubetrust(machine);
  await ok(machine.kubetrust(["schedule", "--ca-rotation", "--install"]));
}

scenario("a CARotation of all four targets, while workers join", { worker: true }, async (cluster, step) => {
  const controlPlane = cluster.first;
  const digests = async () => (await controlPlane.sh('sha256sum "$@"', ...KEYS)).trim().split("\n");
  const before = await digests();
  await step("the chart and the agents are installed", async () => {
    await Promise.all([
      deployChart(cluster, "install", ["caRotation.enabled=true"]),
      ...cluster.machines.map(startAgent),
    ]);
  });
  const witnesses = await step("the pods start", () => startWitnesses(cluster));

  await step("prepare and trust", () => rotate(cluster, { ...SPEC, until: "trust" }, "Paused", "trust"));
  const latecomer = await step("a worker joins in the middle", async () => {
    const machine = await cluster.bootBlank("w2");
    await cluster.join(machine);
    await startAgent(machine);
    await cluster.ready();
    return machine;
  });
  await step("switch", () => rotate(cluster, { ...SPEC, until: "switch" }, "Paused", "switch"));

  // Every kubelet has restarted, and so has replaced its pods' tokens. client-go rereads its token once a minute.
  await sleep(70_000);
  const { joinPin, completed } = await step("retire", () => rotate(cluster, SPEC, "Rotated", "retire"));
  assert.equal(completed, "3/3");
  assert.deepEqual(
    (await digests()).filter((each) => before.includes(each)),
    [],
  );
  await step("the witnesses", () => witnesses.assertUnharmed({ apiRestarts: true }));
  assert.ok(witnesses.fewestEndpoints >= 1, "the Service always had a ready endpoint");
  await assertLogsWork(cluster);
  for (const machine of cluster.machines) assertNoErrors(await agentLog(machine));

  await cluster.remove(latecomer);
  await step("a worker joins with the printed hash", async () => {
    await cluster.join(await cluster.bootBlank("w3"), { hash: joinPin });
    await cluster.ready();
  });

  await step("--drop-cross-signed, once the kube-proxy pods of the old CA have restarted", async () => {
    const drop = () => controlPlane.kubetrust(["rotate-ca", "--drop-cross-signed", "--yes"]);
    const held = await drop();
    assert.equal(held.status, 1);
    const named = [...new Set(held.stderr.match(/kube-proxy-\w+/g))];
    assert.equal(named.length, 2, held.stderr);
    await ok(cluster.kubectl(["delete", "pod", "-n", "kube-system", ...named]));
    await cluster.ready();
    await ok(drop());
  });
  await step("kube-proxy and the controller work over new connections", async () => {
    await controlPlane.sh("pkill -KILL -x kube-apiserver");
    await cluster.ready();
    await assertNewServiceWorks(cluster);
    const metadata = { namespace: "default", name: "after" };
    const spec = {
      sources: [{ configMap: { name: "kube-root-ca.crt" } }],
      targets: [{ configMap: { name: "after" } }],
    };
    await cluster.apply({ apiVersion: "kubetrust.dev/v1alpha1", kind: "TrustBundle", metadata, spec });
    await cluster.until(() => cluster.get("/api/v1/namespaces/default/configmaps/after"), "the controller's ConfigMap");
  });
  await assertHealthy(controlPlane);
});
