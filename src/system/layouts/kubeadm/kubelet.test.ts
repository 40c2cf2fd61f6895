import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { after, test } from "node:test";
import { NodeFiles } from "../../host/files.ts";
import { GraphReader } from "../reader.ts";
import { readKubeletSettings, servingSwitch } from "./kubelet.ts";

const CONFIG = "/var/lib/kubelet/config.yaml";
const FLAGS = "/etc/default/kubelet";
const KIND = "kind: KubeletConfiguration\n";
const folder = mkdtempSync(join(tmpdir(), "kubelet-"));
after(() => rmSync(folder, { recursive: true }));

function nodeWith(contents) {
  const root = mkdtempSync(join(folder, "node-"));
  const usual = { [CONFIG]: KIND, [FLAGS]: 'KUBELET_EXTRA_ARGS="--config-dir=/d"\n' };
  for (const [path, text] of Object.entries<string>({ ...usual, ...contents })) {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    writeFileSync(join(root, path), text);
  }
  return new NodeFiles(root);
}

function turned(contents, isOn) {
  const edits = servingSwitch(nodeWith(contents)).edits(isOn);
  return { ...contents, ...Object.fromEntries(edits.map(({ path, content }) => [path, content])) };
}

const isOn = (contents) => readKubeletSettings(new GraphReader(nodeWith(contents))).rotatesServing;

for (const [form, text] of [
  ["comments", "# ours\nkind: KubeletConfiguration # why\nevictionHard:\n  memory.available: '5%'\n# last\n"],
  ["CRLF", "kind: KubeletConfiguration\r\nport: 10250\r\n"],
  ["no final newline", "kind: KubeletConfiguration"],
  ["JSON", '{\n  "kind": "KubeletConfiguration",\n  "port": 10250\n}\n'],
]) {
  test(`a configuration with ${form} is the same after serverTLSBootstrap was on`, () => {
    const on = turned({ [CONFIG]: text }, true);
    assert.equal(isOn(on), true);
    if (form === "JSON") assert.equal(JSON.parse(on[CONFIG]).serverTLSBootstrap, true);
    assert.deepEqual(turned(on, false), { [CONFIG]: text });
  });
}

test("a configuration with a byte order mark can be changed", () => {
  assert.equal(isOn(turned({ [CONFIG]: `\uFEFF${KIND}` }, true)), true);
});

test("the last drop-in decides, and only those that set the field are changed", () => {
  const before = {
    "/d/10.conf": `${KIND}serverTLSBootstrap: true\n`,
    "/d/20/a.conf": `${KIND}serverTLSBootstrap: false\n`,
    "/d/30.conf": KIND,
    "/d/40.conf.bak": "{",
  };
  const on = turned(before, true);
  assert.deepEqual([before, on, turned(on, false)].map(isOn), [false, true, false]);
  assert.equal(on["/d/30.conf"], KIND);
});

for (const [contents, message] of [
  [{ "/d/1.conf": `${KIND}tlsCertFile: /a.crt\n` }, /1\.conf sets tlsCertFile/],
  [{ "/d/1.conf": "{" }, /1\.conf/],
  [{ [CONFIG]: `${KIND}featureGates: { RotateKubeletServerCertificate: false }\n` }, /turns off Rotate/],
  [{ [FLAGS]: "KUBELET_EXTRA_ARGS=--rotate-server-certificates=false\n" }, /flag --rotate-server-certificates/],
]) {
  test(`serverTLSBootstrap is refused with ${message}`, () => assert.throws(() => turned(contents, true), message));
}
