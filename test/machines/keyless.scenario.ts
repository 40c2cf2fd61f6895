// needs: machines, helm, vault
// takes: 2400s
import assert from "node:assert/strict";
import { type KeyObject, X509Certificate } from "node:crypto";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { logged } from "../agent/running.ts";
import { deployChart } from "../harness/machines/chart.ts";
import { ADMIN_CONF, type MachineCluster } from "../harness/machines/cluster.ts";
import type { Machine } from "../harness/machines/machine.ts";
import { installKubetrust } from "../harness/machines/product.ts";
import { rotate } from "../harness/machines/rotation.ts";
import { agentLog, assertHealthy, scenario } from "../harness/machines/scenario.ts";
import { filesWithKeyOf } from "../harness/machines/stored-keys.ts";
import { assertLogsWork, nextCalls, startWitnesses } from "../harness/machines/witnesses.ts";
import { BRIDGE_ADDRESS } from "../harness/network.ts";
import { ok } from "../harness/process.ts";
import { SOFTHSM_MODULE, startVault } from "../harness/signers.ts";
import { until } from "../harness/until.ts";

const DAY = 86_400_000;
const AUTHORITIES = ["ca", "etcd/ca", "front-proxy-ca"].map((name) => `/etc/kubernetes/pki/${name}`);
const KUBELET_CLIENT = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const KUBELET_SERVING = "/var/lib/kubelet/pki/kubelet-server-current.pem";
const TOKEN_ACCESS = `module-path=${SOFTHSM_MODULE}&pin-source=file:/etc/kubetrust/pin`;
const VERIFYING_API_SERVER = "pgrep -f '^kube-apiserver .*--kubelet-certificate-authority=/etc/kubernetes/pki/ca.crt'";
const AGENT = ["--ca-rotation", "--kubelet-serving", "--worker-recovery", "2y"];

const certificateAt = async (machine: Machine, path: string) =>
  new X509Certificate(await machine.sh('openssl x509 -in "$1"', path));

async function authorityKeys(machine: Machine): Promise<KeyObject[]> {
  const certificates = await Promise.all(AUTHORITIES.map((name) => certificateAt(machine, `${name}.crt`)));
  return certificates.map(({ publicKey }) => publicKey);
}

/** Gives the machine a token of its own, and the way to the suite's Vault. */
async function connectSigners(machine: Machine, vault): Promise<void> {
  const { VAULT_ADDR, VAULT_CACERT, VAULT_TOKEN } = vault.env;
  await machine.write("/etc/kubetrust/vault-ca.crt", readFileSync(VAULT_CACERT, "utf8"));
  const settings = `VAULT_ADDR=${VAULT_ADDR}\nVAULT_CACERT=/etc/kubetrust/vault-ca.crt\nVAULT_TOKEN=${VAULT_TOKEN}\n`;
  await machine.write("/etc/kubetrust/signers.env", settings);
  await machine.sh(`
    (umask 077; openssl rand -hex 8 >/etc/kubetrust/pin)
    softhsm2-util --init-token --free --label pki --pin "$(cat /etc/kubetrust/pin)" --so-pin officer-pin`);
}

/** Moves the cluster, and gives the state that `status` then reports. */
async function kubeletServing(machine: Machine, move: "enable" | "disable"): Promise<string> {
  const command = (...args: string[]) =>
    ok(machine.kubetrust(["kubelet-serving", ...args, "--kubeconfig", ADMIN_CONF], { timeout: 1_200_000 }));
  await command(move);
  // After `disable`, an agent may restart its kubelet once more, to replace an expired kubelet.crt.
  return JSON.parse(await until(() => command("status", "-o", "json"), "every kubelet to be reachable", 120_000)).state;
}

/** Fails unless the API server is told to verify kubelets, and reaches each of them. */
async function assertKubeletsVerified(cluster: MachineCluster): Promise<void> {
  await cluster.first.sh(VERIFYING_API_SERVER);
  await assertLogsWork(cluster);
}

/** Waits for a log from each kubelet, by the control-plane node's own clock. */
async function logsFromInside(cluster: MachineCluster): Promise<void> {
  const script = `
    export KUBECONFIG=${ADMIN_CONF}
    pods=$(kubectl get pods -l app=caller -o name)
    for pod in $pods; do kubectl logs "$pod" >/dev/null; echo "$pod"; done`;
  const count = async () => (await cluster.first.sh(script)).match(/^pod\//gm)?.length;
  await cluster.until(async () => (await count()) === cluster.machines.length, "a log from every kubelet");
}

async function eventsOf(cluster: MachineCluster, reason: string) {
  return (await cluster.get(`/api/v1/events?fieldSelector=reason=${reason}`)).items;
}

scenario("a cluster with no CA key on any disk looks after itself", { worker: true }, async (cluster, step) => {
  const [controlPlane, worker] = cluster.machines;
  const vault = await startVault({ address: BRIDGE_ADDRESS });
  const oldKeys = await authorityKeys(controlPlane);

  await step("the chart and the agents are installed", async () => {
    await connectSigners(controlPlane, vault);
    const signers = [
      "--allow-signer",
      "vault://transit/*",
      "--allow-signer",
      `pkcs11:token=pki;object=*?${TOKEN_ACCESS}`,
    ];
    const values = [
      "caRotation.enabled=true",
      "kubeletApprover.enabled=true",
      "kubeletApprover.ranges={198.51.100.0/24}",
    ];
    await Promise.all([
      deployChart(cluster, "install", values),
      ...cluster.machines.map(async (machine) => {
        await installKubetrust(machine);
        await ok(machine.kubetrust(["schedule", ...AGENT, ...(machine === controlPlane ? signers : []), "--install"]));
      }),
    ]);
    assert.deepEqual(
      await filesWithKeyOf(controlPlane, oldKeys),
      AUTHORITIES.map((name) => `${name}.key`),
    );
  });
  const witnesses = await step("the pods start", () => startWitnesses(cluster));

  await step("kubelet-serving enable", async () => {
    assert.equal(await kubeletServing(controlPlane, "enable"), "enabled");
    await assertKubeletsVerified(cluster);
  });

  await step("a CARotation moves the keys to Vault and SoftHSM", async () => {
    const newCAs = [
      { name: "ca", keyURI: "vault://transit/cluster-ca" },
      { name: "front-proxy-ca", keyURI: "vault://transit/front-proxy-ca" },
      { name: "etcd-ca", keyURI: `pkcs11:token=pki;object=etcd-ca?${TOKEN_ACCESS}` },
    ];
    const spec = { targets: newCAs.map(({ name }) => name), newCAs, settle: "1m" };
    await rotate(cluster, { ...spec, until: "switch" }, "Paused", "switch");
    await assertKubeletsVerified(cluster);
    // Every kubelet has restarted, and so has replaced its pods' tokens. client-go rereads its token once a minute.
    await sleep(70_000);
    await rotate(cluster, spec, "Rotated", "retire");
    await assertKubeletsVerified(cluster);
  });

  await step("renew, and renew kubelet on the worker", async () => {
    const serials = async () => [
      (await certificateAt(controlPlane, "/etc/kubernetes/pki/apiserver.crt")).serialNumber,
      (await certificateAt(controlPlane, "/etc/kubernetes/pki/etcd/peer.crt")).serialNumber,
      (await certificateAt(worker, KUBELET_CLIENT)).serialNumber,
    ];
    const before = await serials();
    await ok(controlPlane.kubetrust(["renew"]));
    await ok(worker.kubetrust(["renew", "kubelet"]));
    assert.deepEqual(
      (await serials()).filter((each) => before.includes(each)),
      [],
    );
  });

  await step("a new worker joins, and is verified", async () => {
    const machine = await cluster.bootBlank("w2");
    await cluster.join(machine);
    await cluster.ready();
    await cluster.until(() => certificateAt(machine, KUBELET_SERVING), "the new kubelet's serving certificate");
    await nextCalls(cluster);
    await cluster.until(() => assertKubeletsVerified(cluster).then(() => true), "a log from every kubelet", 60_000);
  });
  await step("the witnesses", () => witnesses.assertUnharmed({ apiRestarts: true }));

  await step("no disk holds a key of an old or a new CA", async () => {
    const keys = [...oldKeys, ...(await authorityKeys(controlPlane))];
    for (const machine of cluster.machines) assert.deepEqual(await filesWithKeyOf(machine, keys), [], machine.name);
    await cluster.remove(cluster.machines[2]!);
    await assertHealthy(controlPlane, "cross-signed-chain");
  });

  await step("both machines boot 400 days later, until every pod reaches the API", async () => {
    for (const machine of cluster.machines) await machine.sh("sync").then(() => machine.cutPower());
    // The host's clock stays, so from here on only the machines and their pods can verify the API server.
    cluster.verifiesServer = false;
    const clock = new Date(Date.now() + 400 * DAY);
    await Promise.all(cluster.machines.map((machine) => machine.boot({ clock })));
    await cluster.until(() => cluster.fetchKubeconfig().then(() => cluster.get("/version")), "the API server");
    await cluster.ready();
    await nextCalls(cluster);
  });

  await step("the kubelets are verified again", async () => {
    await cluster.first.sh(VERIFYING_API_SERVER);
    await logsFromInside(cluster);
    assert.equal(logged(await agentLog(worker), "got a certificate by recovery").length, 1);
    assert.deepEqual(
      (await eventsOf(cluster, "Recovered")).map(({ involvedObject }) => involvedObject.name),
      ["w1"],
    );
    const keys = [...oldKeys, ...(await authorityKeys(controlPlane))];
    assert.deepEqual(await filesWithKeyOf(controlPlane, keys), []);
    await assertHealthy(controlPlane, "cross-signed-chain");
    await assertHealthy(worker);
  });

  await step("kubelet-serving disable", async () => {
    assert.equal(await kubeletServing(controlPlane, "disable"), "disabled");
    await logsFromInside(cluster);
  });
});
