// needs: control-plane, helm
// takes: 260s
// run by: test:long
// One workload cluster under an imitation of Cluster API. Each test leaves it in step for the next.

import assert from "node:assert/strict";
import { after, test } from "node:test";
import { parse, stringify } from "yaml";
import { ClusterObjects } from "../../src/system/kube/cluster-api/objects.ts";
import { pause, resume } from "../../src/system/kube/cluster-api/pause.ts";
import { setExtraArgs } from "../../src/system/layouts/kubeadm/config-map.ts";
import { assertNoErrors, startAgent } from "../agent/running.ts";
import { installChart } from "../harness/chart.ts";
import { ok, until } from "../harness/lab.ts";
import { certificatesIn, json, PKI } from "../node/tree.ts";
import { pinOf, prints } from "../rotation/checks.ts";
import { declareRotation, withKubeconfig } from "../rotation/driven.ts";
import { EXPIRY, FILES, issue, MANAGEMENT, PAUSED, SIGNING_FILE, startManagedCluster } from "./provider.ts";

const demo = await startManagedCluster();
const { node, kubectl, get, patch, object } = demo;
after(() => demo.plane.stop());

const env = { KUBECONFIG: node.adminKubeconfig };
const fromManagement = (...args) => node.kubetrust(args, { env });
const rotate = (...args) => node.kubetrust(["rotate-ca", "--yes", ...args]);
const RUNNING = { cluster: false, controlPlane: false };
const notedExpiry = async () => (await get("kubeadmconfig", "demo-cp1")).metadata.annotations?.[EXPIRY];
const casOf = (data, purpose = "ca") => certificatesIn(data[purpose]["tls.crt"]);
const trustedIn = ({ kubeconfig }) =>
  prints(certificatesIn(atob(parse(kubeconfig.value).clusters[0].cluster["certificate-authority-data"])));

async function doctor(...args) {
  const { findings } = JSON.parse((await fromManagement("doctor", ...args, "-o", "json")).stdout);
  return { brief: findings.map(({ severity, code, subject }) => `${severity} ${code} ${subject}`), findings };
}

function assertSameAsNode(data) {
  for (const [purpose, [certificate, key]] of Object.entries(FILES)) {
    assert.equal(data[purpose]["tls.crt"], node.read(`${PKI}/${certificate}`), purpose);
    assert.equal(data[purpose]["tls.key"], node.read(`${PKI}/${key}`), purpose);
  }
  assert.deepEqual(trustedIn(data), prints(casOf(data)));
}

/** A management cluster's kubeconfig whose server does not listen. */
const UNREACHABLE = ["--management-kubeconfig", "/etc/kubetrust/down.conf"];
node.write(UNREACHABLE[1], node.read(MANAGEMENT[1]).replace(":6443", ":6444"));

test("status lists the certificates of named Secrets, and of all of a management cluster's", async () => {
  const named = ["ca", "sa", "kubeconfig"].map((purpose) => `secret:default/demo-${purpose}`);
  const { certificates } = JSON.parse(await ok(fromManagement("status", ...named, "-o", "json")));
  assert.deepEqual(certificates.map(({ path, entry }) => `${path} ${entry}`).sort(), [
    "secret:default/demo-ca:tls.crt null",
    "secret:default/demo-kubeconfig:value cluster demo",
    "secret:default/demo-kubeconfig:value user demo-admin",
  ]);
  const { secrets } = JSON.parse(await ok(fromManagement("status", "--cluster", "-o", "json")));
  assert.deepEqual(
    secrets.map(({ name, managedBy }) => `${name} ${managedBy}`),
    ["ca", "etcd", "kubeconfig", "proxy"].map((purpose) => `demo-${purpose} cluster-api`),
  );
  for (const command of [["status"], ["doctor"], ["kubeconfig", "sync"]]) {
    const { status, stderr } = await fromManagement(...command, "secret:default/absent");
    assert.deepEqual([status, stderr], [2, "error: secret:default/absent does not exist\n"]);
  }
});

test("doctor judges a cluster's Secrets against each other, and its fixes work", async () => {
  const before = await demo.secrets();
  assert.deepEqual((await doctor("secret:default/demo-ca", "--live")).brief, []);

  const stale = parse(before.kubeconfig.value);
  const stranger = await issue("/CN=kubernetes");
  stale.clusters[0].cluster["certificate-authority-data"] = btoa(stranger["tls.crt"]);
  await demo.store("demo-kubeconfig", { value: stringify(stale) });
  assert.match((await demo.useKubeconfig(stringify(stale))).stderr, /unknown authority/);
  const { brief, findings } = await doctor("secret:default/demo-sa");
  assert.deepEqual(brief, ["error unknown-authority Secret default/demo-kubeconfig"]);
  await ok(node.run(["sh", "-c", `${findings[0].fix} --dry-run`], { env }));
  assert.equal((await demo.secrets()).kubeconfig.value, stringify(stale));
  await ok(node.run(["sh", "-c", findings[0].fix], { env }));
  await ok(demo.useKubeconfig((await demo.secrets()).kubeconfig.value));
  assert.match(await ok(node.run(["sh", "-c", findings[0].fix], { env })), /demo-kubeconfig:value +demo +none/);

  await demo.store("demo-ca", stranger);
  await demo.store("demo-sa", { ...before.sa, "tls.key": stranger["tls.key"] });
  await demo.store("demo-proxy", { ...before.proxy, "tls.crt": stranger["tls.crt"] + before.proxy["tls.crt"] });
  await kubectl("delete", "secret", "demo-etcd");
  const stored = [
    "error missing Secret default/demo-etcd",
    "error unknown-authority Secret default/demo-kubeconfig",
    "error key-mismatch Secret default/demo-proxy",
    "error key-mismatch Secret default/demo-sa",
  ];
  const errorsOf = async (...args) => (await doctor(...args)).brief.filter((line) => line.startsWith("error"));
  assert.deepEqual(await errorsOf("--cluster", "-n", "default"), stored);
  assert.deepEqual(await errorsOf("secret:default/demo-ca", "--live"), [
    ...stored,
    "error unknown-authority Secret default/demo-ca",
  ]);
  assert.match((await demo.joinWorker(await demo.secrets())).stderr, /none of the public keys|not pinned/);

  const files = node.snapshot("/etc");
  const refused = await rotate(...MANAGEMENT);
  assert.match(refused.stderr, /secret:default\/demo-ca does not hold the ca of this node/);
  assert.deepEqual(node.snapshot("/etc"), files);
  for (const [purpose, data] of Object.entries(before)) await demo.store(`demo-${purpose}`, data);
});

test("a renewal in place clears the expiry annotation, unless that would have the machine replaced", async () => {
  const first = await demo.noteExpiry();
  const renew = (validity, ...args) => node.kubetrust(["renew", "apiserver", "--validity", validity, ...args]);
  assert.match((await renew("400d")).stderr, /Cluster API made this node .*default\/demo.*\n.*--management-kubeconfig/);
  assert.match((await renew("400d", ...MANAGEMENT, "--dry-run")).stderr, /would remove .* from KubeadmConfig/);
  assert.match((await renew("1h", ...MANAGEMENT)).stderr, /replaces a machine 21 days before .* was left in place/);
  assert.equal(await notedExpiry(), first);

  const { expiryCleared } = await json(node, "renew", "apiserver", "--validity", "500d", ...MANAGEMENT);
  assert.deepEqual([expiryCleared, await notedExpiry()], ["KubeadmConfig default/demo-cp1", undefined]);
  const second = await demo.noteExpiry();
  await ok(node.kubetrust(["renew", "--if-due", ...MANAGEMENT]));
  assert.equal(await notedExpiry(), second);

  // The agent shortens the certificate to its own lifetime of a year.
  await kubectl("annotate", "machine", "demo-cp1", `${EXPIRY}=${first}`);
  const { stderr } = await node.kubetrust(["agent", "--once", ...MANAGEMENT]);
  assert.equal(await notedExpiry(), undefined, stderr);
  assert.match(stderr, /someone has set on Machine default\/demo-cp1/);
  await kubectl("annotate", "machine", "demo-cp1", `${EXPIRY}-`);
});

test("a rotation does not begin without a management cluster that can follow", async () => {
  const [files, secrets] = [node.snapshot("/etc"), await demo.secrets()];
  const refused = async (args, pattern) => {
    const { status, stderr } = await rotate(...args);
    assert.match(stderr, pattern);
    assert.notEqual(status, 0);
  };
  await refused([], /Cluster API made this node \(its Node belongs to the Cluster default\/demo\)/);
  await refused([...MANAGEMENT, "--workload-cluster", "default/other"], /in the management cluster: .*forbidden/);
  await refused(["--workload-cluster", "default/demo"], /go with --management-kubeconfig/);
  await ok(rotate("--ignore", "cluster-api", "--dry-run"));
  const { plan, consequences } = await json(node, "rotate-ca", "ca", "sa", ...MANAGEMENT, "--dry-run");
  const written = "write secret:default/demo-kubeconfig, secret:default/demo-ca, secret:default/demo-sa";
  assert.deepEqual(
    plan.flatMap(({ phase, steps }) => (steps[0].startsWith(written) ? phase : [])),
    ["trust", "switch", "retire"],
  );
  assert.match(consequences.join("\n"), /KubeadmControlPlane default\/demo-control-plane is paused until/);
  assert.deepEqual([node.snapshot("/etc"), await demo.secrets(), await demo.paused()], [files, secrets, RUNNING]);
});

test("resuming keeps a pause that someone else has set meanwhile, and ends one that a backup has restored", async () => {
  const meanwhile = [
    [
      true,
      async () => {
        for (const paused of [false, true]) await patch("cluster", "demo", { spec: { paused } });
      },
    ],
    [false, () => patch("cluster", "demo", { metadata: { managedFields: [{}] } })],
  ];
  await withKubeconfig(node.path(node.adminKubeconfig), async (client) => {
    const objects = new ClusterObjects(client, { namespace: "default", name: "demo" });
    for (const [staysPaused, happen] of meanwhile) {
      assert.ok(await pause(client, await objects.cluster(), { node: "cp1" }));
      await happen();
      const { object: resumed } = await resume(client, await objects.cluster());
      assert.deepEqual([resumed.spec.paused === true, resumed.metadata.annotations ?? {}], [staysPaused, {}]);
      await patch("cluster", "demo", { spec: { paused: null } });
    }
  });
});

test("an extended CA reaches the Secrets", async () => {
  await ok(rotate("--extend", "--validity", "20y", ...MANAGEMENT));
  const data = await demo.secrets();
  assert.ok(Date.parse(casOf(data)[0].validTo) > Date.now() + 19 * 365 * 86_400_000);
  assert.deepEqual(trustedIn(data), prints(certificatesIn(node.read(`${PKI}/ca.crt`))));
  await demo.assertInStep();
});

test("an abort brings the Secrets back, and leaves alone what someone else has paused", async () => {
  const before = await demo.secrets();
  await kubectl("annotate", "kubeadmcontrolplane", "demo-control-plane", `${PAUSED}=`);
  // The cluster CA restarts no API server, so the kubeconfig Secret must work at every moment.
  let [uses, isOver] = [0, false];
  const failures = [];
  const using = (async () => {
    while (!isOver) {
      const { status, stderr } = await demo.useKubeconfig((await until(demo.secrets, "the Secrets")).kubeconfig.value);
      if (status !== 0) failures.push(stderr);
      uses++;
      await new Promise((resolve) => setTimeout(resolve, 500));
    }
  })();
  try {
    await ok(rotate(...MANAGEMENT, "--until", "switch", "--clients-ready"));
    assert.notDeepEqual(prints(casOf(await demo.secrets())).at(0), prints(casOf(before))[0]);
    // The way back does not wait for the management cluster, but the new CA stays until that has followed.
    const { status, stderr } = await rotate("--abort", ...UNREACHABLE);
    assert.match(stderr, /Cluster API was not updated.*error: in the management cluster/s);
    assert.equal(status, 1);
    const held = await rotate("--resume", ...MANAGEMENT, "--settle", "1h");
    assert.match(held.stderr, /updated secret:default\/demo-ca/);
  } finally {
    isOver = true;
    await using;
  }
  assert.deepEqual(failures, []);
  assert.ok(uses > 5);
  assert.equal(casOf(await demo.assertInStep()).length, 2);
  assert.match(await ok(rotate("--resume")), /^Aborted/);
  const data = await demo.assertInStep();
  assert.deepEqual([prints(casOf(data)), trustedIn(data)], [prints(casOf(before)), trustedIn(before)]);
  assert.deepEqual(await demo.paused(), { cluster: false, controlPlane: true });
  await kubectl("annotate", "kubeadmcontrolplane", "demo-control-plane", `${PAUSED}-`);
});

test("by hand, machines join and the management cluster gets in at every phase of all four keys", async (t) => {
  const before = await demo.secrets();
  const oldPin = pinOf(casOf(before)[0]);
  const pins = (caCertHashes) => ({ spec: { joinConfiguration: { discovery: { bootstrapToken: { caCertHashes } } } } });
  const bootstrap = (name) => ({ configRef: { kind: "KubeadmConfig", name }, dataSecretName: name });
  const poolPins = async () =>
    (await get("kubeadmconfig", "pool")).spec.joinConfiguration.discovery.bootstrapToken.caCertHashes;
  await demo.create(
    object("KubeadmConfig", "pool", pins([oldPin])),
    object("MachinePool", "pool", { spec: { template: { spec: { bootstrap: bootstrap("pool") } } } }),
    object("KubeadmConfig", "early", pins([oldPin])),
    object("Machine", "early", { spec: { bootstrap: bootstrap("early") } }),
  );
  await demo.store("pool", { value: oldPin });
  await demo.noteExpiry();

  await t.test("prepare", async () => {
    await ok(rotate("all", ...MANAGEMENT, "--until", "prepare"));
    assert.deepEqual(await demo.paused(), { cluster: false, controlPlane: true });
    await demo.assertInStep();
  });

  await t.test("after a kill, the agent resumes the Cluster", async () => {
    const command = node.spawn(["kubetrust", "rotate-ca", "--yes", "--resume", "--until", "trust"]);
    await command.printed(/paused Cluster default\/demo/);
    command.kill();
    await command.wait();
    await demo.plane.ready();
    const { brief } = await until(() => doctor("secret:default/demo-ca"), "doctor");
    assert.ok(brief.includes("warning paused-by-rotation Cluster default/demo"), brief.join());
    await node.kubetrust(["agent", "--once", "--no-restart"]);
    assert.deepEqual(await demo.paused(), { cluster: false, controlPlane: true });
  });

  await t.test("on Ctrl-C, the command resumes it", async () => {
    const command = node.spawn(["kubetrust", "rotate-ca", "--yes", "--resume", "--until", "trust", "-o", "json"]);
    await command.printed(/paused Cluster default\/demo/);
    command.kill("SIGINT");
    const { status, stdout } = await command.wait();
    assert.deepEqual([status, JSON.parse(stdout).error.code], [130, "interrupted"]);
    await demo.plane.ready();
    assert.equal((await demo.paused()).cluster, false);
  });

  await t.test("trust", async () => {
    await ok(rotate("--resume", "--until", "trust"));
    assert.equal((await demo.paused()).cluster, false);
    const data = await demo.assertInStep();
    assert.deepEqual(await poolPins(), casOf(data).map(pinOf));
    await ok(demo.joinWorker(before));
  });

  await t.test("switch waits for machines that know only the old CA", async () => {
    const { status, stdout, stderr } = await rotate("--resume", "--until", "switch", "--clients-ready");
    assert.match(stdout + stderr, /keys of an earlier phase: Machine early, MachinePool pool/);
    assert.equal(status, 1);
    await patch("machine", "early", { status: { nodeRef: { name: "early" } } });
    await demo.store("pool", { value: (await poolPins()).join() });
  });

  await t.test(
    "switch, with a kubeconfig that Cluster API has cut down, in a Cluster that a person has paused",
    async () => {
      await demo.regenerateKubeconfig();
      assert.ok(
        (await doctor("secret:default/demo-ca")).brief.includes("warning bundle-drift Secret default/demo-kubeconfig"),
      );
      await patch("cluster", "demo", { spec: { paused: true } });
      await ok(rotate("--resume", "--until", "switch", "--clients-ready"));
      assert.equal((await demo.paused()).cluster, true);
      await patch("cluster", "demo", { spec: { paused: false } });
      await demo.assertInStep();
      assert.equal(await notedExpiry(), undefined);
    },
  );

  await t.test("retire", async () => {
    const held = await rotate("--resume");
    assert.match(held.stdout + held.stderr, /control-plane controller may use the earlier etcd-ca until/);
    assert.match(await ok(rotate("--resume", "--settle", "0s", "--ignore", "stale-tokens")), /^Rotated/);
    const data = await demo.assertInStep();
    assertSameAsNode(data);
    assert.deepEqual([await poolPins(), await demo.paused()], [casOf(data).map(pinOf), RUNNING]);
    assert.notEqual((await demo.useKubeconfig(before.kubeconfig.value)).status, 0);
    assert.deepEqual((await doctor("secret:default/demo-ca", "--live")).brief, []);
  });
  await kubectl("delete", "machinepool", "pool");
});

test("a CARotation is held until the agent has a management cluster, and needs no pause with a signing file", async () => {
  await demo.serveOnlyV1beta1();
  const { preKubeadmCommands, clusterConfiguration } = SIGNING_FILE.spec.kubeadmConfigSpec;
  const extraArgs = Object.fromEntries(
    clusterConfiguration.controllerManager.extraArgs.map(({ name, value }) => [name, value]),
  );
  const kubeadmConfigSpec = { preKubeadmCommands, clusterConfiguration: { controllerManager: { extraArgs } } };
  await patch("kubeadmcontrolplane", "demo-control-plane", { spec: { kubeadmConfigSpec } });
  await ok(node.run(["sh", "-c", preKubeadmCommands[0]]));
  node.setFlags("kube-controller-manager", extraArgs);
  await withKubeconfig(node.path(node.adminKubeconfig), (api) =>
    setExtraArgs(api, "kube-controller-manager", extraArgs),
  );
  await demo.plane.ready();

  const before = await demo.secrets();
  await (await installChart(node, ["caRotation.enabled=true"])).start();
  const unmanaged = startAgent(node, ["--ca-rotation"]);
  const rotation = await declareRotation(node, "demo", { until: "trust", settle: "1s" });
  await rotation.reaches("Held", /Cluster API made this node.*give its agent --management-kubeconfig/);
  await unmanaged.stop();
  assert.ok(!node.exists("/var/lib/kubetrust/rotation.json"));

  const agent = startAgent(node, ["--ca-rotation", ...MANAGEMENT]);
  for (const next of ["switch", null]) {
    await rotation.reaches("Paused");
    assert.deepEqual(await demo.paused(), RUNNING);
    assert.equal(casOf(await demo.assertInStep()).length, 2);
    await rotation.patch({ until: next });
  }
  await rotation.reaches("Rotated");
  const data = await demo.assertInStep();
  assertSameAsNode(data);
  assert.notDeepEqual(prints(casOf(data)), prints(casOf(before)));
  await agent.stop();
  assertNoErrors(agent);
});
