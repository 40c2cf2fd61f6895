import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { InputError } from "../../../core/base/errors.ts";
import { admit } from "./admission.ts";

const LABEL = "kubetrust.dev/merge-bootstrap-config";
const RECORD = "kubetrust.dev/bootstrap-config";
const SWAPPED = { contentFrom: { secret: { name: "demo-merged-config", key: "config.yaml" } } };

const controlPlane = (bootstrapConfig, metadata = {}, more = {}) => ({
  metadata: { name: "demo", labels: { [LABEL]: "true" }, ...metadata },
  spec: { version: "v1.31.4", spec: { bootstrapConfig } },
  ...more,
});
const create = (content) => admit(controlPlane({ content }), undefined);

for (const [content, message] of [
  ["a: [\n", /^bootstrapConfig.content, line \d/],
  ["\r\n\r\nsecure-port: high\r\n", /line 3: secure-port must be a whole number/],
  ["extra-sans:\n- ok\n- https://a\n", /line 3: extra-sans.1 is neither/],
  ["pod-cidr: a\ningress: {enabled: false}\n", /line 2: unknown key ingress; did you mean cluster-config.ingress/],
  ["\npod-cidr: 10.1.0.0\n", /line 2: pod-cidr is not a network/],
  ["\nservice-cidr: fd98::/108,10.1.0.0/33\n", /line 2: service-cidr is not a network/],
  ["\nca-crt: x\n", /line 2: ca-crt comes from the cluster's own Secret/],
  ["\napiserver-crt: x\n", /line 2: apiserver-crt is an incomplete pair/],
  ["\nservice-account-key: c2VjcmV0\n", /line 2: a private key/],
  ["extra-node-config-files:\n  a: |\n    client-key-data: c2VjcmV0\n", /line 3: a private key/],
  ["\ndatastore-type: external\n", /line 2: the datastore is external/],
  ["\ndatastore-type: etcd\n", /line 2: the k8s snap 1.31 has no datastore etcd/],
  [`# ${"x".repeat(65536)}`, /larger than the limit of 64 KiB/],
]) {
  test(`refused: ${message.source}`, () => {
    assert.throws(
      () => create(content),
      (error) => error instanceof InputError && message.test(error.message) && !error.message.includes("c2VjcmV0"),
    );
  });
}

test("a byte order mark, CRLF and Jinja are recorded as they were written", () => {
  const content = "\ufeffextra-node-kubelet-args:\r\n  --provider-id: {{ instance_id }}\r\n";
  assert.deepEqual(JSON.parse(create(content).record), { version: 1, content });
});

test("a label without a config changes nothing, and a mistyped label or a name that can't be used is refused", () => {
  assert.deepEqual(admit(controlPlane(undefined), undefined), {
    bootstrapConfig: undefined,
    record: undefined,
    warnings: [],
  });
  const attempt = (metadata) => () => admit(controlPlane({ content: "{}" }, metadata), undefined);
  assert.throws(attempt({ labels: { [LABEL]: "yes" } }), /must be "true" or "false"/);
  for (const name of ["", "a".repeat(240)]) assert.throws(attempt({ name }), /missing or too long/);
  assert.throws(() => admit(controlPlane(SWAPPED), undefined), /the Secret that kubetrust writes/);
});

test("networks of both families, and one that Jinja gives, are admitted", () => {
  assert.deepEqual(create("pod-cidr: 10.1.0.0/16,fd01::/108\nservice-cidr: {{ cidr }}\n").warnings, []);
});

test("removing a damaged record does not record an empty config", () => {
  const old = controlPlane(SWAPPED, { annotations: { [RECORD]: "{" } }, { status: { replicas: 1 } });
  assert.deepEqual(admit(controlPlane(SWAPPED), old), { bootstrapConfig: SWAPPED, record: undefined, warnings: [] });
});

test("a newer release's record is left alone", () => {
  const old = controlPlane(SWAPPED, { annotations: { [RECORD]: '{"version":2}' } }, { status: { replicas: 1 } });
  assert.equal(admit(old, old).record, '{"version":2}');
  assert.throws(() => admit(controlPlane({ content: "{}" }), old), /version 2, which a newer kubetrust wrote/);
});

test("once the provider has started, no write moves the spec off the merged Secret, and the webhook moves none onto it", () => {
  const configs = fc.constantFrom(
    undefined,
    {},
    SWAPPED,
    { content: "{}" },
    { content: "pod-cidr: 10.9.0.0/16", ...SWAPPED },
    { contentFrom: { secret: { name: "mine", key: "a" } } },
    { contentFrom: { secret: { name: "demo-merged-config", key: "other" } } },
  );
  const metadata = fc.record({
    labels: fc.constantFrom({}, { [LABEL]: "true" }, { [LABEL]: "false" }),
    annotations: fc.constantFrom({}, { [RECORD]: create("{}").record }, { [RECORD]: "damaged" }),
  });
  const status = fc.constantFrom({ observedGeneration: 1 }, { replicas: 1 }, { initialized: true });
  const stored = fc.constantFrom(SWAPPED, { content: "{}" });
  let admitted = 0;
  const property = fc.property(
    stored,
    metadata,
    status,
    configs,
    metadata,
    (before, oldMetadata, status, config, next) => {
      try {
        const { bootstrapConfig } = admit(controlPlane(config, next), controlPlane(before, oldMetadata, { status }));
        assert.deepEqual(bootstrapConfig, before === SWAPPED ? SWAPPED : config);
        admitted++;
      } catch (error) {
        if (!(error instanceof InputError)) throw error;
      }
    },
  );
  fc.assert(property, { seed: 1, numRuns: 1000 });
  assert.ok(admitted > 300);
});
