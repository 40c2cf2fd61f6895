// needs: control-plane, haproxy
// takes: 200s
// run by: test:long
import assert from "node:assert/strict";
import { test } from "node:test";
import { ok, openRunbook, readClient, request } from "../harness/lab.ts";
import { PKI } from "../node/tree.ts";
import { casIn } from "../rotation/checks.ts";
import { addAddons, carry, startSmallCluster } from "./ca-cluster.ts";

const page = openRunbook("ca-key-leaked");

test("two control-plane nodes and a worker replace every key, and refuse what the old ones have signed", async () => {
  const cluster = await startSmallCluster(2);
  const [[cp1, cp2], [worker]] = [cluster.nodes, cluster.workers];
  const node = [cp1, cp2, worker];
  await addAddons(cp1);
  const oldKeys = ["ca", "etcd/ca", "front-proxy-ca", "sa"].map((name) => cp1.read(`${PKI}/${name}.key`));
  const token = (await ok(cp1.kubectl(["create", "token", "coredns", "-n", "kube-system"]))).trim();
  const leaked = [readClient(cp1).options, { headers: { authorization: `Bearer ${token}` } }];
  /** What each API server answers to super-admin.conf and to a token, both from before the rotation. */
  const answers = () => {
    const ca = cp1.read(`${PKI}/ca.crt`);
    const ask = async ({ address }, options) =>
      (await request(`https://${address}:6443/api`, { ...options, ca })).status;
    return Promise.all([cp1, cp2].flatMap((each) => leaked.map((options) => ask(each, options))));
  };

  await page.follow(/^(Symptom|Before you begin|1\. |2\. )/, { node });
  carry("secret.json", cp1, cp2);
  carry("public.json", cp1, worker);
  await page.follow(/^[3-5]\. /, { node });
  await page.follow(/^5\. /, { node: cp2 });
  await page.follow(/^[67]\. /, { node });
  assert.deepEqual(await answers(), [200, 200, 200, 200]);

  // The test does not sit out the five minutes.
  const values = { "--settle 5m": "--settle 1s" };
  await page.follow(/^8\. /, { node, values });
  const retire = ["sh", "-c", page.script(/^8\. /).replace("5m", "1s")];
  assert.match((await cp2.run(retire)).stderr, /retire is complete here, but .*worker1/);
  await ok(worker.run(retire));
  for (const each of [cp1, cp2]) await page.follow(/^9\. /, { node: each });

  await page.follow("Check", { node });
  assert.deepEqual(await answers(), [401, 401, 401, 401]);
  for (const each of node) {
    assert.deepEqual(casIn(each), casIn(cp1));
    await ok(each.kubectl(["get", "node", each.name, "--kubeconfig", "/etc/kubernetes/kubelet.conf"]));
    const files = Object.entries(each.snapshot());
    const holders = files.filter(([, content]) => oldKeys.some((key) => content.includes(key.split("\n")[1])));
    assert.deepEqual(
      holders.map(([path]) => path),
      [],
    );
  }
  assert.equal((await cp1.kubetrust(["rotate-ca", "--abort", "--yes"])).status, 1);
  await cluster.stop();
});
