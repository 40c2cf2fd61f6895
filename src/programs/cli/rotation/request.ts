// `rotate-ca --request` writes the certificate request for a new CA that another CA is to sign.
import { existsSync, writeFileSync } from "node:fs";
import { InputError } from "../../../core/base/errors.ts";
import { printable, shellQuote } from "../../../core/base/text.ts";
import { authorityIdentity } from "../../../core/x509/identity.ts";
import { signCsr } from "../../../core/x509/issue.ts";
import { keyId } from "../../../core/x509/key.ts";
import { keySigner } from "../../../core/x509/signer.ts";
import { IN_FILE, newSigner, placeKeyFix, unplacedKeyError } from "../../../features/rotation/keys/new-keys.ts";
import { keyForRequest, waitingKeyPath } from "../../../features/rotation/keys/requests.ts";
import { parseTargets, requireTargeted, rotatableAuthority } from "../../../features/rotation/node/start.ts";
import { successorName } from "../../../features/rotation/plan/succession.ts";
import { TOKEN_KEY } from "../../../features/rotation/plan/targets.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { writeError } from "../../../system/host/write-error.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { withNode } from "../../../system/node/apply.ts";
import { changeOptionsOf } from "../options/change.ts";
import { changeFields, printResult } from "../output/result.ts";
import { note } from "../output/terminal.ts";
import type { RotateFlags } from "./flags.ts";

/** X.509 allows no longer common name. */
const MAX_COMMON_NAME = 64;

export function parseCommonName(written: string): string {
  const name = written.trim();
  if (name !== "" && [...name].length <= MAX_COMMON_NAME && !/\p{Cc}/u.test(name)) return name;
  throw new InputError(`a common name has 1 to ${MAX_COMMON_NAME} characters, on one line`);
}

export async function writeRequest(
  files: NodeFiles,
  typed: readonly string[],
  path: string,
  flags: RotateFlags,
): Promise<void> {
  const { certDir, caKeys, newCaKey = {}, keyType } = flags;
  const [name = "", another] = parseTargets(typed);
  if (another || name === TOKEN_KEY) throw new InputError("--request is for one CA at a time");
  requireTargeted(Object.keys(newCaKey), [name]);
  const node = discoverNode(files, { certDir, caKeys });
  const old = rotatableAuthority(node, name, true);
  if (old.signer && newCaKey[name] === undefined) throw unplacedKeyError(old, placeKeyFix(name));
  if (path !== "-" && existsSync(path)) throw new InputError(`${path} exists already`, { fix: "name another file" });
  const uri = newCaKey[name] === IN_FILE ? undefined : newCaKey[name];
  const commonName = flags.commonName ?? successorName(old, new Date());
  const key = uri ?? waitingKeyPath(files, name);
  const result = { name, commonName, key, path };
  if (flags.dryRun) {
    if (uri) await newSigner(node, old, uri, { keyType, ifMissing: "preview" });
    const text = `Dry run: nothing was written. It would request "${commonName}" for the key at ${key}.`;
    return printResult(flags.output, { ...result, ...changeFields(true, true) }, () => `${printable(text)}\n`);
  }

  const signer = await withNode(files, changeOptionsOf("rotate-ca", flags), async () =>
    uri
      ? await newSigner(node, old, uri, { keyType, ifMissing: "create" })
      : keySigner(await keyForRequest(node, old, keyType)),
  );
  const request = await signCsr(authorityIdentity(commonName), signer);
  try {
    if (path !== "-") writeFileSync(path, request, { mode: 0o644, flag: "wx" });
  } catch (cause) {
    throw writeError(`cannot write ${path}`, cause, "run this again; it uses the same key");
  }
  printResult(
    flags.output,
    { ...result, ...changeFields(false, path !== "-"), keyId: keyId(signer.publicKey), request },
    () => (path === "-" ? request : `${printable(`Wrote the request for "${commonName}" to ${path}.`)}\n`),
  );
  const withKey = uri ? ` --new-ca-key ${shellQuote(`${name}=${uri}`)}` : "";
  note(`its key is at ${key}`);
  note(`have it signed as a CA, and then run: kubetrust rotate-ca ${name} --new-cert FILE${withKey}`);
}
