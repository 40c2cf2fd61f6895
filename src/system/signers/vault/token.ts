// Keeps Vault's token alive. Unless it is renewed, a token ends after 32 days by default, and the CA can't sign then.
import { SECOND } from "../../../core/base/duration.ts";
import { valueAt } from "../../../core/base/yaml.ts";
import type { TokenLife } from "../backend.ts";
import { callVault } from "./client.ts";
import type { VaultSettings } from "./settings.ts";

function durationAt(answer: unknown, ...path: readonly string[]): number {
  const seconds = valueAt(answer, ...path);
  return typeof seconds === "number" ? seconds * SECOND : 0;
}

/** Renews the token once a tenth of its TTL has passed. Both calls are in Vault's default policy. */
export async function renewToken(uri: string, settings: VaultSettings): Promise<TokenLife | undefined> {
  // Without a token, a Vault Agent or Proxy adds its own, and renews that itself.
  if (!settings.token) return undefined;
  const token = await callVault(uri, settings, "auth/token/lookup-self");
  if (!valueAt(token, "data", "expire_time")) return undefined;
  const [left, lifetime] = [durationAt(token, "data", "ttl"), durationAt(token, "data", "creation_ttl")];
  if (valueAt(token, "data", "renewable") !== true || left > 0.9 * lifetime) return { left, lifetime };
  // Without an increment, Vault grants only as much as at the last renewal.
  const renewed = await callVault(uri, settings, "auth/token/renew-self", { increment: lifetime / SECOND });
  return { left: durationAt(renewed, "auth", "lease_duration"), lifetime };
}
