import { announceAgent } from "../../../system/node/request-signing.ts";
import type { Duty, DutyContext } from "../../../system/runtime/agent/duty.ts";

export type RequestSigningSettings = { readonly once?: boolean | undefined };

export function requestSigningDuties({ node, settings }: DutyContext<RequestSigningSettings>): Duty[] {
  if (!settings.once && node.graph.apiServer) announceAgent(node.graph);
  return [];
}
