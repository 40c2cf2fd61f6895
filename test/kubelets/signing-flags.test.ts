// needs: kubernetes
// takes: 5s
// Which of the controller-manager's signers the agent takes over, when one of them has a CA of its own.
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { test } from "node:test";
import { NodeFiles } from "../../src/system/host/files.ts";
import { discoverNode } from "../../src/system/layouts/discover.ts";
import { agentSigners, mendingRestart } from "../../src/system/node/request-signing.ts";
import { createNode } from "../harness/lab.ts";
import { CLIENT, KUBELET } from "./signing-requests.ts";

const PKI = "/etc/kubernetes/pki";
const pair = (prefix, stem) => ({
  [`cluster-signing-${prefix}cert-file`]: stem && `${PKI}/${stem}.crt`,
  [`cluster-signing-${prefix}key-file`]: stem && `${PKI}/${stem}.key`,
});

test("a signer with another CA is left alone, even while that CA's files are missing", async () => {
  const node = await createNode();
  for (const end of ["crt", "key"]) node.write(`${PKI}/serving-ca.${end}`, node.read(`${PKI}/etcd/ca.${end}`));
  node.setFlags("kube-controller-manager", {
    ...pair("", ""),
    ...pair("kubelet-client-", "ca"),
    ...pair("kubelet-serving-", "serving-ca"),
  });
  for (const file of ["ca.key", "serving-ca.key", "serving-ca.crt"]) {
    rmSync(node.path(`${PKI}/${file}`));
    const graph = discoverNode(new NodeFiles(node.root), { caKeys: { ca: "vault://transit/ca" } });
    assert.deepEqual(agentSigners(graph).sort(), [CLIENT, KUBELET], file);
    assert.deepEqual(mendingRestart(graph).flags, pair("kubelet-client-", ""), file);
  }
});
