// Defines the inputs and results of the agent's duties.

import type { Policy } from "../../../core/issuance/policy.ts";
import type { ManagementSettings } from "../../node/cluster-api/management.ts";
import type { RestartOptions } from "../../node/restart/request.ts";
import type { Log } from "../log.ts";
import type { AgentMetrics } from "./metrics.ts";
import type { WatchedNode } from "./watched-node.ts";

export interface AgentSettings extends Policy, RestartOptions, ManagementSettings {
  readonly kubeletValidity?: number | undefined;
  /** Files of further CAs that every kubeconfig should hold. */
  readonly ca?: readonly string[] | undefined;
  /** The agent does what is due now, and ends. */
  readonly once?: boolean | undefined;
  /** False leaves every restart pending. */
  readonly restart: boolean;
  /** False restarts without regard to other nodes. */
  readonly lease: boolean;
  /** Whether the agent takes part in the cluster's CARotations. */
  readonly caRotation?: boolean | undefined;
  /** The URIs at which a CARotation may have its new keys. A key's name may end in `*`, and `file` is the disk. */
  readonly allowSigner?: readonly string[] | undefined;
  /** Whether the agent publishes the public parts of its node's files. */
  readonly publishInventory?: boolean | undefined;
}

/** Whether this is the run that the service makes before it starts. The kubelet waits for that run at boot. */
export function isPreStart({ once, restart }: Pick<AgentSettings, "once" | "restart">): boolean {
  return Boolean(once) && !restart;
}

/** `Own` is the settings that only one feature reads. */
export interface DutyContext<Own = unknown> {
  readonly node: WatchedNode;
  readonly settings: AgentSettings & Own;
  readonly log: Log;
  readonly metrics: AgentMetrics;
}

export interface DutyResult {
  /** When to run again, if that is sooner than the next change of a file or the next routine round. */
  readonly next?: Date | undefined;
  /** The duty has work in progress, which `--once` should wait for. */
  readonly unfinished?: boolean | undefined;
}

/**
 * One recurring task of the agent. It inspects the node, does what is needed now, and returns without waiting, since
 * duties run one after the other. A duty that throws is retried with back-off, and does not stop the rest.
 */
export interface Duty {
  /** The name appears in logs, and in the `duty` label of the metrics. */
  readonly name: string;
  run(): Promise<DutyResult>;
  /** Whether an event outside the node calls for another round. */
  hasPendingEvent?(): boolean;
  /** Discards any state that depends on the time before the clock was changed. */
  onClockJump?(): void;
  /** Releases the duty's resources when the agent exits. */
  close?(): Promise<void>;
}
