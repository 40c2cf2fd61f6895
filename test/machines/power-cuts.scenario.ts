// needs: machines
// takes: 1200s
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { assertNoErrors, logged } from "../agent/running.ts";
import { installKubetrust } from "../harness/machines/product.ts";
import { agentLog, assertHealthy, scenario } from "../harness/machines/scenario.ts";
import { assertLogsWork, nextCalls, startWitnesses } from "../harness/machines/witnesses.ts";
import { ok } from "../harness/process.ts";

const DAY = 86_400_000;

// The command is killed just before it replaces the second of the API server's two files, so they do not match.
const STOP_HALFWAY = `
  const fs = require("node:fs");
  const { renameSync } = fs;
  let count = 0;
  fs.renameSync = (from, to) => {
    if (/^\\/etc\\/kubernetes\\/pki\\/apiserver\\.(crt|key)$/.test(to) && ++count === 2) process.kill(process.pid, "SIGKILL");
    renameSync(from, to);
  };`;

scenario("a node comes back by itself from power cuts, and after 400 days", {}, async (cluster, step) => {
  const machine = cluster.first;
  await installKubetrust(machine);
  await machine.write("/root/stop-halfway.cjs", STOP_HALFWAY);
  await ok(machine.kubetrust(["schedule", "--install"]));
  await (await step("the pods start", () => startWitnesses(cluster))).abandon();
  const authority = async () => new X509Certificate(await machine.read("/etc/kubernetes/pki/ca.crt")).subject;

  async function cutPowerDuring(args: string[]): Promise<void> {
    // A running agent would finish the change in the moment before the power goes.
    // containerd does not flush its records of pods' networks, and can't end a pod whose record is empty.
    await machine.sh("systemctl stop kubetrust-agent; sync");
    const { stderr } = await machine.kubetrust(args, { env: { NODE_OPTIONS: "--require=/root/stop-halfway.cjs" } });
    const pair =
      "cd /etc/kubernetes/pki; openssl x509 -noout -pubkey -in apiserver.crt; openssl pkey -pubout -in apiserver.key";
    const [ofCertificate, ofKey] = (await machine.sh(pair)).split(/(?=-----BEGIN)/);
    await machine.cutPower();
    assert.notEqual(ofCertificate, ofKey, `the cut came in the middle of the change\n${stderr}`);
  }

  async function comeBack(clock?: Date): Promise<void> {
    await machine.boot({ clock });
    await cluster.until(() => cluster.fetchKubeconfig().then(() => cluster.get("/version")), "the API server");
    await cluster.ready();
    await nextCalls(cluster);
    assertNoErrors(await agentLog(machine));
  }

  await cutPowerDuring(["renew"]);
  await step("a boot after a cut in a renewal, until a pod reaches the API", () => comeBack());
  await assertLogsWork(cluster);
  await assertHealthy(machine);

  const old = await authority();
  await step("a rotation, as far as switch", () => cutPowerDuring(["rotate-ca", "ca", "--yes"]));
  await step("a boot after a cut in switch, until a pod reaches the API", () => comeBack());
  const witnesses = await startWitnesses(cluster);
  await step("rotate-ca --resume", async () => {
    assert.match(await ok(machine.kubetrust(["rotate-ca", "--resume", "--yes", "--wait"])), /^Rotated/m);
  });
  assert.notEqual(await authority(), old);
  await step("the witnesses", () => witnesses.assertUnharmed());
  await assertHealthy(machine, "cross-signed-chain");

  await machine.sh("sync");
  await machine.cutPower();
  // The host's clock stays, so from here on only the pod can verify the API server.
  cluster.verifiesServer = false;
  await step("a boot 400 days later, until a pod reaches the API", () => comeBack(new Date(Date.now() + 400 * DAY)));
  const log = await agentLog(machine);
  assert.ok(logged(log, "renewed").some(({ certificate }) => certificate === "kubelet-client"));
  assert.deepEqual(logged(log, "restarted"), [], "every component started after the renewal");
  await machine.sh("kubectl --kubeconfig /etc/kubernetes/admin.conf logs deployment/web");
  await assertHealthy(machine, "cross-signed-chain");
});
