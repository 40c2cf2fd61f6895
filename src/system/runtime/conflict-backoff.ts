// Detects a file or object that another program keeps overwriting, and backs off between repairs of it.
import { MINUTE, SECOND } from "../../core/base/duration.ts";
import { listAt, stringAt } from "../../core/base/yaml.ts";
import { FIELD_MANAGER } from "../kube/client.ts";
import type { ApiObject } from "../kube/resources.ts";

/** How many repairs of one target are made without delay, and how long a further one has to wait. */
export interface BackoffRule {
  /** How many of the latest repairs the rule looks at. */
  readonly memory: number;
  /** The earliest time for the next repair, given the times of the earlier ones. Undefined if there is no conflict. */
  nextRepair(repairs: readonly number[]): number | undefined;
}

/** At most `limit` repairs within any `window`. */
export function atMost(limit: number, window: number): BackoffRule {
  return {
    memory: limit,
    nextRepair: ([oldest = 0, ...others]) => (others.length + 1 < limit ? undefined : oldest + window),
  };
}

/** A manual mistake or a redeployment is not a conflict, so this many repairs cause no pause. */
const FREE_REPAIRS = 4;

/** After the first five repairs, a pause that doubles from 30 seconds to 10 minutes. */
export const DOUBLING: BackoffRule = {
  memory: 10,
  nextRepair: (repairs) =>
    repairs.length <= FREE_REPAIRS
      ? undefined
      : (repairs.at(-1) ?? 0) + Math.min(30 * SECOND * 2 ** (repairs.length - FREE_REPAIRS - 1), 10 * MINUTE),
};

/** The conflict over a target is forgotten once its content has been seen to stay right for this long. */
const FORGET_AFTER = 10 * MINUTE;

interface History {
  /** Identifies the content that was last written or found to be correct. */
  readonly content: string;
  readonly since: number;
  repairs: readonly number[];
  otherWriter?: string | undefined;
}

/** Times are in milliseconds, on any one clock. A caller that names no `content` counts every write as a repair. */
export class ConflictBackoff {
  readonly #rule: BackoffRule;
  readonly #histories = new Map<string, History>();

  constructor(rule: BackoffRule) {
    this.#rule = rule;
  }

  /** How long a write to the target has to wait. New content never waits. */
  pause(target: string, now: number, content = ""): number {
    const history = this.#histories.get(target);
    const next = history?.content === content ? this.#rule.nextRepair(history.repairs) : undefined;
    return Math.max((next ?? now) - now, 0);
  }

  /** Records that the target was found to hold the right content. */
  recordIntact(target: string, now: number, content: string): void {
    const history = this.#histories.get(target);
    if (history?.content === content && now - (history.repairs.at(-1) ?? history.since) < FORGET_AFTER) return;
    this.#histories.set(target, { content, since: now, repairs: [] });
  }

  /** Records a write. The first write of new content does not count as a repair. */
  recordWrite(target: string, now: number, content = "", otherWriter?: string): void {
    const known = this.#histories.get(target);
    const history: History = known?.content === content ? known : { content, since: now, repairs: [] };
    this.#histories.set(target, history);
    if (history !== known && content !== "") return;
    history.repairs = [...history.repairs, now].slice(-this.#rule.memory);
    history.otherWriter = otherWriter;
  }

  /** Who keeps rewriting the target, if anyone does. */
  otherWriter(target: string): string | undefined {
    const history = this.#histories.get(target);
    if (!history || this.#rule.nextRepair(history.repairs) === undefined) return undefined;
    return history.otherWriter ?? "another writer";
  }
}

/** The field manager that last wrote an object, other than kubetrust. */
export function lastWriter(object: ApiObject | undefined): string | undefined {
  const [latest] = listAt(object, "metadata", "managedFields")
    .map((entry) => ({ manager: stringAt(entry, "manager"), time: stringAt(entry, "time") ?? "" }))
    .filter(({ manager }) => manager && manager !== FIELD_MANAGER)
    .sort((a, b) => b.time.localeCompare(a.time));
  return latest && `"${latest.manager}"`;
}
