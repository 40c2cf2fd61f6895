// Changes to kubeadm that were backported to patch releases of several minor versions.
import type { KeyObject } from "node:crypto";
import { KubetrustError } from "../../../core/base/errors.ts";
import { isAtLeast } from "../reload.ts";
import type { Version } from "../static-pod.ts";

/**
 * Maps each 1.x minor version that got the backport to its first patch with the change. Later minor versions all have
 * it.
 */
type Backport = Readonly<Record<number, number>>;

/** The API server's access to the kubelet API comes from a role binding for its user name, not from an admin group. */
const KUBELET_CLIENT_BINDING: Backport = { 33: 12, 34: 8, 35: 5, 36: 1 };
const ECDSA_TOKEN_KEY: Backport = { 22: 15, 23: 12, 24: 6, 25: 2 };

/**
 * Whether a version has the change, or undefined if the version is unknown or lacks the patch number that decides it.
 */
function has(version: Version | undefined, backport: Backport): boolean | undefined {
  if (version === undefined) return undefined;
  const [major, minor, patch] = version;
  const first = major === 1 ? backport[minor] : undefined;
  if (first === undefined) return isAtLeast(version, 1, Math.max(...Object.keys(backport).map(Number)));
  return patch === undefined ? undefined : patch >= first;
}

/** Returns false if that is unknown, since a certificate in the admin group works with or without the binding. */
export function bindsKubeletClient(version: Version | undefined): boolean {
  return has(version, KUBELET_CLIENT_BINDING) ?? false;
}

/** Rejects a new service-account key that would keep this version of kubeadm from joining control-plane nodes. */
export function requireJoinableTokenKey(key: KeyObject, version: Version | undefined): void {
  if (key.asymmetricKeyType === "rsa" || has(version, ECDSA_TOKEN_KEY) !== false) return;
  throw new KubetrustError(
    `refusing an ECDSA sa.key: kubeadm ${version?.join(".")} reads only an RSA one when a control-plane node joins`,
    {
      fix: "give --key-type rsa-2048, or first upgrade kubeadm: 1.22.15, 1.23.12, 1.24.6 and 1.25.2 are the first of their minor versions that read it",
      failure: "refused",
    },
  );
}
