// needs: control-plane, haproxy, helm
// takes: 100s
// The write requests of one CARotation of the cluster CA, as a real API server's audit log has them.
import assert from "node:assert/strict";
import { assertNoErrors } from "../test/agent/running.ts";
import { installChart } from "../test/harness/chart.ts";
import { until } from "../test/harness/lab.ts";
import { declareRotation, rotatingAgent, startLeanCluster } from "../test/rotation/driven.ts";
import { report } from "./measure.ts";

const POLICY = "/etc/kubernetes/pki/audit.json";
const rules = [{ level: "Metadata", verbs: ["create", "update", "patch", "delete"] }];

const cluster = await startLeanCluster(1, 2);
const [[node], [plane]] = [cluster.nodes, cluster.planes];
node.write(
  POLICY,
  JSON.stringify({ apiVersion: "audit.k8s.io/v1", kind: "Policy", omitStages: ["RequestReceived"], rules }),
);
node.setFlags("kube-apiserver", { "audit-policy-file": POLICY, "audit-log-path": "-" });
const audited = () =>
  plane
    .log("kube-apiserver")
    .split("\n")
    .slice(0, -1)
    .filter((line) => line.startsWith('{"kind":"Event"'))
    .map((line) => JSON.parse(line));
await until(() => audited().length > 0, "the audit log");
await plane.ready();

const controller = await (await installChart(node, ["caRotation.enabled=true"])).start();
const agents = [node, ...cluster.workers].map(rotatingAgent);
const rotation = await declareRotation(node, "counted", { settle: "1s" });
await rotation.reaches("Rotated");
for (const each of [controller, ...agents]) await each.stop();
assertNoErrors(...agents);

for (const { name } of cluster.workers) {
  const writes = audited().filter(({ user }) => user.username === `system:node:${name}`);
  const kinds = new Set(writes.map(({ objectRef }) => objectRef.resource));
  assert.deepEqual([...kinds].sort(), ["carotationreports", "certificatesigningrequests", "nodes"]);
  report({ what: `a CARotation on a real API server: write requests of ${name}`, ours: writes.length, unit: "writes" });
}
await cluster.stop();
