// Reads and sets the controller-manager's flag for the lifetime of kubelet certificates.
import { HOUR, later, MINUTE, parseDuration, SECOND, YEAR } from "../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { BACKDATING } from "../../core/issuance/lifetime.ts";
import { find } from "../../core/trust/model.ts";
import type { FlagChanges, Restart } from "../../core/trust/plan.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { isAtLeast } from "../layouts/reload.ts";
import { flagOf, type StaticPod } from "../layouts/static-pod.ts";
import { pendingRestarts } from "../transaction/pending-restarts.ts";

export const CONTROLLER_MANAGER = "kube-controller-manager";

/** 1.19 renamed the flag, and 1.25 dropped the old name. A controller-manager does not start with an unknown flag. */
const [FLAG, OLD_FLAG] = ["cluster-signing-duration", "experimental-cluster-signing-duration"];

/**
 * This is the CSR API's own minimum. A kubelet rotates after 70% to 90% of a lifetime that starts five minutes in the
 * past, so with a much shorter one it would rotate continuously.
 */
export const SHORTEST_SIGNED: number = 10 * MINUTE;

export function parseKubeletValidity(text: string): number {
  const validity = Math.round(parseDuration(text) / SECOND) * SECOND;
  if (validity >= SHORTEST_SIGNED) return validity;
  throw new InputError(`${text.trim()} is less than 10m, the shortest lifetime that a kubelet can renew in time`);
}

/** Formats a duration for Go, which has no unit for days or years. */
function goDuration(duration: number): string {
  const parts = { h: duration / HOUR, m: (duration % HOUR) / MINUTE, s: (duration % MINUTE) / SECOND };
  return Object.entries(parts)
    .map(([unit, amount]) => (amount >= 1 ? Math.floor(amount) + unit : ""))
    .join("");
}

function durationIn(pod: StaticPod | undefined, flag: string): number | undefined {
  try {
    return parseDuration(flagOf(pod, flag) ?? "");
  } catch {
    return undefined;
  }
}

/** The signing duration in this node's controller-manager manifest, if it sets one. */
export function signingDurationOf({ pods }: NodeGraph): number | undefined {
  return durationIn(pods.get(CONTROLLER_MANAGER), FLAG) ?? durationIn(pods.get(CONTROLLER_MANAGER), OLD_FLAG);
}

/** The lifetime that an agent gives in the controller-manager's place: its own setting, or else the cluster's. */
export function signingLifetime(node: NodeGraph, kubeletValidity: number | undefined): number {
  return kubeletValidity ?? signingDurationOf(node) ?? YEAR;
}

/** Whether the certificate that this node's kubelet rotates lasts longer than one of `validity` would. */
export function kubeletOutlasts(node: NodeGraph, validity: number, now: Date): boolean {
  const credential = find(node, "credential", node.roles.kubeletClient);
  // The margin is for a signer whose clock is ahead.
  return credential?.renewer === "kubelet" && credential.certificate.notAfter > later(now, validity + BACKDATING);
}

/** The flag's name in this version. It is undefined without a manifest, or if neither image nor flags show it. */
export function signingFlagName({ pods }: NodeGraph): string | undefined {
  const pod = pods.get(CONTROLLER_MANAGER);
  if (pod?.version) return isAtLeast(pod.version, 1, 19) ? FLAG : OLD_FLAG;
  return [FLAG, OLD_FLAG].find((flag) => pod?.flags.has(flag));
}

/** Sets the flag under this version's name, and removes the other name. Throws if the name can't be determined. */
export function signingFlags(node: NodeGraph, validity: number): FlagChanges {
  const [pod, name] = [node.pods.get(CONTROLLER_MANAGER), signingFlagName(node)];
  if (!pod) {
    throw new KubetrustError(`cannot set --${FLAG}: this node has no manifest of ${CONTROLLER_MANAGER}`, {
      fix: `set --${FLAG}=${goDuration(validity)} where the controller-manager runs`,
      failure: "unsupported-layout",
    });
  }
  if (!name) {
    throw new KubetrustError(`cannot set --${FLAG}: the image in ${pod.path} does not show its version`, {
      fix: `add the flag there once, as --${OLD_FLAG} before 1.19`,
      failure: "unsupported-layout",
    });
  }
  const value = durationIn(pod, name) === validity ? flagOf(pod, name) : undefined;
  return { [name]: value ?? goDuration(validity), [name === FLAG ? OLD_FLAG : FLAG]: null };
}

/** The restart that gives the controller-manager these flags, or undefined if it has them. */
export function signingRestart(node: NodeGraph, flags: FlagChanges): Restart | undefined {
  const pod = node.pods.get(CONTROLLER_MANAGER);
  const pending = pendingRestarts(node.files).find(({ consumer }) => consumer === CONTROLLER_MANAGER)?.flags ?? {};
  const entries = Object.entries(flags);
  const isSet = entries.every(
    ([name, value]) => (flagOf(pod, name) ?? null) === value && (pending[name] ?? value) === value,
  );
  if (isSet) return undefined;
  const needed = Object.fromEntries(entries.filter(([name, value]) => value !== null || pod?.flags.has(name)));
  return { action: "restart", consumer: CONTROLLER_MANAGER, reason: "its signing duration changes", flags: needed };
}
