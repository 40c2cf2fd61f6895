import assert from "node:assert/strict";
import { test } from "node:test";
import { parse } from "yaml";
import { corporate, example, ignitionFiles, issuing, keyPem, named, pem } from "../../../test/bootstrap/fixture.ts";
import { readDocument } from "./plan/document.ts";
import { render } from "./plan/render.ts";
import { resolveInputs } from "./read-inputs.ts";

const data = { "tls.crt": btoa(pem(named, issuing)), "tls.key": btoa(keyPem(named)), "ca.crt": btoa(pem(corporate)) };
const access = { client: { get: async (_, { name }) => (name === "demo-api-certificate" ? { data } : undefined) } };
const document = readDocument({ text: example("hypershift.yaml"), source: "hypershift.yaml" });
const target = { format: "nodepool" };

test("the HyperShift example needs one Secret, of which only the CA reaches the workers", async () => {
  const { inputs, warnings } = await resolveInputs(document, target, { access });
  const files = Object.values(ignitionFiles(parse(render(inputs, target, new Date()).machineConfig).spec.config));
  assert.deepEqual([warnings, files.filter((text) => text.includes("-----BEGIN"))], [[], [pem(corporate)]]);
});

test("without a folder, a source that is a file is refused, and no default path is tried", async () => {
  await assert.rejects(resolveInputs({ ...document, cas: { server: ["ca.crt"] } }, target, { access }), /not a file/);
  await assert.rejects(resolveInputs(document, { format: "ignition" }, { access }), /needs the root CA/);
});
