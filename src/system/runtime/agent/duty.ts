// What the agent's duties are given, and what they give back.

import type { Policy } from "../../../core/issuance/policy.ts";
import type { RestartOptions } from "../../node/restart/request.ts";
import type { Log } from "../log.ts";
import type { AgentMetrics } from "./metrics.ts";
import type { WatchedNode } from "./watched-node.ts";

export interface AgentSettings extends Policy, RestartOptions {
  readonly kubeletValidity?: number | undefined;
  /** Files of further CAs that every kubeconfig should hold. */
  readonly ca?: readonly string[] | undefined;
  /** False leaves every restart owed. */
  readonly restart: boolean;
  /** False restarts without regard to other nodes. */
  readonly lease: boolean;
  /** Take part in the cluster's CARotations. */
  readonly caRotation?: boolean | undefined;
}

export interface DutyContext {
  readonly node: WatchedNode;
  readonly settings: AgentSettings;
  readonly log: Log;
  readonly metrics: AgentMetrics;
}

export interface DutyResult {
  /** When to run again, if that is sooner than the next change of a file or the next routine round. */
  readonly next?: Date | undefined;
  /** It is in the middle of something, which `--once` should wait for. */
  readonly unfinished?: boolean | undefined;
}

/**
 * One thing that the agent keeps true. It looks at the node, does what is needed now, and returns without waiting:
 * duties run one after the other. One that throws is retried with back-off, and does not stop the rest.
 */
export interface Duty {
  /** For logs, and the `duty` label of the metrics. */
  readonly name: string;
  run(): Promise<DutyResult>;
  /** Whether it has heard of something, outside the node, that calls for a round. */
  hasNews?(): boolean;
  /** Forgets what it has concluded under a clock that has since been set. */
  onClockJump?(): void;
  /** Gives up what it holds, when the agent ends. */
  close?(): Promise<void>;
}
