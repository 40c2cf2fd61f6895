// needs: control-plane
// takes: 35s
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { after, before, test } from "node:test";
import { API_ONLY, createNode, ok, openRunbook, startControlPlane, until } from "../harness/lab.ts";

const page = openRunbook("kubeconfig-leaked");
const ADMIN = "/etc/kubernetes/admin.conf";
const SUPER_ADMIN = "/etc/kubernetes/super-admin.conf";
const LEAKED = "/root/leaked.conf";
let node;
let plane;
before(async () => {
  node = await createNode({ kubelet: true });
  plane = await startControlPlane(node, { components: API_ONLY, fill: true });
  await page.follow("Before you begin", { node });
});
after(() => plane.stop());

const kubectl = (line) => ok(node.kubectl(line.split(" ")));
const readSecrets = (kubeconfig = "leaked.conf") => node.kubectl(["get", "secrets", "-A", "--kubeconfig", kubeconfig]);
const under = (titles) => new RegExp(`^\\d\\. (${titles.join("|")})`);
const wayBack = (word) => page.follow("The way back", { node, only: ({ script }) => script.includes(word) });

test("a person's file outlives its renewal, and is refused once its group has no binding", async () => {
  await kubectl("create clusterrolebinding developers --clusterrole cluster-admin --group developers");
  const alice = await ok(node.kubetrust(["kubeconfig", "create", "user", "--name", "alice", "--group", "developers"]));
  for (const path of [LEAKED, "/root/alice.conf"]) node.write(path, alice);
  await ok(node.kubetrust(["kubeconfig", "renew", "alice.conf", "--new-key", "--yes"]));
  await page.follow("Symptom", { node });
  await page.follow(under(["Find whose it is", "Find the bindings", "Save each", "Delete each"]), { node });
  await page.follow("Check", { node });
  await wayBack("developers.yaml");
  await ok(readSecrets());
});

test("a token is refused once its ServiceAccount is deleted, and stays so when that is created again", async () => {
  await kubectl("create serviceaccount ci");
  await kubectl("create clusterrolebinding ci --clusterrole cluster-admin --serviceaccount default:ci");
  const token = (await kubectl("create token ci")).trim();
  node.write(LEAKED, node.read(ADMIN).replace(/client-certificate-data: .*\n.*/, `token: ${token}`));
  await page.follow("Symptom", { node });
  assert.doesNotMatch(await ok(node.kubetrust(["status", "leaked.conf"])), /\(user /);
  await page.follow(under(["Ask the API server", "Delete the ServiceAccount"]), { node });
  await kubectl("create serviceaccount ci");
  await until(async () => (await readSecrets()).status !== 0, "the API server's cache of tokens to end");
  page.quotes("Check", (await readSecrets()).stderr);
});

test("admin.conf is refused, while the node's new one and the API server's calls to kubelets work", async () => {
  node.write(LEAKED, node.read(ADMIN));
  await page.follow("Symptom", { node });
  await page.follow(under(["Bind a new", "Keep", "Make a new", "Install it", "Delete the old"]), { node });
  await page.follow("Check", { node, varies: [/User "\S+"/] });
  const client = "/etc/kubernetes/pki/apiserver-kubelet-client";
  node.write("/root/client.conf", node.read(ADMIN).replace(/client-(certificate|key)-data: .*/g, ""));
  const asApiServer = `--kubeconfig client.conf --client-certificate ${client}.crt --client-key ${client}.key`;
  await kubectl(`auth can-i create nodes --subresource proxy ${asApiServer}`);
  assert.equal((await node.kubectl(`auth can-i get secrets ${asApiServer}`.split(" "))).status, 1);

  // Only the first control-plane node has super-admin.conf, so nothing here may fall back on it.
  const superAdmin = node.read(SUPER_ADMIN);
  rmSync(node.path(SUPER_ADMIN));
  await ok(node.kubetrust(["renew", "admin.conf"]));
  await ok(node.kubeadm(["certs", "renew", "admin.conf", "--config", node.kubeadmConfig]));
  await ok(node.kubetrust(["rotate-ca", "--compromised", "--until", "prepare", "--yes"]));
  await ok(readSecrets(ADMIN));
  assert.match((await readSecrets()).stderr, /Forbidden/);
  node.write(SUPER_ADMIN, superAdmin);

  await wayBack("super-admin.conf");
  await ok(readSecrets());
});

test("as the page warns, system:masters needs no binding, and kubeadm binds its own group again", async () => {
  await kubectl("delete clusterrolebinding cluster-admin kubeadm:cluster-admins");
  await ok(readSecrets(SUPER_ADMIN));
  node.write(ADMIN, node.read(LEAKED));
  await ok(node.kubeadm(["init", "phase", "upload-config", "kubeadm", "--config", node.kubeadmConfig]));
  await ok(readSecrets());
});
