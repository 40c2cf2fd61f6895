import { MINUTE, SECOND } from "../../../core/base/duration.ts";
import { listAt, stringAt } from "../../../core/base/yaml.ts";
import { FIELD_MANAGER } from "../../kube/client.ts";
import type { ApiObject } from "../../kube/resources.ts";

/** So many repairs are made at once: a person's slip or a redeployment is no fight. */
const FREE_REPAIRS = 4;
const FIRST_PAUSE = 30 * SECOND;
const LONGEST_PAUSE = 10 * MINUTE;
/** A target that stays right for this long has no rival any more. */
const PEACE = 10 * MINUTE;

interface History {
  /** What was last written or found right. */
  readonly wanted: string;
  repairs: number;
  repairedAt: number;
  rival: string;
}

/** Tells a target that someone keeps rewriting from one that merely needs a repair, and spaces out the repairs. */
export class Rewrites {
  readonly #histories = new Map<string, History>();

  /** Notes that the target holds `wanted`, such as a hash of the right content. */
  holds(target: string, wanted: string, now: number): void {
    const history = this.#histories.get(target);
    if (history?.wanted === wanted && now - history.repairedAt < PEACE) return;
    this.#histories.set(target, { wanted, repairs: 0, repairedAt: now, rival: "" });
  }

  /** How long a write of `wanted` has to wait. New content never waits. */
  pause(target: string, wanted: string, now: number): number {
    const history = this.#histories.get(target);
    if (history?.wanted !== wanted || history.repairs <= FREE_REPAIRS) return 0;
    const pause = Math.min(FIRST_PAUSE * 2 ** (history.repairs - FREE_REPAIRS - 1), LONGEST_PAUSE);
    return Math.max(history.repairedAt + pause - now, 0);
  }

  /** Notes a write of `wanted` over `found`. */
  wrote(target: string, wanted: string, found: ApiObject | undefined, now: number): void {
    const history = this.#histories.get(target);
    if (history?.wanted !== wanted) return void this.holds(target, wanted, now);
    history.repairs++;
    history.repairedAt = now;
    history.rival = lastWriter(found);
  }

  /** Who keeps rewriting the target, if anyone does. */
  rival(target: string): string | undefined {
    const history = this.#histories.get(target);
    return history && history.repairs > FREE_REPAIRS ? history.rival : undefined;
  }
}

function lastWriter(object: ApiObject | undefined): string {
  const [latest] = listAt(object, "metadata", "managedFields")
    .map((entry) => ({ manager: stringAt(entry, "manager"), time: stringAt(entry, "time") ?? "" }))
    .filter(({ manager }) => manager && manager !== FIELD_MANAGER)
    .sort((a, b) => b.time.localeCompare(a.time));
  return latest ? `"${latest.manager}"` : "another writer";
}
