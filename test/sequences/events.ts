// What may happen to a node, and how an operator gets out of it.
import assert from "node:assert/strict";
import fc from "fast-check";
import { ok } from "../harness/lab.ts";
import { DAY } from "../node/tree.ts";
import { clock } from "./terminal.ts";
import { STATE, TARGETS } from "./view.ts";
import type { World } from "./world.ts";

const weighted = (...choices) => fc.oneof(...choices.map(([weight, arbitrary]) => ({ weight, arbitrary })));
const words = (...lines: string[]) => fc.constantFrom(...lines).map((line) => line.split(" ").filter(Boolean));

const until = words("", "--until prepare", "--until trust", "--until switch");
const rotation = weighted(
  [4, fc.tuple(words("ca", "ca", "sa", "etcd-ca", "front-proxy-ca", "all"), words("", "", "--compromised"), until)],
  [6, fc.tuple(words("--resume", "--resume", ""), until)],
  [3, fc.tuple(words("--abort"))],
).map((parts) => ["rotate-ca", ...parts.flat()]);
const command = weighted(
  [8, rotation.map((args) => [...args, "--yes"])],
  [2, words("renew", "renew --if-due", "renew apiserver", "renew admin.conf --keep-key")],
  [2, words("agent")],
  [2, words("rollback", "rollback", "rollback 1", "restart")],
);

export const event = weighted(
  [10, fc.record({ command })],
  [4, fc.record({ command, killAt: fc.oneof(fc.integer({ min: 1, max: 12 }), fc.integer({ min: 1, max: 60 })) })],
  [2, fc.record({ prompt: rotation, meanwhile: command })],
  [1, fc.record({ together: fc.tuple(command, command) })],
  [2, fc.record({ kubeadm: fc.constantFrom("all", "admin.conf", "controller-manager.conf", "apiserver") })],
  [2, fc.record({ days: fc.constantFrom(0, -2, 300, 400, 4000) })],
  [2, fc.record({ loseState: fc.constant(true) })],
  [1, fc.record({ loseRotation: fc.constant(true), prune: fc.boolean() })],
  [3, fc.record({ restoreState: fc.nat(50), onTop: fc.boolean() })],
  [3, fc.record({ followFix: fc.nat(1) })],
  [1, fc.record({ prune: fc.constant(true) })],
);

/** The commands in the fix that the last command printed. */
function printedFixes({ last }: World): string[][] {
  const fix = last?.status === "failed" ? (last.stderr.match(/^ {2}fix: .*$/gm)?.at(-1) ?? "") : "";
  const commands = [...fix.matchAll(/kubetrust ((?:rotate-ca|repair|renew)(?: [a-z0-9-]+)*?)(?=[,;]| or |$)/g)];
  return commands
    .map(([, line]) => line.split(" "))
    .filter((args) => !args.includes("--status"))
    .map((args) => (args[0] === "rotate-ca" ? [...args, "--yes"] : args));
}

export async function happen(world: World, each): Promise<void> {
  const { node, story, savedStates } = world;
  if (each.command) await world.run(each.command, { killAt: each.killAt });
  if (each.together) await world.runTogether(...each.together);
  if (each.prompt) await world.run(each.prompt, { atPrompt: async () => void (await world.run(each.meanwhile)) });
  if (each.loseState) world.replaceState(new Map(), "the state folder is lost");
  if (each.loseRotation) {
    const rest = [...world.view.disk].filter(([path]) => path !== `${STATE}/rotation.json`);
    world.replaceState(new Map(rest), "rotation.json is lost");
  }
  if (each.restoreState !== undefined && savedStates.length > 0) {
    const index = each.restoreState % savedStates.length;
    const state = new Map([...(each.onTop ? world.view.disk : []), ...savedStates[index]]);
    const age = savedStates.length - index;
    world.replaceState(state, `the state folder of ${age} steps ago is restored${each.onTop ? " on top" : ""}`);
  }
  if (each.days !== undefined) {
    clock.shift = each.days * DAY;
    story.push(`the clock is ${each.days} days off`);
  }
  // On files that a kill has left half written, kubeadm is on its own.
  if (each.kubeadm && world.isWhole) {
    story.push(`kubeadm certs renew ${each.kubeadm}`);
    await ok(node.kubeadm(["certs", "renew", each.kubeadm, "--config", node.kubeadmConfig]));
    world.observe();
  }
  if (each.followFix !== undefined) {
    if (world.last?.status !== "failed") await world.run(["rotate-ca", "--resume", "--until", "prepare", "--yes"]);
    const fixes = printedFixes(world);
    if (fixes.length > 0) await world.run(fixes[each.followFix % fixes.length]);
  }
  if (each.prune) await world.fillBackups();
}

/** With a right clock, `--resume` and the printed fixes end any rotation, and leave one CA of each kind. */
export async function recover(world: World): Promise<void> {
  clock.shift = 0;
  world.story.push("the clock is right, and the operator follows the printed fixes");
  for (let tries = 0; tries < 4; tries++) {
    if ((await world.run(["rotate-ca", "--resume", "--yes"])).status === "ok") {
      for (const target of TARGETS)
        assert.equal(world.view.trusted(target).length, 1, `${target} is left half rotated`);
      return;
    }
    // A fix may be refused too, with a fix of its own. Of two ways out, the second is the way back.
    for (let [depth, goesBack] = [0, false]; depth < 3; depth++) {
      const fix = printedFixes(world).at(goesBack ? -1 : 0);
      assert.ok(fix, "the refusal names no way out");
      if ((await world.run(fix)).status === "ok") break;
      goesBack ||= fix.includes("--abort");
    }
  }
  assert.fail("the printed fixes lead nowhere");
}
