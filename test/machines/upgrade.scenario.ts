// needs: machines, kubernetes-1.33
// takes: 2400s
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { assertNoErrors, logged } from "../agent/running.ts";
import { installPrograms, type MachineCluster } from "../harness/machines/cluster.ts";
import { VERSION } from "../harness/machines/disks.ts";
import { installKubetrust } from "../harness/machines/product.ts";
import { agentLog, assertHealthy, type Step, scenario } from "../harness/machines/scenario.ts";
import { assertLogsWork, startWitnesses } from "../harness/machines/witnesses.ts";
import { ok } from "../harness/process.ts";
import { servedCertificate } from "../harness/request.ts";

/** The kernel has no cpuset, the cluster has no CoreDNS, and the pause image lacks the program that kubeadm's Job runs. */
const UNMET = ["SystemVerification", "CoreDNSUnsupportedPlugins", "CoreDNSMigration", "CreateJob"];

async function upgrade(cluster: MachineCluster): Promise<void> {
  const machine = cluster.first;
  await installPrograms(machine, VERSION, ["kubeadm"]);
  const apply = ["upgrade", "apply", `v${VERSION}`, "--yes", `--ignore-preflight-errors=${UNMET}`];
  await ok(machine.run(["kubeadm", ...apply], { log: "cp1-kubeadm", timeout: 1_200_000 }));
  await installPrograms(machine, VERSION, ["kubelet"]);
  await machine.sh("systemctl restart kubelet");
  await cluster.until(async () => {
    const { items } = await cluster.get("/api/v1/namespaces/kube-system/pods");
    const images = items.map(({ spec }) => spec.containers[0].image).filter((image) => !image.includes("/etcd:"));
    const { status } = await cluster.get("/api/v1/nodes/cp1");
    return [...images, status.nodeInfo.kubeletVersion].every((each) => each.endsWith(`v${VERSION}`));
  }, "every component to be of the new version");
  await cluster.ready();
}

/** Upgrades a node of 1.33 inside `work`, which gives the warnings that `doctor` may have afterwards. */
function upgradeScenario(title: string, work: (cluster: MachineCluster, step: Step) => Promise<string[]>): void {
  scenario(`kubeadm upgrade apply ${title}`, { version: "1.33.4" }, async (cluster, step) => {
    await installKubetrust(cluster.first);
    const witnesses = await step("the pods start", () => startWitnesses(cluster));
    const warnings = await work(cluster, step);
    await step("the witnesses", () => witnesses.assertUnharmed({ apiRestarts: true }));
    await assertLogsWork(cluster);
    await assertHealthy(cluster.first, ...warnings);
  });
}

async function assertServedByNewCA(cluster: MachineCluster): Promise<void> {
  const ca = await cluster.first.read("/etc/kubernetes/pki/ca.crt");
  assert.equal(ca.match(/BEGIN/g)?.length, 1);
  assert.match(new X509Certificate(ca).subject, /^CN=kubernetes-\d/);
  assert.ok((await servedCertificate(cluster.first.address, 6443)).verify(new X509Certificate(ca).publicKey));
}

upgradeScenario("after a rotation", async (cluster, step) => {
  await step("rotate-ca", () => ok(cluster.first.kubetrust(["rotate-ca", "ca", "--yes", "--wait"])).then(() => {}));
  // The rotation's last words ask for this, since kubeadm removes the cross-signed CA.
  await step("kube-proxy restarts", async () => {
    await ok(cluster.kubectl(["delete", "pods", "--namespace=kube-system", "--selector=k8s-app=kube-proxy"]));
    await cluster.ready();
  });
  await step("the upgrade", () => upgrade(cluster));
  await assertServedByNewCA(cluster);
  return ["cross-signed-missing"];
});

upgradeScenario("under the agent", async (cluster, step) => {
  const machine = cluster.first;
  const renewals = async () =>
    logged(await agentLog(machine), "renewed").filter(({ certificate }) => certificate === "apiserver").length;
  const nothingOwed = async () =>
    JSON.parse(await ok(machine.run(["kubetrust", "status", "-o", "json"]))).owedRestarts.length === 0;
  await step("the agent shortens the certificates", async () => {
    await ok(machine.kubetrust(["schedule", "--validity", "6h", "--kubelet-validity", "6h", "--install"]));
    await cluster.until(async () => logged(await agentLog(machine), "restarted").length >= 3, "the agent's restarts");
    await cluster.ready();
  });
  await step("the upgrade", () => upgrade(cluster));
  await step("the agent shortens kubeadm's certificates again", async () => {
    await cluster.until(async () => (await renewals()) >= 2, "the agent's second renewal");
    await cluster.until(nothingOwed, "the agent's restarts");
  });
  const { validTo } = await servedCertificate(machine.address, 6443);
  assert.ok(Date.parse(validTo) <= Date.now() + 6 * 3_600_000, validTo);
  assert.match(
    await machine.read("/etc/kubernetes/manifests/kube-controller-manager.yaml"),
    /--cluster-signing-duration=6h/,
  );
  assertNoErrors(await agentLog(machine));
  return [];
});

upgradeScenario("while a rotation is paused", async (cluster, step) => {
  const rotate = (...flags: string[]) => ok(cluster.first.kubetrust(["rotate-ca", ...flags, "--yes", "--wait"]));
  await step("rotate-ca --until trust", () => rotate("ca", "--until", "trust").then(() => {}));
  await step("the upgrade", () => upgrade(cluster));
  await step("rotate-ca --resume", async () => assert.match(await rotate("--resume"), /^Rotated/m));
  await assertServedByNewCA(cluster);
  return ["cross-signed-chain"];
});
