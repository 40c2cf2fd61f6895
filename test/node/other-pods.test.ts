// needs: control-plane
// takes: 55s
// run by: test:long
// The static pods of other programs that mount a node's certificates.
import assert from "node:assert/strict";
import { rmSync, symlinkSync } from "node:fs";
import { test } from "node:test";
import { parse, stringify } from "yaml";
import { API_ONLY, addAddress, createNode, type LabNode, ok, startControlPlane, until } from "../harness/lab.ts";
import { json, PKI } from "./tree.ts";

const ADMIN = "/etc/kubernetes/admin.conf";
const manifestOf = (name: string): string => `/etc/kubernetes/manifests/${name}.yaml`;

function addPod(node: LabNode, name: string, source: string, mountPath: string, command = ["sleep", "1d"]): void {
  const spec = {
    containers: [{ name, image: "example:1", command, volumeMounts: [{ name: "host", mountPath }] }],
    volumes: [{ name: "host", hostPath: { path: source } }],
  };
  const metadata = { name, namespace: "kube-system" };
  node.write(manifestOf(name), stringify({ apiVersion: "v1", kind: "Pod", metadata, spec }));
}

const restartedBy = async (node: LabNode, ...args: string[]): Promise<string[]> =>
  (await json(node, ...args)).restarted.map(({ component }) => component);

test("a pod restarts when a file that it mounts changes, and not for a mount of the whole machine", async () => {
  const node = await createNode();
  symlinkSync("admin.conf", node.path("/etc/kubernetes/link.conf"));
  addPod(node, "a-file", ADMIN, "/kubeconfig");
  addPod(node, "b-link", "/etc/kubernetes/link.conf", "/kubeconfig");
  addPod(node, "c-folder", "/etc/kubernetes", "/config");
  addPod(node, "d-names-it", "/", "/host", ["agent", `--kubeconfig=/host${ADMIN}`]);
  addPod(node, "e-etcd", `${PKI}/etcd`, "/certs");
  addPod(node, "f-root", "/", "/host");
  addPod(node, "g-etc", "/etc", "/host/etc");
  addPod(node, "h-prefix", "/etc/kubernetes/admin", "/admin");
  const forAdmin = ["a-file", "b-link", "c-folder", "d-names-it"];

  assert.deepEqual(await restartedBy(node, "renew", "admin.conf", "--restart-command", "false"), forAdmin);
  for (const name of forAdmin) assert.match(node.read(manifestOf(name)), /restarted-at/);
  assert.deepEqual(await restartedBy(node, "renew", "etcd-healthcheck-client"), ["c-folder", "e-etcd"]);
  assert.deepEqual(await restartedBy(node, "rollback"), ["c-folder", "e-etcd"]);
  assert.deepEqual(await restartedBy(node, "restart"), []);

  await ok(node.kubetrust(["rotate-ca", "--yes", "--offline"]));
  for (const name of ["f-root", "g-etc", "h-prefix"]) assert.doesNotMatch(node.read(manifestOf(name)), /restarted-at/);
  assert.deepEqual((await json(node, "status")).owedRestarts, []);
});

test("a rotation stops at a pod whose manifest can't be marked", async () => {
  const node = await createNode();
  addPod(node, "kube-vip", ADMIN, ADMIN);
  const [path, manifest] = [manifestOf("kube-vip"), node.read(manifestOf("kube-vip"))];
  node.write(path, manifest.replace("metadata:\n", "metadata:\n  annotations: &shared { a: b }\n  labels: *shared\n"));
  const { status, stderr } = await node.kubetrust(["rotate-ca", "--yes", "--offline"]);
  assert.equal(status, 1, stderr);
  assert.match(stderr, /trust is not complete: kube-vip must restart, but cannot change .*\n.*fix: correct /);

  node.write(path, manifest);
  await ok(node.kubetrust(["rotate-ca", "--resume", "--yes", "--offline"]));
  assert.match(node.read(path), /restarted-at/);
});

test("a pod whose manifest is removed is owed nothing after the next run", async () => {
  const node = await createNode();
  addPod(node, "gone", ADMIN, "/kubeconfig");
  await ok(node.kubetrust(["renew", "admin.conf", "--no-restart"]));
  assert.equal((await json(node, "status")).owedRestarts.length, 1);
  rmSync(node.path(manifestOf("gone")));
  assert.deepEqual(await restartedBy(node, "restart"), []);
  assert.deepEqual((await json(node, "status")).owedRestarts, []);
});

test("a pod that holds the cluster's address restarts last, and is waited for", async (t) => {
  const [address, port] = ["192.0.2.99", 7443];
  addAddress(address);
  const node = await createNode({ kubelet: true, config: { controlPlaneEndpoint: `${address}:${port}` } });
  // Stands in for kube-vip, which needs a network of its own. It prints the kubeconfig's inode as it starts.
  const script = `console.log("inode", fs.statSync("${ADMIN}").ino);
    net.createServer((socket) => stream.pipeline(socket, net.connect(6443, "127.0.0.1"), socket, () => {}))
      .listen(${port}, "${address}")`;
  addPod(node, "kube-vip", ADMIN, ADMIN, ["node", "-e", script]);
  const plane = await startControlPlane(node, { components: [...API_ONLY, "kube-scheduler", "node"], fill: true });
  t.after(() => plane.stop());

  // The stand-in for the kubelet makes no mirror pods.
  const kubectl = (...args: string[]) =>
    ok(node.kubectl(["--server", `https://${node.address}:6443`, "-n", "kube-system", ...args]));
  await kubectl("create", "serviceaccount", "default");
  await kubectl("run", "kube-vip-cp1", "--image=none", "--overrides", JSON.stringify({ spec: { nodeName: "cp1" } }));
  const status = { conditions: [{ type: "Ready", status: "True" }] };
  await kubectl("patch", "pod", "kube-vip-cp1", "--subresource=status", "-p", JSON.stringify({ status }));
  const report = (hash: string) =>
    kubectl("annotate", "--overwrite", "pod", "kube-vip-cp1", `kubernetes.io/config.hash=${hash}`);
  await report("first");

  const renewal = node.spawn(["kubetrust", "renew", "admin.conf", "scheduler.conf", "-o", "json"]);
  await until(() => new Set(plane.log("node").match(/inode \d+/g)).size === 2, "kube-vip to read the new file");
  assert.ok(renewal.running, renewal.stderr);
  await report("second");
  assert.deepEqual(JSON.parse(await ok(renewal.wait())).restarted, [
    { component: "kube-scheduler", confirmed: true },
    { component: "kube-vip", confirmed: true },
  ]);
  assert.deepEqual(plane.restarts, ["kube-scheduler", "node"]);
  await ok(node.kubectl(["get", "nodes", "--kubeconfig", ADMIN]));

  const before = node.read(ADMIN);
  const failed = await node.kubetrust(["renew", "admin.conf", "--restart-timeout", "2s", "-o", "json"]);
  const { error, hasChanges } = JSON.parse(failed.stdout);
  assert.deepEqual([failed.status, error.code, hasChanges], [1, "restart-failed", true]);
  assert.match(error.message, /rolled back; even so, kube-vip/);
  assert.match(failed.stderr, /error: kube-vip did not restart: .*no new pod that is Ready; rolled back/);
  assert.equal(node.read(ADMIN), before);
  assert.deepEqual((await json(node, "status")).owedRestarts, []);

  // No later run succeeds, and none restarts it again, until the pod of the present manifest is Ready.
  const manifest = node.read(manifestOf("kube-vip"));
  for (const args of [["restart"], ["agent", "--once"]]) {
    const result = await node.kubetrust([...args, "--restart-timeout", "1s"]);
    assert.equal(result.status, 1, result.stderr);
    assert.match(result.stderr, /kube-vip has not recovered from its restart/);
  }
  const rotation = ["rotate-ca", "front-proxy-ca", "--yes", "--until", "prepare", "--restart-timeout", "3s"];
  assert.match((await node.kubetrust(rotation)).stderr, /error: kube-vip is not healthy after prepare/);
  assert.equal(node.read(manifestOf("kube-vip")), manifest);
  const mark = "kubetrust.dev/restarted-at";
  await kubectl("annotate", "pod", "kube-vip-cp1", `${mark}=${parse(manifest).metadata.annotations[mark]}`);
  await ok(node.kubetrust(["restart", "--restart-timeout", "5s"]));
  await ok(node.kubetrust([...rotation, "--resume"]));
});
