// needs: helm
// takes: 2s
// What the chart renders from a user's values.
import assert from "node:assert/strict";
import { test } from "node:test";
import { parseAllDocuments } from "yaml";
import { CHART } from "../harness/chart.ts";
import { ok, program, run } from "../harness/lab.ts";

for (const [value, own] of [
  ["podAnnotations=null", {}],
  ["podAnnotations.team=a", { team: "a" }],
] as const) {
  test(`with ${value}, the controller's pod says that it rereads its CA`, async () => {
    const args = ["--show-only", "templates/controller.yaml", "--set", `image.repository=x,controller.${value}`];
    const objects = parseAllDocuments(await ok(run([program("helm"), "template", CHART, ...args])));
    const { spec } = objects.map((each) => each.toJS()).find(({ kind }) => kind === "Deployment");
    assert.deepEqual(spec.template.metadata.annotations, { ...own, "kubetrust.dev/reloads-ca": "true" });
  });
}
