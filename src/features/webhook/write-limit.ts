import { MINUTE } from "../../core/base/duration.ts";
import type { Secret } from "../../system/kube/resources.ts";
import { describeObject, SECRETS } from "../../system/kube/resources.ts";
import { atMost, ConflictBackoff } from "../../system/runtime/conflict-backoff.ts";
import type { WriteRefusal } from "./plan/model.ts";
import { certificatesIn } from "./plan/secrets.ts";
import type { WebhookSettings } from "./plan/settings.ts";
import type { WebhookTarget } from "./plan/targets.ts";

/** Stops writing a webhook's object for a while if another program keeps reverting it. */
export class WriteLimit {
  /** The caBundle that was last stored. */
  caBundle: string | undefined;
  readonly #backoff: ConflictBackoff;

  constructor({ grace }: WebhookSettings) {
    // A rotation writes one object up to four times, and takes more than a grace period.
    this.#backoff = new ConflictBackoff(atMost(10 + Math.ceil((4 * MINUTE) / grace), MINUTE));
  }

  recordWrite(object: string): void {
    this.#backoff.recordWrite(object, performance.now());
  }

  refuseSecret({ metadata }: Secret): WriteRefusal | undefined {
    return this.#refusal(describeObject(SECRETS, metadata));
  }

  /** An empty caBundle is not another writer's CA, so it is always restored. */
  refuseTarget(target: WebhookTarget): WriteRefusal | undefined {
    const refusal = this.#refusal(describeObject(target, target));
    return refusal && target.caBundle !== this.caBundle && certificatesIn(target.caBundle).length > 0
      ? refusal
      : undefined;
  }

  #refusal(object: string): WriteRefusal | undefined {
    if (this.#backoff.pause(object, performance.now()) === 0) return undefined;
    return {
      code: "contested",
      message: `something else keeps rewriting ${object}, so it is left alone for a minute`,
      fix: "find the other writer in the object's managedFields, and stop one of the two",
    };
  }
}
