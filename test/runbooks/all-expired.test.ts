// needs: control-plane
// takes: 70s
import assert from "node:assert/strict";
import { mkdirSync, readdirSync, renameSync } from "node:fs";
import { test } from "node:test";
import {
  createNode,
  kubeletsRefusal,
  kubeletsView,
  ok,
  openRunbook,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { CONFS, CURRENT, confPath, editConf, LEAF_FILES, PKI, redate } from "../node/tree.ts";
import { expireKubeletServing, whileKubeletListens } from "./kubelet.ts";

const page = openRunbook("all-expired");
const CAS = ["ca", "etcd/ca", "front-proxy-ca"];
const node = await createNode({ kubelet: true });
const plane = await startControlPlane(node, { fill: true });

function expire(): void {
  for (const name of [...Object.keys(LEAF_FILES), ...CONFS, CURRENT]) redate(node, name, -366, -1);
  expireKubeletServing(node);
  node.write("/root/.kube/config", node.read(confPath("admin.conf")));
}

async function assertRecovered(varies: RegExp[] = []): Promise<void> {
  await plane.ready();
  await whileKubeletListens(node, () => page.follow("Check", { node, varies }));
  await ok(node.run(["kubectl", "get", "node", node.name]));
  assert.ok((await kubeletsView(node)) > new Date());
}

test("the certificates expire under a running control plane", async () => {
  expire();
  await until(async () => /has expired/.test((await node.kubectl(["get", "--raw=/readyz"])).stderr), "the reload");
  await page.follow("Symptom", { node });
  await page.follow(/^\d\. /, { node });
  await assertRecovered();
  const files = node.snapshot("/etc/kubernetes");
  await page.follow("The way back", { node });
  assert.deepEqual(node.snapshot("/etc/kubernetes"), files);
});

test("the node has rebooted since", async () => {
  await plane.stop();
  expire();
  await page.follow("After a reboot", { node });
  page.quotes("After a reboot", await kubeletsRefusal(node));
  const calls = node.systemctlCalls.length;
  const [, , renewal] = await page.follow(/^\d\. /, { node });
  assert.match(renewal!, /check them with: kubetrust doctor --live/);
  assert.match(renewal!, /^kubelet-serving gets its addresses from this node's files, as is normal/m);
  assert.doesNotMatch(renewal!, /cannot use/);
  assert.deepEqual(node.systemctlCalls.slice(calls), ["restart kubelet"]);
  plane.start();
  await assertRecovered();
});

test("the CAs have expired too", async () => {
  await plane.stop();
  for (const name of CAS) redate(node, name, -3651, -1);
  const data = { "certificate-authority-data": btoa(node.read(`${PKI}/ca.crt`)) };
  for (const name of [...CONFS, "kubelet.conf"]) editConf(node, name, ({ cluster }) => Object.assign(cluster, data));
  expire();
  const { stderr } = await node.kubetrust(["rotate-ca", "--extend", "--dry-run"]);
  assert.match(stderr, /have expired too.*\n +fix: kubetrust rotate-ca (etcd-ca|front-proxy-ca| )+--extend/);
  await page.follow("The CA has expired too", { node });
  plane.start();
  // The kubelet's self-signed certificate is of none of these CAs, so it stays expired.
  await assertRecovered([/no findings|0 errors, 1 warning/]);
});

test("the CAs are external", async () => {
  await plane.stop();
  expire();
  for (const name of CAS) renameSync(node.path(`${PKI}/${name}.key`), node.path(`/root/${name.replace("/", "-")}.key`));
  node.setFlags("kube-controller-manager", {
    "cluster-signing-cert-file": undefined,
    "cluster-signing-key-file": undefined,
  });
  const sign = async () => {
    mkdirSync(node.path("/root/signed"));
    for (const file of readdirSync(node.path("/root/requests")).filter((each) => each.endsWith(".csr"))) {
      const ca = file.includes("etcd") ? "etcd/ca" : file.includes("front-proxy") ? "front-proxy-ca" : "ca";
      const issuer = `-CA ${PKI}/${ca}.crt -CAkey ${ca.replace("/", "-")}.key -copy_extensions copy -days 365`;
      await ok(node.run(`openssl x509 -req -in requests/${file} ${issuer} -out signed/${file}.crt`.split(" ")));
    }
  };
  await page.follow("The CA is external", { node, before: ({ script }) => script.includes("import") && sign() });
  await page.follow(/^4\. /, { node, varies: [/stays as it is .*/] });
  await ok(node.kubetrust(["doctor"]));
  assert.ok((await kubeletsView(node)) > new Date());
});
