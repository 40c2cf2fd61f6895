// needs: control-plane
// takes: 70s
// run by: test:long
// What depends on a CA, before and during a real rotation.
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { formatTime } from "../../src/core/base/duration.ts";
import { recordOnNode } from "../../src/features/bundles/issued.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { PODS } from "../../src/system/kube/resources.ts";
import { inNamespace, pem, tlsData } from "../controller/fixture.ts";
import { cli, createNode, kubetrust, ok, run, scratch, startControlPlane, until } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import { authorityOf, brief, createPod, inDays, kubeconfigOf } from "./fixture.ts";

const quick = { extraArgs: { "leader-elect": "false" } };
const node = await createNode({ kubelet: true, config: { controllerManager: quick, scheduler: quick } });
const plane = await startControlPlane(node, { fill: true });
after(() => plane.stop());
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client, connection } = connect({ kubeconfig: KUBECONFIG });
const old = authorityOf(node);
const remote = async (...args) =>
  JSON.parse((await kubetrust([...args, "-o", "json"], { env: { KUBECONFIG } })).stdout);
const manual = ({ dependents }) =>
  dependents.filter((each) => !each.followsRotation).map(({ kind, place }) => `${kind} ${place}`);
const carol = makeCredential("carol", old);
const userConfig = join(scratch(), "bob");
const asBob = () => run(["kubectl", "--kubeconfig", userConfig, "auth", "whoami"]);
const RECORD = `Node cp1: issued ${carol.certificate.serialNumber} (kubeconfig create user)`;
const STORED = [
  "copy ConfigMap ci/copy: ca.crt",
  "certificate Secret ci/below: tls.crt",
  "kubeconfig Secret ci/bob: config (cluster c)",
  "kubeconfig Secret ci/bob: config (user u)",
];

async function startPod(name, time) {
  const { client } = connect({ kubeconfig: KUBECONFIG });
  const { metadata } = await createPod(client, "ci", name);
  const container = { name: "main", image: "x", imageID: "x", ready: true, restartCount: 0 };
  const status = {
    phase: "Running",
    containerStatuses: [{ ...container, state: { running: { startedAt: formatTime(time) } } }],
  };
  await client.mergePatch(PODS, metadata, { status }, { subresource: "status" });
}

test("rotate-ca lists what would stop working before it asks", async () => {
  const lab = await inNamespace(client, "ci");
  writeFileSync(userConfig, kubeconfigOf(connection.server, old, makeCredential("bob", old)));
  await ok(node.kubectl(["create", "secret", "generic", "bob", "-n", "ci", `--from-file=config=${userConfig}`]));
  const intermediate = makeAuthority("team", { issuer: old });
  await lab.putSecret("below", tlsData(makeCredential("below", intermediate), intermediate));
  await lab.putSecret("unrelated", tlsData(makeCredential("unrelated", makeAuthority("kubernetes"))));
  await lab.putConfigMap("copy", { "ca.crt": pem(old) });
  recordOnNode(new NodeFiles(node.root), {
    certificate: carol.certificate,
    issuedAt: new Date(),
    how: "kubeconfig create user",
  });
  await startPod("early", inDays(-1));
  await until(() => lab.configMap("kube-root-ca.crt"), "the pods' CA");

  assert.deepEqual(manual(await remote("inventory", "--depends-on", "ca")), [...STORED, "pod Pod ci/early"]);
  const { status, stderr } = await node.run([process.execPath, cli, "rotate-ca"], { stdin: "n\n" });
  assert.equal(status, 2);
  const shown = stderr.slice(stderr.indexOf("These depend on the old CA"), stderr.indexOf("Rotate ca?"));
  for (const text of ["Secret ci/bob: config (user u)", "Pod ci/early", RECORD])
    assert.ok(shown.includes(text), `${text} in ${stderr}`);
  assert.doesNotMatch(shown, /unrelated|kubernetes\/admin\.conf/);
});

test("while the API server is down, it lists what the node knows, and says what it could not see", async () => {
  await plane.stop("kube-apiserver");
  const result = JSON.parse(await ok(node.kubetrust(["rotate-ca", "--dry-run", "-o", "json"])));
  assert.deepEqual(manual(result), [`kubeconfig ${RECORD}`]);
  assert.match(JSON.stringify(result.unchecked), /the cluster's Secrets.*ECONNREFUSED/);
  const { status, stdout } = await node.kubetrust(["inventory", "--depends-on", "ca"]);
  assert.equal(status, 1);
  assert.match(stdout, /CN=carol[\s\S]*Not checked:/);
  plane.start("kube-apiserver");
  await plane.ready();
});

test("at switch a user's kubeconfig from the old CA works, and is said to stop working at retire; and it does", async () => {
  await ok(node.kubetrust(["rotate-ca", "--yes", "--until", "switch"]));
  await ok(asBob());
  const { findings } = await remote("doctor", "--cluster");
  assert.deepEqual(brief(findings), [
    "warning stops-at-retire Secret ci/below",
    "warning stops-at-retire Secret ci/bob",
  ]);
  assert.match(findings[1].message, /^"CN=bob" in config \(user u\) .* stops working at retire$/);
  const { items } = JSON.parse(await ok(node.kubetrust(["inventory", "-o", "json"])));
  const flagged = items.filter(({ flags }) => flags.includes("stops-at-retire")).map(({ subject }) => subject);
  assert.deepEqual(flagged.sort(), ["CN=below", "CN=bob", "CN=carol"]);

  await startPod("late", new Date());
  assert.deepEqual(manual(await remote("inventory", "--depends-on", "ca")), [...STORED, "pod Pod ci/early"]);

  const { status, stderr } = await node.kubetrust(["rotate-ca", "--resume", "--yes"]);
  assert.equal(status, 0, stderr);
  const [, ...lists] = stderr.slice(0, stderr.indexOf("] retire:")).split("These depend on the old CA");
  assert.deepEqual(
    lists.map((list) => [/ci\/bob/.test(list), /ci\/early/.test(list), /ci\/late/.test(list)]),
    Array(2).fill([true, true, false]),
  );
  await until(async () => (await asBob()).status !== 0, "the old kubeconfig to be refused");
  // The pod still reaches the API server, through the cross-signed CA.
  const file = join(scratch(), "old.crt");
  writeFileSync(file, pem(old));
  assert.ok(manual(await remote("inventory", "--depends-on", file)).includes("pod Pod ci/early"));
});
