import { join } from "node:path";
import { clusterYaml, example, FILES, writeFiles } from "../test/bootstrap/fixture.ts";
import { cli, run, scratch } from "../test/harness/lab.ts";
import { medians, report } from "./measure.ts";

const folder = writeFiles(scratch(), {
  ...FILES,
  "user.yaml": example("user.yaml"),
  "canonical.yaml": clusterYaml({ config: "user.yaml" }),
  "named.yaml": clusterYaml({ namedCertificates: ["named.crt"], kubelet: { token: "token" } }),
  "large.yaml": "#".repeat(2 ** 20 + 1),
  "deep.yaml": "[".repeat(2 ** 20),
  "aliases.yaml": `a0: &a0 x\n${Array.from({ length: 40 }, (_, at) => `a${at + 1}: &a${at + 1} [*a${at}, *a${at}]\n`).join("")}`,
});
const render = (file: string, format: string) => [
  process.execPath,
  cli,
  "bootstrap",
  "render",
  "-f",
  join(folder, file),
  "--format",
  format,
];
const refusal = (file: string) => async () => {
  const { status, stderr } = await run(render(file, "k8s-snap"));
  if (status !== 2 || !stderr.includes("the limit of"))
    throw new Error(`${file} was not refused for its limit: ${stderr}`);
};

const time = await medians(
  {
    node: [process.execPath, "-e", ""],
    "k8s-snap": render("canonical.yaml", "k8s-snap"),
    machineconfig: render("named.yaml", "machineconfig"),
    oversized: refusal("large.yaml"),
    "deeply nested": refusal("deep.yaml"),
    "alias-multiplying": refusal("aliases.yaml"),
  },
  { runs: 15 },
);
const baseline = { name: "Node's start-up", value: time.node };
for (const format of ["k8s-snap", "machineconfig"] as const) {
  report({ what: `bootstrap render --format ${format}`, ours: time[format], baseline, maxRatio: 5 });
}
for (const kind of ["oversized", "deeply nested", "alias-multiplying"] as const) {
  report({ what: `refusing ${kind} YAML`, ours: time[kind], baseline });
}
