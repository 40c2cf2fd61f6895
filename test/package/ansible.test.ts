// needs: kubernetes, ansible-playbook
// takes: 60s
// run by: test:long
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { createNode, ok, program, repository, run, scratch } from "../harness/lab.ts";
import { assertWhole, certificateOf, DAY, timeLeft } from "../node/tree.ts";

const folder = scratch("ansible");
const file = join(folder, "kubetrust");
await ok(run(["node", "scripts/air-gap.mjs", "--out", file], { cwd: repository, timeout: 240_000 }));
const node = await createNode({ kubelet: true });
// The node's own /usr/local/bin is this machine's.
const bin = scratch("bin");
const settings = {
  ansible_connection: "local",
  ansible_python_interpreter: "/usr/bin/python3",
  kubetrust_file: file,
  kubetrust_path: join(bin, "kubetrust"),
  kubetrust_validity: "90d",
  kubetrust_key_type: "ECDSA-P384",
};

/** Runs the playbook on the node. Each of `hosts` is a name for it. */
async function play(flags = [], vars = {}, hosts = { cp1: null }) {
  const inventory = join(folder, "inventory.json");
  fs.writeFileSync(inventory, JSON.stringify({ control_plane: { hosts, vars: { ...settings, ...vars } } }));
  const temporary = join(folder, "tmp");
  const env = {
    LC_ALL: "C.UTF-8",
    ANSIBLE_HOME: folder,
    ANSIBLE_LOCAL_TEMP: temporary,
    ANSIBLE_REMOTE_TEMP: temporary,
  };
  const argv = [program("ansible-playbook"), "-i", inventory, join(repository, "examples/ansible/renew.yml"), ...flags];
  const { status, stdout, stderr } = await node.run(argv, { env, timeout: 240_000 });
  return { status, changed: Number(/^cp1 .* changed=(\d+)/m.exec(stdout)?.[1]), output: stdout + stderr };
}

/** The unpacked runtime is too large to compare as text, so only its presence is. */
const state = () => [
  node.snapshot("/etc"),
  node.snapshot("/var/lib/kubelet"),
  ...[node.path("/var/lib"), bin].map((each) => fs.readdirSync(each)),
];

async function assertChangesNoFile(flags, changed) {
  const before = state();
  const result = await play(flags);
  assert.deepEqual([result.status, result.changed], [0, changed], result.output);
  assert.deepEqual(state(), before);
  return result.output;
}

test("before kubetrust is installed, check mode reports the install and the renewal, and changes no file", async () => {
  assert.match(await assertChangesNoFile(["--check"], 2), /its lifetime is longer than 90d/);
});

test("the first run installs and renews", async () => {
  const { status, changed, output } = await play();
  assert.deepEqual([status, changed], [0, 2], output);
  assert.equal(Math.round(timeLeft(node, "apiserver") / DAY), 90);
  assert.equal(certificateOf(node, "admin.conf").publicKey.asymmetricKeyDetails.namedCurve, "secp384r1");
  assertWhole(node);
});

test("the second run changes nothing, and check mode agrees", async () => {
  await assertChangesNoFile([], 0);
  await assertChangesNoFile(["--check"], 0);
});

test("a restart that stays pending is shown, and check mode says why it reports a change", async () => {
  const pending = await play([], { kubetrust_validity: "60d", kubetrust_extra_arguments: ["--no-restart"] });
  assert.match(pending.output, /warning: kube-scheduler needs a restart/);
  const checked = await play(["--check"], { kubetrust_validity: "60d" });
  assert.equal(checked.changed, 1, checked.output);
  assert.match(checked.output, /restart kube-scheduler: /);
});

test("a failure shows kubetrust's message, leaves no temporary copy, and stops before the next node", async () => {
  const before = state();
  const { status, output } = await play(
    ["--check"],
    { kubetrust_validity: "3 months; true" },
    { cp1: null, cp2: null },
  );
  assert.equal(status, 2, output);
  // The whole value has arrived as one argument.
  assert.match(output, /^fatal: \[cp1\].*"3 months; true\\" is not a duration/m);
  assert.doesNotMatch(output, /cp2/);
  assert.deepEqual(state(), before);
});
