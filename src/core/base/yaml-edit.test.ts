import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { stringify } from "yaml";
import { parseYaml } from "./yaml.ts";
import { editYaml } from "./yaml-edit.ts";

const cases = [
  ["a value changes beside its comment", "a: 1 # one\nb: 2\n", (v) => (v.a = "x"), "a: x # one\nb: 2\n"],
  ["a string that YAML 1.1 reads as a boolean", "a: 1\n", (v) => (v.a = "on"), 'a: "on"\n'],
  ["an empty value is filled", "a:\nb: 2\n", (v) => (v.a = "x"), "a: x\nb: 2\n"],
  ["a control of text direction is escaped", 'a: "x"\n', (v) => (v.a = "\u202e"), 'a: "\\u202e"\n'],
  [
    "a map is added, with CRLF",
    "m:\r\n  k: 1 # c\r\nz: 2\r\n",
    (v) => (v.m.o = { p: "q" }),
    "m:\r\n  k: 1 # c\r\n  o:\r\n    p: q\r\nz: 2\r\n",
  ],
  [
    "the first key of a list item goes",
    "l:\n- a: 1\n  # kept\n  b: 2\n",
    (v) => delete v.l[0].a,
    "l:\n- # kept\n  b: 2\n",
  ],
  ["a key is added, with CR alone", "m:\r  k: 1\rz: 2\r", (v) => (v.m.o = "p"), "m:\r  k: 1\r  o: p\rz: 2\r"],
  ["the last key of a map goes", "m:\n  a: 1\nz: 2\n", (v) => delete v.m.a, "m: {}\nz: 2\n"],
  ["a list item goes", "l:\n- a\n- b\n- c # c\n", (v) => v.l.splice(1, 1), "l:\n- a\n- c # c\n"],
  ["a list grows", "l:\n  - a\nz: 1\n", (v) => v.l.push("--b=c"), "l:\n  - a\n  - --b=c\nz: 1\n"],
  [
    "JSON stays JSON",
    '{\n  "a": "1",\n  "b": 2\n}\n',
    (v) => Object.assign(v, { c: "d" }) && delete v.a,
    '{\n  "b": 2,\n  "c": "d"\n}\n',
  ],
  ["a block scalar is replaced", "a: |\n  x\n  y\nb: 1\n", (v) => (v.a = "z"), "a: z\nb: 1\n"],
  ["only the second document changes", "a: 1\n---\n# c\na: 1\n", (v, i) => (v.a += i), "a: 1\n---\n# c\na: 2\n"],
];
for (const [situation, text, change, expected] of cases) {
  test(situation, () => assert.equal(editYaml(text, "f", change), expected));
}

test("a value that an alias shares is not changed in silence", () => {
  assert.throws(() => editYaml("a: &x {b: 1}\nc: *x\n", "f", (v) => (v.a.b = 2)), /anchors|something else/);
  assert.throws(() => editYaml("a: &x 1\nc: *x\n", "f", (v) => delete v.a), /something else/);
});

test("any data can be edited into any other, in block style and in JSON", () => {
  const key = fc.constantFrom("a", "b", "c", "d-e", "f/g");
  const { map } = fc.letrec((tie) => ({
    value: fc.oneof(
      { maxDepth: 3 },
      fc.string(),
      fc.constantFrom(null, true, 7, "yes", "0400", "a\nb\n"),
      tie("map"),
      fc.array(tie("value"), { maxLength: 3 }),
    ),
    map: fc.dictionary(key, tie("value"), { noNullPrototype: true }),
  }));
  fc.assert(
    fc.property(map, map, fc.boolean(), (before, after, json) => {
      const text = json ? JSON.stringify(before, null, 2) : stringify(before, { version: "1.1", indentSeq: false });
      const edited = editYaml(text, "f", (value) => {
        for (const name of Object.keys(value)) delete value[name];
        Object.assign(value, after);
      });
      assert.deepEqual(json ? JSON.parse(edited) : parseYaml(edited, "f").value, after);
    }),
    { seed: 1, numRuns: 400 },
  );
});
