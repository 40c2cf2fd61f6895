// needs: control-plane
// takes: 30s
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  createNode,
  createWorker,
  kubeletsRefusal,
  kubeletsView,
  ok,
  openRunbook,
  registerNode,
  startControlPlane,
} from "../harness/lab.ts";
import { EXAMPLE_TOKEN } from "../harness/runbook.ts";
import { CURRENT, redate } from "../node/tree.ts";
import { expireKubeletServing, whileKubeletListens } from "./kubelet.ts";

const page = openRunbook("worker-not-ready");

test("a worker whose certificate has expired comes back with a token", async () => {
  const controlPlane = await createNode();
  await startControlPlane(controlPlane, {
    components: ["etcd", "kube-apiserver", "kube-controller-manager"],
    fill: true,
  });
  const worker = await createWorker(controlPlane);
  await registerNode(controlPlane, worker);
  const node = [controlPlane, worker];
  // Only the control-plane node has the key with which to date the certificate back.
  controlPlane.write(CURRENT, worker.read(CURRENT));
  redate(controlPlane, CURRENT, -400, -35);
  worker.write(CURRENT, controlPlane.read(CURRENT));
  expireKubeletServing(worker);

  page.quotes("Symptom", await kubeletsRefusal(worker));
  const token = (await page.follow(/^[123]\. /, { node })).at(-1)!.trim().split("\n").at(-1)!;

  const files = worker.snapshot("/var/lib/kubelet");
  await page.follow("If this does not work", { node });
  assert.deepEqual(worker.snapshot("/var/lib/kubelet"), files);

  await page.follow(/^4\. /, { node, values: { [EXAMPLE_TOKEN]: token } });
  assert.deepEqual(worker.systemctlCalls, ["restart kubelet"]);
  await whileKubeletListens(worker, () => page.follow("Check", { node }));
  assert.ok((await kubeletsView(worker)) > new Date());
  const asKubelet = ["--kubeconfig=/etc/kubernetes/kubelet.conf", "get", "node", worker.name];
  await ok(worker.kubectl(asKubelet));

  await page.follow("The way back", { node });
  assert.match(await ok(worker.kubectl(asKubelet)), /SchedulingDisabled/);
});
