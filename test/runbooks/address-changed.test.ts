// needs: control-plane
// takes: 50s
import assert from "node:assert/strict";
import { test } from "node:test";
import {
  API_ONLY,
  addHost,
  createNode,
  createWorker,
  LabNode,
  ok,
  openRunbook,
  registerNode,
  run,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { whileKubeletListens } from "./kubelet.ts";

const page = openRunbook("address-changed");
const [OLD, NEW, NAME] = ["192.0.2.10", "192.0.2.50", "api.example.com"];

let controlPlane = await createNode({ address: OLD, kubelet: true, config: { controlPlaneEndpoint: `${OLD}:6443` } });
let plane = await startControlPlane(controlPlane, { components: API_ONLY, fill: true });
await ok(controlPlane.kubeadm(["init", "phase", "addon", "kube-proxy", "--config", controlPlane.kubeadmConfig]));
controlPlane.write("/root/.kube/config", controlPlane.read("/etc/kubernetes/admin.conf"));
const worker = await createWorker(controlPlane);
await registerNode(controlPlane, worker);

/** The node loses its address, and gets another. */
async function move(address: string): Promise<void> {
  await ok(run(["ip", "address", "delete", `${controlPlane.address}/32`, "dev", "lo"]));
  controlPlane = new LabNode({ root: controlPlane.root, address });
}

/** The node boots. The API server is left out until the steps reach it, since it would only crash again and again. */
async function reboot(): Promise<void> {
  await plane.stop();
  plane = await startControlPlane(controlPlane, { components: ["etcd"], wait: false });
  await until(() => plane.crashes.includes("etcd"), "etcd to fail");
}

async function follow(steps: RegExp, values: Record<string, string> = {}): Promise<void> {
  const before = async ({ heading }) => {
    if (!/^[68]\. /.test(heading)) return;
    for (const component of ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]) plane.start(component);
    await plane.ready();
  };
  await page.follow(steps, { node: [controlPlane, worker], values, before });
}

async function assertReachedAt(host: string, old: string): Promise<void> {
  await plane.ready();
  await whileKubeletListens(controlPlane, () => page.follow("Check", { node: controlPlane }));
  const names = ["kube-proxy", "kubeadm-config", "cluster-info"];
  const { items } = JSON.parse(await ok(controlPlane.kubectl(["get", "configmaps", "-A", "-o", "json"])));
  for (const name of names) {
    const text = JSON.stringify(items.find(({ metadata }) => metadata.name === name).data);
    assert.ok(text.includes(`${host}:6443`) && !text.includes(`${old}:6443`), text);
  }
  assert.ok(worker.read("/etc/kubernetes/kubelet.conf").includes(`https://${host}:6443`));
  await ok(worker.kubectl(["--kubeconfig=/etc/kubernetes/kubelet.conf", "get", "node", worker.name]));
  assert.ok((await ok(controlPlane.etcdctl(["member", "list"]))).includes(`https://${controlPlane.address}:2380`));
}

test("the control-plane node gets a new address", async () => {
  await move(NEW);
  await page.follow("Symptom", { node: controlPlane });
  await reboot();
  await plane.stop("etcd");
  page.quotes("Symptom", plane.log("etcd"));
  // A cloud names a node after its address, and that name must stay.
  const manifest = "/etc/kubernetes/manifests/etcd.yaml";
  controlPlane.write(manifest, `${controlPlane.read(manifest)}# ip-192-0-2-10\n`);
  plane.start("etcd");
  await follow(/^\d+\. /);
  assert.match(controlPlane.read(manifest), /ip-192-0-2-10/);
  const copy = await ok(controlPlane.run(["sh", "-c", "cat ~/before-move.*/manifests/etcd.yaml"]));
  assert.ok(copy.includes(`https://${OLD}:2380`));
  await assertReachedAt(NEW, OLD);
});

test("the way back", async () => {
  await move(OLD);
  await reboot();
  await follow(/^(?!2\.)\d+\. /, { [OLD]: NEW, [NEW]: OLD });
  await assertReachedAt(OLD, NEW);
});

test("the cluster gets a new endpoint", async () => {
  addHost(NAME, OLD);
  const pid = plane.pid("kube-apiserver");
  await follow(/^A new endpoint/);
  await follow(/^(1|4|5|8|9|10|11)\. /, { [NEW]: NAME });
  await assertReachedAt(NAME, OLD);
  assert.equal(plane.pid("kube-apiserver"), pid);
});
