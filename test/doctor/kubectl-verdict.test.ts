// needs: kubernetes
// takes: 20s
import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { examine } from "../../src/features/doctor/examine.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { readNode } from "../../src/system/layouts/discover.ts";
import { kubetrust, program, run, scratch } from "../harness/lab.ts";
import { generateChains } from "./chains.ts";
import { kubeconfigFor, serve } from "./fixtures.ts";

/** kubectl stops at its first fault, which must be among doctor's. */
const CODES = [
  ["name-mismatch", /is valid for|cannot validate certificate for|legacy Common Name|not valid for any names/],
  ["expired", /current time \S+ is after/],
  ["not-yet-valid", /current time \S+ is before/],
  ["wrong-usage", /incompatible key usage/],
] as const;

test("doctor and kubectl reach the same verdict on every generated chain", async (t) => {
  const root = scratch();
  const machine = readNode(new NodeFiles(root));
  const path = join(root, "config");
  const totals = { accepted: 0, refused: 0 };
  for (const { title, leaf, key, sent, trusted, name } of generateChains(100, 1)) {
    const server = await serve({ certificate: leaf, key, chain: sent });
    writeFileSync(path, kubeconfigFor(server.url, trusted, { tlsServerName: name }), { mode: 0o600 });
    const [kubectl, { diagnoses }] = await Promise.all([
      run([program("kubectl"), "--kubeconfig", path, "get", "--raw", "/"]),
      examine(machine, { now: new Date(), kubeconfig: path, timeout: 60_000 }),
    ]);
    const errors = diagnoses.filter(({ severity }) => severity === "error");
    const both = `${title}\nkubectl: ${kubectl.stderr}\ndoctor: ${errors.map(({ message }) => message).join("\n")}`;
    assert.equal(errors.length === 0, kubectl.status === 0, both);
    assert.ok(!errors.some(({ code }) => code === "unreachable"), both);
    const [code] = CODES.find(([, words]) => words.test(kubectl.stderr)) ?? [];
    assert.ok(!code || errors.some((error) => error.code === code), both);
    if (++totals[kubectl.status === 0 ? "accepted" : "refused"] % 25 === 0) {
      assert.equal((await kubetrust(["doctor", "--kubeconfig", path])).status, kubectl.status, both);
    }
    server.close();
  }
  t.diagnostic(JSON.stringify(totals));
  assert.ok(totals.accepted >= 80 && totals.refused >= 120, JSON.stringify(totals));
});
