// needs: control-plane
// takes: 110s
// run by: test:long
// The damage matrix: real programs say what is broken, and doctor, its fixes and explain must agree with them.
import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { after, test } from "node:test";
import { CELLS } from "./matrix/cells.ts";
import { judge, type Verdict } from "./matrix/judge.ts";
import { World } from "./matrix/world.ts";

const { MATRIX_CELLS = "16", MATRIX_SEED = "1", MATRIX_ONLY } = process.env;
const rank = ({ name }) => createHash("sha256").update(`${MATRIX_SEED} ${name}`).digest("hex");
const chosen = MATRIX_ONLY
  ? CELLS.filter(({ name }) => new RegExp(MATRIX_ONLY).test(name))
  : CELLS.toSorted((a, b) => rank(a).localeCompare(rank(b))).slice(
      0,
      MATRIX_CELLS === "all" ? undefined : Number(MATRIX_CELLS),
    );

const world = await World.start();
const verdicts: Verdict[] = [];

test("every witness finds the healthy cluster working", async () => {
  for (const machine of ["cp", "worker"] as const) {
    const witnesses = chosen.flatMap((cell) => (cell.machine === machine ? cell.witnesses : []));
    for (const witness of new Set(witnesses)) assert.equal(await witness.testify(world, world[machine]), undefined);
  }
});

for (const cell of CELLS.filter((each) => chosen.includes(each))) {
  test(cell.name, async (t) => {
    const verdict = await judge(world, cell);
    verdicts.push(verdict);
    t.diagnostic(
      verdict.isBroken ? `${verdict.needsLive ? "with --live: " : ""}${verdict.fixes.join("; then ")}` : "not broken",
    );
    const faults = Object.entries(verdict.faults).filter(([, fault]) => fault);
    if (faults.length > 0) assert.fail(faults.map(([part, fault]) => `${part}: ${fault}`).join("\n"));
  });
}

after(() => {
  const broken = verdicts.filter(({ isBroken }) => isBroken);
  const passed = (all: Verdict[], part: string) =>
    `${all.filter(({ faults }) => !faults[part]).length} of ${all.length}`;
  console.log(
    [
      `${verdicts.length} of ${CELLS.length} cells were judged, and the real programs found ${broken.length} broken.`,
      `doctor agreed and named the file in ${passed(verdicts, "doctor")}; ${broken.filter((each) => each.needsLive).length} needed --live.`,
      `The printed fix mended ${passed(broken, "fix")}; ${broken.filter((each) => each.needsInput).length} needed a token, a key or an address, and ${broken.filter((each) => each.fixes.length > 1).length} took two fixes.`,
      `explain named the cause in ${passed(broken, "explain")}.`,
    ].join("\n"),
  );
});
