// The agent's settings for worker recovery.

import { isIP } from "node:net";
import { parseDuration } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import type { Endpoint } from "../../../core/kubeconfig/read.ts";
import type { ListenAddress } from "../../../system/runtime/server.ts";

export const RECOVERY_PORT = 9796;

export interface WorkerRecoverySettings {
  /** How long after its certificate's end a worker may recover. Without it, recovery is off. */
  readonly workerRecovery?: number | undefined;
  readonly recoveryListen?: ListenAddress | undefined;
  readonly recoveryServer?: readonly Endpoint[] | undefined;
  readonly once?: boolean | undefined;
}

export function parseRecoveryLimit(text: string): number {
  const limit = parseDuration(text);
  if (limit > 0) return limit;
  throw new InputError("with a limit of 0, no worker could recover", { fix: "give one such as 30d, or leave it out" });
}

/** `cp1`, `cp1:9796`, `2001:db8::1` or `[2001:db8::1]:9796`. */
export function parseRecoveryServer(typed: string): Endpoint {
  const text = typed.trim();
  if (isIP(text)) return { host: text, port: RECOVERY_PORT };
  const [, bracketed = "", plain, digits] = /^(?:\[([^\]]+)\]|([\w.-]{1,253}))(?::(\d{1,5}))?$/.exec(text) ?? [];
  const [host, port] = [isIP(bracketed) ? bracketed : plain, Number(digits ?? RECOVERY_PORT)];
  if (host !== undefined && port > 0 && port <= 65535) return { host, port };
  throw new InputError(`"${typed.slice(0, 64)}" is not a host with an optional port`, {
    fix: `write it like cp1.example.com, 192.0.2.10:${RECOVERY_PORT} or [2001:db8::1]:${RECOVERY_PORT}`,
  });
}
