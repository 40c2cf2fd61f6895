// needs: control-plane
// takes: 10s
import assert from "node:assert/strict";
import { test } from "node:test";
import { withApi } from "../../src/features/rotation/cluster/api.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { CONFIG_MAPS } from "../../src/system/kube/resources.ts";
import { discoverNode } from "../../src/system/layouts/discover.ts";
import { API_ONLY, createNode, ok, startControlPlane } from "../harness/lab.ts";

test("a rotating node tries again when a right that it needs arrives late", async (t) => {
  const node = await createNode({ kubelet: true });
  const plane = await startControlPlane(node, { components: API_ONLY });
  t.after(() => plane.stop());
  const refusals = [];
  const list = (client) =>
    client.list(CONFIG_MAPS, { namespace: "kube-system" }).catch(async (error) => {
      if (refusals.push(error.status) === 1) {
        await ok(
          node.kubectl(["create", "clusterrolebinding", "late", "--clusterrole=cluster-admin", "--group=system:nodes"]),
        );
      }
      throw error;
    });
  await withApi(discoverNode(new NodeFiles(node.root)), list, "kubelet");
  assert.equal(refusals[0], 403);
});
