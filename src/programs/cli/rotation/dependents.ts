// Shows what would stop working at `retire`. The list informs the user's decision, so no failure here stops a rotation.
import { formatDuration, MINUTE } from "../../../core/base/duration.ts";
import { messageOf } from "../../../core/base/errors.ts";
import { count, printable } from "../../../core/base/text.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import type { ClusterGraph } from "../../../features/inventory/graph/model.ts";
import type { Dependent } from "../../../features/inventory/list/dependents.ts";
import { retirementOf } from "../../../features/inventory/list/retirement.ts";
import { localNode } from "../../../features/inventory/nodes/local.ts";
import { readCluster, unreadCluster } from "../../../features/inventory/read/cluster.ts";
import { hasNeverRun } from "../../../features/rotation/cluster/api.ts";
import type { RotationState } from "../../../features/rotation/node/state.ts";
import { ofClusterCa } from "../../../features/rotation/plan/targets.ts";
import { ApiClient } from "../../../system/kube/client.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeConnection } from "../../../system/node/api-client.ts";
import { formatUnchecked } from "../output/unchecked.ts";
import type { RotateFlags } from "./flags.ts";

const TIME_LIMIT = MINUTE;
const SHOWN = 20;

export interface Survey {
  /** `authority` is the name of the CA that is replaced. */
  readonly dependents: readonly (Dependent & { readonly authority: string })[];
  readonly unchecked: readonly Unchecked[];
}

async function whyNotAsked(node: NodeGraph, { offline }: RotateFlags): Promise<string | undefined> {
  if (offline) return "--offline was given";
  if (!node.apiServer || node.isDetached) return "only a control-plane node may list them";
  return (await hasNeverRun(node)) ? "this control plane has never run" : undefined;
}

/** Returns undefined if the rotation replaces no CA. */
export async function surveyDependents(
  node: NodeGraph,
  state: RotationState,
  flags: RotateFlags,
): Promise<Survey | undefined> {
  const { authorities } = state.rotation;
  if (authorities.length === 0) return undefined;
  const local = localNode(node);

  async function survey(graph: ClusterGraph, client: ApiClient | undefined): Promise<Survey> {
    const [lists, unchecked]: [Survey["dependents"][], Unchecked[]] = [[], [...graph.unchecked]];
    for (const { name, old, isBorrowed = false } of authorities) {
      const found = await retirementOf(graph, { ca: old.certificate, state, client, now: new Date() });
      // A machine without the old CA's key signs its own certificates with the new key that it has borrowed.
      const follows = ({ followsRotation, renewedBy, place }: Dependent): boolean =>
        followsRotation || (isBorrowed && renewedBy === "external" && place.startsWith(`Node ${local?.name}: `));
      lists.push(found.dependents.map((each) => ({ ...each, followsRotation: follows(each), authority: name })));
      unchecked.push(...found.unchecked);
    }
    return { dependents: lists.flat(), unchecked };
  }

  let reason = await whyNotAsked(node, flags);
  if (reason === undefined) {
    const signal = AbortSignal.timeout(TIME_LIMIT);
    let client: ApiClient | undefined;
    try {
      const connection = { ...nodeConnection(node, "administrator"), signal };
      client = new ApiClient(connection);
      return await survey(await readCluster({ name: "", client, connection }, { local }), client);
    } catch (error) {
      reason = signal.aborted ? `reading them took more than ${formatDuration(TIME_LIMIT)}` : messageOf(error);
    } finally {
      client?.close();
    }
  }
  return await survey(unreadCluster("", reason, local), undefined);
}

/** Lists what the user must see to. What the rotation itself replaces is only counted. */
export function formatSurvey(survey: Survey | undefined, { rotation }: RotationState): string {
  if (!survey) return "";
  const manual = survey.dependents.filter(({ followsRotation }) => !followsRotation);
  const isSeveral = new Set(survey.dependents.map(({ authority }) => authority)).size > 1;
  const following = survey.dependents.length - manual.length;
  const rest = [
    ...new Set(manual.slice(SHOWN).map(({ authority }) => `kubetrust inventory --depends-on ${authority}`)),
  ];
  const lines = [
    manual.length > 0
      ? "These depend on the old CA. Renew, update or restart them before retire:"
      : "No dependent of the old CA was found that you must update yourself.",
    ...manual
      .slice(0, SHOWN)
      .map(({ place, authority, reason }) => `  ${place}: ${reason}${isSeveral ? ` (${authority})` : ""}`),
    ...(rest.length > 0 ? [`  and ${manual.length - SHOWN} more; see: ${rest.join("; ")}`] : []),
    ...(manual.length > 0 && ofClusterCa(rotation.authorities)?.next.crossSigned?.length
      ? [
          "Clients that trust only the old cluster CA still reach the API server after retire, until you run --drop-cross-signed.",
        ]
      : []),
    ...(following > 0
      ? [`The rotation itself replaces ${count(following, "dependent")} of the old CA, on the nodes and in the API.`]
      : []),
  ];
  return `\n${lines.map((line) => `${printable(line)}\n`).join("")}${formatUnchecked(survey.unchecked)}\n`;
}
