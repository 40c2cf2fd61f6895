import type { Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { LAYOUTS } from "../../../system/layouts/discover.ts";
import { parseKeyUri, requireNoPinValue } from "../../../system/signers/uri.ts";
import { HELP_GROUPS, repeatableOption } from "./common.ts";

const AUTHORITIES: readonly string[] = [...new Set(LAYOUTS.flatMap(({ names }) => names.authorities))];

/** Adds one `NAME=URI` to a map of CA names to URIs. */
export function parseCaKey(text: string, previous: Readonly<Record<string, string>> = {}): Record<string, string> {
  requireNoPinValue(text);
  const [, name, uri] = /^([\w./-]{1,64})=(.*)$/s.exec(text.trim()) ?? [];
  if (name === undefined || uri === undefined) {
    throw new InputError("it must be a CA's name, an equals sign and the URI of its key", {
      fix: "write it like ca=vault://transit/kubernetes-ca",
    });
  }
  if (!AUTHORITIES.includes(name))
    throw new InputError(`no CA is named "${name}"`, { fix: suggestion(name, AUTHORITIES) });
  if (name in previous) throw new InputError(`${name} is given twice`);
  return { ...previous, [name]: parseKeyUri(uri).text };
}

export interface CaKeyFlags {
  readonly caKeys?: Readonly<Record<string, string>>;
}

/** `--ca-key`, whose value is `caKeys`, as in `DiscoveryOptions`. */
export function caKeyOption(): Option {
  const help = "the pkcs11: or vault:// URI of a CA's key that is in a signer (an HSM or Vault)";
  const option = repeatableOption("--ca-key <name=uri>", help, parseCaKey).helpGroup(HELP_GROUPS.node);
  return Object.assign(option, { attributeName: (): string => "caKeys" });
}
