// Runs a kubeconfig's exec plugin, as the cloud providers and kubelogin use them, on the terms that client-go gives it.

import { type ChildProcess, spawn } from "node:child_process";
import { once } from "node:events";
import { Socket } from "node:net";
import { dirname, resolve } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { isatty } from "node:tty";
import { MINUTE } from "../../core/base/duration.ts";
import { codeOf, InputError, KubetrustError } from "../../core/base/errors.ts";
import { escapeDirection } from "../../core/base/text.ts";
import type { Mapping } from "../../core/base/yaml.ts";
import { isMapping, listAt, stringAt, valueAt } from "../../core/base/yaml.ts";
import type { Credentials, Refresh } from "./transport.ts";

const MAX_OUTPUT_BYTES: number = 1024 * 1024;
const MAX_QUOTED: number = 500;
/** Without a terminal, a plugin that hangs is ended, so that a later request can run it again. */
const UNATTENDED_LIMIT: number = MINUTE;

export interface Plugin {
  readonly refresh: Refresh;
  /** It has a terminal, so it may be waiting for a person who types, or who logs in with a browser. */
  readonly isAttended: boolean;
}

interface Invocation {
  readonly program: string;
  readonly args: readonly string[];
  readonly env: Readonly<Record<string, string>>;
  /** Whether it gets standard input. */
  readonly interactive: boolean;
  readonly isAttended: boolean;
}

/** One command may open several clients from one kubeconfig. They share a plugin's credential, so a person is asked once. */
const shared: Map<string, Refresh> = new Map();
/** Plugins take turns at the terminal. */
let terminalIsFree: Promise<unknown> = Promise.resolve();

/**
 * Resolves to the plugin's output. Its standard error goes to ours, since it may tell a person what to do. If that is no
 * terminal, a failure also quotes it, for those who see only the error: in JSON, in an Event, or as the library's caller.
 */
async function execute(invocation: Invocation, failure: (why: string) => Error): Promise<string> {
  const { program, args, env, interactive, isAttended } = invocation;
  const child: ChildProcess = spawn(program, args, {
    env: { ...process.env, ...env },
    stdio: [interactive ? "inherit" : "ignore", "pipe", isatty(2) ? "inherit" : "pipe"],
  });
  const { stdout, stderr } = child;
  let [output, said, endedFor]: [string, string, string | undefined] = ["", "", undefined];
  const end = (why: string): void => {
    endedFor = why;
    child.kill("SIGKILL");
    stdout?.destroy();
  };
  const timer: NodeJS.Timeout | undefined = isAttended
    ? undefined
    : setTimeout(end, UNATTENDED_LIMIT, "it did not finish within a minute");
  stdout?.setEncoding("utf8").on("data", (chunk: string) => {
    output += chunk;
    if (output.length > MAX_OUTPUT_BYTES) end("it printed more than the limit of 1 MiB");
  });
  stderr?.setEncoding("utf8").on("data", (chunk: string) => {
    process.stderr.write(escapeDirection(chunk));
    said = (said + chunk).slice(-MAX_QUOTED);
  });
  // A browser that the plugin opened may keep its standard error open, so nothing waits long for the end of that.
  if (stderr instanceof Socket) stderr.unref();
  const [[status, signal]]: [unknown[], unknown] = await Promise.all([
    once(child, "exit"),
    stdout && once(stdout, "close"),
  ])
    .catch((error: unknown) => {
      // Node's own error holds the arguments, which may hold a secret.
      throw failure(codeOf(error) === "ENOENT" ? "it is not installed" : `it can't be started: ${codeOf(error)}`);
    })
    .finally(() => clearTimeout(timer));
  if (endedFor) throw failure(endedFor);
  if (status === 0) return output;
  if (stderr?.readable) await sleep(100);
  throw failure(said.trim() || `it exited with ${status ?? signal}`);
}

/** Keeps a credential until it expires or is refused. Requests that need one at the same time wait for the same run. */
function refresherOf(invocation: Invocation, failure: (why: string) => Error): Refresh {
  let last: Mapping | undefined;
  let running: Promise<void> | undefined;
  async function run(): Promise<void> {
    const start = (): Promise<string> => execute(invocation, failure);
    const output: Promise<string> = invocation.isAttended ? terminalIsFree.then(start) : start();
    if (invocation.isAttended) terminalIsFree = output.catch(() => undefined);
    const status: unknown = statusIn(await output);
    if (!isMapping(status)) throw failure("it did not print an ExecCredential");
    last = status;
  }
  return async (refused): Promise<Credentials> => {
    if (refused || Date.parse(stringAt(last, "expirationTimestamp") ?? "") <= Date.now()) last = undefined;
    if (!last) {
      running ??= run().finally(() => {
        running = undefined;
      });
      await running;
    }
    const [certificate, key] = [stringAt(last, "clientCertificateData"), stringAt(last, "clientKeyData")];
    return { token: stringAt(last, "token"), ...(certificate && { certificate, key }) };
  };
}

/** How to get a user's credentials from its plugin, if it has one. `cluster` is for `provideClusterInfo`. */
export function pluginOf(user: Mapping, source: string, cluster: Mapping): Plugin | undefined {
  const command = stringAt(user, "exec", "command");
  if (command === undefined) {
    const token = stringAt(user, "auth-provider", "config", "id-token");
    return token === undefined
      ? undefined
      : { refresh: async (): Promise<Credentials> => ({ token }), isAttended: false };
  }
  const name: string = `the credential plugin ${command} of ${source}`;
  const mode: string = stringAt(user, "exec", "interactiveMode") ?? "IfAvailable";
  if (!["Never", "IfAvailable", "Always"].includes(mode))
    throw new InputError(`${name} has an interactiveMode other than Never, IfAvailable or Always`);
  const interactive: boolean = mode !== "Never" && isatty(0);
  if (mode === "Always" && !interactive) {
    const refusal: KubetrustError = new KubetrustError(
      `${name} has interactiveMode: Always, and standard input is not a terminal`,
      {
        fix: "run this at a terminal, with nothing piped to it",
        failure: "api-denied",
      },
    );
    return { refresh: (): Promise<Credentials> => Promise.reject(refusal), isAttended: false };
  }
  const spec = { interactive, ...(valueAt(user, "exec", "provideClusterInfo") === true && { cluster }) };
  const variables = listAt(user, "exec", "env").map((each) => [stringAt(each, "name"), valueAt(each, "value") ?? ""]);
  const invocation: Invocation = {
    program: command.includes("/") ? resolve(dirname(source), command) : command,
    args: listAt(user, "exec", "args").map(String),
    env: {
      ...Object.fromEntries(variables),
      KUBERNETES_EXEC_INFO: JSON.stringify({
        apiVersion: stringAt(user, "exec", "apiVersion"),
        kind: "ExecCredential",
        spec,
      }),
    },
    interactive,
    isAttended: interactive || isatty(2),
  };
  const failure = (why: string): KubetrustError =>
    new KubetrustError(`${name} failed: ${why}`, { fix: stringAt(user, "exec", "installHint"), failure: "api-denied" });
  const key: string = JSON.stringify([invocation, source, cluster.server]);
  const refresh: Refresh = shared.get(key) ?? refresherOf(invocation, failure);
  shared.set(key, refresh);
  return { refresh, isAttended: invocation.isAttended };
}

/** Parse errors are dropped, because they would quote the plugin's output, which holds its token. */
function statusIn(output: string): unknown {
  try {
    return valueAt(JSON.parse(output), "status");
  } catch {
    return undefined;
  }
}
