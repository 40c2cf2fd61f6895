// needs: machines
// takes: 300s
import assert from "node:assert/strict";
import type { Machine } from "../harness/machines/machine.ts";
import { installKubetrust } from "../harness/machines/product.ts";
import { scenario } from "../harness/machines/scenario.ts";
import { EXAMPLE_TOKEN, Runbook } from "../harness/runbook.ts";
import { BOOTSTRAP_TOKEN } from "../harness/transcript.ts";

const DAY = 86_400_000;
const EXPIRED = /bootstrap client certificate .*is expired/;

scenario("the runbooks bring back a cluster that was off for 400 days", { worker: true }, async (cluster, step) => {
  const [controlPlane, worker] = cluster.machines as [Machine, Machine];
  const [allExpired, workerNotReady] = [new Runbook("all-expired"), new Runbook("worker-not-ready")];
  const onBoth = { node: [controlPlane, worker], values: { worker1: worker.name } };
  /** Where a page says to repeat a command until it works. */
  const repeat = (machine: Machine, script: string) => cluster.until(() => machine.sh(script).then(() => true), script);

  for (const machine of cluster.machines) await installKubetrust(machine);
  await controlPlane.sh("install -D -m 600 /etc/kubernetes/admin.conf /root/.kube/config");

  await step("both machines boot 400 days later, and neither kubelet starts", async () => {
    for (const machine of cluster.machines) await machine.sh("sync").then(() => machine.cutPower());
    // The host's clock stays, so from here on only the machines can verify the API server.
    cluster.verifiesServer = false;
    const clock = new Date(Date.now() + 400 * DAY);
    await Promise.all(cluster.machines.map((machine) => machine.boot({ clock })));
    for (const machine of cluster.machines) {
      const journal = () => machine.sh("journalctl --boot --unit kubelet --no-pager");
      await cluster.until(async () => EXPIRED.test(await journal()), `the kubelet of ${machine.name} to fail`);
    }
  });

  await step("all certificates have expired", async () => {
    const node = controlPlane;
    assert.match((await allExpired.follow("After a reboot", { node }))[0]!, /was refused/);
    console.log((await allExpired.follow(/^\d\. /, { node })).join("\n"));
    await allExpired.follow("Check", { node, before: ({ script }) => repeat(node, script) });
    await cluster.fetchKubeconfig();
  });

  await step("the worker is NotReady", async () => {
    // A Node keeps its last status until the controller-manager has missed its kubelet.
    await repeat(controlPlane, `kubectl get node ${worker.name} | grep NotReady`);
    assert.match((await workerNotReady.follow("Symptom", onBoth))[0]!, EXPIRED);
    const [token] = (await workerNotReady.follow(/^[123]\. /, onBoth)).at(-1)!.match(BOOTSTRAP_TOKEN)!;
    const values = { ...onBoth.values, [EXAMPLE_TOKEN]: token };
    console.log((await workerNotReady.follow(/^4\. /, { ...onBoth, values })).join("\n"));
    await workerNotReady.follow("Check", onBoth);
  });

  await step("both nodes and all their pods are Ready", () => cluster.ready());
});
