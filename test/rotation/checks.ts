import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { parse } from "yaml";
import { type LabNode, ok } from "../harness/lab.ts";
import { assertWhole, CONFS, certificatesIn, confPath, PKI, trustedBy } from "../node/tree.ts";

const MANAGER = "/etc/kubernetes/manifests/kube-controller-manager.yaml";
export const prints = (certificates) => certificates.map(({ fingerprint256 }) => fingerprint256);
export const casIn = (node: LabNode, name = "ca") => prints(certificatesIn(node.read(`${PKI}/${name}.crt`)));
export const pinOf = ({ publicKey }) =>
  `sha256:${createHash("sha256")
    .update(publicKey.export({ type: "spki", format: "der" }))
    .digest("hex")}`;

export async function configMap(node: LabNode, namespace: string, name: string) {
  return JSON.parse(await ok(node.kubectl(["get", "configmap", "-n", namespace, name, "-o", "json"]))).data;
}

export async function clusterInfo(node: LabNode) {
  return parse((await configMap(node, "kube-public", "cluster-info")).kubeconfig).clusters[0].cluster;
}

/** The tree has the files and flags of `stock`, one CA of each kind, and no rotation under way. */
export function assertStock(node: LabNode, stock: LabNode, what = ""): void {
  assertWhole(node, what);
  const paths = (each) =>
    Object.keys(each.snapshot("/etc/kubernetes")).filter((path) => !path.endsWith("ca-cross-signed.crt"));
  assert.deepEqual(paths(node), paths(stock), what);
  const command = (each) => parse(each.read(MANAGER)).spec.containers[0].command;
  assert.deepEqual(command(node), command(stock), what);
  for (const name of ["ca", "etcd/ca", "front-proxy-ca"]) assert.equal(casIn(node, name).length, 1, what);
  for (const name of CONFS.filter((each) => node.exists(confPath(each))))
    assert.deepEqual(prints(trustedBy(node, name)), casIn(node), what);
  assert.ok(!node.exists("/var/lib/kubetrust/rotation.json"), what);
}
