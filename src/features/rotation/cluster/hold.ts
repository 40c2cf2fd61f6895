// Why a node must wait before a stage, and the options with which the user can end the wait.
import type { Notice } from "../../../core/trust/plan.ts";

export interface Hold extends Notice {
  /** The nodes that are waited for. */
  readonly nodes?: readonly string[] | undefined;
  /** When the hold ends by itself, if that is known. */
  readonly until?: Date | undefined;
  /** The hold should end by itself within a minute or so. */
  readonly brief?: boolean | undefined;
  /** The option with which the user can end the hold. */
  readonly setting?: keyof HoldOptions | undefined;
  /** Neither time nor the progress of other nodes ends the hold: the user must act or decide. */
  readonly needsAction?: boolean | undefined;
}

export function holdFailure({ needsAction }: Hold): "waiting" | "needs-action" {
  return needsAction ? "needs-action" : "waiting";
}

export interface HoldOptions {
  /** Nodes, credentials and token Secrets that the user has chosen to ignore. */
  readonly ignore?: readonly string[] | undefined;
  /** No requests are made to the API. */
  readonly offline?: boolean | undefined;
  /** The user has given the new CA to the clients that kubetrust can't update. */
  readonly clientsReady?: boolean | undefined;
  /** The time between the last node's switch and the old CA's retirement. */
  readonly settle?: number | undefined;
}

export function listed(names: readonly string[]): string {
  return names.length > 10 ? `${names.slice(0, 10).join(", ")} and ${names.length - 10} more` : names.join(", ");
}
