import { HOUR } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { atMost, ConflictBackoff } from "../conflict-backoff.ts";

const LIMIT = 5;

/** Limits a duty's repairs, so that the agent and another program do not overwrite each other forever. */
export class RepairBudget {
  readonly #backoff = new ConflictBackoff(atMost(LIMIT, HOUR));

  get allowed(): boolean {
    return this.#backoff.pause("node", performance.now()) === 0;
  }

  record(): void {
    this.#backoff.recordWrite("node", performance.now());
  }

  /** The failure to report while `what` needs a repair that is not allowed. */
  conflict(what: string): KubetrustError {
    return new KubetrustError(`another program keeps changing ${what}; repairs are paused after ${LIMIT} in an hour`, {
      fix: "stop the job that does it, such as a scheduled kubeadm command or a configuration manager",
    });
  }
}
