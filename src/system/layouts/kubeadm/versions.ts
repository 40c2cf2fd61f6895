// Changes of kubeadm that came out in a patch release of several minor versions at once.
import type { KeyObject } from "node:crypto";
import { KubetrustError } from "../../../core/base/errors.ts";
import { isAtLeast } from "../reload.ts";
import type { Version } from "../static-pod.ts";

/** For each minor version of 1 that got it later, the first patch that has it. All minor versions after those have it. */
type Backport = Readonly<Record<number, number>>;

/** A role binding for its name, in place of a group of administrators, lets the API server use the kubelet's API. */
const KUBELET_CLIENT_BINDING: Backport = { 33: 12, 34: 8, 35: 5, 36: 1 };
const ECDSA_TOKEN_KEY: Backport = { 22: 15, 23: 12, 24: 6, 25: 2 };

/** Undefined if the version does not tell. */
function has(version: Version | undefined, backport: Backport): boolean | undefined {
  if (version === undefined) return undefined;
  const [major, minor, patch] = version;
  const first = major === 1 ? backport[minor] : undefined;
  if (first === undefined) return isAtLeast(version, 1, Math.max(...Object.keys(backport).map(Number)));
  return patch === undefined ? undefined : patch >= first;
}

/** False if the version does not tell, since a certificate in the group works with and without the binding. */
export function bindsKubeletClient(version: Version | undefined): boolean {
  return has(version, KUBELET_CLIENT_BINDING) ?? false;
}

/** Refuses a new service-account key with which this version of kubeadm could join no control-plane node. */
export function requireJoinableTokenKey(key: KeyObject, version: Version | undefined): void {
  if (key.asymmetricKeyType === "rsa" || has(version, ECDSA_TOKEN_KEY) !== false) return;
  throw new KubetrustError(
    `refusing an ECDSA sa.key: kubeadm ${version?.join(".")} reads only an RSA one when a control-plane node joins`,
    { fix: "give --key-type rsa-2048, or first upgrade to 1.22.15, 1.23.12, 1.24.6, 1.25.2 or later" },
  );
}
