// needs: control-plane
// takes: 180s
// run by: test:long
import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { once } from "node:events";
import { rmSync } from "node:fs";
import https from "node:https";
import { after, before, test } from "node:test";
import { decodeJwt, decodeProtectedHeader, SignJWT } from "jose";
import { parse, stringify } from "yaml";
import * as lab from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { certificateOf, certificatesIn, json, PKI, pairOf, withFault } from "../node/tree.ts";
import { assertStock, casIn, clusterInfo, configMap, pinOf, prints } from "./checks.ts";

const { ok, readClient, request, startRequestLoop, until } = lab;
const AUTHENTICATION = "extension-apiserver-authentication";
let node;
let stock;
let plane;
let token;
before(async () => {
  // Without leader election, a restarted controller-manager works at once and not 15 s later.
  const quick = { extraArgs: { "leader-elect": "false" } };
  node = await lab.createNode({ kubelet: true, config: { controllerManager: quick, scheduler: quick } });
  stock = node.clone();
  plane = await lab.startControlPlane(node, { fill: true });
  await ok(node.kubectl(["create", "serviceaccount", "client"]));
  await ok(
    node.kubectl([
      "create",
      "clusterrolebinding",
      "client",
      "--clusterrole=cluster-admin",
      "--serviceaccount=default:client",
    ]),
  );
  token = (await ok(node.kubectl(["create", "token", "client"]))).trim();
});
after(() => plane.stop());

const withToken = (cluster, bearer) =>
  stringify({
    apiVersion: "v1",
    kind: "Config",
    clusters: [{ name: "c", cluster }],
    users: [{ name: "u", user: { token: bearer } }],
    contexts: [{ name: "x", context: { cluster: "c", user: "u" } }],
    "current-context": "x",
  });

/** A real kubelet joins with what cluster-info says. Returns its certificate. */
async function joinKubelet(name) {
  const worker = new lab.LabNode({ name, address: node.address });
  const { certificate, error } = await lab.bootstrapKubelet(
    worker,
    withToken(await clusterInfo(node), lab.bootstrapToken),
  );
  assert.ifError(error);
  return certificate;
}

/** Says, as a kubelet would, that a pod's container has run since `time`. */
function setStart(name, time) {
  const container = { name: "main", image: "x", imageID: "x", ready: true, restartCount: 0 };
  const status = { phase: "Running", containerStatuses: [{ ...container, state: { running: { startedAt: time } } }] };
  return ok(node.kubectl(["patch", "pod", name, "--subresource=status", "-p", JSON.stringify({ status })]));
}

async function runPod(name, time, metadata = {}, more = {}) {
  const spec = { serviceAccountName: "client", containers: [{ name: "main", image: "x" }], ...more };
  const stdin = JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata: { name, ...metadata }, spec });
  await ok(node.kubectl(["create", "-f", "-"], { stdin }));
  await setStart(name, time);
}

/** Stands in for the kubelet's server, which can't run here. Its restart, like a real one, ends open connections. */
async function startKubeletServer() {
  const [cert, key] = ["crt", "key"].map((end) => node.read(`/var/lib/kubelet/pki/kubelet.${end}`));
  let server;
  const restart = async () => {
    server?.closeAllConnections();
    if (server) await once(server.close(), "close");
    const ca = node.read(`${PKI}/ca.crt`);
    server = https.createServer({ cert, key, ca, requestCert: true }, (incoming, response) =>
      response.end(incoming.socket.getPeerCertificate().fingerprint256),
    );
    await once(server.listen(10250).unref(), "listening");
  };
  await restart();
  let restarts = 0;
  const timer = setInterval(() => restarts < node.systemctlCalls.length && ++restarts && restart(), 100).unref();
  const seen = () => ok(node.kubectl(["get", "--raw", "/api/v1/nodes/cp1:10250/proxy/whoami"]));
  const stop = () => {
    clearInterval(timer);
    server.close().closeAllConnections();
  };
  return { seen, stop };
}

test("the cluster CA rotates without a failed request, even for a client that trusts only the old CA", async (t) => {
  const beforeTrust = new Date();
  const [oldCa, oldAdmin] = [certificateOf(node, "ca"), readClient(node)];
  node.write("/root/pod.conf", withToken(parse(node.read(node.adminKubeconfig)).clusters[0].cluster, token));
  const loops = [
    await startRequestLoop(node),
    await startRequestLoop(node, { kubeconfig: "/root/pod.conf", fixed: true, interval: 100 }),
  ];
  const kubelet = await startKubeletServer();
  await kubelet.seen();
  const oldKubectl = () => node.kubectl(["get", "namespaces", "--kubeconfig", node.path("/root/pod.conf")]);

  const { plan } = await json(node, "rotate-ca", "--dry-run");
  const throughApi = plan.flatMap(({ phase, steps }) =>
    steps.flatMap(
      (step) =>
        /cluster-info|kubeadm-config|extension-apiserver-authentication/
          .exec(step)
          ?.map((name) => `${phase} ${name}`) ?? [],
    ),
  );
  assert.deepEqual(throughApi, [
    ...["prepare kubeadm-config", "trust cluster-info", "switch cluster-info"],
    ...["retire cluster-info", "retire kubeadm-config", `retire ${AUTHENTICATION}`],
  ]);
  const extension = await json(node, "rotate-ca", "ca", "--extend", "--validity", "20y", "--dry-run");
  assert.match(extension.plan.at(-1), /^write kube-public\/cluster-info: /);

  const { stderr, status } = await node.kubetrust(["rotate-ca", "--yes", "--until", "trust"]);
  assert.equal(status, 0, stderr);
  // One batch serves prepare and trust, and nothing is waited for in the middle of it.
  assert.match(stderr, /restarting kubelet.*\n *restarting kube-controller-manager.*\n *restarting kube-scheduler/);
  assert.equal(stderr.match(/restarting /g).length, 3, stderr);
  assert.equal(certificatesIn(atob((await clusterInfo(node))["certificate-authority-data"])).length, 2);
  assert.match((await configMap(node, "kube-system", "kubeadm-config")).ClusterConfiguration, /ca\.crt\.signer/);
  assert.ok((await joinKubelet("during-trust")).verify(oldCa.publicKey));
  await kubelet.seen();

  await ok(node.kubetrust(["rotate-ca", "--yes", "--until", "switch"]));
  const newCa = certificateOf(node, "ca");
  assert.ok((await joinKubelet("during-switch")).verify(newCa.publicKey));
  assert.equal(await kubelet.seen(), certificateOf(node, "apiserver-kubelet-client").fingerprint256);

  const { finished, joinPin } = await json(node, "rotate-ca", "--yes");
  assert.deepEqual([finished, joinPin], [true, pinOf(newCa)]);
  for (const loop of loops) assert.deepEqual((await loop.stop()).failures, []);
  assert.deepEqual([...new Set(plane.restarts)], ["kube-controller-manager", "kube-scheduler"]);
  assert.deepEqual(plane.crashes, []);
  await kubelet.seen();
  kubelet.stop();

  assert.equal((await request(`${oldAdmin.server}/api`, oldAdmin.options)).status, 401);
  assert.ok((await joinKubelet("after")).verify(newCa.publicKey));
  const copies = [
    atob((await clusterInfo(node))["certificate-authority-data"]),
    (await configMap(node, "kube-system", "kube-root-ca.crt"))["ca.crt"],
    (await configMap(node, "kube-system", "extension-apiserver-authentication"))["client-ca-file"],
  ];
  for (const pem of copies) assert.deepEqual(prints(certificatesIn(pem)), prints([newCa]));
  assert.doesNotMatch((await configMap(node, "kube-system", "kubeadm-config")).ClusterConfiguration, /cluster-signing/);
  assertStock(node, stock);

  await ok(node.kubeadm(["certs", "renew", "all", "--config", node.kubeadmConfig]));
  await until(
    async () => /unknown authority/.test((await oldKubectl()).stderr),
    "kubeadm's renewal to strip the chain",
  );
  const stripped = (await json(node, "doctor")).findings.find(({ code }) => code === "cross-signed-missing");
  await ok(node.run(["sh", "-c", stripped.fix]));
  await until(() => ok(oldKubectl()), "the chain to be served again");
  await ok(node.kubetrust(["renew", "apiserver"]));
  await ok(oldKubectl());

  await t.test(
    "a node without the cross-signed CA, as kubeadm join leaves one, takes it from the cluster",
    async () => {
      const missing = async () =>
        JSON.parse((await node.kubetrust(["doctor", "--live", "-o", "json"])).stdout).findings.find(
          ({ code }) => code === "cross-signed-missing",
        );
      const mends = [
        async () => node.run(["sh", "-c", (await missing()).fix]),
        () => node.kubetrust(["agent", "--once"]),
      ];
      for (const mend of mends) {
        rmSync(node.path(`${PKI}/ca-cross-signed.crt`));
        await ok(node.kubeadm(["certs", "renew", "apiserver", "--config", node.kubeadmConfig]));
        await until(async () => /unknown authority/.test((await oldKubectl()).stderr), "the chain to be gone");
        await ok(mend());
        await until(() => ok(oldKubectl()), "the chain to be served again");
        assert.equal(await missing(), undefined);
      }
    },
  );

  const { findings } = await json(node, "doctor");
  const { fix } = findings.find(({ code }) => code === "cross-signed-chain");
  await t.test("pods that are older than trust hold the drop", async () => {
    await runPod("kube-proxy", beforeTrust);
    await runPod("forgotten", beforeTrust);
    await runPod("young", new Date());
    await runPod("tokenless", beforeTrust, {}, { automountServiceAccountToken: false });
    await runPod("rereading", beforeTrust, { annotations: { "kubetrust.dev/reloads-ca": "true" } });
    const held = await node.run(["sh", "-c", fix]);
    assert.equal(held.status, 1);
    assert.match(held.stderr, /may trust only the earlier CA: default\/forgotten, default\/kube-proxy\n/);
    await ok(oldKubectl());
    const holding = async (...flags) =>
      (await json(node, "rotate-ca", "--drop-cross-signed", "--dry-run", ...flags)).pods;
    assert.deepEqual(await holding("--ignore", "default/forgotten"), ["default/kube-proxy"]);
    assert.equal(await holding("--clients-ready"), undefined);
    for (const name of ["kube-proxy", "forgotten"]) await setStart(name, new Date());
  });
  await ok(node.run(["sh", "-c", fix]));
  await ok(node.kubetrust(["agent", "--once"]));
  await until(async () => /unknown authority/.test((await oldKubectl()).stderr), "the chain to be dropped");
  assert.ok(!(await json(node, "doctor")).findings.some(({ code }) => code === "cross-signed-chain"));
});

test("killed again and again and resumed, and then aborted in the same way, the cluster fails no request", async () => {
  const [cas, loop] = [casIn(node), await startRequestLoop(node, { interval: 200 })];
  plane.clearEvents();
  let kills = 0;
  for (const goal of [["--until", "switch"], ["--abort"]]) {
    // Each run gets one rename more than the last. offline.test.ts has a kill at every one.
    for (let renames = 3; ; renames++, kills++) {
      const fault = withFault({ LAB_FAULT: `rename:${renames}` });
      const { status, stderr } = await node.kubetrust(["rotate-ca", "--yes", ...goal], fault);
      if (status === 0) break;
      assert.match(stderr, /lab: fault/);
    }
  }
  await plane.ready();
  assert.ok(kills >= 8, `${kills} kills`);
  assert.deepEqual((await loop.stop()).failures, []);
  assert.deepEqual([casIn(node), plane.crashes], [cas, []]);
  assertStock(node, stock);
  assert.ok((await joinKubelet("after-abort")).verify(certificateOf(node, "ca").publicKey));
});

test("etcd's CA, the front proxy's and the service-account key rotate with no lost write", async () => {
  const { server, options } = readClient(node);
  const statusFor = async (bearer) =>
    (await request(`${server}/api`, { ca: options.ca, headers: { authorization: `Bearer ${bearer}` } })).status;
  const secret = {
    apiVersion: "v1",
    kind: "Secret",
    type: "kubernetes.io/service-account-token",
    metadata: { name: "legacy", annotations: { "kubernetes.io/service-account.name": "client" } },
  };
  await ok(node.kubectl(["create", "-f", "-"], { stdin: JSON.stringify(secret) }));
  await until(() => ok(node.kubectl(["get", "secret", "legacy", "-o", "jsonpath={.data.token}"])), "the legacy token");
  // A pod's token as it is an hour after it was issued.
  const claims = decodeJwt(token);
  const stale = await new SignJWT({
    ...claims,
    "kubernetes.io": { ...claims["kubernetes.io"], warnafter: claims.iat - 1 },
  })
    .setProtectedHeader(decodeProtectedHeader(token))
    .sign(createPrivateKey(node.read(`${PKI}/sa.key`)));
  const [oldEtcd, oldProxy] = [pairOf(node, "etcd/healthcheck-client"), casIn(node, "front-proxy-ca")];
  const loop = await startRequestLoop(node, { writes: true, interval: 200 });

  const first = await node.kubetrust(["rotate-ca", "etcd-ca", "front-proxy-ca", "sa", "--yes"]);
  assert.equal(first.status, 1);
  assert.match(first.stderr, /token Secrets .*: default\/legacy\n/);
  const fresh = (await ok(node.kubectl(["create", "token", "client"]))).trim();
  assert.deepEqual([await statusFor(token), await statusFor(fresh)], [200, 200]);
  await ok(node.kubectl(["delete", "secret", "legacy"]));
  assert.match(
    (await node.kubetrust(["rotate-ca", "--yes"])).stderr,
    /error: pods may still hold tokens from the earlier key until /,
  );

  assert.equal(await statusFor(stale), 200);
  const held = await node.kubetrust(["rotate-ca", "--yes", "--settle", "1s"]);
  assert.match(held.stderr, /error: clients that do not reread their token .* have called https:/);
  assert.equal(await statusFor(token), 200);

  await ok(node.kubetrust(["rotate-ca", "--yes", "--settle", "1s", "--ignore", "stale-tokens"]));
  await loop.stop();
  assert.deepEqual(await loop.lostWrites(), []);
  assert.deepEqual([await statusFor(token), await statusFor(fresh)], [401, 200]);
  await ok(node.etcdctl(["endpoint", "health"]));
  await assert.rejects(
    request("https://127.0.0.1:2379/version", { cert: oldEtcd[0], key: oldEtcd[1], rejectUnauthorized: false }),
  );
  const published = (await configMap(node, "kube-system", "extension-apiserver-authentication"))[
    "requestheader-client-ca-file"
  ];
  assert.deepEqual(prints(certificatesIn(published)), casIn(node, "front-proxy-ca"));
  assert.notDeepEqual(casIn(node, "front-proxy-ca"), oldProxy);
  assertStock(node, stock);
});

test("a leaked CA whose rotation has lost its state lets no client in once it is named, nor does a CA that was dropped", async () => {
  const leaked = readClient(node);
  const statusOfLeaked = async () =>
    (await request(`${leaked.server}/api`, { ...leaked.options, ca: node.read(`${PKI}/ca.crt`) })).status;
  // Only the API holds this one, as after a rotation by hand long ago.
  const forgotten = makeAuthority("forgotten").certificate;
  const published = async () => (await configMap(node, "kube-system", AUTHENTICATION))["client-ca-file"];
  const patch = JSON.stringify({ data: { "client-ca-file": (await published()) + forgotten.pem } });
  await ok(node.kubectl(["patch", "configmap", "-n", "kube-system", AUTHENTICATION, "-p", patch]));

  await ok(node.kubetrust(["rotate-ca", "--yes", "--compromised", "--until", "switch"]));
  rmSync(node.path("/var/lib/kubetrust"), { recursive: true });
  const refusal = await node.kubetrust(["rotate-ca", "--yes", "--compromised"]);
  assert.deepEqual([refusal.status, await statusOfLeaked()], [1, 200]);
  const [, fix] = /(kubetrust rotate-ca --retire \w+)/.exec(refusal.stderr);
  const held = await node.run([...fix.split(" "), "--yes"]);
  assert.match(held.stderr, /error: .*"CN=forgotten" .* in configmap:kube-system\/extension-apiserver-authentication/);

  const done = await json(node, "rotate-ca", "--yes", "--resume", "--drop-ca", forgotten.keyId);
  assert.deepEqual([done.finished, done.kept, await statusOfLeaked()], [true, [], 401]);
  assert.deepEqual(done.unchecked, [
    "kube-apiserver was not tested with a client of the old ca, whose key is not on this node",
  ]);
  assert.deepEqual(prints(certificatesIn(await published())), casIn(node));
  assert.deepEqual(plane.crashes, []);
  assertStock(node, stock);
});
