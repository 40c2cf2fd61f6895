// needs: control-plane, openssl, softhsm
// takes: 30s
import assert from "node:assert/strict";
import { test } from "node:test";
import { logged, startAgent } from "../agent/running.ts";
import { API_ONLY, createNode, ok, startControlPlane, until } from "../harness/lab.ts";
import { createToken } from "../harness/signers.ts";
import { caKeyFlags, importKeys, PKI, writeVariables } from "./world.ts";

test("a running cluster still answers requests after its CA's key has moved to a token", async () => {
  const [node, token] = await Promise.all([createNode(), createToken()]);
  writeVariables(node, token.env);
  const flags = caKeyFlags(await importKeys(node, { ca: token }));
  await startControlPlane(node, { components: [...API_ONLY, "kube-controller-manager"], fill: true });
  const agent = startAgent(node, []);
  await until(() => logged(agent, "started").length > 0, "the agent to start");

  const { restarted } = JSON.parse(
    await ok(node.kubetrust(["repair", "key-file", "ca", "--yes", ...flags, "-o", "json"])),
  );
  assert.deepEqual(restarted, [{ component: "kube-controller-manager", confirmed: true }]);
  assert.ok(!node.exists(`${PKI}/ca.key`));

  // The agent was not given the URI, so it signs this request with the node's record.
  const copy = "/etc/kubetrust/copy.conf";
  node.write(copy, node.read("/etc/kubernetes/admin.conf"));
  await ok(node.kubetrust(["kubeconfig", "renew", copy, "--csr-api", "--validity", "1h", "--yes"]));
  assert.notEqual(node.read(copy), node.read("/etc/kubernetes/admin.conf"));
  await ok(node.kubectl(["--kubeconfig", copy, "get", "namespaces"]));
  await agent.stop();
});
