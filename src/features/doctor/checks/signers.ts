// Checks the CAs whose keys are in an HSM or Vault.

import { statSync } from "node:fs";
import { shellQuote } from "../../../core/base/text.ts";
import { ENVIRONMENT_FILE } from "../../../system/signers/environment.ts";
import { probeSigner, remoteAuthorities } from "../../../system/signers/probe.ts";
import { parseKeyUri } from "../../../system/signers/uri.ts";
import { type Diagnosis, type Examination, knownRotation } from "../examination.ts";
import { command } from "../fixes.ts";

/** A rotation removes the file itself. A file with another key is reported as damage. */
export function checkKeysBesideSigners(exam: Examination): Diagnosis[] {
  if (exam.lone || knownRotation(exam)) return [];
  return remoteAuthorities(exam.node)
    .filter(({ key }) => key !== undefined)
    .map(({ name, keyLocation: { path }, signer }) => ({
      code: "key-beside-signer",
      severity: "warning",
      subject: path,
      message: `the key of ${name} is at ${signer.uri}, and ${path} still holds a copy`,
      fix: command(exam, "repair", "key-file", name),
    }));
}

/** Whoever can read a PIN or a token can sign as the CA. These files are this machine's, even under `--root`. */
export function checkSignerSecrets({ node, lone }: Examination): Diagnosis[] {
  const uris = lone ? [] : remoteAuthorities(node).map(({ signer }) => parseKeyUri(signer.uri));
  const paths = new Set(uris.map((uri) => (uri.kind === "pkcs11" ? uri.pinFile : ENVIRONMENT_FILE)));
  return [...paths].filter(isOpenToAll).map((path) => ({
    code: "loose-permissions",
    severity: "warning",
    subject: path,
    message: `${path} gives access to a signer, and every user can read or change it`,
    fix: `chmod o-rwx ${shellQuote(path)}`,
  }));
}

function isOpenToAll(path: string): boolean {
  try {
    return (statSync(path).mode & 0o006) !== 0;
  } catch {
    // A probe reports a file that can't be read.
    return false;
  }
}

/** Asks each signer for one signature. */
export async function probeSigners({ node, lone, isLive }: Examination): Promise<Diagnosis[]> {
  const probes = (isLive && !lone ? remoteAuthorities(node) : []).map(
    async ({ name, signer }): Promise<Diagnosis[]> => {
      const error = await probeSigner(signer);
      if (!error) return [];
      const [message, fix] = [`${name} can't sign: ${error.message}`, error.fix ?? "look at the signer's log"];
      return [{ code: "signer-failing", severity: "error", subject: signer.uri, message, fix }];
    },
  );
  return (await Promise.all(probes)).flat();
}
