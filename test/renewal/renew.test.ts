// needs: control-plane
// takes: 115s
import assert from "node:assert/strict";
import { readFileSync, rmSync } from "node:fs";
import { after, before, describe, test } from "node:test";
import {
  createNode,
  LabNode,
  ok,
  servedCertificate,
  startControlPlane,
  startRequestLoop,
  until,
} from "../harness/lab.ts";
import {
  assertWhole,
  CONFS,
  CURRENT,
  certificateOf,
  json,
  LEAF_FILES,
  PKI,
  pairOf,
  redate,
  timeLeft,
  withFault,
} from "../node/tree.ts";

const CLIENTS = ["kube-controller-manager", "kube-scheduler"];
const OWED = "/var/lib/kubetrust/owed.json";

/** Only a working controller-manager gives a new namespace its ServiceAccount. */
async function assertControllersWork(node, namespace) {
  await until(() => ok(node.kubectl(["create", "namespace", namespace])), "the API server");
  await until(() => ok(node.kubectl(["get", "serviceaccount", "default", "-n", namespace])), "the controllers", 90_000);
}

describe("under a running control plane", () => {
  let node;
  let plane;
  before(async () => {
    node = await createNode({ kubelet: true, config: { encryptionAlgorithm: "RSA-2048" } });
    for (const component of CLIENTS) node.setFlags(component, { "leader-elect": "false" });
    plane = await startControlPlane(node, { fill: true });
  });
  after(() => plane.stop());

  test("renewal to 15 minutes fails no request and restarts only the two that can't reload", async () => {
    const loop = await startRequestLoop(node);
    plane.restartDelay = 1500;
    const result = await json(node, "renew", "--validity", "15m");
    plane.restartDelay = 300;
    assert.deepEqual((await loop.stop()).failures, []);
    assert.deepEqual(plane.restarts, CLIENTS);
    assert.deepEqual(
      result.restarted,
      CLIENTS.map((component) => ({ component, confirmed: true })),
    );
    assert.deepEqual(
      result.served.map(({ certificate }) => certificate),
      ["etcd-server", "etcd-peer", "apiserver"],
    );
    const order = plane.events.map(({ kind, component }) => `${kind} ${component}`);
    assert.deepEqual(
      order.toSorted(),
      ["restart", "start"].flatMap((kind) => CLIENTS.map((component) => `${kind} ${component}`)),
    );

    const listed = JSON.parse(await ok(node.kubeadm(["certs", "check-expiration", "-o", "json"]))).certificates;
    assert.equal(listed.length, 11);
    for (const { name, residualTime } of listed) assert.ok(residualTime > 700 && residualTime <= 900, name);
    assert.equal(
      (await servedCertificate(node.address, 6443)).serialNumber,
      certificateOf(node, "apiserver").serialNumber,
    );
    await assertControllersWork(node, "renewed");
    assertWhole(node);
  });

  test("the controller-manager and the scheduler restart together, and only the one that fails is named", async () => {
    plane.clearEvents();
    plane.restartDelay = 60_000;
    const names = ["controller-manager.conf", "scheduler.conf"];
    const before = names.map((name) => pairOf(node, name));
    const renewal = node.spawn(["kubetrust", "renew", ...names, "--restart-timeout", "30s", "-o", "json"]);
    await renewal.printed(/restarting kube-scheduler/);
    assert.deepEqual(plane.restarts, []);
    await plane.stop("kube-scheduler");
    plane.restartDelay = 300;
    await renewal.printed(/rolling back/);
    plane.start("kube-scheduler");
    const { status, stderr } = await renewal.wait();
    assert.equal(status, 1);
    assert.equal(JSON.parse(renewal.stdout).error.code, "rolled-back");
    assert.match(stderr, /error: kube-scheduler did not restart: [^;]*; rolled back\n.*log of kube-scheduler/);
    assert.deepEqual(
      names.map((name) => pairOf(node, name)),
      before,
    );
    assert.equal(plane.restarts.filter((each) => each === "kube-controller-manager").length, 2);
  });

  test("an owed restart survives a kill of kubetrust", async () => {
    plane.clearEvents();
    const killed = await node.kubetrust(["renew", "scheduler.conf", "--restart-command", "kill -9 $PPID"]);
    assert.notEqual(killed.status, 0);
    assert.deepEqual(
      (await json(node, "status")).owedRestarts.map(({ component }) => component),
      ["kube-scheduler"],
    );
    const next = await json(node, "renew", "--if-due");
    assert.deepEqual([next.renewed, plane.restarts], [[], ["kube-scheduler"]]);
    assert.deepEqual((await json(node, "status")).owedRestarts, []);
  });

  test("a restart that someone else makes settles the debt", async () => {
    const { owed } = await json(node, "renew", "scheduler.conf", "--no-restart");
    assert.deepEqual(
      owed.map(({ component }) => component),
      ["kube-scheduler"],
    );
    await plane.restart("kube-scheduler");
    assert.deepEqual((await json(node, "status")).owedRestarts, []);
  });

  test("a command that restarts nothing is found out, and the renewal is rolled back", async () => {
    const files = node.snapshot("/etc/kubernetes");
    const result = await node.kubetrust([
      "renew",
      "--keep-key",
      "--restart-command",
      "true",
      "--restart-timeout",
      "1s",
    ]);
    assert.equal(result.status, 1);
    assert.match(result.stderr, /kube-controller-manager did not restart.*its old process still runs; rolled back/);
    assert.deepEqual(node.snapshot("/etc/kubernetes"), files);
    await ok(node.kubetrust(["restart"]));
  });

  test("a new process whose credential is refused is rolled back, though its /healthz answers", async () => {
    plane.clearEvents();
    const path = "/etc/kubernetes/scheduler.conf";
    const good = node.read(path);
    // The API server refuses what it takes for not yet valid, so a clock that is ahead spoils the new certificate.
    const result = await node.kubetrust(
      ["renew", "scheduler.conf", "--restart-timeout", "20s"],
      withFault({ LAB_CLOCK: "400000" }),
    );
    assert.equal(result.status, 1);
    assert.match(result.stderr, /error: kube-scheduler did not restart.*; rolled back\n/);
    assert.equal(node.read(path), good);
    assert.deepEqual(plane.restarts, ["kube-scheduler", "kube-scheduler"]);
  });

  /** As when the terminal closes while `renew` waits for the scheduler. */
  async function hangUpOnRenewal(options?) {
    plane.restartDelay = 60_000;
    const renewal = node.spawn(["kubetrust", "renew", "scheduler.conf"], options);
    await renewal.printed(/restarting kube-scheduler/);
    await plane.stop("kube-scheduler");
    plane.restartDelay = 300;
    renewal.kill("SIGHUP");
    await renewal.wait();
  }

  async function assertReported(cause: RegExp) {
    const restart = await node.kubetrust(["restart", "--restart-timeout", "1s"]);
    assert.equal(restart.status, 1, restart.stderr);
    assert.match(restart.stderr, /error: kube-scheduler has not recovered from its restart/);
    assert.match(restart.stderr, cause);
    const doctor = await node.kubetrust(["doctor", "--live", "--timeout", "30s", "-o", "json"]);
    const finding = JSON.parse(doctor.stdout).findings.find(({ subject }) => subject.endsWith("kube-scheduler.yaml"));
    assert.deepEqual([doctor.status, finding?.code, finding?.severity], [1, "unreachable", "error"]);
    assert.match(finding.message, cause);
  }

  test("a scheduler that stays down after a hang-up is reported until it is back", async () => {
    await hangUpOnRenewal();
    await assertReported(/nothing listens on port 10259/);

    // The released format does not say whether a component was healthy.
    const owed = JSON.parse(node.read(OWED));
    node.write(OWED, JSON.stringify({ ...owed, restarts: owed.restarts.map(({ wasHealthy, ...rest }) => rest) }));
    await assertReported(/nothing listens on port 10259/);

    for (const args of [["rollback"], ["renew", "admin.conf"], ["agent", "--once", "--validity", "15m"]]) {
      const { status, stderr } = await node.kubetrust([...args, "--restart-timeout", "1s"]);
      assert.equal(status, 1, stderr);
      assert.match(stderr, /kube-scheduler has not recovered from its restart/);
      assert.doesNotMatch(stderr, /rolled back/);
    }

    const restart = node.spawn(["kubetrust", "restart", "-o", "json"]);
    await restart.printed(/waiting for kube-scheduler/);
    plane.start("kube-scheduler");
    assert.deepEqual(JSON.parse(await ok(restart.wait())).restarted, [
      { component: "kube-scheduler", confirmed: true },
    ]);
    assert.ok(!node.exists(OWED));
  });

  test("a scheduler that comes back after a hang-up, and is refused, is reported too", async () => {
    await hangUpOnRenewal(withFault({ LAB_CLOCK: "4000000" }));
    plane.start("kube-scheduler");
    await plane.ready();
    await assertReported(/the API server answers 401/);
    await ok(node.kubetrust(["rollback"]));
    assert.ok(!node.exists(OWED));
  });

  test("the only API server of a cluster restarts without a drain", async () => {
    const { status, stderr } = await node.kubetrust(["restart", "kube-apiserver"]);
    assert.equal(status, 0, stderr);
    assert.doesNotMatch(stderr, /load balancer/);
  });

  test("names that renew adds and removes hold when kubeadm makes the certificates anew", async () => {
    const servers = ["apiserver", "etcd-server", "etcd-peer"];
    const stored = ["get", "configmap", "kubeadm-config", "-n", "kube-system", "-o"];
    /** The SANs that kubeadm gives each of them, from the configuration in the cluster. */
    async function kubeadmsNames() {
      const [init] = readFileSync(node.kubeadmConfig, "utf8").split("---\n");
      const cluster = await ok(node.kubectl([...stored, "jsonpath={.data.ClusterConfiguration}"]));
      const copy = node.clone();
      copy.write("/run/kubeadm.yaml", `${init}---\n${cluster}`);
      const names = [];
      for (const name of servers) {
        const file = name.replace("etcd-", "etcd/");
        for (const end of ["crt", "key"]) rmSync(copy.path(`${PKI}/${file}.${end}`));
        await ok(copy.kubeadm(["init", "phase", "certs", name, "--config", "/run/kubeadm.yaml"]));
        names.push(certificateOf(copy, file).subjectAltName);
      }
      return names;
    }
    const sans = ["api.example.com", "2001:db8::7", "under_score.example.com"].flatMap((san) => ["--add-san", san]);
    const added = await json(node, "renew", ...servers, "--keep-key", ...sans);
    assert.equal(added.kubeadmSans, "changed");
    assert.match(added.warnings[0].message, /kubeadm does not accept under_score.example.com as a SAN/);
    for (const names of await kubeadmsNames()) assert.match(names, /DNS:api.example.com.*2001:DB8:0:0:0:0:0:7/);

    const removed = await json(node, "renew", "--remove-san", "api.example.com", "--remove-san", "cp1", "apiserver");
    assert.deepEqual(
      removed.warnings.map(({ message }) => message),
      ["kubeadm adds cp1 back when it regenerates apiserver"],
    );
    const [api, etcd] = await kubeadmsNames();
    assert.doesNotMatch(api, /api.example.com/);
    assert.match(api, /DNS:cp1/);
    assert.match(etcd, /api.example.com/);

    await ok(node.kubetrust(["rollback"]));
    assert.match((await kubeadmsNames())[0], /api.example.com/);
  });

  test("an import that would restart the controller-manager without its signing key is refused", async () => {
    const [manager, elsewhere] = ["kube-controller-manager", node.clone()];
    await ok(elsewhere.kubeadm(["certs", "renew", "controller-manager.conf", "--config", elsewhere.kubeadmConfig]));
    node.write("/run/signed.pem", pairOf(elsewhere, "controller-manager.conf").join(""));
    rmSync(node.path(`${PKI}/ca.key`));
    const files = node.snapshot("/etc/kubernetes");
    plane.clearEvents();
    const refused = await node.kubetrust(["import", "/run/signed.pem"]);
    assert.equal(refused.status, 1);
    assert.match(refused.stderr, /refusing to restart kube-controller-manager.*ca.key does not exist/);
    assert.match(refused.stderr, /fix: .*remove --cluster-signing-cert-file and --cluster-signing-key-file/);
    assert.deepEqual([node.snapshot("/etc/kubernetes"), plane.restarts], [files, []]);

    const path = `/etc/kubernetes/manifests/${manager}.yaml`;
    node.write(path, node.read(path).replace(/.*--cluster-signing-(cert|key)-file.*\n/g, ""));
    await until(() => plane.restarts.includes(manager), "the new manifest");
    await plane.ready();
    const { restarted } = await json(node, "import", "/run/signed.pem");
    assert.deepEqual(restarted, [{ component: manager, confirmed: true }]);
    await assertControllersWork(node, "imported");
    assert.deepEqual(plane.crashes, []);
  });
});

test("a control plane starts on a tree from init, which kubeadm takes for its own", async () => {
  const empty = new LabNode();
  const init = ["init", "--node-name", "cp1", "--advertise-address", empty.address, "--key-type", "ECDSA-P384"];
  await ok(empty.kubetrust(init));
  const written = empty.snapshot();
  await ok(empty.kubetrust(init));
  assert.deepEqual(empty.snapshot(), written);

  const node = await createNode({ root: empty.root });
  const now = node.snapshot();
  for (const [path, content] of Object.entries(written)) assert.equal(now[path], content, `kubeadm kept ${path}`);
  assert.deepEqual(
    Object.keys(now).filter((path) => !(path in written) && !path.endsWith(".yaml")),
    [],
  );
  const plane = await startControlPlane(node, { fill: true });
  await assertControllersWork(node, "fresh");
  await ok(node.kubectl(["get", "secrets", "-A", "--kubeconfig", "/etc/kubernetes/admin.conf"]));
  await plane.stop();
});

test("a control plane whose leaves have all expired comes back with one offline renew", async () => {
  const node = await createNode({ kubelet: true });
  const leaves = [...Object.keys(LEAF_FILES), ...CONFS, CURRENT];
  for (const name of leaves) redate(node, name, -730, -365);
  const plane = await startControlPlane(node, { wait: false });
  await until(() => plane.log("kube-apiserver").includes("certificate has expired"), "the API server to fail");

  await ok(node.kubetrust(["renew"]));
  for (const name of leaves) assert.ok(timeLeft(node, name) > 0, name);
  assert.deepEqual(node.systemctlCalls, ["restart kubelet"]);
  await plane.ready();
  await assertControllersWork(node, "revived");
  await plane.stop();
});
