import assert from "node:assert/strict";
import { test } from "node:test";
import { Admission, MAX_CONNECTIONS } from "./limits.ts";

function connection(address) {
  const made = { address, isClosed: false, destroy: () => (made.isClosed = true) };
  return made;
}

test("one address gets 20 connections a second, and does not use up another's", () => {
  const admission = new Admission();
  const admitted = Array.from({ length: 1000 }, () => admission.admit(connection("a"), 0));
  assert.equal(admitted.filter(Boolean).length, 20);
  assert.ok(admission.admit(connection("b"), 0));
  assert.ok(admission.admit(connection("a"), 1000));
});

test("many strangers do not keep out an address from which a kubelet has signed", () => {
  const admission = new Admission();
  admission.vouch(connection("worker"));
  const admitted = Array.from({ length: 1000 }, (_, n) => admission.admit(connection(`stranger${n}`), 0));
  assert.equal(admitted.filter(Boolean).length, 100);
  assert.ok(admission.admit(connection("worker"), 0));
});

test("when the port is full, the address with the most silent connections loses its oldest", () => {
  const admission = new Admission();
  const all = [connection("worker"), ...Array.from({ length: MAX_CONNECTIONS }, () => connection("idler"))];
  for (const [n, each] of all.entries()) assert.ok(admission.admit(each, n * 100));
  assert.deepEqual(
    all.filter(({ isClosed }) => isClosed),
    [all[1]],
  );
});
