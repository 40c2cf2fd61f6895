// The controller-manager's flag that decides how long kubelets' certificates live.
import { HOUR, later, MINUTE, parseDuration, SECOND } from "../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../core/base/errors.ts";
import { BACKDATING } from "../../core/issuance/lifetime.ts";
import { find } from "../../core/trust/model.ts";
import type { FlagChanges, Step } from "../../core/trust/plan.ts";
import type { NodeGraph } from "../layouts/layout.ts";
import { isAtLeast } from "../layouts/reload.ts";
import { flagOf, type StaticPod } from "../layouts/static-pod.ts";
import { pendingRestarts } from "../transaction/pending-restarts.ts";

export const CONTROLLER_MANAGER = "kube-controller-manager";

/** 1.19 renamed the flag, and 1.25 dropped the old name. A controller-manager does not start with a flag unknown to it. */
const [FLAG, OLD_FLAG] = ["cluster-signing-duration", "experimental-cluster-signing-duration"];

/**
 * The CSR API's own minimum. A kubelet rotates after 70% to 90% of a lifetime that starts five minutes in the past,
 * so with much less it would do so without pause.
 */
export const SHORTEST_SIGNED: number = 10 * MINUTE;

export function parseKubeletValidity(text: string): number {
  const validity = Math.round(parseDuration(text) / SECOND) * SECOND;
  if (validity >= SHORTEST_SIGNED) return validity;
  throw new InputError(`${text.trim()} is less than 10m, the shortest lifetime that a kubelet can keep up with`);
}

/** Go knows neither days nor years. */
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

/** What this node's manifest sets, if anything. */
export function signingDurationOf({ pods }: NodeGraph): number | undefined {
  return durationIn(pods.get(CONTROLLER_MANAGER), FLAG) ?? durationIn(pods.get(CONTROLLER_MANAGER), OLD_FLAG);
}

/** Whether the certificate that this node's kubelet rotates lasts longer than one of `validity` would. */
export function kubeletOutlasts(node: NodeGraph, validity: number, now: Date): boolean {
  const credential = find(node, "credential", node.roles.kubeletClient);
  // The margin is for a signer whose clock is ahead.
  return credential?.renewer === "kubelet" && credential.certificate.notAfter > later(now, validity + BACKDATING);
}

/** Undefined without a manifest, or if neither its image nor its flags tell the spelling. */
export function signingFlagName({ pods }: NodeGraph): string | undefined {
  const pod = pods.get(CONTROLLER_MANAGER);
  if (pod?.version) return isAtLeast(pod.version, 1, 19) ? FLAG : OLD_FLAG;
  return [FLAG, OLD_FLAG].find((flag) => pod?.flags.has(flag));
}

/** The flag in this version's spelling, and the other spelling removed. Throws where that can't be known. */
export function signingFlags(node: NodeGraph, validity: number): FlagChanges {
  const [pod, name] = [node.pods.get(CONTROLLER_MANAGER), signingFlagName(node)];
  if (!pod) {
    throw new KubetrustError(`cannot set --${FLAG}: this node has no manifest of ${CONTROLLER_MANAGER}`, {
      fix: `give --${FLAG}=${goDuration(validity)} to it where it runs`,
    });
  }
  if (!name) {
    throw new KubetrustError(`cannot set --${FLAG}: the image in ${pod.path} does not tell its version`, {
      fix: `add the flag there once, as --${OLD_FLAG} before 1.19`,
    });
  }
  const value = durationIn(pod, name) === validity ? flagOf(pod, name) : undefined;
  return { [name]: value ?? goDuration(validity), [name === FLAG ? OLD_FLAG : FLAG]: null };
}

/** The restart that gives the controller-manager these flags, or undefined if it has them. */
export function signingRestart(node: NodeGraph, flags: FlagChanges): Extract<Step, { action: "restart" }> | undefined {
  const pod = node.pods.get(CONTROLLER_MANAGER);
  const owed = pendingRestarts(node.files).find(({ consumer }) => consumer === CONTROLLER_MANAGER)?.flags ?? {};
  const entries = Object.entries(flags);
  const isSet = entries.every(
    ([name, value]) => (flagOf(pod, name) ?? null) === value && (owed[name] ?? value) === value,
  );
  if (isSet) return undefined;
  const needed = Object.fromEntries(entries.filter(([name, value]) => value !== null || pod?.flags.has(name)));
  return { action: "restart", consumer: CONTROLLER_MANAGER, reason: "its signing duration changes", flags: needed };
}
