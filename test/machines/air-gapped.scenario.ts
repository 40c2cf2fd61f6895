// needs: machines
// takes: 3100s
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { assertNoErrors, logged } from "../agent/running.ts";
import { runGuide } from "../harness/guide.ts";
import { airGapFolder, installKubetrust } from "../harness/machines/product.ts";
import { agentLog, assertHealthy, scenario } from "../harness/machines/scenario.ts";
import { assertLogsWork, startWitnesses } from "../harness/machines/witnesses.ts";
import { ok } from "../harness/process.ts";
import { progress } from "../harness/progress.ts";
import { servedCertificate } from "../harness/request.ts";

const MINUTE = 60_000;
const KUBELET_CLIENT = "/var/lib/kubelet/pki/kubelet-client-current.pem";
const minutesLeft = ({ validTo }: X509Certificate) => (Date.parse(validTo) - Date.now()) / MINUTE;

scenario(
  "the air-gapped guide, and three lifetimes of 15-minute certificates",
  { worker: true },
  async (cluster, step) => {
    const [controlPlane, worker] = cluster.machines;
    const witnesses = await step("the pods start", () => startWitnesses(cluster));
    const served = () => servedCertificate(controlPlane.address, 6443);
    const restarts = async () => logged(await agentLog(controlPlane), "restarted").map(({ component }) => component);
    const cwd = await airGapFolder();
    // The file is built on the host, by the script that the guide's first block runs.
    const guide = (...headings: string[]) =>
      runGuide("docs/guides/air-gapped-kubeadm.md", {
        node: controlPlane,
        cwd,
        only: ({ heading }) => headings.includes(heading),
      });

    await step("the guide switches the agent on", async () => {
      await guide("Install it", "Keep your kubeconfig working", "Switch it on");
      await cluster.until(async () => (await restarts()).length >= 2, "the agent's first restarts");
      const [status, journal, clients] = await guide("See it");
      assert.match(status.stdout, /^apiserver .* 5h/m);
      assert.match(journal.stdout, /"msg":"renewed"/);
      assert.match(clients.stdout, /^serial=.*^cp1 +Ready.*^w1 +Ready/ms);
      assert.ok(minutesLeft(await served()) <= 360);
    });

    await step("every certificate is shortened to 15 minutes", async () => {
      const short = ["--validity", "15m", "--kubelet-validity", "15m", "--also-update", "/root/.kube/config"];
      await Promise.all([ok(controlPlane.kubetrust(["schedule", ...short, "--install"])), installKubetrust(worker)]);
      await cluster.until(async () => (await restarts()).length >= 5, "the restarts for the new lifetime");
      await ok(worker.kubetrust(["renew", "--if-due", "--kubelet-validity", "15m"]));
      await cluster.ready();
    });

    await step("three lifetimes pass", async () => {
      const seen = { apiserver: new Set(), cp1: new Set(), w1: new Set() };
      for (let minute = 0; minute < 45; minute++) {
        const next = sleep(MINUTE);
        const current = { apiserver: await served() };
        for (const machine of cluster.machines) {
          current[machine.name] = new X509Certificate(await machine.sh('openssl x509 -in "$1"', KUBELET_CLIENT));
        }
        for (const [name, certificate] of Object.entries(current)) {
          assert.ok(minutesLeft(certificate) > 0 && minutesLeft(certificate) <= 15, `${name}: ${certificate.validTo}`);
          seen[name].add(certificate.serialNumber);
        }
        await next;
        progress(`minute ${minute}`);
      }
      for (const [name, serials] of Object.entries(seen)) assert.ok(serials.size >= 4, `${name} had ${serials.size}`);
      await assertLogsWork(cluster);
      await controlPlane.sh("kubectl get nodes");
      return `the API server presented ${seen.apiserver.size} certificates, and the kubelets ${seen.cp1.size} and ${seen.w1.size}`;
    });
    assertNoErrors(await agentLog(controlPlane));
    assert.deepEqual(
      (await restarts()).filter((name) => name === "etcd" || name === "kube-apiserver"),
      [],
    );

    await step("the guide switches the agent off", () => guide("Switch it off"));
    assert.ok(minutesLeft(await served()) > 364 * 24 * 60);
    assert.equal(await controlPlane.sh("systemctl list-units --all --no-legend 'kubetrust*'"), "");
    await step("the witnesses", () => witnesses.assertUnharmed());
    // A kubelet may be in the last tenth of its 15 minutes.
    await assertHealthy(controlPlane, "expires-soon");
  },
);
