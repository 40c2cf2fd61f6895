// needs: machines
// takes: 400s
// The scenario that CI runs.
import assert from "node:assert/strict";
import { installKubetrust } from "../harness/machines/product.ts";
import { assertHealthy, scenario } from "../harness/machines/scenario.ts";
import { assertLogsWork, startWitnesses } from "../harness/machines/witnesses.ts";
import { ok } from "../harness/process.ts";
import { servedCertificate } from "../harness/request.ts";

scenario("a control plane and a worker are renewed, and nobody notices", { worker: true }, async (cluster, step) => {
  const [controlPlane, worker] = cluster.machines;
  await step("the single file is installed", () => Promise.all(cluster.machines.map((each) => installKubetrust(each))));
  const witnesses = await step("the pods start", () => startWitnesses(cluster));
  await assertLogsWork(cluster);

  await step("renew", async () => void (await ok(controlPlane.kubetrust(["renew", "--validity", "2h"]))));
  await assertLogsWork(cluster);
  const served = await servedCertificate(controlPlane.address, 6443);
  assert.ok(Date.parse(served.validTo) <= Date.now() + 2 * 3_600_000, served.validTo);

  const certificate = () =>
    worker.sh("openssl x509 -noout -serial -in /var/lib/kubelet/pki/kubelet-client-current.pem");
  const before = await certificate();
  await step("renew kubelet, on the worker", async () => void (await ok(worker.kubetrust(["renew", "kubelet"]))));
  assert.notEqual(await certificate(), before);

  await step("the witnesses", () => witnesses.assertUnharmed());
  await assertLogsWork(cluster);
  await Promise.all(cluster.machines.map((machine) => assertHealthy(machine)));
});
