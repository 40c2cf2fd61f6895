// needs: control-plane, etcd-3.5
// takes: 90s
// run by: test:long
// A kubespray cluster with each kind of machine: cp1 runs a member and an API server, cp2 only an API server, and e2
// and e3 only a member. cp1 alone has the key of etcd's CA.
import assert from "node:assert/strict";
import { test } from "node:test";
import { kubesprayPki, SSL } from "../harness/etcd.ts";
import { ok, registerNode, startControlPlane, startRequestLoop } from "../harness/lab.ts";
import { createHost, etcdctl, exported, findings, held, ownership, rotate, startMembers, without } from "./hosts.ts";

const hosts = ["cp1", "e2", "e3", "cp2"].map((name, index) => ({ name, address: `198.51.100.1${index + 1}` }));
const members = hosts.slice(0, 3);
const pki = kubesprayPki(members, [hosts[0]!, hosts[3]!]);

test("no member goes ahead of an API server, and no API server ahead of a member", async () => {
  const cp1 = await createHost(hosts[0]!, { members, files: pki, controlPlane: true });
  const e2 = await createHost(hosts[1]!, { members, files: without(pki, /^ca-key/) });
  const e3 = await createHost(hosts[2]!, { members, files: without(pki, /^ca-key/) });
  const files = without(pki, /^(ca-key|member|admin|node-cp1)/);
  const cp2 = await createHost(hosts[3]!, { members, files, controlPlane: true, sharesCAsWith: cp1 });
  await startMembers([cp1, e2, e3]);
  const components = ["kube-apiserver"];
  const planes = [
    await startControlPlane(cp1, { components, fill: true }),
    await startControlPlane(cp2, { components }),
  ];
  await registerNode(cp1, cp2);
  const owners = ownership(cp2);
  const step = (node, until: string) => ok(rotate(node, "--resume", "--until", until));

  assert.match((await rotate(cp2, "etcd-ca")).stderr, /starts on the host of an etcd member/);
  await ok(rotate(cp1, "etcd-ca", "--until", "trust"));
  const file = await exported(cp1);
  const loop = await startRequestLoop(cp1, { writes: true });
  for (const node of [e2, e3]) await ok(rotate(node, "--from", file, "--until", "trust"));
  // cp2 is known both as a Node and as a running API server, and the user's word does not overrule either.
  assert.deepEqual((await held(e2, "--resume", "--clients-ready")).nodes, ["cp2", cp2.address]);
  assert.deepEqual((await held(cp1, "--resume")).nodes, ["cp2"]);

  const { nodes } = await held(cp2, "--from", file);
  assert.deepEqual(nodes, ["cp1", "e2", "e3"], "it has switched, and may not retire before the members switch");
  for (const node of [e2, e3]) await step(node, "switch");
  assert.deepEqual((await held(e2, "--resume")).nodes, ["cp1"]);
  await step(cp1, "switch");
  for (const node of [e2, e3]) assert.match(await ok(rotate(node, "--resume")), /^Rotated etcd-ca/);
  await held(cp2, "--resume");
  await loop.stop();
  assert.deepEqual(await loop.lostWrites(), []);
  assert.deepEqual(loop.failures, []);
  for (const node of [cp1, cp2]) assert.match(await ok(rotate(node, "--resume")), /^Rotated etcd-ca/);

  for (const node of [cp1, cp2]) {
    await ok(node.kubectl(["create", "configmap", node.name]));
    assert.equal(node.read(`${SSL}/ca.pem`), e2.read(`${SSL}/ca.pem`));
    const others = /controller-manager|scheduler|kubelet/;
    assert.deepEqual(
      (await findings(node, "--live")).filter(({ subject }) => !others.test(subject)),
      [],
    );
  }
  assert.notEqual(e2.read(`${SSL}/ca.pem`), pki["ca.pem"]);
  assert.deepEqual(ownership(cp2), owners);
  assert.deepEqual(
    planes.map(({ restarts, crashes }) => [restarts.length, crashes.length]),
    [
      [2, 0],
      [2, 0],
    ],
  );
  assert.equal(await ok(etcdctl(e2, "get", "--prefix", "--keys-only", "/kubetrust/")), "");
  await Promise.all(planes.map((plane) => plane.stop()));
});
