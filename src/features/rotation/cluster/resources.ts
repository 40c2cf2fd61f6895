// The two custom resources of a rotation with agents. deploy/chart has their schemas.

import type { KeyType } from "../../../core/x509/key.ts";
import { type ApiObject, type Resource, resource } from "../../../system/kube/resources.ts";
import type { NodeStatus } from "../plan/gate.ts";
import type { Assignment, RotationGoal } from "../plan/progress.ts";
import { CLUSTER_CA } from "../plan/targets.ts";

export const CA_ROTATIONS: Resource = resource("kubetrust.dev/v1alpha1", "CARotation");
export const ROTATION_REPORTS: Resource = resource("kubetrust.dev/v1alpha1", "CARotationReport");

/** One new CA that is not simply generated with its key in a file. */
export interface NewCaSpec {
  readonly name: string;
  /** A key in a signer, or `file`. Each control-plane node's own settings must allow it. */
  readonly keyURI?: string;
  /** The CA's certificate in PEM, if another CA has signed it. */
  readonly certificate?: string;
}

export interface RotationSpec extends RotationGoal {
  readonly targets: readonly string[];
  readonly validity: string;
  readonly keyType?: KeyType;
  readonly newCAs?: readonly NewCaSpec[];
  readonly compromised?: boolean;
  readonly clientsReady?: boolean;
  readonly settle?: string;
  readonly keepCAs?: readonly string[];
  readonly dropCAs?: readonly string[];
  readonly progressDeadline?: string;
  readonly maxUnavailable?: number | string;
}

/** The controller writes the status. Agents trust nothing in it except the assignment of which node acts next. */
export interface RotationStatus extends Assignment {
  readonly observedGeneration: number | undefined;
  /** All conditions have the same reason. */
  readonly conditions?: readonly { readonly type: string; readonly reason: string; readonly message?: string }[];
  readonly state: "Queued" | "Progressing" | "Held" | "Paused" | "Rotated" | "Aborted";
  readonly controlPlanes: readonly string[];
  readonly completed: string;
  readonly waitingFor: readonly string[] | undefined;
  readonly joinPin: string | undefined;
  /** The offer and the request are copied from the nodes' reports. See sealing.ts. */
  readonly offer: string | undefined;
  readonly offeredBy: string | undefined;
  readonly request: string | undefined;
  /** The node whose report answers `request`. */
  readonly sealedBy: string | undefined;
  /** Reports must carry `progress`. A rotation that the controller of kubetrust 0.1.0 began lacks this field. */
  readonly signedProgress: boolean | undefined;
  /** When the rotation last made progress, and a digest of its state since then. */
  readonly lastProgressTime: string | undefined;
  readonly progressDigest: string | undefined;
}

/** A CARotation's uid is the rotation's id. */
export interface CARotation extends ApiObject {
  readonly spec: RotationSpec;
  readonly status?: Partial<RotationStatus>;
}

export interface Report extends Pick<NodeStatus, "stage" | "complete" | "ended"> {
  /** The uid of the CARotation. */
  readonly rotation: string;
  /** See signed-progress.ts. Where it is required, the plain fields are only for people to read. */
  readonly progress?: string | undefined;
  /** The problem that blocks the node. */
  readonly problem?: string | undefined;
  /** The problem ends with time, or as other nodes go on. */
  readonly waiting?: boolean | undefined;
  /** When this was written. A node that is waited for writes again every few minutes. */
  readonly heartbeatTime?: string | undefined;
  readonly offer?: string | undefined;
  readonly request?: string | undefined;
  readonly sealed?: string | undefined;
  /** The digest of the request that `sealed` answers. */
  readonly sealedFor?: string | undefined;
}

/** A report has the same name as its node. */
export interface CARotationReport extends ApiObject {
  readonly report: Report;
}

export function isOver({ status }: CARotation): boolean {
  return status?.state === "Rotated" || status?.state === "Aborted";
}

/** Workers take part only in a rotation of the cluster CA. */
export function involvesWorkers({ spec }: CARotation): boolean {
  return spec.targets.includes(CLUSTER_CA);
}

/** The one rotation that may run: the furthest along, or else the oldest. The controller and agents choose alike. */
export function activeRotation<T extends CARotation>(all: readonly T[]): T | undefined {
  const rank = ({ status, metadata }: T): string => {
    const begun = [status?.offer, status?.turn, status?.stage && status.state !== "Queued"];
    return `${begun.map((sign) => (sign ? 0 : 1)).join("")} ${metadata.creationTimestamp} ${metadata.name}`;
  };
  return all.filter((each) => !isOver(each)).sort((a, b) => (rank(a) < rank(b) ? -1 : 1))[0];
}
