// needs: control-plane, kubernetes-1.15
// takes: 15s
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { test } from "node:test";
import { parse, stringify } from "yaml";
import { createNode, createWorker, ok, startControlPlane } from "../harness/lab.ts";

test("1.15 gets the experimental flag, and signs a worker's request through v1beta1", async (t) => {
  const config = { controllerManager: { extraArgs: { "leader-elect": "false" } } };
  const node = await createNode({ version: "1.15.4", config });
  const plane = await startControlPlane(node, { components: ["etcd", "kube-apiserver", "kube-controller-manager"] });
  t.after(() => plane.stop());
  // What kubeadm 1.15 would have put in the cluster.
  const post = (path: string, object: object) =>
    ok(node.kubectl(["create", "--raw", path, "-f", "-"], { stdin: JSON.stringify(object) }));
  const CONFIG_MAPS = "/api/v1/namespaces/kube-system/configmaps";
  const cluster = { apiVersion: "kubeadm.k8s.io/v1beta2", kind: "ClusterConfiguration", controllerManager: {} };
  const data = { ClusterConfiguration: stringify(cluster), ClusterStatus: "kind: ClusterStatus\n" };
  await post("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", {
    metadata: { name: "kubeadm:node-autoapprove-certificate-rotation" },
    roleRef: { kind: "ClusterRole", name: "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient" },
    subjects: [{ kind: "Group", name: "system:nodes" }],
  });

  const renew = async () =>
    JSON.parse(await ok(node.kubetrust(["renew", "--if-due", "--kubelet-validity", "15m", "-o", "json"])));
  assert.equal((await renew()).kubeadmConfig, "absent");
  await plane.ready();
  assert.deepEqual([plane.restarts, plane.crashes], [["kube-controller-manager"], []]);
  await post(CONFIG_MAPS, { metadata: { name: "kubeadm-config" }, data });
  assert.equal((await renew()).kubeadmConfig, "changed");
  const stored = async () => JSON.parse(await ok(node.kubectl(["get", "--raw", `${CONFIG_MAPS}/kubeadm-config`]))).data;
  const extraArgs = async () => parse((await stored()).ClusterConfiguration).controllerManager.extraArgs;
  assert.deepEqual(await extraArgs(), { "experimental-cluster-signing-duration": "15m" });
  assert.equal((await stored()).ClusterStatus, data.ClusterStatus);

  const worker = await createWorker(node);
  const { stderr } = await worker.kubetrust(["renew", "--kubelet-validity", "15m"]);
  assert.doesNotMatch(stderr, /warning|error/);
  const { validFrom, validTo } = new X509Certificate(worker.read("/var/lib/kubelet/pki/kubelet-client-current.pem"));
  assert.equal(Date.parse(validTo) - Date.parse(validFrom), 15 * 60_000);
  assert.ok(Date.parse(validTo) - Date.now() < 11 * 60_000, "five minutes of it lie in the past");

  const upgraded = node.clone();
  const manifest = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
  upgraded.write(manifest, upgraded.read(manifest).replace(":v1.15.4", ":v1.19.0"));
  await plane.stop("kube-controller-manager");
  await ok(upgraded.kubetrust(["renew", "--if-due", "--kubelet-validity", "15m"]));
  assert.deepEqual(upgraded.read(manifest).match(/--.*signing-duration.*/g), ["--cluster-signing-duration=15m"]);
  assert.deepEqual(await extraArgs(), { "cluster-signing-duration": "15m" });
});
