// needs: kubernetes
// takes: 10s
import assert from "node:assert/strict";
import { test } from "node:test";
import { logged } from "../agent/running.ts";
import { createNode, ok } from "../harness/lab.ts";
import { certificateOf, redate } from "./tree.ts";

test("a ~/.kube/config that is left expired is named by renew, the agent and doctor, with a fix that works", async () => {
  const node = await createNode();
  const options = { env: { HOME: "/var/lib/some one" } };
  const path = `${options.env.HOME}/.kube/config`;
  const fix = `kubetrust renew admin.conf --if-due --also-update '${path}'`;
  const findings = async () =>
    JSON.parse((await node.kubetrust(["doctor", "-o", "json"], options)).stdout).findings.filter(
      ({ subject }) => subject === path,
    );
  redate(node, "ca", -30, 3650);
  redate(node, "admin.conf", -3, -2);
  node.write(path, node.read("/etc/kubernetes/admin.conf"));

  const { stderr } = await node.kubetrust(["renew", "admin.conf"], options);
  assert.match(stderr, /warning: .*config holds an earlier certificate of admin.conf, which expired/);
  assert.ok(stderr.includes(`fix: ${fix}\n`), stderr);
  const agent = await node.kubetrust(["agent", "--once"], options);
  assert.equal(logged(agent).filter(({ level, msg }) => level === "warn" && msg.includes(path)).length, 1);
  assert.deepEqual(
    (await findings()).map((each) => [each.code, each.severity, each.fix]),
    [["expired", "warning", fix]],
  );

  const admin = certificateOf(node, "admin.conf").serialNumber;
  const fixed = await node.run(["sh", "-c", fix], options);
  assert.deepEqual([fixed.status, /warning/.test(fixed.stderr)], [0, false], fixed.stderr);
  assert.match(fixed.stderr, /^only the copy of admin.conf needs an update/);
  assert.equal(certificateOf(node, path).serialNumber, admin);
  assert.deepEqual(await findings(), []);

  // Another cluster's kubeconfig, and a damaged one, are not ours to judge.
  for (const content of [(await createNode()).read("/etc/kubernetes/admin.conf"), "{"]) {
    node.write(path, content);
    assert.deepEqual(JSON.parse(await ok(node.kubetrust(["renew", "admin.conf", "-o", "json"], options))).warnings, []);
  }
});
