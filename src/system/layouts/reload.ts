import { MINUTE, SECOND } from "../../core/base/duration.ts";
import type { Reload } from "../../core/trust/model.ts";
import type { Version } from "./static-pod.ts";

/** What a process uses a file for. Anything else, such as a client's CAs, is read once at start. */
export type FileUse = "serving" | "client-ca" | "etcd-client" | "kubelet-client" | "proxy-client" | "etcd-own" | "once";

export function isAtLeast(version: Version | undefined, major: number, minor: number): boolean {
  return version !== undefined && (version[0] > major || (version[0] === major && version[1] >= minor));
}

/** How soon a process of this version reloads a changed file. An old or unknown version needs a restart. */
export function reloadRule(use: FileUse, version: Version | undefined): Reload {
  // The API server has watched its files since 1.23; from 1.17 it polled them once a minute.
  const watched = isAtLeast(version, 1, 23) ? 2 * SECOND : MINUTE;
  switch (use) {
    case "serving":
    case "client-ca":
      return isAtLeast(version, 1, 17) ? watched : "restart";
    case "etcd-client":
      return isAtLeast(version, 1, 17) ? 0 : "restart";
    case "proxy-client":
      return isAtLeast(version, 1, 20) ? watched : "restart";
    case "kubelet-client":
      // client-go polls the certificate file every five minutes.
      return isAtLeast(version, 1, 20) ? 5 * MINUTE : "restart";
    case "etcd-own":
      return isAtLeast(version, 3, 4) ? 0 : "restart";
    case "once":
      return "restart";
  }
}
