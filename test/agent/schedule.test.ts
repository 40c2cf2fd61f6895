// needs: kubernetes, systemd-analyze
// takes: 8s
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { before, test } from "node:test";
import { cli, createNode, type LabNode, ok } from "../harness/lab.ts";
import { json, timeLeft } from "../node/tree.ts";
import { commandOf } from "./running.ts";

const [SERVICE, TIMER] = ["service", "timer"].map((kind) => `/etc/systemd/system/kubetrust-agent.${kind}`);
const SETTINGS = ["--every", "2h", "--validity", "6h"];

let stock: LabNode;
before(async () => {
  stock = await createNode();
});

/** systemd only warns of a setting that it does not understand. */
async function verify(node: LabNode, ...units: string[]): Promise<void> {
  assert.deepEqual(await node.run(["systemd-analyze", "verify", ...units]), { status: 0, stdout: "", stderr: "" });
}

/** What systemd makes of a unit and its neighbours. */
const dump = (node, ...units) =>
  ok(node.run(["systemd-analyze", "verify", ...units], { env: { SYSTEMD_LOG_LEVEL: "debug" } }));

test("the units are printed, and nothing is changed", async () => {
  const node = stock.clone();
  const before = node.snapshot();
  const unit = await ok(node.kubetrust(["schedule", ...SETTINGS]));
  assert.deepEqual(commandOf(unit, "ExecStart"), [process.execPath, cli, "agent", ...SETTINGS]);
  assert.match(unit, /^Restart=always$/m);
  assert.equal(await ok(node.kubetrust(["schedule", ...SETTINGS, "--install", "--dry-run"])), unit);
  assert.deepEqual([node.snapshot(), node.systemctlCalls], [before, []]);
});

test("a timer is installed, replaced by a service that comes before the kubelet, and removed", async () => {
  const node = stock.clone();
  await ok(node.kubetrust(["schedule", ...SETTINGS, "--timer", "--install"]));
  await verify(node, SERVICE, TIMER);
  assert.match(node.read(TIMER), /^OnCalendar=\*:0\/5\n.*\nPersistent=true$/m);
  await ok(node.run(commandOf(node.read(SERVICE), "ExecStart")));
  assert.ok(timeLeft(node, "apiserver") <= 6 * 3_600_000);

  await ok(node.kubetrust(["schedule", ...SETTINGS, "--install"]));
  await verify(node, SERVICE);
  assert.deepEqual([node.exists(TIMER), fs.statSync(node.path(SERVICE)).mode & 0o777], [false, 0o644]);
  node.write("/etc/systemd/system/kubelet.service", "[Service]\nExecStart=/bin/true\n", 0o644);
  assert.match(await dump(node, SERVICE, "/etc/systemd/system/kubelet.service"), /After: kubetrust-agent.service/);

  const removal = await node.kubetrust(["schedule", "--uninstall"]);
  assert.match(removal.stderr, /nothing renews this node's certificates now/);
  assert.equal(node.exists(SERVICE), false);
  const both = "kubetrust-agent.service kubetrust-agent.timer";
  assert.deepEqual(node.systemctlCalls, [
    ...["daemon-reload", `enable ${both}`, `restart ${both}`],
    ...[
      "disable --now kubetrust-agent.timer",
      "daemon-reload",
      "enable kubetrust-agent.service",
      "restart kubetrust-agent.service",
    ],
    ...["disable --now kubetrust-agent.service", "daemon-reload"],
  ]);
});

test("what the user typed stays one word for systemd, and paths become absolute", async () => {
  const node = stock.clone();
  const command = 'echo "100%h" \\n $HOME ;\nExecStop=/bin/false';
  const { units } = await json(node, "schedule", "--restart-command", command, "--also-update", "my config");
  node.write(SERVICE, units[0].content, 0o644);
  await verify(node, SERVICE);
  const seen = await dump(node, SERVICE);
  // The dump quotes as a shell does. systemd turns $$ into $ when it starts the command.
  const words = String.raw`--restart-command "echo \"100%h\" \\n \$\$HOME ;\nExecStop=/bin/false" --also-update "${node.path("/root")}/my config"`;
  assert.ok(seen.includes(`${words}\n`), seen.match(/Command Line.*/g)?.join("\n"));
  assert.doesNotMatch(seen, /-> ExecStop/);
});

test("settings that could not work are refused before anything is installed", async () => {
  const node = stock.clone();
  node.write("/etc/kubetrust/agent.yaml", "caRotation: true\n");
  for (const [pattern, ...args] of [
    [/would let certificates expire/, "--every", "7d", "--validity", "6h"],
    [/timer is too coarse/, "--timer", "--validity", "5m"],
    [/use --textfile/, "--timer", "--listen", ":9793"],
    [/--ca-rotation needs an agent that keeps running/, "--timer", "--ca-rotation"],
    [/--ca-rotation needs an agent that keeps running/, "--timer", "--config", "/etc/kubetrust/agent.yaml"],
    [/\/absent does not exist/, "--also-update", "/absent"],
    [/cannot read \/absent/, "--ca", "/absent"],
  ]) {
    const { status, stderr } = await node.kubetrust(["schedule", "--install", ...args]);
    assert.equal(status, 2, stderr);
    assert.match(stderr, pattern);
  }
  assert.deepEqual([node.exists(SERVICE), node.systemctlCalls], [false, []]);
});

test("a setting that would do nothing is named, and an installed timer with one still renews", async () => {
  const node = stock.clone();
  for (const [pattern, ...args] of [
    [/--restart-command does nothing with --no-restart/, "--no-restart", "--restart-command", "true"],
    [/lifetime of sni:api.crt has no effect here: this node has no such/, "--dry-run", "--lifetime", "sni:api.crt=1h"],
    [/lifetime of kubelet.conf has no effect.*\n.*--kubelet-validity/, "--dry-run", "--lifetime", "kubelet.conf=1h"],
    [/--every does nothing with --uninstall/, "--uninstall", "--every", "2h"],
  ]) {
    assert.match((await node.kubetrust(["schedule", ...args])).stderr, pattern);
  }
  const timer = await node.kubetrust(["agent", "--once", "--ca-rotation", ...SETTINGS]);
  assert.match(timer.stderr, /"level":"warn".*--ca-rotation needs an agent that keeps running/);
  assert.ok(timeLeft(node, "apiserver") <= 6 * 3_600_000);
  const preStart = await node.kubetrust(["agent", "--once", "--no-restart", "--ca-rotation", ...SETTINGS]);
  assert.doesNotMatch(preStart.stderr, /needs an agent/);
});

test("under --root the files are written for that node, and systemd is left alone", async () => {
  const node = stock.clone();
  const other = stock.clone();
  await ok(node.kubetrust(["schedule", ...SETTINGS, "--install", "--root", other.root]));
  assert.deepEqual(commandOf(other.read(SERVICE), "ExecStart").slice(2), ["agent", ...SETTINGS]);
  assert.deepEqual([node.exists(SERVICE), node.systemctlCalls], [false, []]);
});
