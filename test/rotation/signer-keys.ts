// What the suites of rotations with signers ask about a node's keys.
import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { parse } from "yaml";
import type { LabNode } from "../harness/lab.ts";
import { certificateOf, PKI } from "../node/tree.ts";
import { pinOf } from "./checks.ts";

const MANAGER = "/etc/kubernetes/manifests/kube-controller-manager.yaml";

export const keyFlags = (uris: Record<string, string>) =>
  Object.entries(uris).flatMap((entry) => ["--new-ca-key", entry.join("=")]);

export const signingFlags = (node: LabNode) =>
  parse(node.read(MANAGER)).spec.containers[0].command.filter((word) => word.startsWith("--cluster-signing-"));

export const SIGNERS_OFF = ["--cluster-signing-cert-file=", "--cluster-signing-key-file="];

/** The node's files that hold the private key of this certificate, as PEM or quoted in JSON. */
export function copiesOf(node: LabNode, certificate): string[] {
  const holds = (text: string) =>
    (text.replaceAll("\\n", "\n").match(/-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*-----END [A-Z ]*-----/g) ?? []).some(
      (pem) => certificate.checkPrivateKey(createPrivateKey(pem)),
    );
  return Object.entries(node.snapshot()).flatMap(([path, text]) => (holds(text) ? [path] : []));
}

/** The CA at `pki/FILE.crt` has its key at `uri`, and in none of the node's files. */
export function assertInSigner(node: LabNode, file: string, uri: string): void {
  const ca = certificateOf(node, file);
  assert.ok(!node.exists(`${PKI}/${file}.key`), file);
  assert.deepEqual(copiesOf(node, ca), []);
  assert.equal(JSON.parse(node.read("/var/lib/kubetrust/ca-keys.json")).keys[pinOf(ca).slice(7)], uri);
}
