import { randomBytes } from "node:crypto";
import { formatTime } from "../../../core/base/duration.ts";
import { printableLines } from "../../../core/base/text.ts";
import { labelled } from "../../../core/trust/labels.ts";
import type { ApiClient } from "../../kube/client.ts";
import { type ApiObject, describeObject, type Resource, resource } from "../../kube/resources.ts";
import type { Log } from "../log.ts";

const EVENTS: Resource = resource("v1", "Event");
const LONGEST_MESSAGE = 1024;

/** Reports what happened to an object, in the log and in an Event that `kubectl describe` shows. */
export class EventRecorder {
  readonly #client: ApiClient;
  readonly #log: Log;

  constructor(client: ApiClient, log: Log) {
    this.#client = client;
    this.#log = log;
  }

  /** It never rejects: an Event that is lost is no reason to repeat the work. */
  async record(object: ApiObject, type: "Normal" | "Warning", reason: string, message: string): Promise<void> {
    const { apiVersion, kind = "", metadata } = object;
    const { name, namespace, uid } = metadata;
    const described = describeObject({ kind }, metadata);
    this.#log[type === "Normal" ? "info" : "warn"]({ object: described, reason }, message);
    const now = formatTime(new Date());
    const prefix = name.slice(0, 200).replace(/[.-]+$/, "");
    try {
      await this.#client.create(EVENTS, {
        metadata: labelled(
          { name: `${prefix}.${randomBytes(8).toString("hex")}`, namespace: namespace ?? "default" },
          "controller",
        ),
        involvedObject: { apiVersion, kind, name, namespace, uid },
        type,
        reason,
        message: printableLines(message).slice(0, LONGEST_MESSAGE),
        source: { component: "kubetrust" },
        firstTimestamp: now,
        lastTimestamp: now,
        count: 1,
      });
    } catch (error) {
      this.#log.warn({ object: described, error }, "cannot record an Event");
    }
  }
}
