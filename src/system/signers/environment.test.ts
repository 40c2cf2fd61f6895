import assert from "node:assert/strict";
import { test } from "node:test";
import { parseVariables } from "./environment.ts";

test("a variable is read as people write it for systemd or a shell", () => {
  for (const line of ["A=b#c", "  export A = b#c  ", 'A="b#c"', "A='b#c' # it's new", "A=b#c\t# new"])
    assert.deepEqual(parseVariables(`# Vault\r\n${line}\r\n\r\nB= # none\n`), { A: "b#c", B: "" }, line);
  assert.deepEqual(parseVariables('A="b # c"'), { A: "b # c" });
});

test("a line that is no variable is named by its number, and is not quoted", () => {
  assert.throws(() => parseVariables("A=b\nVAULT_TOKEN: s3cret\n"), /signers.env:2 is not NAME=VALUE$/);
});
