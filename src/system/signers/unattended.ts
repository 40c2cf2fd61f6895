// A unit has none of the variables of the shell that installed it, so a signer that works there may fail under systemd.
import { InputError } from "../../core/base/errors.ts";
import type { Notice } from "../../core/trust/plan.ts";
import type { NodeFiles } from "../host/files.ts";
import { ENVIRONMENT_FILE, storedVariables } from "./environment.ts";
import { parseKeyUri } from "./uri.ts";

const VAULT_VARIABLES =
  /^(VAULT|BAO)_(ADDR|AGENT_ADDR|TOKEN|TOKEN_PATH|CACERT|CAPATH|CLIENT_CERT|CLIENT_KEY|NAMESPACE|TLS_SERVER_NAME)$/;
const MODULE_VARIABLES = /^SOFTHSM2_CONF$|PKCS11/;

/** Says what the agent's units would lack for these keys. It names variables, and never their values. */
export function unattendedNotices(files: NodeFiles, uris: readonly string[]): Notice[] {
  // The variables are those of this machine, which under --root is not the node.
  if (files.root !== "/") return [];
  const kinds = new Set(uris.map((uri) => parseKeyUri(uri).kind));
  if (kinds.size === 0) return [];
  let stored: string[];
  try {
    stored = Object.keys(storedVariables());
  } catch (error) {
    if (error instanceof InputError) return [{ message: error.message, fix: error.fix }];
    throw error;
  }
  const isRead = (name: string): boolean =>
    (kinds.has("vault") && VAULT_VARIABLES.test(name)) || (kinds.has("pkcs11") && MODULE_VARIABLES.test(name));
  const own = Object.keys(process.env).filter(isRead);
  const needsAddress = kinds.has("vault") && !own.some((name) => name.endsWith("_ADDR"));
  const covered = new Set(stored.map(purposeOf));
  const lacking = [...own, ...(needsAddress ? ["VAULT_ADDR"] : [])].filter((name) => !covered.has(purposeOf(name)));
  if (lacking.length === 0) return [];
  return [
    {
      message: `the agent's units will not have ${lacking.sort().join(", ")}, so they may not reach the signer`,
      fix: `put each in ${ENVIRONMENT_FILE} as NAME=VALUE, and give that file the mode 0600`,
    },
  ];
}

/** Variables that can stand in for one another have the same purpose. */
function purposeOf(name: string): string {
  return name
    .replace(/^(VAULT|BAO)_(AGENT_)?/, "")
    .replace("TOKEN_PATH", "TOKEN")
    .replace("CAPATH", "CACERT");
}
