// needs: machines
// takes: 900s
import assert from "node:assert/strict";
import { installKubetrust } from "../harness/machines/product.ts";
import { assertHealthy, scenario } from "../harness/machines/scenario.ts";
import { assertLogsWork, startWitnesses } from "../harness/machines/witnesses.ts";
import { ok } from "../harness/process.ts";
import { request } from "../harness/request.ts";

scenario("a second control plane joins after a rotation, with --upload-certs", {}, async (cluster, step) => {
  const { first } = cluster;
  const oldCA = await first.read("/etc/kubernetes/pki/ca.crt");
  const [second, witnesses] = await step("the pods start, and another machine boots", () =>
    Promise.all([cluster.bootBlank("cp2"), installKubetrust(first).then(() => startWitnesses(cluster))]),
  );
  const [printed] = await step("rotate-ca", () =>
    Promise.all([ok(first.kubetrust(["rotate-ca", "ca", "--yes", "--wait"])), installKubetrust(second)]),
  );
  await step("the witnesses of the rotation", () => witnesses.assertUnharmed());

  await step("kubeadm join --control-plane", async () => {
    const uploaded = await first.sh("kubeadm init phase upload-certs --upload-certs");
    await cluster.join(second, { hash: /sha256:\w+/.exec(printed)[0], certificateKey: /^\w{64}$/m.exec(uploaded)[0] });
    await cluster.ready();
  });
  const after = await startWitnesses(cluster);

  const token = (await ok(cluster.kubectl(["create", "token", "default"]))).trim();
  const asOldClient = ({ address }) =>
    request(`https://${address}:6443/api`, {
      ca: oldCA,
      headers: { authorization: `Bearer ${token}` },
      timeout: 30_000,
    });
  assert.equal((await asOldClient(first)).status, 200);
  await step("the agent gives the new node the cross-signed CA", async () => {
    await ok(second.kubetrust(["schedule", "--install"]));
    await cluster.until(async () => (await asOldClient(second)).status === 200, "a client of the old CA to get in");
  });

  await step("the witnesses", () => after.assertUnharmed());
  await assertLogsWork(cluster);
  for (const machine of cluster.machines) await assertHealthy(machine, "cross-signed-chain");
});
