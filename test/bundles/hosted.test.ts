// needs: control-plane, haproxy, packed
// takes: 35s
// docs/guides/hosted-control-plane.md, with a real API server, HAProxy and kubelet.
import assert from "node:assert/strict";
import { test } from "node:test";
import { formatCertificates, parseCertificates } from "../../src/core/x509/certificate.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import {
  addNamedCertificate,
  corporate,
  doctor,
  kubeconfigFor,
  NAME,
  PKI,
  readPair,
  trustedBy,
} from "../doctor/fixtures.ts";
import {
  addHost,
  bootstrapKubelet,
  bootstrapToken,
  createNode,
  createWorker,
  ok,
  runGuide,
  startControlPlane,
  startHAProxy,
  until,
} from "../harness/lab.ts";
import { makeCredential } from "../harness/pki.ts";

const SERVER = `https://${NAME}:6443`;
const [BOOTSTRAP, KUBELET] = ["/etc/kubernetes/bootstrap-kubelet.conf", "/etc/kubernetes/kubelet.conf"];

const node = await createNode({ ownNetwork: true });
const corp = addNamedCertificate(node);
const plane = await startControlPlane(node, {
  components: ["etcd", "kube-apiserver", "kube-controller-manager"],
  fill: true,
});
const worker = await createWorker(node, { ownNetwork: true });
addHost(NAME, "127.0.0.1");
await startHAProxy([node], { on: worker, listen: "127.0.0.1:6443" });
const ca = readPair(node, "ca");
const next = corporate("Next");

const guide = (heading: string, on = node) =>
  runGuide("docs/guides/hosted-control-plane.md", {
    node: on,
    only: (block) => block.heading === heading,
    env: { KUBECONFIG: "/etc/kubernetes/admin.conf" },
  });
/** kubectl on the worker, so through HAProxy. */
function through(kubeconfig: string, path = "/api") {
  worker.write("/root/probe", kubeconfig);
  return worker.kubectl(["--kubeconfig", "probe", "get", "--raw", path]);
}

test("the kubelet fails with the plain kubeconfig, and doctor and explain say why", async () => {
  const plain = kubeconfigFor(SERVER, [ca.certificate], { credential: { token: bootstrapToken } });
  const { error = "" } = await bootstrapKubelet(worker, plain);
  assert.match(error, /x509: certificate signed by unknown authority/);
  worker.write(BOOTSTRAP, plain);
  const [{ stdout }] = await guide("On a worker: see what is missing", worker);
  assert.match(
    stdout,
    /^error unknown-authority .*bootstrap-kubelet.conf\n.*ends at "CN=Corp Root CA".*exit status 1/s,
  );
  const [live] = (await doctor(worker, "--live")).filter(({ code }) => code === "unknown-authority");
  assert.match(live.message, /^kubelet -> kube-apiserver: .*Corp Root CA/);
  assert.match(
    await ok(worker.kubetrust(["explain"], { stdin: error })),
    /file: +\/etc\/kubernetes\/bootstrap-kubelet.conf/,
  );
});

test("with the created kubeconfigs the kubelet gets its certificate, and the administrator gets in", async () => {
  const [{ stdout, stderr }] = await guide("On the control plane: create the kubeconfigs");
  assert.match(stdout, /^cp1 /m);
  assert.match(stderr, /never use this as a kubeadm join discovery file/);
  const { certificate, error } = await bootstrapKubelet(worker, node.read("/root/bootstrap.kubeconfig"));
  assert.match(certificate?.subject ?? error ?? "", /CN=system:node:worker1/);
  assert.deepEqual(trustedBy(worker.read(KUBELET)), ["CN=kubernetes", "CN=Corp Root CA"]);
  await ok(through(node.read("/root/admin.kubeconfig"), "/api/v1/secrets"));
});

test("from Secrets, with a client certificate, the result is the same CA data and it bootstraps", async () => {
  const organizations = ["system:bootstrappers:kubeadm:default-node-token"];
  const client = makeCredential("system:bootstrap:hosted", ca, { organizations, usages: ["client"] });
  const secret = (name, { certificate, chain, key }, more = {}) => {
    const stringData = {
      "tls.crt": formatCertificates([certificate, ...chain]),
      "tls.key": formatPrivateKey(key),
      ...more,
    };
    return { apiVersion: "v1", kind: "Secret", metadata: { name, namespace: "clusters" }, stringData };
  };
  const items = [
    { apiVersion: "v1", kind: "Namespace", metadata: { name: "clusters" } },
    {
      apiVersion: "v1",
      kind: "ConfigMap",
      metadata: { name: "root-ca", namespace: "clusters" },
      data: { "ca.crt": ca.certificate.pem },
    },
    secret("api-tls", corp.leaf, { "ca.crt": corp.root.certificate.pem }),
    secret("bootstrap-client", client),
  ];
  await ok(
    node.kubectl(["create", "--validate=false", "-f", "-"], {
      stdin: JSON.stringify({ apiVersion: "v1", kind: "List", items }),
    }),
  );
  worker.write("/etc/kubernetes/admin.conf", node.read("/root/admin.kubeconfig"));
  await guide("From a management cluster", worker);
  await ok(worker.run(["rm", "/etc/kubernetes/admin.conf"]));
  const hosted = worker.read("/root/hosted.kubeconfig");
  const dataOf = (text: string) => /certificate-authority-data: .*/.exec(text)?.[0];
  assert.equal(dataOf(hosted), dataOf(node.read("/root/admin.kubeconfig")));
  assert.equal((await bootstrapKubelet(worker, hosted)).error, undefined);
});

test("after the corporate CA is replaced, sync repairs the kubelet's and the administrator's kubeconfig", async () => {
  addNamedCertificate(node, next);
  const refusal = async (kubeconfig: string) => /unknown authority/.test((await through(kubeconfig)).stderr);
  await until(() => refusal(worker.read(KUBELET)), "the new named certificate");
  assert.ok(await refusal(node.read("/root/admin.kubeconfig")));

  plane.clearEvents();
  await guide("On the control plane");
  assert.deepEqual(plane.restarts, ["kube-controller-manager"]);
  await ok(through(node.read("/root/admin.kubeconfig"), "/api/v1/secrets"));

  worker.write("/root/api-chain.pem", node.read(`${PKI}/named.crt`));
  await guide("On each worker", worker);
  await ok(through(worker.read(KUBELET)));
  assert.deepEqual(worker.systemctlCalls, ["restart kubelet"]);
  await guide("Stop trusting the old CA", worker);
  assert.deepEqual(trustedBy(worker.read(KUBELET)), ["CN=kubernetes", next.root.certificate.subject]);
  await ok(through(worker.read(KUBELET)));
  assert.equal((await bootstrapKubelet(worker, node.read("/root/bootstrap.kubeconfig"))).error, undefined);
});

test("a client certificate from either corporate CA is still refused, and no client-CA file holds them", async () => {
  for (const { issuing } of [corp, next]) {
    const { certificate, key } = makeCredential("intruder", issuing, { organizations: ["system:masters"] });
    const credential = { certificate: certificate.pem + issuing.certificate.pem, key: formatPrivateKey(key) };
    const kubeconfig = kubeconfigFor(SERVER, [next.root.certificate], { credential });
    assert.match(
      (await through(kubeconfig, "/api/v1/secrets")).stderr,
      /system:anonymous|Unauthorized|must be logged in/,
    );
    // kubectl withholds a certificate whose CA the server does not list. doctor presents it.
    assert.deepEqual(
      (await doctor(worker, "--kubeconfig", worker.path("/root/probe"))).map(({ code }) => code),
      ["unauthorized"],
    );
  }
  for (const each of [node, worker]) {
    const [, path] = /clientCAFile: (.*)/.exec(each.read("/var/lib/kubelet/config.yaml")) ?? [];
    assert.deepEqual(
      parseCertificates(each.read(path), path).map(({ pem }) => pem),
      [ca.certificate.pem],
    );
  }
  const info = await ok(
    node.kubectl(["-n", "kube-public", "get", "cm", "cluster-info", "-o", "jsonpath={.data.kubeconfig}"]),
  );
  assert.deepEqual(trustedBy(info), ["CN=kubernetes"]);
});
