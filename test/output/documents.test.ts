// needs: kubernetes
// takes: 35s
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { hostname } from "node:os";
import { test } from "node:test";
import { parse } from "yaml";
import { fullName, leafCommands } from "../../scripts/reference.ts";
import { FAILURE_CODES } from "../../src/core/base/failures.ts";
import { createNode, kubetrust, repository, scratch } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { PKI, redate } from "../node/tree.ts";

const stock = await createNode({ kubelet: true });

/** The one document of a run, whose common fields must agree with its exit status. */
async function documentOf(pending, read = JSON.parse) {
  const { status, stdout, stderr } = await pending;
  const document = read(stdout);
  assert.ok("node" in document, stdout);
  assert.match(document.time, /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ$/);
  assert.equal(document.error === null, status === 0, stderr);
  if (status !== 0) assert.ok(FAILURE_CODES.includes(document.error.code) && "hasChanges" in document, stdout);
  return { ...document, status, stderr, code: document.error?.code };
}
const on = (node, ...args) => documentOf(node.kubetrust([...args, "-o", "json"], { stdin: "" }));

test("the manual lists exactly the codes that exist", () => {
  const section = fs.readFileSync(`${repository}/docs/reference/output.md`, "utf8").split(/^## Failure codes$/m)[1];
  const listed = [...section.split(/^## /m)[0].matchAll(/^\| `([a-z-]+)`/gm)].map(([, code]) => code);
  assert.deepEqual(listed, [...FAILURE_CODES]);
});

/** For each command that has `-o`, arguments with which it runs on a node. Those that need an API server fail. */
const RUNS = {
  status: [],
  renew: ["--dry-run"],
  restart: ["--dry-run"],
  rollback: ["--dry-run"],
  init: ["--advertise-address", "192.0.2.10", "--dry-run"],
  csr: ["apiserver", "--keep-key"],
  import: [`${PKI}/apiserver.crt`, "--dry-run"],
  inventory: ["--timeout", "1s"],
  doctor: [],
  "repair certificate": ["apiserver", "--dry-run"],
  "repair ca": ["ca", "--dry-run"],
  "repair key": ["apiserver", "--dry-run"],
  "repair key-file": ["ca", "--dry-run"],
  "repair flag": ["kube-scheduler", "v=2", "--dry-run"],
  "repair kubelet": ["--root", "/none"],
  "repair cluster-info": ["--root", "/none"],
  "repair ca-start": ["--dry-run"],
  "repair cross-signed": ["--root", "/none"],
  "repair signer": ["--dry-run"],
  "repair client-trust": [`${PKI}/ca.crt`, "--dry-run"],
  "repair pem": [`${PKI}/ca.crt`, "--dry-run"],
  explain: ["nothing of note"],
  bundle: [`${PKI}/ca.crt`, "--into", "/root/bundle.pem", "--dry-run"],
  "kubeconfig sync": ["--dry-run"],
  "kubeconfig renew": ["/etc/kubernetes/admin.conf", "--dry-run"],
  "bootstrap merge": ["--explain"],
  "bootstrap diff": ["/none", "/none"],
  "webhook ensure": ["--service", "hook", "--dry-run"],
  schedule: ["--dry-run"],
  "rotate-ca": ["--dry-run", "--offline"],
  "kubelet-serving enable": ["--dry-run"],
  "kubelet-serving disable": ["--dry-run"],
  "kubelet-serving status": [],
};

test("every command that has -o prints one document with the common fields", async () => {
  const node = stock.clone();
  for (const command of await leafCommands()) {
    if (!command.options.some(({ long }) => long === "--output")) continue;
    // The search for -o in a mistyped command line knows of no other short option that can share its word.
    for (const option of command.options) assert.ok(!option.short || option.short === "-y" || option.required);
    const name = fullName(command).replace("kubetrust ", "");
    const args = RUNS[name];
    assert.ok(args, `add ${name} to RUNS`);
    const canChange = command.options.some(({ long }) => long === "--dry-run");
    const document = await on(node, ...name.split(" "), ...args);
    assert.notEqual(document.code, "unexpected", name);
    if (canChange) assert.equal(typeof document.hasChanges, "boolean", name);
    if (canChange && document.status === 0) assert.equal(document.dryRun, true, name);
  }
});

test("a usage error is a document, however -o is spelled and wherever it stands", async () => {
  for (const line of [
    "renew --frobnicate -ojson",
    "renew --output=json --validity",
    "renew --validity soon --output json",
    "renew --validity -o json",
    "rotate-ca -yo json --resume --abort",
    "-o json statsu",
    "bootstrap diff -o table -o json",
  ]) {
    const { status, code, hasChanges, node } = await documentOf(kubetrust(line.split(" ")));
    assert.deepEqual([status, code, hasChanges, node], [2, "usage", false, hostname().toLowerCase()], line);
  }
  assert.equal((await documentOf(kubetrust(["renew", "-x", "-oyaml"]), parse)).code, "usage");
  for (const line of ["renew -x", "renew -x -o json -o table", "renew -x -- -ojson"])
    assert.equal((await kubetrust(line.split(" "))).stdout, "", line);
});

test("the value of an unknown option is not repeated, since it may be a secret", async () => {
  const { error, stderr } = await documentOf(kubetrust(["renew", "--tokn=abcdef.0123456789abcdef", "-o", "json"]));
  assert.match(error.message, /^unknown option '--tokn'/);
  assert.doesNotMatch(error.message + stderr, /abcdef/);
});

test("the node is the kubelet's, and under --root never the machine that runs the command", async () => {
  const { node } = await documentOf(kubetrust(["status", "--root", stock.root, "-o", "json"]));
  const client = stock.read("/etc/kubernetes/kubelet.conf");
  assert.ok(client.includes(`system:node:${node}\n`), node);
  const root = scratch();
  const empty = await documentOf(kubetrust(["status", `--root=${root}`, "-o", "json"]));
  assert.deepEqual([empty.node, empty.code], [null, "no-node"]);
  fs.mkdirSync(`${root}/etc`);
  fs.writeFileSync(`${root}/etc/hostname`, "# set by hand\nEtcd-1\n");
  assert.equal((await documentOf(kubetrust(["status", "--root", root, "-o", "json"]))).node, "etcd-1");
});

test("a dry run foretells whether the real run changes anything, pending restarts included", async () => {
  const node = stock.clone();
  const both = async (...args) => [
    (await on(node, ...args, "--dry-run")).hasChanges,
    (await on(node, ...args)).hasChanges,
  ];
  assert.deepEqual(await both("renew", "--if-due"), [false, false]);
  redate(node, "apiserver-etcd-client", -300, 3);
  assert.deepEqual(await both("renew", "--if-due", "--no-restart"), [true, true]);

  const restarts = [{ consumer: "kube-scheduler", reason: "its kubeconfig changed", since: "2020-01-01T00:00:00Z" }];
  node.write("/var/lib/kubetrust/owed.json", JSON.stringify({ version: 1, restarts }));
  assert.deepEqual(await both("renew", "--if-due", "--no-restart"), [false, false]);
  assert.match((await node.kubetrust(["renew", "--if-due", "--dry-run"])).stdout, /1\. restart kube-scheduler/);
  assert.deepEqual(await both("renew", "--if-due", "--restart-command", "true"), [true, true]);
  assert.deepEqual(await both("renew", "--if-due"), [false, false]);
});

test("a failure has the code of its cause, and a result that fails keeps its fields", async () => {
  const node = stock.clone();
  const declined = await on(node, "rotate-ca", "--offline");
  assert.deepEqual([declined.status, declined.code, declined.hasChanges], [2, "not-confirmed", false]);
  const unreachable = await on(node, "kubelet-serving", "status", "--kubeconfig", node.adminKubeconfig);
  assert.deepEqual([unreachable.code, unreachable.hasChanges], ["api-unreachable", false]);
  const halfWay = await on(node, "csr", "apiserver", "--out-dir", `${PKI}/ca.crt/requests`);
  assert.deepEqual([halfWay.code, halfWay.hasChanges], ["write-failed", true]);
  redate(node, "apiserver", -10, -1);
  const doctor = await on(node, "doctor");
  assert.deepEqual([doctor.code, doctor.error.message], ["findings", doctor.findings[0].message]);
  redate(node, "front-proxy-ca", -10, -1);
  const partial = await on(node, "renew", "--keep-key", "--no-restart");
  assert.deepEqual([partial.code, partial.hasChanges, partial.renewed.length > 0], ["ca-unusable", true, true]);
});

test("a component that fails to restart is told from a restart that can't be made", async () => {
  const node = stock.clone();
  const failed = await on(node, "restart", "kube-scheduler", "--restart-command", "false");
  assert.deepEqual([failed.code, failed.hasChanges], ["restart-failed", null]);
  fs.rmSync(node.path("/var/lib/kubetrust/owed.json"), { force: true });
  const pending = await documentOf(kubetrust(["restart", "kubelet", "--root", node.root, "-o", "json"]));
  assert.deepEqual([pending.code, pending.owed.length], ["restart-pending", 1]);
});

test("a damaged certificate is called damaged, with a fix, and never unknown", async () => {
  const node = stock.clone();
  node.write(`${PKI}/apiserver.crt`, "junk");
  for (const args of [
    ["renew", "--if-due"],
    ["repair", "certificate", "apiserver"],
  ]) {
    const { error } = await on(node, ...args);
    assert.deepEqual([error.code, error.fix], ["damaged", "kubetrust doctor"]);
    assert.match(error.message, /apiserver\.crt holds no PEM block/);
  }
});

test("the fix for a restart that fails in a rotation finishes that rotation", async () => {
  const node = stock.clone();
  const rotate = (...args) => on(node, "rotate-ca", "--yes", "--offline", ...args);
  const { error } = await rotate("sa", "--restart-command", "false");
  assert.equal(error.code, "restart-failed");
  assert.match(error.fix, /then run: kubetrust rotate-ca --resume$/);
  assert.equal((await rotate("--resume", "--restart-command", "true")).progress, "finished");
  assert.equal((await on(node, "restart", "--dry-run")).hasChanges, false);
});

test("a rotation that is paused or waits can be told from one that needs action or fails", async () => {
  const node = stock.clone();
  const rotate = async (...args) => {
    const { status, progress, code, hasChanges } = await on(node, "rotate-ca", "--yes", "--offline", ...args);
    return [status, progress, code, hasChanges];
  };
  assert.deepEqual(await rotate("--abort"), [1, undefined, "no-rotation", false]);
  assert.deepEqual(await rotate("sa", "--until", "switch"), [0, "paused", undefined, true]);
  assert.deepEqual(await rotate("sa", "--until", "switch", "--dry-run"), [0, undefined, undefined, false]);
  assert.deepEqual(await rotate("sa", "--until", "switch"), [0, "paused", undefined, false]);
  assert.deepEqual(await rotate("--resume", "--settle", "1h"), [1, "waiting", "waiting", false]);
  assert.deepEqual(await rotate("ca"), [2, undefined, "rotation-in-progress", false]);
  assert.deepEqual(await rotate("--resume"), [0, "finished", undefined, true]);

  const extra = makeAuthority("corporate").certificate.pem;
  node.write(`${PKI}/front-proxy-ca.crt`, node.read(`${PKI}/front-proxy-ca.crt`) + extra);
  assert.deepEqual(await rotate("front-proxy-ca", "--compromised"), [1, "needs-action", "needs-action", true]);
});

test("a rotation's dry run lists the pending restart that makes it a change", async () => {
  const node = stock.clone();
  const args = ["rotate-ca", "sa", "--yes", "--offline", "--until", "trust"];
  await on(node, ...args);
  const restarts = [{ consumer: "kube-scheduler", reason: "its kubeconfig changed", since: "2020-01-01T00:00:00Z" }];
  node.write("/var/lib/kubetrust/owed.json", JSON.stringify({ version: 1, restarts }));
  const { hasChanges, leftOver } = await on(node, ...args, "--dry-run");
  assert.deepEqual([hasChanges, leftOver.length], [true, 1]);
  assert.match((await node.kubetrust([...args, "--dry-run"])).stdout, /earlier runs:\n {2}restart kube-scheduler/);
});

test("--status leaves a time of switch that is in the future to --resume, which writes to the API", async () => {
  const node = stock.clone();
  await on(node, "rotate-ca", "sa", "--yes", "--offline", "--until", "switch");
  const path = "/var/lib/kubetrust/rotation.json";
  node.write(path, JSON.stringify({ ...JSON.parse(node.read(path)), switchedAt: "2999-01-01T00:00:00Z" }));
  const { progress, unchecked } = await on(node, "rotate-ca", "--status");
  assert.equal(progress, "paused");
  assert.match(unchecked[0], /is in the future/);
});

test("no format prints a control of text direction, and JSON and YAML parse back to it", async () => {
  const controls = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u2028\u2029";
  const node = stock.clone();
  const name = `a${controls}.crt`;
  const path = `/root/odd/${name}`;
  const odd = makeAuthority(`evil${controls}`).certificate.pem;
  node.write(path, odd);
  node.write(`${PKI}/ca.crt`, node.read(`${PKI}/ca.crt`) + odd);
  for (const [format, read] of [
    ["json", JSON.parse],
    ["yaml", parse],
  ]) {
    const { stdout } = await node.kubetrust(["status", "odd", "-o", format]);
    assert.doesNotMatch(stdout, /[^\n -~]/);
    assert.ok(read(stdout).certificates[0].path.endsWith(name));
  }
  for (const args of [
    ["status", "odd"],
    ["renew", `--x${controls}`, "-o", "json"],
    ["schedule", "--textfile", `${path}.prom`],
    ...["json", "csv", "html"].map((format) => ["inventory", "--timeout", "1s", "-o", format]),
  ]) {
    const { stdout, stderr } = await node.kubetrust(args);
    assert.doesNotMatch(stdout + stderr, new RegExp(`[${controls}]`), args.join(" "));
    assert.match(stdout, /\\u061c\\u200e/, args.join(" "));
  }
});
