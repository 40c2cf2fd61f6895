// Decides which of the nodes' reports on a CARotation can be trusted.
import type { KeyObject } from "node:crypto";
import { MINUTE } from "../../../core/base/duration.ts";
import { stringAt } from "../../../core/base/yaml.ts";
import { keyId } from "../../../core/x509/key.ts";
import type { ApiObject, Metadata } from "../../../system/kube/resources.ts";
import { isControlPlane } from "../cluster/peers.ts";
import { type CARotation, type CARotationReport, involvesWorkers, type Report } from "../cluster/resources.ts";
import { followsNewCas, offeredChanges, offeredSigners, unverified, verified } from "../cluster/sealing.ts";
import { decodeProgress, isProgressVerified } from "../cluster/signed-progress.ts";
import { hasReachedStage, type NodeStatus, type RotationMember } from "../plan/gate.ts";
import type { KeyChange } from "../plan/observation.ts";
import type { Participation } from "../plan/progress.ts";

export interface ReportingNode extends Participation {
  /** The report is present only if it is trusted. */
  readonly report?: Report | undefined;
  /** The node's report lacks the signature, or the progress, that this rotation requires. */
  readonly isUnverified?: boolean | undefined;
  /** That report names new keys that differ from the offer's. With `compromised`, the node signs with those. */
  readonly claimsOtherKeys?: boolean | undefined;
}

export interface ReportReading {
  readonly members: readonly ReportingNode[];
  readonly departed: readonly RotationMember[];
  /** The Nodes in `spec.ignore` that would have had a part. */
  readonly givenUp: readonly string[];
  readonly offer: string | undefined;
  readonly offeredBy: string | undefined;
  readonly signedProgress: boolean;
}

/** An agent that is waited for reports every two minutes, or every five while it fails. */
const HEARTBEAT_TIMEOUT = 7 * MINUTE;

export function isSilent({ report }: ReportingNode, now: Date): boolean {
  return Math.abs(now.getTime() - Date.parse(report?.heartbeatTime ?? "")) > HEARTBEAT_TIMEOUT;
}

interface Checked {
  /** What the result depends on, besides the report. */
  readonly uid: string | undefined;
  readonly offer: string | undefined;
  readonly isSigned: boolean;
  readonly status: NodeStatus | undefined;
}

/** Reports are checked once each, since a pass runs for every few that change. */
const checked = new WeakMap<Report, Checked>();

/** `clusterKeys` gives the public keys of the cluster's client CAs. It is asked only until there is an offer. */
export async function readReports(
  rotation: CARotation,
  nodes: readonly ApiObject[],
  reports: readonly CARotationReport[],
  clusterKeys: () => Promise<KeyObject[]>,
): Promise<ReportReading> {
  const { metadata, spec, status: before } = rotation;
  const ignored = new Set(spec.ignore);
  const ours = reports.filter(
    ({ metadata: { name }, report }) => report.rotation === metadata.uid && !ignored.has(name),
  );
  const reportOf = new Map(ours.map((each) => [each.metadata.name, each.report]));
  const present = nodes.map((node) => node.metadata).filter(({ name }) => !ignored.has(name));
  const takesPart = ({ controlPlane }: RotationMember): boolean => controlPlane || involvesWorkers(rotation);
  const givenUp = nodes
    .filter((node) => ignored.has(node.metadata.name))
    .map((node): RotationMember => ({ name: node.metadata.name, controlPlane: isControlPlane(node.metadata) }))
    .filter(takesPart)
    .map(({ name }) => name);
  // Only the controller writes a status, and this version never sets a stage without `signedProgress`.
  if (before?.stage && !before.signedProgress)
    return { ...readUnsigned(rotation, present, reportOf, takesPart), givenUp };

  const anchors = before?.offer ? [] : await clusterKeys();
  const { offer, offeredBy } = before?.offer ? before : await firstOffer(rotation, present, reportOf, anchors);
  const signers = offeredSigners(offer);
  const changes = offeredChanges(offer);

  async function check({ name, uid }: Metadata, report: Report): Promise<Checked> {
    const [id = "", token = ""] = [metadata.uid, report.progress];
    const status = decodeProgress(id, { name, uid }, token);
    const isByNew = await isProgressVerified(id, name, token, signers ? [signers.next] : []);
    const isSigned = isByNew || (await isProgressVerified(id, name, token, signers ? [signers.cluster] : anchors));
    const isByLeaked = spec.compromised && isSigned && !isByNew;
    const result =
      isByLeaked && status ? { uid, offer, ...withLeakedKey(status, changes) } : { uid, offer, status, isSigned };
    // The cluster's CAs may change between two passes, and an offer's keys can't.
    if (offer || token.endsWith(".")) checked.set(report, result);
    return result;
  }

  const members: ReportingNode[] = [];
  for (const node of present) {
    const [{ name, uid }, report] = [node, reportOf.get(node.name)];
    reportOf.delete(name);
    const known = report && checked.get(report);
    const result = known && known.uid === uid && known.offer === offer ? known : report && (await check(node, report));
    const controlPlane = isKnownControlPlane(rotation, node) || result?.isSigned === true;
    const hasBadOffer = !offer && report?.offer !== undefined;
    const isUnverified = report && (!report.progress || (controlPlane && (!result?.isSigned || hasBadOffer)));
    const status = isUnverified ? undefined : result?.status;
    const claimed = isUnverified ? decodeProgress(metadata.uid ?? "", node, report.progress)?.newKey : undefined;
    members.push({
      name,
      controlPlane,
      status,
      isUnverified,
      claimsOtherKeys: offer !== undefined && claimed !== undefined && claimed !== changes[0]?.next,
      report: status && report,
      problem: status && report?.problem,
    });
  }
  const departed: RotationMember[] = [];
  for (const [name, report] of reportOf) {
    const { isSigned, status } = await check({ name, uid: stringAt(unverified(report.progress), "uid") }, report);
    if (isSigned) departed.push({ name, controlPlane: true, status });
  }
  return { members: members.filter(takesPart), departed, givenUp, offer, offeredBy, signedProgress: true };
}

/** A Node that registers again loses its label, and anyone who may patch the Node can remove it. */
function isKnownControlPlane({ status }: CARotation, node: Metadata): boolean {
  return isControlPlane(node) || status?.controlPlanes?.includes(node.name) === true;
}

/** A node without the new keys can sign only with the leaked one, and that signature can't prove any progress. */
function withLeakedKey(status: NodeStatus, changes: readonly KeyChange[]): Pick<Checked, "isSigned" | "status"> {
  const isUntouched = hasReachedStage({ name: "", controlPlane: true, status }, "withdraw", changes);
  if (isUntouched && (!status.stage || (status.stage === "withdraw" && status.ended)))
    return { isSigned: true, status };
  // A node that joined the cluster meanwhile trusts the new CA already, and waits for its keys like any other.
  return { isSigned: !status.stage, status: {} };
}

/** The first offer that the cluster CA has signed, and whose keys are for exactly these targets and not yet in use. */
async function firstOffer(
  { metadata: { uid = "" }, spec }: CARotation,
  nodes: readonly Metadata[],
  reportOf: ReadonlyMap<string, Report>,
  anchors: readonly KeyObject[],
): Promise<Partial<Pick<ReportReading, "offer" | "offeredBy">>> {
  const inUse = (): string[] => [
    ...anchors.map(keyId),
    ...nodes
      .filter(isControlPlane)
      .flatMap((node) => decodeProgress(uid, node, reportOf.get(node.name)?.progress)?.seen?.signers ?? []),
  ];
  for (const { name } of nodes) {
    const offer = reportOf.get(name)?.offer;
    const [signers, changes] = [offeredSigners(offer), offeredChanges(offer)];
    if (!offer || !signers || !anchors.some((anchor) => keyId(anchor) === keyId(signers.cluster))) continue;
    if (spec.newCAs?.length && !followsNewCas(offer)) continue;
    const coversTargets =
      changes
        .map((change) => change.name)
        .sort()
        .join() === spec.targets.toSorted().join();
    const isNew = keyId(signers.next) === changes[0]?.next && !changes.some(({ next }) => inUse().includes(next));
    if (coversTargets && isNew && (await verified("offer", uid, offer, [signers.cluster])))
      return { offer, offeredBy: name };
  }
  return {};
}

/** Applies the rules of kubetrust 0.1.0 to a rotation that it began: a report is trusted without a signature. */
function readUnsigned(
  rotation: CARotation,
  nodes: readonly Metadata[],
  reportOf: ReadonlyMap<string, Report>,
  takesPart: (member: RotationMember) => boolean,
): Omit<ReportReading, "givenUp"> {
  const before = rotation.status;
  const members = nodes.map((node): ReportingNode => {
    const report = reportOf.get(node.name);
    const { stage, complete, ended, problem } = report ?? {};
    // Such a report does not say whether the node has switched, so assume that it has.
    const status = report && { stage, complete, ended, hasSwitched: true };
    return { name: node.name, controlPlane: isKnownControlPlane(rotation, node), status, report, problem };
  });
  const offerer = members.find(({ controlPlane, report }) => controlPlane && report?.offer);
  const { offer, offeredBy } = before?.offer ? before : { offer: offerer?.report?.offer, offeredBy: offerer?.name };
  // A node whose Node is deleted may continue with retire, and then the others can't abort.
  const names = new Set(nodes.map(({ name }) => name));
  const isAtRetire = before?.stage === "retire";
  const departed = [...reportOf]
    .filter(([name, { stage }]) => isAtRetire && stage === "retire" && !names.has(name))
    .map(([name, { stage, complete }]): RotationMember => ({ name, controlPlane: true, status: { stage, complete } }));
  return { members: members.filter(takesPart), departed, offer, offeredBy, signedProgress: false };
}
