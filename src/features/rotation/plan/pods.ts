// Finds the pods that may trust only an earlier cluster CA. Most clients read their CA file once, when they start.

import { listAt, stringAt } from "../../../core/base/yaml.ts";
import { RELOADS_CA } from "../../../core/trust/annotations.ts";

const ROOT_CA = "kube-root-ca.crt";
/** Before Kubernetes 1.21 this is a Secret volume, which can be recognised only by its mount path. */
const SERVICE_ACCOUNT = /^(\/var)?\/run\/secrets\/kubernetes\.io\/serviceaccount\/?$/;

function givesApiAccess(volume: unknown): boolean {
  return [volume, ...listAt(volume, "projected", "sources")].some(
    (source) =>
      stringAt(source, "configMap", "name") === ROOT_CA ||
      stringAt(source, "serviceAccountToken", "path") !== undefined,
  );
}

/**
 * Whether a container of `pod` that is given a service-account token or the cluster's CA has run since before `time`.
 */
export function mayHoldCaFromBefore(pod: unknown, time: Date): boolean {
  if (stringAt(pod, "metadata", "annotations", RELOADS_CA) === "true") return false;
  const volumes = listAt(pod, "spec", "volumes")
    .filter(givesApiAccess)
    .map((volume) => stringAt(volume, "name"));
  const isGiven = (container: unknown): boolean =>
    listAt(container, "volumeMounts").some(
      (mount) => volumes.includes(stringAt(mount, "name")) || SERVICE_ACCOUNT.test(stringAt(mount, "mountPath") ?? ""),
    ) || listAt(container, "env").some((each) => stringAt(each, "valueFrom", "configMapKeyRef", "name") === ROOT_CA);
  const given = [...listAt(pod, "spec", "initContainers"), ...listAt(pod, "spec", "containers")]
    .filter(isGiven)
    .map((container) => stringAt(container, "name"));
  return [...listAt(pod, "status", "initContainerStatuses"), ...listAt(pod, "status", "containerStatuses")].some(
    (status) =>
      given.includes(stringAt(status, "name")) &&
      Date.parse(stringAt(status, "state", "running", "startedAt") ?? "") < time.getTime(),
  );
}
