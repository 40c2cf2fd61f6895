// needs: kubernetes
// takes: 10s
// Discovery and the restart read a manifest by the same rules, so none is refused after the certificates were written.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:net";
import { test } from "node:test";
import { createNode, ok } from "../harness/lab.ts";

const SCHEDULER = "/etc/kubernetes/manifests/kube-scheduler.yaml";
const stock = await createNode();

const SAVED = {
  "a key that appears twice": (text) => `${text}kind: Pod\n`,
  "a second document": (text) => `${text}---\nnote: kept\n`,
  "an empty first document": (text) => `---\n# nothing\n---\n${text}`,
};
for (const [what, change] of Object.entries(SAVED)) {
  test(`a manifest with ${what} is read, and takes the annotation that restarts its pod`, async () => {
    const node = stock.clone();
    const before = change(node.read(SCHEDULER));
    node.write(SCHEDULER, before);
    await ok(node.kubetrust(["renew", "scheduler.conf"]));
    const after = node.read(SCHEDULER);
    assert.match(after, /kubetrust\.dev\/restarted-at/);
    assert.equal(after.replace(/^ *annotations:\n *kubetrust\.dev\/restarted-at: .*\n/m, ""), before);
  });
}

/** Kubernetes accepts this, and kubetrust's parser does not. */
const UNINDENTED = 'finalizers: ["a",\n  "b"]\n';
const UNUSABLE = {
  "can't take the annotation": ["annotations: &shared { a: b }\n  generateName: *shared\n", "cannot change "],
  "can't be read": [UNINDENTED, `${SCHEDULER}, line \\d+: not valid YAML`],
};
for (const [what, [lines, cause]] of Object.entries(UNUSABLE)) {
  test(`a running pod whose manifest ${what} stops the plan before its first write`, async (t) => {
    const node = stock.clone();
    node.write(SCHEDULER, node.read(SCHEDULER).replace("metadata:\n", `metadata:\n  ${lines}`));
    const scheduler = createServer((socket) => socket.destroy()).listen(10259, "127.0.0.1");
    t.after(() => once(scheduler.close(), "close"));
    await once(scheduler, "listening");
    const before = node.snapshot("/etc/kubernetes");
    const { status, stderr } = await node.kubetrust(["renew", "scheduler.conf"]);
    assert.match(stderr, new RegExp(`refusing to restart kube-scheduler: ${cause}`));
    assert.deepEqual([status, node.snapshot("/etc/kubernetes")], [1, before]);
  });
}

test("another program's manifest that can't be read, and may mount a certificate, stops a rotation", async () => {
  const node = stock.clone();
  node.write("/etc/kubernetes/manifests/notes.txt", "a: [\n");
  await ok(node.kubetrust(["rotate-ca", "--dry-run"]));
  const volumes = "volumes: [{ name: a, hostPath: { path: /etc/kubernetes/admin.conf } }]";
  node.write("/etc/kubernetes/manifests/kube-vip.yaml", `kind: Pod\nmetadata:\n  ${UNINDENTED}spec:\n  ${volumes}\n`);
  const { status, stderr } = await node.kubetrust(["rotate-ca", "--dry-run"]);
  assert.match(stderr, /cannot rotate: \S+kube-vip.yaml, line \d+: .*which files this pod mounts/);
  assert.equal(status, 1);
  assert.match((await node.kubetrust(["renew", "admin.conf"])).stderr, /warning: \S+kube-vip.yaml, line \d+: /);
});
