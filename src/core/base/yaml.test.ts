import assert from "node:assert/strict";
import { test } from "node:test";
import fc from "fast-check";
import { parse } from "yaml";
import { InputError } from "./errors.ts";
import { formatYaml, listAt, parseYaml, parseYamlDocuments, stringAt, valueAt } from "./yaml.ts";
import { Literal } from "./yaml-data.ts";
import { editYaml } from "./yaml-edit.ts";

const read = (text, options) => parseYaml(text, "f", options).value;

test("scalars are read as Kubernetes reads them", () => {
  const scalars = { yes: true, Off: false, n: false, "0400": 256, "0x1F": 31, "1_000": 1000, "1.5": 1.5, "~": null };
  for (const [text, value] of Object.entries(scalars)) assert.equal(read(`a: ${text}`).a, value, text);
  for (const text of ["2001-01-01", "22:22", "10.0.0.1", "1.2.3", ".", "e5", "fd00::1"])
    assert.equal(read(`a: ${text}`).a, text);
});

test("a reader that goes by field types gets the text of a number", () => {
  assert.deepEqual(read("on: 1.10", { literals: true }), { on: new Literal(1.1, "1.10") });
});

test("written keys win over merged ones, and an earlier merged map over a later one", () => {
  assert.deepEqual(read("a: &a {x: 1, w: 1}\nb: &b {x: 2, z: 2}\nc: {w: 3, <<: [*a, *b]}").c, { w: 3, x: 1, z: 2 });
});

test("a byte order mark, CRLF and empty documents change nothing", () => {
  assert.deepEqual(read("\ufeff---\r\n---\r\na: |\r\n  one\r\n  two\r\n---\r\n"), { a: "one\ntwo\n" });
});

test("a carriage return alone ends a line", () => {
  assert.deepEqual(read("# comment\ra: 1\rb: 2\r"), { a: 1, b: 2 });
});

test("__proto__ is a key like any other, and inherited names lead nowhere", () => {
  const value = read("__proto__: {polluted: x}");
  assert.equal(stringAt(value, "__proto__", "polluted"), "x");
  assert.equal(value.polluted, undefined);
  assert.equal(valueAt(value, "constructor"), undefined);
  assert.deepEqual(listAt(value, "toString"), []);
});

test("a path's line is its key's, or its nearest parent's", () => {
  const { lineOf } = parseYaml("# c\na:\n  b:\n  - x\n  - k: 1\n", "f");
  assert.deepEqual([["a"], ["a", "b", 1, "k"], ["a", "b", "absent"]].map(lineOf), [2, 5, 3]);
});

const faults = [
  ["nothing but a comment", "# c\n", /f is empty/],
  ["two documents", "a: 1\n---\nb: 2\n", /line 3: a second YAML document/],
  ["a repeated key", "a: 1\nb: 2\na: 3\n", /line 3: the key "a" appears twice/],
  ["a tab for indentation", "a:\n\tb: 1\n", /line 2: not valid YAML/],
  ["an unquoted wildcard", "a: *.example.com\n", /quote a value that starts with \*/],
  ["an unquoted template", "a: {{ x }}\n", /quote a value that starts with \{\{/],
  ["an alias inside its own anchor", "a: &a [*a]\n", /refers to the value that holds it/],
  ["a merge of text", "<<: x\n", /needs a map/],
  ["UTF-16", Buffer.from("a: 1\n", "utf16le").toString(), /not UTF-8/],
];
for (const [situation, text, message] of faults)
  test(`${situation} is refused`, () => assert.throws(() => read(text), message));

test("the limit of nesting is exact, and counts what aliases add", () => {
  const nested = (depth, inner = "") => "[".repeat(depth) + inner + "]".repeat(depth);
  assert.equal(read(nested(100)).flat(200).length, 0);
  assert.throws(() => read(nested(101)), /limit of 100 levels/);
  assert.throws(() => read(`a: &a ${nested(60)}\nb: ${nested(60, "*a")}`), /limit of 100 levels/);
});

const awkward = fc.constantFrom(
  ..."yes No on ~ null 0400 0o17 1e3 1_0 22:22 2001-01-01 = << .inf - # {{x}}".split(" "),
);
const spaces = fc.string({ unit: fc.constantFrom(..." \t\n\r\u0085\u2028\ufeffa:#'\"\\-") });
const text = fc.oneof(fc.string(), fc.string({ unit: "binary" }), awkward, spaces);
const { data } = fc.letrec((tie) => ({
  data: fc.oneof(
    { maxDepth: 3 },
    text,
    fc.integer(),
    fc.boolean(),
    fc.constant(null),
    fc.array(tie("data"), { maxLength: 4 }),
    fc.dictionary(text, tie("data"), { maxKeys: 4, noNullPrototype: true }),
  ),
}));

test("what is written is read back the same, by YAML 1.1 and by 1.2", () => {
  fc.assert(
    fc.property(data, (value) => {
      const written = formatYaml({ value });
      assert.deepEqual(read(written), { value });
      assert.deepEqual(parse(written, { version: "1.2" }), { value });
    }),
    { seed: 4, numRuns: 1500 },
  );
});

test("any text is data or an InputError that quotes no value, and an edit is exact or refused", () => {
  const pieces = [
    ..."[]{},:?-|>#'\"\\%@`\n\t ",
    ": ",
    "- ",
    "\n  ",
    "\r\n",
    "---\n",
    "...\n",
    "&a ",
    "*a ",
    "<<: ",
    "k: ",
    "1",
    "v: hunter2\n",
  ];
  const tags = ["set", "omap", "pairs", "binary", "int", "float", "str", "map", "seq", "merge", "timestamp"].map(
    (tag) => `!!${tag} `,
  );
  const soup = fc.array(fc.constantFrom(...pieces, ...tags, "%YAML 1.2\n", "!x "), { maxLength: 14, size: "max" });
  const outcomes = { read: 0, refused: 0, edited: 0 };
  fc.assert(
    fc.property(soup, (parts) => {
      const input = parts.join("");
      try {
        const before = parseYamlDocuments(input, "f");
        outcomes.read++;
        const edited = editYaml(input, "f", (value) => Object.assign(value, { added: "on" }));
        if (edited === input) return;
        outcomes.edited++;
        const after = parseYamlDocuments(edited, "f");
        assert.equal(after.length, before.length);
        assert.ok(after.some(({ value }) => value?.added === "on"));
      } catch (error) {
        if (!(error instanceof InputError)) throw error;
        assert.doesNotMatch(error.message, /hunter2/);
        outcomes.refused++;
      }
    }),
    { seed: 4, numRuns: 8000 },
  );
  for (const [outcome, times] of Object.entries(outcomes)) assert.ok(times > 100, `${outcome}: ${times}`);
});

test("what was pasted from a web page is named", () => {
  assert.throws(() => read("```yaml\na: 1\n```\n"), /line 1: .*Markdown code fence/);
  assert.throws(() => read("a: 1\nb:\u00a02\nc: 3\n"), /line 2: .*no-break space/);
});
