import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { documentSchema, parseEndpoint, readDocument } from "./document.ts";

const file = (path) => readFileSync(new URL(`../../../../${path}`, import.meta.url), "utf8");
const HEAD = "apiVersion: kubetrust.dev/v1alpha1\nkind: ClusterBootstrap\n";
const read = (body) => readDocument({ text: HEAD + body, source: "cluster.yaml" });

test("the published schema is current", () => {
  const published = JSON.parse(file("schemas/cluster-bootstrap.schema.json"));
  assert.deepEqual(published, documentSchema(), "run: node --import tsx scripts/schemas.ts");
});

test("an endpoint is read as people write it", () => {
  const endpoints = {
    "API.example.com": ["api.example.com", 6443],
    "api.example.com:443": ["api.example.com", 443],
    "https://api.example.com/": ["api.example.com", 443],
    "https://10.0.0.1:8443": ["10.0.0.1", 8443],
    "fd00:0::1": ["fd00::1", 6443],
    "[fd00::1]:7443": ["fd00::1", 7443],
  };
  for (const [text, [host, port]] of Object.entries(endpoints)) assert.deepEqual(parseEndpoint(text), { host, port });
  for (const text of [
    "http://a",
    "a/path",
    "u:p@a",
    "a:70000",
    "a:0",
    "*.example.com",
    "10.0.0.256",
    "10.0.1",
    "010.0.0.1:6443",
    "",
  ]) {
    assert.throws(() => parseEndpoint(text), { code: "bad-input" }, text);
  }
});

test("a config inside the document keeps its types, its Jinja and its lines", () => {
  const { config, sans } = read(
    "sans:\nconfig:\n  extra-node-kubelet-args:\n    --a: 0400\n    --b: {{ id }}\n    --c:\n  typo: 1\n",
  );
  assert.equal(sans, undefined);
  assert.deepEqual(config.config["extra-node-kubelet-args"], { "--a": "0400", "--b": "{{ id }}", "--c": null });
  assert.match(config.warnings[0], /^cluster.yaml, line 9: unknown key typo/);
});

test("a name that YAML takes for a number or a boolean is refused, not changed", () => {
  assert.throws(() => read("name: 010\n"), { message: /line 3: name must be text/, fix: "put it in quotes" });
});

const faults = [
  ["endpont: a\n", /line 3: endpont is not a known key/, /did you mean endpoint\?/],
  ["cas:\n  root:\n    certifcate: a\n", /line 5: cas.root.certifcate is not a known key/, /certificate\?/],
  ["namedCertificates:\n- certificate: a\n  name: [b]\n", /line 5: namedCertificates.0.name is not/, /names\?/],
  ["cas:\n  root: [a]\n", /line 4: cas.root must be text or a map/],
  ["networks:\n  pods:\n  - 10.1.0.0/33\n", /line 5: networks.pods.0 must be a network/],
  ["sans: a\n", /line 3: sans must be a list/],
  ["name: Demo\n", /line 3: name must be a name of/],
  ["kubelet:\n  kubeconfigPath: /etc/../a b\n", /line 4: kubelet.kubeconfigPath must be an absolute path/],
  ["kubelet: {token: a, certificate: b}\n", /a token or a certificate, not both/],
  ["config:\n  secure-port: high\n", /line 4: secure-port must be a whole number/],
  [
    "cas:\n  root: |\n    -----BEGIN PRIVATE KEY-----\n    hunter2\n",
    /line 4: cas.root must be a file, secret:[^\n]*$/,
  ],
];
for (const [body, message, fix] of faults) {
  test(`${JSON.stringify(body)} is refused with its line`, () =>
    assert.throws(() => read(body), { code: "bad-input", message, ...(fix && { fix }) }));
}

test("another kind of document is told apart", () => {
  assert.throws(
    () => readDocument({ text: file("examples/bootstrap/user.yaml"), source: "f" }),
    /not a ClusterBootstrap/,
  );
});
