// Runs OpenSC's pkcs11-tool. The PIN reaches it only through its environment.
import { spawn } from "node:child_process";
import { statSync } from "node:fs";
import { formatDuration } from "../../../core/base/duration.ts";
import { codeOf, InputError } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";
import { SignerError, type SignerFailure } from "../../../core/x509/signer.ts";
import { causeOf } from "../../host/read-file.ts";
import { ENVIRONMENT_FILE, storedVariables, timeLimit } from "../environment.ts";
import type { Pkcs11Uri } from "../uri.ts";

const PIN_VARIABLE = "KUBETRUST_PKCS11_PIN";
const MAX_OUTPUT = 16 * 1024 * 1024;

export interface ToolInput {
  readonly pin?: string | undefined;
  readonly stdin?: Buffer | undefined;
}

export const MODULE_FIX: string = `check that the device is connected, and that the module's variables are in ${ENVIRONMENT_FILE}`;

/** The module is code that runs with kubetrust's rights, and is given the PIN. */
function requireTrustedModule(path: string): void {
  let isTrusted: boolean;
  try {
    const { uid, mode } = statSync(path);
    // In a user namespace, the files of the host's root have another owner, as /usr shows.
    isTrusted = [0, statSync("/usr").uid, process.getuid?.()].includes(uid) && (mode & 0o002) === 0;
  } catch (cause) {
    throw new InputError(`cannot read ${path}: ${causeOf(cause)}`, { fix: "check the URI's module-path" });
  }
  if (!isTrusted)
    throw new InputError(`another user can change ${path}`, { fix: "give it to root, with the mode 0755" });
}

/** Resolves to standard output. */
export function runTool(uri: Pkcs11Uri, args: readonly string[], { pin, stdin }: ToolInput = {}): Promise<Buffer> {
  requireTrustedModule(uri.modulePath);
  const variables = Object.entries({ ...storedVariables(), ...process.env });
  const env = Object.fromEntries(variables.filter(([name]) => !/^(VAULT|BAO)_/.test(name)));
  const limit = timeLimit("KUBETRUST_PKCS11_TIMEOUT", env.KUBETRUST_PKCS11_TIMEOUT);
  const login = pin === undefined ? [] : ["--login", "--pin", `env:${PIN_VARIABLE}`];
  const child = spawn("pkcs11-tool", ["--module", uri.modulePath, ...login, ...args], {
    env: { ...env, [PIN_VARIABLE]: pin },
  });
  return new Promise<Buffer>((resolve, reject) => {
    const output: Buffer[] = [];
    let [size, complaint] = [0, ""];
    // A process that is stuck in a driver may outlive the signal, so its end is not waited for.
    const giveUp = (error: SignerError): void => {
      clearTimeout(timer);
      child.kill("SIGKILL");
      for (const stream of [child.stdin, child.stdout, child.stderr]) stream.destroy();
      child.unref();
      reject(error);
    };
    const timer = setTimeout(() => {
      const fix = "check the device and its network, or raise KUBETRUST_PKCS11_TIMEOUT";
      giveUp(new SignerError(uri.text, "timeout", `it did not answer within ${formatDuration(limit)}`, { fix }));
    }, limit);
    child.on("error", (error) => {
      const cause = codeOf(error) === "ENOENT" ? "it is not on PATH" : causeOf(error);
      const fix = "install OpenSC, whose package is named opensc";
      giveUp(new SignerError(uri.text, "settings", `cannot run pkcs11-tool: ${cause}`, { fix }));
    });
    child.stdout.on("data", (chunk: Buffer) => {
      output.push(chunk);
      size += chunk.length;
      if (size > MAX_OUTPUT) giveUp(new SignerError(uri.text, "failed", "pkcs11-tool printed more than 16 MiB"));
    });
    child.stderr.setEncoding("utf8").on("data", (text: string) => {
      complaint = (complaint + text).slice(-65_536);
    });
    child.on("close", (status, signal) => {
      clearTimeout(timer);
      if (status === 0) resolve(Buffer.concat(output));
      else reject(failure(uri, complaint, pin, signal ?? `status ${status}`));
    });
    // The tool may end without reading its input.
    child.stdin.on("error", () => undefined).end(stdin);
  });
}

const FAILURES: readonly (readonly [RegExp, SignerFailure, fix: string])[] = [
  [/CKR_PIN_(INCORRECT|INVALID|LEN_RANGE|EXPIRED|LOCKED)/, "pin", "correct the PIN's file"],
  [
    /Failed to load pkcs11 module/,
    "settings",
    "check that the URI's module-path is a PKCS#11 library for this machine",
  ],
  [/C_Initialize|No slot|CKR_(DEVICE|TOKEN_NOT|SLOT_ID|SESSION)/, "unreachable", MODULE_FIX],
  [/CKR_(KEY_FUNCTION|MECHANISM)|not supported/, "forbidden", "let the key sign with CKM_RSA_PKCS or CKM_ECDSA"],
];

/** Only the tool's own lines about an error are repeated, since a module's debugging output may hold the PIN. */
function failure(uri: Pkcs11Uri, complaint: string, pin: string | undefined, end: string): SignerError {
  const lines = complaint.split("\n").filter((line) => /^(error: |sc_dlopen|No slot)/.test(line));
  const said = lines.join("; ").replace(/error: (PKCS11 function )?/g, "");
  const [, reason = "failed", fix = "look at the device's log"] = FAILURES.find(([each]) => each.test(said)) ?? [];
  const words = printable((pin ? said.replaceAll(pin, "[PIN]") : said).slice(0, 300));
  return new SignerError(uri.text, reason, words ? `pkcs11-tool says: ${words}` : `pkcs11-tool exited with ${end}`, {
    fix,
  });
}
