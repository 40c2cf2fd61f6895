import { HOUR } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";

const MOST = 5;

/** Counts one duty's repairs, so that the agent does not fight another program for ever. */
export class Repairs {
  #times: number[] = [];

  get allowed(): boolean {
    this.#times = this.#times.filter((time) => performance.now() - time < HOUR);
    return this.#times.length < MOST;
  }

  record(): void {
    this.#times.push(performance.now());
  }

  /** The failure to report while `what` needs a repair that is not allowed. */
  conflict(what: string): KubetrustError {
    return new KubetrustError(`another program keeps changing ${what}; after ${MOST} repairs in an hour, it is left`, {
      fix: "stop the job that does it, such as a scheduled kubeadm command or a configuration manager",
    });
  }
}
