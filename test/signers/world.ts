// A node whose CA keys have left its disk, and what the suites ask of one.
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { type LabNode, ok, type Result, run } from "../harness/lab.ts";

export const PKI = "/etc/kubernetes/pki";
export const ENVIRONMENT_FILE = "/etc/kubetrust/signers.env";
export const CA_FILES = { ca: "ca", "etcd-ca": "etcd/ca", "front-proxy-ca": "front-proxy-ca" };

export const caKeyFlags = (uris) => Object.entries(uris).flatMap((entry) => ["--ca-key", entry.join("=")]);

export function writeVariables(node: LabNode, variables) {
  node.write(
    ENVIRONMENT_FILE,
    Object.entries(variables)
      .map((entry) => `${entry.join("=")}\n`)
      .join(""),
  );
}

/** Imports each named CA's key into its store, and returns the URIs. The files stay. */
export async function importKeys(node: LabNode, stores) {
  const uris = {};
  for (const [name, store] of Object.entries(stores))
    uris[name] = await store.importKey(name, node.path(`${PKI}/${CA_FILES[name]}.key`));
  return uris;
}

/** A copy of the node as kubeadm leaves one with external CAs. */
export function withoutKeys(sample: LabNode): LabNode {
  const node = sample.clone();
  for (const file of Object.values(CA_FILES)) rmSync(node.path(`${PKI}/${file}.key`));
  node.setFlags("kube-controller-manager", { "cluster-signing-cert-file": "", "cluster-signing-key-file": "" });
  return node;
}

export function verifyWithOpenssl(node: LabNode, leaf: string, ca: string) {
  return ok(run(["openssl", "verify", "-CAfile", node.path(`${PKI}/${ca}.crt`), node.path(`${PKI}/${leaf}.crt`)]));
}

/** The command fails with this message and a fix, and changes no file but the notes of refused PINs. */
export async function assertRefused(node: LabNode, act: () => Promise<Result>, message: RegExp): Promise<Result> {
  const files = () => Object.entries(node.snapshot()).filter(([path]) => !path.includes("/refused-pins/"));
  const before = files();
  const result = await act();
  assert.equal(result.status, 1, result.stderr);
  assert.match(result.stderr, /^error: cannot use the key .*\n +fix: \S.*\n$/m);
  assert.match(result.stderr, message);
  assert.deepEqual(files(), before);
  return result;
}
