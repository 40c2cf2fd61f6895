import { HOUR } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { atMost, ConflictBackoff } from "../conflict-backoff.ts";

const LIMIT = 5;

/** How many repairs one duty may still make, so that the agent does not fight another program for ever. */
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
    return new KubetrustError(`another program keeps changing ${what}; after ${LIMIT} repairs in an hour, it is left`, {
      fix: "stop the job that does it, such as a scheduled kubeadm command or a configuration manager",
    });
  }
}
