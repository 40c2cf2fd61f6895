import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import fc from "fast-check";
import { parse, stringify } from "yaml";
import { makeAuthority } from "../../../../../test/harness/pki.ts";
import { formatPrivateKey } from "../../../../core/x509/key.ts";
import { mergeBootstrapConfig } from "../../../../index.ts";
import { CONFIG } from "./fields.ts";

const example = (name) => readFileSync(new URL(`../../../../../examples/bootstrap/${name}`, import.meta.url), "utf8");
const yaml = (value) => (typeof value === "string" ? value : stringify(value, { version: "1.1" }));
const read = (text) => parse(text, { version: "1.1" });
const merge = (generated, user) =>
  mergeBootstrapConfig({ generated: yaml(generated), user: yaml(user), names: { user: "user.yaml" } });
const merged = (generated, user) => read(merge(generated, user).yaml);
const pair = (name, { certificate, key } = makeAuthority(name)) => ({
  [`${name}-crt`]: certificate.pem,
  [`${name}-key`]: formatPrivateKey(key),
});

const cas = { ...pair("ca"), ...pair("client-ca") };
const generated = example("generated.yaml") + yaml(cas);

test("a user who turns off ingress keeps every generated key", () => {
  const expected = read(generated);
  const features = expected["cluster-config"];
  features.dns["upstream-nameservers"] = ["8.8.8.8"];
  features["local-storage"]["reclaim-policy"] = "Retain";
  features["load-balancer"]["l2-mode"] = true;
  features.ingress.enabled = false;
  const result = merge(generated, example("user.yaml"));
  assert.deepEqual(read(result.yaml), expected);
  assert.deepEqual(result.warnings, []);
  assert.equal(merge(generated, example("control-plane.yaml")).yaml, result.yaml);
});

test("false, 0, empty text and an empty list win, while a key without a value is not set", () => {
  const base = {
    "disable-rbac": true,
    "secure-port": 6443,
    "pod-cidr": "a",
    "control-plane-taints": ["t"],
    "service-cidr": "s",
  };
  const user = { "disable-rbac": false, "secure-port": 0, "pod-cidr": "", "control-plane-taints": [] };
  assert.deepEqual(merged(base, { ...user, "service-cidr": null }), { ...user, "service-cidr": "s" });
});

test("extra-sans is a union of names however they are spelled, and other lists are replaced", () => {
  const base = { "extra-sans": ["fd00::1", "api.example.com"], "datastore-servers": ["a", "b"] };
  assert.deepEqual(
    merged(base, { "extra-sans": ["API.example.com", "fd00:0::1", "new"], "datastore-servers": ["c"] }),
    {
      "extra-sans": ["fd00::1", "api.example.com", "new"],
      "datastore-servers": ["c"],
    },
  );
  assert.deepEqual(merged(base, { "extra-sans": [] }), base);
});

test("a user's config that sets nothing is merged, with a warning", () => {
  assert.deepEqual(merged(generated, ""), read(generated));
  assert.deepEqual(merge(generated, "").warnings, ["user.yaml sets nothing"]);
});

test("null in an argument map survives, from either side", () => {
  const result = merged(
    { "extra-node-kubelet-args": { "--a": "1", "--b": null } },
    "extra-node-kubelet-args:\n  --a:\n",
  );
  assert.deepEqual(result, { "extra-node-kubelet-args": { "--a": null, "--b": null } });
});

test("a value has its field's type, as it has for the snap", () => {
  const user = "disable-rbac: yes\nsecure-port: 0x10\nextra-node-kubelet-args: {--a: on, --b: 0400, --c: 1.10}\n";
  assert.deepEqual(merged({ "pod-cidr": "p" }, user), {
    "disable-rbac": true,
    "secure-port": 16,
    "pod-cidr": "p",
    "extra-node-kubelet-args": { "--a": "on", "--b": "0400", "--c": "1.10" },
  });
});

test("Jinja comes out byte for byte, also where it is not valid YAML", () => {
  const tags = [
    "{{ ds.meta_data['local-ipv4'] }}",
    '{{ v1["a: b"] | default("x # y") }}',
    `{{ a ~ "'" }}`,
    "{% if a %}",
    "{{ port }}",
  ];
  const user = `extra-sans:\n- ${tags[0]}\nextra-node-kubelet-args:\n  --a: ${tags[1]}\n  --b: x${tags[2]}\n  --c: "${tags[3]}1{% endif %}"\nsecure-port: ${tags[4]}\n`;
  const result = merge(generated, user).yaml;
  for (const tag of [...tags, "openstack:///{{ instance_id }}"]) assert.ok(result.includes(tag), tag);
  assert.match(result, /^secure-port: \{\{ port \}\}$/m);
  assert.equal(merge(result, user).yaml, result);
});

test("a certificate and its key are one unit", () => {
  const other = pair("ca");
  assert.equal(merged(generated, other)["ca-key"], other["ca-key"]);
  assert.equal(merged(generated, { "ca-crt": other["ca-crt"], "ca-key": "" })["ca-key"], "");
  assert.equal(merged(generated, { "ca-crt": cas["ca-crt"] })["ca-key"], cas["ca-key"]);
  assert.throws(
    () => merge(generated, { "ca-crt": other["ca-crt"] }),
    /line 1: ca-crt does not match the generated ca-key/,
  );
  assert.throws(() => merge(generated, { "ca-key": other["ca-key"] }), /ca-key does not match the generated ca-crt/);
  assert.throws(() => merge(generated, { ...other, "ca-key": cas["ca-key"] }), /ca-crt does not match ca-key/);
  assert.throws(
    () => merge(generated, { "apiserver-crt": other["ca-crt"] }),
    /an incomplete pair: there is no apiserver-key/,
  );
});

test("an unknown key is kept, with the nearest known one", () => {
  const result = merge(generated, "cluster-config:\n  ingres: {enabled: false}\nextra_sans: [a]\ndns: {}\n");
  assert.deepEqual(read(result.yaml)["cluster-config"].ingres, { enabled: false });
  assert.deepEqual(result.warnings, [
    "user.yaml, line 2: unknown key cluster-config.ingres is kept; did you mean ingress?",
    "user.yaml, line 3: unknown key extra_sans is kept; did you mean extra-sans?",
    "user.yaml, line 4: unknown key dns is kept; did you mean cluster-config.dns?",
  ]);
});

const manifest = (bootstrapConfig) =>
  yaml({ apiVersion: "v1", kind: "CK8sControlPlane", spec: { spec: { bootstrapConfig } } });
const fromSecret = manifest({ contentFrom: { secret: { name: "own", key: "k" } } });

const faults = [
  [
    "a quoted boolean",
    'cluster-config:\n  dns:\n    enabled: "false"\n',
    /user.yaml, line 3: cluster-config.dns.enabled must be true or false, not text/,
  ],
  ["a boolean for a feature", "cluster-config:\n  ingress: false\n", /line 2: cluster-config.ingress must be a map/],
  ["one name for a list", "\nextra-sans: a\n", /line 2: extra-sans must be a list/],
  ["a SAN with a port", "extra-sans:\n- a\n- b:6443\n", /line 3: extra-sans.1 is neither/],
  ["a list for a config", "- a\n", /the config must be a map/],
  [
    "a wrong type inside a manifest",
    example("control-plane.yaml").replace("l2-mode: true", "l2-mode: 7"),
    /user.yaml, line 25: .*l2-mode/,
  ],
  ["a manifest of another kind", "apiVersion: v1\nkind: Pod\n", /holds no CK8sControlPlane/],
  ["a config as a map in a manifest", manifest({ "pod-cidr": "a" }), /as text in content/],
  ["a manifest without the Secret it names", fromSecret, /from the Secret own/],
];
for (const [situation, user, message] of faults) {
  test(`${situation} is refused`, () => assert.throws(() => merge(generated, user), { code: "bad-input", message }));
}

test("a manifest's config may be in a Secret beside it", () => {
  const secret = yaml({
    apiVersion: "v1",
    kind: "Secret",
    metadata: { name: "own" },
    data: { k: btoa("secure-port: 1") },
  });
  assert.equal(merged(generated, `${secret}---\n${fromSecret}`)["secure-port"], 1);
});

test("origins name the side and the line, and show no secret", () => {
  const secrets = {
    "extra-node-kubelet-args": { "--token": "hunter2" },
    ca_key: "hunter2",
    "datastore-servers": ["https://u:hunter2@db"],
  };
  const { origins } = merge(generated, example("user.yaml") + yaml({ ...secrets, ...pair("ca") }));
  assert.deepEqual(
    origins.find(({ path }) => path.includes("ingress")),
    {
      path: ["cluster-config", "ingress", "enabled"],
      value: "false",
      from: "user",
      location: "user.yaml, line 10",
      replaces: "true",
    },
  );
  assert.equal(origins.find(({ path }) => path[0] === "extra-sans").from, "generated");
  assert.doesNotMatch(JSON.stringify(origins), /hunter2|PRIVATE|MHc/);
});

const word = fc.oneof(fc.string(), fc.constantFrom("yes", "0400", "1.10", "null", "a\nb\n", "x-{{ id }}"));
const flag = fc.constantFrom("--a", "--b", "on", "7", "__proto__");
function arbitrary(field) {
  if (typeof field === "object") {
    const fields = Object.entries(field).filter(([key]) => !/-(crt|key)$/.test(key));
    return fc.record(Object.fromEntries(fields.map(([key, each]) => [key, arbitrary(each)])), {
      requiredKeys: [],
      noNullPrototype: true,
    });
  }
  const map = (value) => fc.dictionary(flag, value, { maxKeys: 2, noNullPrototype: true });
  const names = fc.uniqueArray(fc.constantFrom("a", "b.example.com", "10.0.0.1", "fd00::1"));
  const scalars = { text: word, boolean: fc.boolean(), integer: fc.nat() };
  return {
    ...scalars,
    names,
    list: fc.array(word, { maxLength: 2 }),
    map: map(word),
    arguments: map(fc.option(word)),
    free: map(fc.oneof(word, fc.nat())),
  }[field];
}
const leaves = (value, path = []) =>
  value?.constructor === Object
    ? Object.entries(value).flatMap(([key, item]) => leaves(item, [...path, key]))
    : [[JSON.stringify(path), value]];

test("a merge loses no key, invents none, and is idempotent", () => {
  fc.assert(
    fc.property(arbitrary(CONFIG), arbitrary(CONFIG), (some, user) => {
      const base = { ...some, "pod-cidr": "p" };
      const result = merge(base, user).yaml;
      const expected = new Map([...leaves(base), ...leaves(user)]);
      if (expected.has('["extra-sans"]'))
        expected.set('["extra-sans"]', [...new Set([base, user].flatMap((each) => each["extra-sans"] ?? []))]);
      assert.deepEqual(new Map(leaves(read(result))), expected);
      assert.equal(merge(result, user).yaml, result);
      assert.equal(merge(base, result).yaml, result);
      assert.equal(merge(yaml(base).replaceAll("\n", "\r\n"), JSON.stringify(user)).yaml, result);
    }),
    { seed: 4, numRuns: 120 },
  );
});

test("a no-break space that turns a map into text is named", () => {
  const user = "cluster-config:\n  ingress:\n    enabled:\u00a0false\n";
  assert.throws(() => mergeBootstrapConfig({ generated: "pod-cidr: a", user }), /line 2: .*no-break space/);
});
