import assert from "node:assert/strict";
import { test } from "node:test";
import { gzipSync } from "node:zlib";
import { makeAuthority } from "../../../../test/harness/pki.ts";
import { formatKubeconfig } from "../../../core/kubeconfig/write.ts";
import { diffRenders } from "./diff.ts";
import { cloudConfig, ignitionConfig } from "./formats.ts";

const [root, kube] = ["root", "kube-ca"].map((name) => makeAuthority(name).certificate);
const content = (text, mode = 0o644, path = "/f") => ({ files: [{ path, mode, text }], units: [] });
const ignition = (...file) => JSON.stringify(ignitionConfig(content(...file)));
const diff = (a, b) => diffRenders({ text: a, source: "A" }, { text: b, source: "B" });
const lines = (a, b) => diff(a, b).map(({ file, field, message }) => [file, field, message].filter(Boolean).join(": "));

test("a certificate that one side lacks is named, across formats", () => {
  const [only, ...others] = diff(cloudConfig(content(root.pem)), ignition(root.pem + kube.pem));
  assert.match(only.message, /^the certificate "CN=kube-ca" .* is only in B$/);
  assert.deepEqual([only.file, only.certificate.sha256, others], ["/f", kube.fingerprint, []]);
});

const cases = [
  ["order", [root.pem + kube.pem], [kube.pem + root.pem], ["/f: the same certificates, in another order"]],
  ["a repeat", [root.pem], [root.pem + root.pem], ["/f: the same certificates, repeated in B"]],
  ["CRLF", [root.pem], [root.pem.replaceAll("\n", "\r\n")], ["/f: the same certificates, but the line endings differ"]],
  [
    "a last newline",
    [root.pem],
    [root.pem.trim()],
    ["/f: the same certificates, but the white space at the end differs"],
  ],
  ["a mode", ["x"], ["x", 0o600], ["/f: mode 0644 in A, 0600 in B"]],
  ["a path", ["x"], ["x", 0o644, "/g"], ["/f: only in A", "/g: only in B"]],
  ["other text", ["a\nsecret\n"], ["a\nother\n"], ["/f: the text differs from line 2"]],
];
for (const [what, a, b, expected] of cases) {
  test(`a difference in ${what} is told apart`, () =>
    assert.deepEqual(lines(ignition(...a), ignition(...b)), expected));
}

test("kubeconfigs are compared by field, and a token is not shown", () => {
  const kubeconfig = (server, authorities, token) =>
    ignition(formatKubeconfig({ clusterName: "c", userName: "u", server, authorities, credential: { token } }));
  const [authority, ...rest] = lines(
    kubeconfig("https://a", root.pem + kube.pem, "hunter2"),
    kubeconfig("https://b", root.pem, "hunter3"),
  );
  assert.match(authority, /^\/f: clusters.c.certificate-authority-data: the certificate "CN=kube-ca".* only in A$/);
  assert.deepEqual(rest, [
    "/f: clusters.c.server: https://a in A, https://b in B",
    "/f: users.u.token: the value differs",
  ]);
});

test("the snap's configs are compared by setting, and a key is not shown", () => {
  assert.deepEqual(
    lines("ca-key: hunter2\nsecure-port: {{ port }}\n", "ca-key: hunter3\nsecure-port: 1\npod-cidr: p\n"),
    [
      "/capi/etc/config.yaml: ca-key: the value differs",
      "/capi/etc/config.yaml: pod-cidr: not set in A, p in B",
      "/capi/etc/config.yaml: secure-port: {{ port }} in A, 1 in B",
    ],
  );
});

test("another tool's encoding of the same bytes is no difference, and a gzip bomb is refused", () => {
  const other = (contents) => JSON.stringify({ storage: { files: [{ path: "/f", contents }] } });
  const zipped = (bytes) =>
    other({ compression: "gzip", source: `data:;base64,${gzipSync(bytes).toString("base64")}` });
  assert.deepEqual(diff(ignition(root.pem), other({ source: `data:,${encodeURIComponent(root.pem)}` })), []);
  assert.deepEqual(diff(ignition(root.pem), zipped(root.pem)), []);
  assert.throws(() => diff(ignition("x"), zipped(Buffer.alloc(17 * 2 ** 20))), /limit of 16 MiB/);
});

test("what is not a render is refused, never called equal", () => {
  for (const text of ["", "a: 1\n", root.pem]) assert.throws(() => diff(text, text), /holds no file of a node/);
});
