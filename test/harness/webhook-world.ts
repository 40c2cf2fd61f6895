// A webhook's objects in memory, for tests of the planner.

import { verifyChain } from "../../src/core/x509/verify.ts";
import {
  isSecretWrite,
  planWebhook,
  secretAfter,
  secretFieldOf,
  stepsBeforeWait,
} from "../../src/features/webhook/plan/plan.ts";
import { certificatesIn, readServingSecret } from "../../src/features/webhook/plan/secrets.ts";
import { webhookSettings } from "../../src/features/webhook/plan/settings.ts";
import { targetsIn } from "../../src/features/webhook/plan/targets.ts";
import { configuration } from "./webhook-objects.ts";

export const service = { namespace: "ns", name: "hook" };
export const target = (name, client = { service }, annotations) =>
  targetsIn(configuration("Validating", name, "ns", [client], annotations))[0];

/** A cluster in memory, with a clock. */
export class World {
  now = new Date();
  caSecret;
  secret;
  targets = [target("a"), target("b")];
  options = {};
  /** Each leaf that was stored, and when. */
  history = [];

  constructor(request = {}) {
    this.ask(request);
  }

  ask(request) {
    this.settings = webhookSettings({ namespace: "ns", service: "hook", ...request });
  }

  /** Makes at most `limit` moves, like a replica that is then killed. */
  async pass(limit = Infinity) {
    const plan = await planWebhook(this.settings, this, this.now, this.options);
    for (const move of stepsBeforeWait(plan.moves).slice(0, limit)) {
      if (isSecretWrite(move)) this[secretFieldOf(move)] = secretAfter(move, this[secretFieldOf(move)], this.settings);
      if (move.action === "store-leaf") this.history.push({ at: this.now, leaf: move.leaf });
      if (move.action !== "inject") continue;
      const names = move.targets.map(({ name }) => name);
      this.targets = this.targets.map((each) =>
        names.includes(each.name) ? { ...each, caBundle: move.caBundle, injector: undefined } : each,
      );
    }
    return plan;
  }

  async settle() {
    for (;;) {
      const plan = await this.pass();
      if (!plan.moves.some(({ action }) => action === "wait")) return plan;
      this.now = plan.next;
    }
  }

  get leaf() {
    return readServingSecret(this.secret).value.certificate;
  }

  get ca() {
    return this.caSecret.data["ca.crt"];
  }

  faults(certificate = this.leaf, intermediates = readServingSecret(this.secret).value?.chain ?? []) {
    return this.targets.flatMap(({ caBundle, host }) => {
      const roots = certificatesIn(caBundle);
      return verifyChain(certificate, {
        roots,
        intermediates,
        usage: "server",
        name: host,
        now: this.now,
      }).faults.map(({ message }) => message);
    });
  }
}

export async function installed(request) {
  const world = new World(request);
  await world.pass();
  return world;
}

export const actions = ({ moves }) => moves.map((move) => (move.issued ? "issue" : move.action));
export const visible = (plan) => actions(plan).filter((action) => !action.startsWith("store"));
export const codes = ({ problems }) => problems.map(({ code }) => code);
