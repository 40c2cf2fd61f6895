// needs: control-plane, haproxy
// takes: 70s
import assert from "node:assert/strict";
import { test } from "node:test";
import { parse } from "yaml";
import { ok, openRunbook, until } from "../harness/lab.ts";
import { PKI } from "../node/tree.ts";
import { casIn, clusterInfo, configMap } from "../rotation/checks.ts";
import { addAddons, carry, startSmallCluster } from "./ca-cluster.ts";

const page = openRunbook("ca-ends-soon");

test("CAs that end in 20 days are extended on two control-plane nodes and a worker, and in each copy", async () => {
  const cluster = await startSmallCluster(2, { caCertificateValidityPeriod: "480h" });
  const [[cp1, cp2], [worker]] = [cluster.nodes, cluster.workers];
  const node = [cp1, worker];
  await addAddons(cp1);
  cp1.write("/root/alice.conf", await ok(cp1.kubetrust(["kubeconfig", "create", "user", "--name", "alice"])));
  const old = casIn(worker);
  /** Whether a client with these CAs will verify the API server in 30 days. */
  const willVerify = async (pem) => {
    cp1.write("/root/trusted.crt", pem);
    const then = `${Math.round(Date.now() / 1000) + 30 * 86_400}`;
    const verify = ["openssl", "verify", "-attime", then, "-CAfile", "trusted.crt", `${PKI}/apiserver.crt`];
    return (await cp1.run(verify)).status === 0;
  };
  const trustedIn = (entry) => atob(entry["certificate-authority-data"]);
  const ofAlice = () => trustedIn(parse(cp1.read("/root/alice.conf")).clusters[0].cluster);

  await page.follow(/^(Symptom|Before you begin|1\. |2\. )/, { node });
  assert.equal(await willVerify(ofAlice()), false);
  for (const other of [cp2, worker]) {
    assert.equal((await other.kubetrust(["doctor", "--horizon", "30d", "--fail-on", "warning"])).status, 1);
    carry("cas.crt", cp1, other);
  }
  await ok(cp2.run(["sh", "-c", page.script(/^3\. /)]));
  await page.follow(/^[3-6]\. /, { node });
  for (const each of [cp1, cp2, worker])
    await page.follow("Check", { node: each, varies: [/\d+ (certificate|link)s?/] });

  for (const pem of [ofAlice(), trustedIn(await clusterInfo(cp1)), worker.read(`${PKI}/ca.crt`)])
    assert.ok(await willVerify(pem));
  await until(
    async () => willVerify((await configMap(cp1, "kube-system", "kube-root-ca.crt"))["ca.crt"]),
    "the pods' copy of the CA",
  );
  await ok(cp1.kubectl(["auth", "whoami", "--kubeconfig", "alice.conf"]));

  await page.follow("The way back", { node });
  assert.deepEqual(casIn(worker), old);
  await ok(worker.kubectl(["get", "node", "worker1", "--kubeconfig", "/etc/kubernetes/kubelet.conf"]));
  await cluster.stop();
});
