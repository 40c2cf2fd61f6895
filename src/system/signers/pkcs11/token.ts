// Finds the token that a URI names. It needs no login.
import { count, printable } from "../../../core/base/text.ts";
import { SignerError } from "../../../core/x509/signer.ts";
import type { Pkcs11Uri } from "../uri.ts";
import { parseTokens, type Token } from "./listing.ts";
import { MODULE_FIX, runTool } from "./tool.ts";

/** Labels for a message. */
export function listed(labels: readonly string[]): string {
  const shown = labels.slice(0, 10).map((label) => `"${printable(label)}"`);
  return [...shown, ...(labels.length > 10 ? ["and more"] : [])].join(", ");
}

export async function findToken(uri: Pkcs11Uri): Promise<Token> {
  const tokens = parseTokens((await runTool(uri, ["--list-slots"])).toString());
  const [token, ...others] = tokens.filter((each) => [...uri.token].every(([name, value]) => each[name] === value));
  if (!token) {
    const present = tokens.length > 0 ? `; it has ${listed(tokens.map((each) => each.token))}` : "";
    const fix = present ? `check the URI's ${[...uri.token.keys()].join(", ")}; or ${MODULE_FIX}` : MODULE_FIX;
    throw new SignerError(uri.text, "unreachable", `the module has no such token${present}`, { fix });
  }
  if (others.length === 0) return token;
  throw new SignerError(uri.text, "settings", `${count(others.length + 1, "token")} match it`, {
    fix: `add serial= to the URI, with one of ${listed([token, ...others].map(({ serial }) => serial))}`,
  });
}
