import assert from "node:assert/strict";
import { test } from "node:test";
import { parse } from "yaml";
import { kubeletCaFileIn, withExtraArgs } from "./config-map.ts";

const config = (version: string, body: string) =>
  `apiVersion: kubeadm.k8s.io/${version}\n${body}kind: ClusterConfiguration # ours\nscheduler: {}\n`;
const edit = (text: string, changes: Record<string, string | undefined>) =>
  withExtraArgs(text, "kube-controller-manager", changes);

for (const [version, extraArgs] of [
  ["v1beta2", { a: "1" }],
  ["v1beta3", { a: "1" }],
  ["v1beta4", [{ name: "a", value: "1" }]],
] as const) {
  for (const body of ["", "controllerManager: {}\n", "controllerManager:\n", "controllerManager:\n  extraArgs:\n"]) {
    test(`${version} with ${JSON.stringify(body)} gains extraArgs in its own form`, () => {
      const before = config(version, body);
      assert.deepEqual(parse(edit(before, { a: "1" })), { ...parse(before), controllerManager: { extraArgs } });
      assert.equal(edit(before, { a: undefined }), before);
    });
  }
}

test("a map keeps its other flags and every other byte", () => {
  const text = (args: string) => config("v1beta3", `controllerManager:\n  extraArgs:\n    v: "2" # loud\n${args}`);
  assert.equal(edit(text("    a: 1h\n    b: x\n"), { a: "15m", b: undefined, c: "z" }), text("    a: 15m\n    c: z\n"));
  assert.equal(edit(text("    a: 1h\n"), { a: "1h" }), text("    a: 1h\n"));
});

test("a flag that a list repeats is left once, and other repeated flags stay", () => {
  const text = (...args: string[]) =>
    config(
      "v1beta4",
      `controllerManager:\n  extraArgs:\n${args.map((arg) => `  - name: ${arg[0]}\n    value: ${arg.slice(1)}\n`).join("")}`,
    );
  assert.equal(edit(text("a1h", "bx", "a2h", "bz"), { a: "15m" }), text("bx", "a15m", "bz"));
  assert.equal(edit(text("a1h", "bx", "a2h"), { a: undefined }), text("bx"));
  assert.deepEqual(parse(edit(text("a1h"), { a: undefined })).controllerManager, {});
});

test("an external etcd gains no local section", () => {
  const before = config("v1beta4", "etcd:\n  external:\n    endpoints: [https://etcd:2379]\n");
  assert.equal(withExtraArgs(before, "etcd", { a: "1" }), before);
});

test("extraArgs of another shape are refused by name", () => {
  const before = config("v1beta4", "controllerManager:\n  extraArgs: --v=2\n");
  assert.throws(() => edit(before, { a: "1" }), /controllerManager.extraArgs is neither a map nor a list/);
});

test("kubelets are verified with the file that the configuration names, or else with its own CA", () => {
  const files = [
    config("v1beta4", ""),
    config("v1beta4", "certificatesDir: /pki/\n"),
    config("v1beta3", "apiServer: { extraArgs: { kubelet-certificate-authority: /map.crt } }\n"),
    config("v1beta4", "apiServer: { extraArgs: [{ name: kubelet-certificate-authority, value: /list.crt }] }\n"),
  ].map(kubeletCaFileIn);
  assert.deepEqual(files, ["/etc/kubernetes/pki/ca.crt", "/pki/ca.crt", "/map.crt", "/list.crt"]);
});
