// needs: kubernetes
// takes: 10s
import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { test } from "node:test";
import { createNode, ok } from "../harness/lab.ts";
import { certificateOf, DAY, json, withFault } from "../node/tree.ts";

test("a CA that is reissued during its rotation is the one that is reported, though the state is lost", async () => {
  const node = await createNode();
  const ahead = withFault({ LAB_CLOCK: `${2 * DAY}` });
  await ok(node.kubetrust(["rotate-ca", "ca", "--yes", "--until", "switch"], ahead));
  await ok(node.kubetrust(["repair", "ca-start", "ca"]));
  const reissued = certificateOf(node, "ca").fingerprint256;
  rmSync(node.path("/var/lib/kubetrust/rotation.json"));

  const [, old] = /--retire (\w+)/.exec((await node.kubetrust(["rotate-ca", "--resume", "--yes"])).stderr);
  const { authorities } = await json(node, "rotate-ca", "--retire", old, "--yes");
  assert.equal(certificateOf(node, "ca").fingerprint256, reissued);
  assert.equal(authorities[0].new.fingerprint, reissued.replaceAll(":", "").toLowerCase());
});
