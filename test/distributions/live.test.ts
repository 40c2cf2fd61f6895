// needs: control-plane
// takes: 60s
// run by: test:long
// A real etcd and API server run on each distribution's tree, with its flags. They and kubectl judge what kubetrust says.
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { once } from "node:events";
import { rmSync } from "node:fs";
import { createServer } from "node:https";
import { test } from "node:test";
import { doctor } from "../doctor/fixtures.ts";
import { type LabNode, ok, servedCertificate, until } from "../harness/lab.ts";
import { makeCredential } from "../harness/pki.ts";
import { ARGS, canonicalTree, PKI } from "./trees/canonical.ts";
import { k0sTree } from "./trees/k0s.ts";
import { k3sTree } from "./trees/k3s.ts";
import { DATA, microk8sTree } from "./trees/microk8s.ts";
import { HOST, keyPem, pemOf, type Tree } from "./trees/tree.ts";

async function start(t, tree: Tree, admin: string) {
  const node = await tree.node();
  const processes = ["etcd", "kube-apiserver"].map((name) => node.spawn(tree.commands[name], { log: name }));
  t.after(() => Promise.all(processes.map((each) => each.stop(0))));
  await until(() => ok(node.kubectl(["--kubeconfig", admin, "get", "--raw", "/readyz"])), "the API server", 120_000);
  return node;
}

const whoami = (node: LabNode, kubeconfig: string, ...flags: string[]) =>
  node.kubectl(["--kubeconfig", kubeconfig, ...flags, "auth", "whoami", "-o", "jsonpath={.status.userInfo.username}"]);

async function assertAllAccepted(node: LabNode, tree: Tree, ...flags: string[]) {
  for (const [path, user] of Object.entries(tree.users))
    assert.equal(await ok(whoami(node, path, ...flags)), user, path);
}

/** K3s's own listener is not a program that can run here. This presents its certificate, and accepts every request. */
async function imitateListener(t, node: LabNode) {
  const { data } = JSON.parse(node.read("/var/lib/rancher/k3s/server/tls/dynamic-cert.json"));
  const server = createServer({ cert: atob(data["tls.crt"]), key: atob(data["tls.key"]) }, (_, answer) => answer.end());
  await once(server.listen(6443, "127.0.0.1"), "listening");
  t.after(() => server.close());
}

const rancher = (program, unit: string) => ({
  make: () => k3sTree(program),
  admin: `/var/lib/rancher/${program}/server/cred/admin.kubeconfig`,
  file: `/var/lib/rancher/${program}/server/tls/client-admin`,
  kubelet: `systemctl restart ${unit}`,
  fix: new RegExp(`^systemctl stop ${unit} && ${program} certificate rotate && systemctl start ${unit} `),
});
const CASES = {
  K3s: rancher("k3s", "k3s"),
  RKE2: rancher("rke2", "rke2-server"),
  k0s: { make: k0sTree, admin: "/var/lib/k0s/pki/admin.conf", fix: /^systemctl restart k0scontroller / },
  MicroK8s: {
    make: () => microk8sTree({ etcd: true }),
    admin: `${DATA}/credentials/client.config`,
    kubelet: "snap restart microk8s.daemon-kubelite",
    fix: /: microk8s refresh-certs --cert ca\.crt$/,
  },
};

for (const [name, { make, admin, file, kubelet, fix }] of Object.entries(CASES)) {
  test(`on ${name}, doctor agrees with the API server`, async (t) => {
    const tree = make();
    const node = await start(t, tree, admin);
    if (name === "K3s") await imitateListener(t, node);
    await assertAllAccepted(node, tree, ...(name === "K3s" ? ["--server=https://127.0.0.1:6444"] : []));
    // No kubelet runs here, and that is all that is wrong.
    assert.deepEqual(
      (await doctor(node, "--live")).map((each) => [each.code, each.subject, each.fix]),
      kubelet ? [["unreachable", "kubelet", kubelet]] : [],
    );
    const status = JSON.parse(await ok(node.kubetrust(["status", "-o", "json"])));
    assert.equal(status.layout, name);
    assert.ok(status.loopbackCertificate, "the API server was found on its port");
    const { items } = JSON.parse(await ok(node.kubetrust(["inventory", "--kubeconfig", admin, "-o", "json"])));
    assert.ok(items.filter(({ renewedBy }) => renewedBy === name).length >= status.certificates.length - 2);
    if (name === "k0s") {
      // Canonical Kubernetes gives its CA the same name. Away from the node, only the handshake says which this is.
      const other = node.read(admin).replace("server: ", "tls-server-name: lb.example\n      server: ");
      node.write("/root/other.conf", other);
      rmSync(node.path("/var/lib/k0s/pki/k0s-api.crt"));
      const [finding] = await doctor(node, "--root", node.path("/root"), "--kubeconfig", "/other.conf");
      assert.match(finding.fix, /^add lb\.example to spec\.api\.sans/);
      tree.write("/var/lib/k0s/pki/k0s-api.crt", node.read("/var/lib/k0s/pki/server.crt"));
      tree.write("/var/lib/k0s/pki/k0s-api.key", node.read("/var/lib/k0s/pki/server.key"));
    }

    // The cluster has this CA, but not for its clients.
    const wrong = makeCredential("admin", file ? tree.cas.server : tree.cas.proxy, {
      organizations: ["system:masters"],
    });
    if (file) tree.pair(file, wrong);
    else {
      const embedded = node.read(admin).replace(/(client-certificate-data: ).*/, `$1${btoa(pemOf(wrong))}`);
      node.write(admin, embedded.replace(/(client-key-data: ).*/, `$1${btoa(keyPem(wrong.key))}`));
    }
    assert.match((await whoami(node, admin)).stderr, /Unauthorized|logged in/);
    const findings = await doctor(node);
    assert.deepEqual(
      findings.map(({ code, subject }) => [code, subject]),
      [["unknown-authority", file ? `${file}.crt` : admin]],
    );
    assert.match(findings[0].fix, fix);
  });
}

test("Canonical Kubernetes is renewed while it serves, and rolled back", async (t) => {
  const tree = canonicalTree();
  const admin = "/etc/kubernetes/admin.conf";
  const node = await start(t, tree, admin);
  // Of the services that restart, the scheduler is a real one.
  node.write("/run/scheduler.sh", `echo $$ >/run/scheduler.pid; ${tree.commands["kube-scheduler"][2]}`);
  node.install(
    "systemctl",
    `[ "$1" != show ] || exit 0
    echo "$*" >>/run/systemctl.log
    [ "$2" = snap.k8s.kube-scheduler ] || exit 0
    [ ! -e /run/scheduler.pid ] || { kill -9 "$(cat /run/scheduler.pid)"; sleep 0.3; }
    bash /run/scheduler.sh >>/run/scheduler.log 2>&1 &`,
  );
  await ok(node.run(["systemctl", "restart", "snap.k8s.kube-scheduler"]));
  t.after(() => node.run(["kill", "-9", node.read("/run/scheduler.pid").trim()]));
  await until(() => /acquired lease/i.test(node.read("/run/scheduler.log")), "the scheduler", 120_000);
  node.write("/run/systemctl.log", "");
  assert.deepEqual(
    (await doctor(node, "--live")).map(({ code, subject }) => [code, subject]),
    [["unreachable", "kubelet"]],
  );

  const before = node.snapshot("/etc/kubernetes");
  const result = JSON.parse(
    await ok(node.kubetrust(["renew", "--validity", "30d", "--add-san", "api.example", "-o", "json"])),
  );
  assert.deepEqual(result.renewed.map(({ name }) => name).sort(), [
    "admin.conf",
    "apiserver",
    "apiserver-kubelet-client",
    "controller.conf",
    "front-proxy-client",
    "kubelet-serving",
    "kubelet.conf",
    "proxy.conf",
    "scheduler.conf",
  ]);
  assert.deepEqual(result.skipped.map(({ name }) => name).sort(), [
    "apiserver-etcd-client",
    "etcd-peer",
    "etcd-server",
    "k8sd",
  ]);
  assert.deepEqual(node.read("/run/systemctl.log").trim().split("\n").sort(), [
    "restart snap.k8s.kube-controller-manager",
    "restart snap.k8s.kube-scheduler",
    "restart snap.k8s.kubelet",
    "try-restart snap.k8s.kube-proxy",
  ]);
  assert.ok(result.restarted.some(({ component, confirmed }) => component === "kube-scheduler" && confirmed));
  const stored = () => new X509Certificate(node.read(`${PKI}/apiserver.crt`)).serialNumber;
  assert.equal((await servedCertificate("127.0.0.1", 6443)).serialNumber, stored());
  await assertAllAccepted(node, tree, "--tls-server-name=api.example");
  const kubeletClient = ["certificate", "key"].map(
    (part) => `--client-${part}=${PKI}/apiserver-kubelet-client.${part === "key" ? "key" : "crt"}`,
  );
  const direct = ["--server=https://127.0.0.1:6443", `--certificate-authority=${PKI}/ca.crt`, ...kubeletClient];
  assert.equal(await ok(whoami(node, "/dev/null", ...direct)), "apiserver-kubelet-client");
  await ok(
    node.run([
      "openssl",
      "verify",
      "-purpose",
      "sslserver",
      "-verify_hostname",
      HOST,
      "-CAfile",
      `${PKI}/ca.crt`,
      `${PKI}/kubelet.crt`,
    ]),
  );
  assert.deepEqual(await doctor(node), []);

  // A flag that names a lost file would keep the scheduler from starting again.
  const flags = node.read(`${ARGS}/kube-scheduler`);
  node.write(`${ARGS}/kube-scheduler`, `${flags}--config="/etc/kubernetes/lost.yaml"\n`);
  assert.match(
    (await node.kubetrust(["renew", "scheduler.conf"])).stderr,
    /refusing to restart kube-scheduler.*lost\.yaml/,
  );
  node.write(`${ARGS}/kube-scheduler`, flags);

  await ok(node.kubetrust(["rollback"]));
  assert.deepEqual(node.snapshot("/etc/kubernetes"), before);
  assert.equal((await servedCertificate("127.0.0.1", 6443)).serialNumber, stored());
  assert.equal(await ok(whoami(node, admin)), "kubernetes-admin");
});
