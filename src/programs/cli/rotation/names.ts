// Checks the values of `--keep-ca`, `--drop-ca` and `--ignore` before anything is written, so that a typo is refused.

import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { type Anchor, anchorsOf, describeAnchor, mergeAnchors, shortId } from "../../../core/trust/anchors.ts";
import { allOf } from "../../../core/trust/model.ts";
import { hasNeverRun, withApi } from "../../../features/rotation/cluster/api.ts";
import { legacyTokens, otherPublishedCas } from "../../../features/rotation/cluster/copies.ts";
import { peersOf } from "../../../features/rotation/cluster/peers.ts";
import { STALE_TOKENS } from "../../../features/rotation/cluster/stale-tokens.ts";
import { CLUSTER_API } from "../../../features/rotation/cluster-api/stage.ts";
import { ignorableInEtcd } from "../../../features/rotation/etcd/holds.ts";
import { REQUEST_SIGNING } from "../../../features/rotation/keys/request-signing.ts";
import type { RotationState } from "../../../features/rotation/node/state.ts";
import { keyIdsOf, matchesKeyId, otherAnchors } from "../../../features/rotation/plan/anchors.ts";
import { QUORUM } from "../../../features/rotation/restarts.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { warn } from "../output/terminal.ts";
import type { RotateFlags } from "./flags.ts";

/** Whether two key ids, either of which may be abbreviated, can name the same key. */
const overlaps = (id: string, others: readonly string[] = []): boolean =>
  matchesKeyId(id, others) || others.some((other) => matchesKeyId(other, [id]));

/**
 * Each `--keep-ca` and `--drop-ca` must name one other CA in the rotation's trust stores. The rotation's direction
 * decides what happens to its own CAs.
 */
export async function requireValidAnchorChoices(
  node: NodeGraph,
  state: RotationState,
  flags: RotateFlags,
): Promise<void> {
  const [{ rotation }, { keepCa = [], dropCa = [] }] = [state, flags];
  const own = [...keyIdsOf(rotation, "old"), ...keyIdsOf(rotation, "next")];
  const mistaken = [...keepCa, ...dropCa].find((typed) => overlaps(typed, own));
  if (mistaken)
    throw new InputError(`${mistaken} is one of the rotation's own keys, and can't be kept or dropped by name`);
  const both = keepCa.find((kept) => overlaps(kept, dropCa));
  if (both) throw new InputError(`${both} is given to both --keep-ca and --drop-ca`);

  // A command may be repeated after the CA that it named has gone.
  const fresh = [
    ...keepCa.filter((id) => !overlaps(id, state.keepCas)),
    ...dropCa.filter((id) => !overlaps(id, state.dropCas)),
  ];
  const namedBy = (id: string, anchors: readonly Anchor[]): Anchor[] =>
    anchors.filter(({ keyId }) => matchesKeyId(keyId, [id]));
  const local = otherAnchors(node, rotation);
  const mayBePublished = node.apiServer !== undefined && fresh.some((id) => namedBy(id, local).length === 0);
  const asksApi = mayBePublished && !flags.offline && !(await hasNeverRun(node));
  const published = asksApi ? await withApi(node, (client) => otherPublishedCas(client, rotation)) : [];
  const others = mergeAnchors([...local, ...published]);
  for (const id of fresh) {
    const { length } = namedBy(id, others);
    if (length === 1) continue;
    const flag = dropCa.includes(id) ? "--drop-ca" : "--keep-ca";
    if (length > 1) throw new InputError(`${flag} ${id} names more than one CA or key`, { fix: "give more digits" });
    const [outside] = namedBy(id, anchorsOf(node));
    if (outside) {
      const retire = `; to remove that CA, once no rotation is under way: kubetrust rotate-ca --retire ${shortId(outside.keyId)}`;
      throw new InputError(`${flag} applies only to the rotation's trust stores, not ${describeAnchor(outside)}`, {
        fix: `leave the flag out${flag === "--drop-ca" ? retire : ""}`,
      });
    }
    const offlineNote = mayBePublished && flags.offline ? "; with --offline, the API's copies were not read" : "";
    throw new InputError(`${flag} ${id}: no CA or key in the rotation's trust stores has that key id${offlineNote}`, {
      fix:
        others.length > 0
          ? `name one of these: ${others.map(describeAnchor).join("; ")}`
          : "leave the flag out, since they hold only the rotation's own keys",
    });
  }
}

/** Each `--ignore` must name something that can hold the rotation. A name that can't be looked up gets a warning. */
export async function requireIgnorable(node: NodeGraph, state: RotationState, flags: RotateFlags): Promise<void> {
  if (!flags.ignore?.length) return;
  const here = [...allOf(node, "credential"), ...node.damage, ...(await peersOf(node, { offline: true }))];
  // A node that was ignored at an earlier stage may have been deleted since.
  const known = [
    QUORUM,
    CLUSTER_API,
    "legacy-tokens",
    STALE_TOKENS,
    REQUEST_SIGNING,
    ...here.map(({ name }) => name),
    ...(state.ignore ?? []),
  ];
  known.push(...(await ignorableInEtcd(node, state.rotation)));
  const unknown = flags.ignore.filter((name) => !known.includes(name));
  if (unknown.length === 0) return;
  const inCluster = await ignorableInCluster(node, state, flags);
  for (const name of unknown.filter((each) => !inCluster?.includes(each))) {
    if (inCluster) {
      throw new InputError(`--ignore "${name}" names no other node, credential or token Secret of this rotation`, {
        fix: suggestion(name, [...new Set([...known, ...inCluster])]),
      });
    }
    warn(`--ignore "${name}" names nothing on this node, and was not looked up in the cluster`);
  }
}

/** The other Nodes and the token Secrets. Undefined if the API can't be reached, which must not prevent an abort. */
async function ignorableInCluster(
  node: NodeGraph,
  { rotation }: RotationState,
  { offline }: RotateFlags,
): Promise<string[] | undefined> {
  if (offline || !node.apiServer) return undefined;
  if (await hasNeverRun(node)) return [];
  try {
    const nodes = (await peersOf(node, {})).map(({ name }) => name);
    const tokens = await withApi(node, async (client) => [
      ...(await legacyTokens(client, rotation, "retire")),
      ...(await legacyTokens(client, rotation, "withdraw")),
    ]);
    return [...nodes, ...tokens];
  } catch (error) {
    if (error instanceof KubetrustError) return undefined;
    throw error;
  }
}
