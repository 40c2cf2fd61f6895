// needs: kubernetes, helm, releases
// takes: 30s
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { test } from "node:test";
import { createNode, scratch } from "../harness/lab.ts";
import { Build, releases, today } from "./builds.ts";
import { lost } from "./facts.ts";
import { commandFacts, findingFacts, outputFacts, packageFacts, schemasFacts, typeErrors } from "./surface.ts";

const stock = await createNode({ kubelet: true });

async function factsOf(build, only = /./) {
  const readers = [
    commandFacts(build, only),
    outputFacts(build, stock, only),
    schemasFacts(build),
    packageFacts(build),
  ];
  return [...findingFacts(build), ...(await Promise.all(readers)).flat()];
}

/** Every release has these. Without them, a help that could not be read would leave nothing to compare. */
const LANDMARKS = [
  "kubetrust renew --validity VALUE",
  "kubetrust renew --add-san may be repeated",
  "kubetrust rotate-ca --until may be trust",
  "kubetrust kubeconfig create admin --server VALUE",
  "kubetrust completion argument may be bash",
];

for (const release of releases) {
  test(`all that ${release.name} offered is still there`, async (t) => {
    const facts = await factsOf(release);
    t.diagnostic(`${new Set(facts).size} facts`);
    assert.deepEqual(lost(LANDMARKS, facts), [], "the release's help was not read in full");
    assert.deepEqual(lost(facts, await factsOf(today)), []);
    assert.deepEqual(await typeErrors(release, today), []);
  });
}

const COMMAND = "dist/kubetrust.cjs";
/** A file, a text in it, what replaces that, and the loss to be reported. */
const BREAKS = [
  [COMMAND, 'name: "completion"', 'name: "completiom"', "kubetrust completion"],
  [COMMAND, "--drop-expired", "--drop-expirex", "kubetrust bundle --drop-expired"],
  [COMMAND, "-y, --yes", "-Y, --yes", "kubetrust rotate-ca -y is --yes"],
  [COMMAND, '"html"', '"htmx"', "kubetrust doctor --output may be html"],
  [COMMAND, "residualTime", "residualTimx", "status -o json .certificates[].residualTime: number"],
  [COMMAND, "pin-mismatch", "pin-mismatcx", "finding pin-mismatch"],
  [COMMAND, "name-mismatch", "name-mismatcx", "doctor --horizon 30d -o json finds the error name-mismatch"],
  [COMMAND, "exitCode === 0 ? 0 : 2", "exitCode === 0 ? 0 : 3", "renew --no-such-flag exits with 2"],
  [COMMAND, "x509_cert_expired", "x509_cert_expirex", "x509_cert_expired is a gauge"],
  ["deploy/chart/values.schema.json", '"keepKey"', '"keepKeys"', "values.agent.config.keepKey"],
  [
    "deploy/chart/templates/webhookcertificates.yaml",
    "takeOver:",
    "takenOver:",
    "v1alpha1 WebhookCertificate.spec.takeOver",
  ],
  ["dist/index.js", "  mergeBootstrapConfig\n}", "}", "export mergeBootstrapConfig: function"],
  ["dist/index.d.ts", "readonly caSecret?", "readonly caSecretName?", '"caSecret"'],
  ["dist/index.d.ts", "stop(): Promise<void>", "stop(): void", "stop()"],
];

test("each check notices a break in a copy of today's build", async () => {
  const broken = new Build("broken", scratch());
  for (const path of ["dist", "deploy", "schemas", "docs", "package.json"])
    fs.cpSync(today.path(path), broken.path(path), { recursive: true });
  for (const [path, from, to] of BREAKS) {
    const text = fs.readFileSync(broken.path(path), "utf8");
    assert.ok(text.includes(from), `${path} holds ${from}`);
    fs.writeFileSync(broken.path(path), text.replaceAll(from, to));
  }
  const only = /^(completion|bundle|rotate-ca|doctor|status -o json)$|--horizon|--no-such-flag|^agent --once/;
  const losses = lost(await factsOf(today, only), await factsOf(broken, only));
  const errors = (await typeErrors(today, broken)).join("\n");
  const unnoticed = BREAKS.map((each) => each[3]).filter((loss) => !losses.includes(loss) && !errors.includes(loss));
  assert.deepEqual(unnoticed, [], errors);
});
