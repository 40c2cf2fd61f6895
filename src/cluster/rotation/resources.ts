// The two custom resources of a rotation with agents. deploy/chart has their schemas.
import type { Orders, Standing, Wishes } from "../../trust/rotation/progress.ts";
import type { KeyType } from "../../x509/key.ts";
import { type ApiObject, type Resource, resource } from "../resources.ts";

export const CA_ROTATIONS: Resource = resource("kubetrust.dev/v1alpha1", "CARotation");
export const ROTATION_REPORTS: Resource = resource("kubetrust.dev/v1alpha1", "CARotationReport");

export interface RotationSpec extends Wishes {
  readonly targets: readonly string[];
  readonly validity: string;
  readonly keyType?: KeyType;
  readonly compromised?: boolean;
  readonly clientsReady?: boolean;
  readonly settle?: string;
  readonly ignore?: readonly string[];
}

/** The controller writes it, and agents take nothing in it on trust but whose turn it is. */
export interface RotationStatus extends Orders {
  readonly observedGeneration: number | undefined;
  readonly state: "Queued" | "Progressing" | "Held" | "Paused" | "Rotated" | "Aborted";
  readonly controlPlanes: readonly string[];
  readonly completed: string;
  readonly waitingFor: readonly string[];
  readonly joinPin: string | undefined;
  /** Copied from reports. See sealing.ts. */
  readonly offer: string | undefined;
  readonly request: string | undefined;
  /** The node whose report answers `request`. */
  readonly sealedBy: string | undefined;
}

/** Its uid is the rotation's id. */
export interface CARotation extends ApiObject {
  readonly spec: RotationSpec;
  readonly status?: Partial<RotationStatus>;
}

export interface Report extends Standing {
  /** The uid of the CARotation. */
  readonly rotation: string;
  readonly offer?: string | undefined;
  readonly request?: string | undefined;
  readonly sealed?: string | undefined;
  /** The digest of the request that `sealed` answers. */
  readonly sealedFor?: string | undefined;
}

/** It has its node's name. */
export interface CARotationReport extends ApiObject {
  readonly report: Report;
}

export function isOver({ status }: CARotation): boolean {
  return status?.state === "Rotated" || status?.state === "Aborted";
}

/** A worker has no part of the other CAs. */
export function involvesWorkers({ spec }: CARotation): boolean {
  return spec.targets.includes("ca");
}
