// needs: control-plane, haproxy, softhsm
// takes: 120s
// run by: test:long
// One running control-plane node moves its CA to a token by hand, and someone signs requests at each point.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { parse, stringify } from "yaml";
import { assertNoErrors, startAgent } from "../agent/running.ts";
import { API_ONLY, bootstrapKubelet, bootstrapToken, LabNode, ok, startCluster } from "../harness/lab.ts";
import { createToken } from "../harness/signers.ts";
import { certificateOf, PKI } from "../node/tree.ts";
import { assertStock, clusterInfo, configMap, pinOf } from "./checks.ts";
import { filesOf } from "./driven.ts";
import { assertInSigner, keyFlags, SIGNERS_OFF, signingFlags } from "./signer-keys.ts";

// Without leader election, a restarted controller-manager works at once and not 15 s later.
const config = { controllerManager: { extraArgs: { "leader-elect": "false" } } };
const components = [...API_ONLY, "kube-controller-manager"];
const [cluster, token] = await Promise.all([
  startCluster({ controlPlanes: 1, workers: 0, components, config }),
  createToken(),
]);
after(() => cluster.stop());
const [node] = cluster.nodes;
const [stock, uri, { env }] = [filesOf(node), token.uri("ca"), token];
const rotate = (...args) => node.kubetrust(["rotate-ca", "--yes", "--settle", "1s", ...args], { env });
const storedFlags = async () =>
  parse((await configMap(node, "kube-system", "kubeadm-config")).ClusterConfiguration).controllerManager.extraArgs;

/** A real kubelet gets a certificate from the CA that signs now. */
async function assertJoins(name) {
  const text = stringify({
    apiVersion: "v1",
    kind: "Config",
    clusters: [{ name: "c", cluster: await clusterInfo(node) }],
    users: [{ name: "u", user: { token: bootstrapToken } }],
    contexts: [{ name: "x", context: { cluster: "c", user: "u" } }],
    "current-context": "x",
  });
  const { certificate, error } = await bootstrapKubelet(new LabNode({ name }), text);
  assert.ifError(error);
  assert.ok(certificate.verify(certificateOf(node, "ca").publicKey));
}

test("switch waits for an agent, and after an abort the controller-manager signs again", async () => {
  const flags = await storedFlags();
  const held = await rotate(...keyFlags({ ca: uri }));
  assert.match(held.stderr, /no agent runs here to sign requests.*--ignore request-signing/s);
  assert.deepEqual([held.status, node.exists(`${PKI}/ca.key`)], [1, true]);
  await ok(rotate("--resume", "--until", "switch", "--ignore", "request-signing"));
  assert.deepEqual(signingFlags(node), SIGNERS_OFF);
  await ok(rotate("--abort"));
  assertStock(node, stock);
  assert.deepEqual(await storedFlags(), flags);
  await assertJoins("after-abort");
});

test("with an agent the same key is taken again, and a kubelet joins with no CA key on the disk", async (t) => {
  const agent = startAgent(node, [], env);
  t.after(() => agent.stop());
  await ok(rotate(...keyFlags({ ca: uri })));
  assertInSigner(node, "ca", uri);
  await assertJoins("after-move");
  assertNoErrors(agent);
});

test("kubeadm prepares another control-plane node once kubetrust init has written its certificates", async () => {
  await ok(node.kubeadm(["init", "phase", "upload-config", "kubelet", "--config", node.kubeadmConfig]));
  const joiner = new LabNode({ name: "cp2", address: "198.51.100.12", ownNetwork: true });
  const shared = [
    "ca.crt",
    "sa.key",
    "sa.pub",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    "etcd/ca.crt",
    "etcd/ca.key",
  ];
  for (const name of shared) joiner.write(`${PKI}/${name}`, node.read(`${PKI}/${name}`));
  const endpoint = new URL(cluster.url).host;
  const discovery = [
    endpoint,
    "--token",
    bootstrapToken,
    "--discovery-token-ca-cert-hash",
    pinOf(certificateOf(node, "ca")),
  ];
  const prepare = () =>
    joiner.kubeadm([
      "join",
      "phase",
      "control-plane-prepare",
      "all",
      ...discovery,
      "--control-plane",
      "--apiserver-advertise-address",
      joiner.address,
    ]);
  assert.match((await prepare()).stderr, /ca\.key|apiserver/);
  const place = ["--advertise-address", joiner.address, "--control-plane-endpoint", endpoint];
  await ok(joiner.kubetrust(["init", ...place, "--ca-key", `ca=${uri}`], { env }));
  await ok(prepare());
  assert.deepEqual([signingFlags(joiner), joiner.exists(`${PKI}/ca.key`)], [SIGNERS_OFF, false]);
});

test("kubeadm's upgrade accepts the node in a dry run, and keeps the signers off", async () => {
  await ok(
    node.kubectl(["annotate", "node", node.name, "kubeadm.alpha.kubernetes.io/cri-socket=unix:///run/none.sock"]),
  );
  // kubeadm finds the node's address in the API server's mirror pod, which a kubelet would make.
  const { metadata } = parse(node.read("/etc/kubernetes/manifests/kube-apiserver.yaml"));
  const spec = { nodeName: node.name, containers: [{ name: "main", image: "none" }] };
  const stdin = JSON.stringify({ apiVersion: "v1", kind: "Pod", metadata, spec });
  await ok(node.kubectl(["create", "-f", "-"], { stdin }));
  const upgrade = ["upgrade", "node", "phase", "control-plane", "--dry-run", "--etcd-upgrade=false"];
  assert.deepEqual((await ok(node.kubeadm(upgrade))).match(/--cluster-signing-\S+/g), SIGNERS_OFF);
});
