// Runs the real commands inside the test's own process, which is what makes thousands of sequences affordable.
// A kill, the clock and the terminal are stood in for at the boundary of Node's own modules.
import { AsyncLocalStorage } from "node:async_hooks";
import crypto from "node:crypto";
import fs from "node:fs";
import { syncBuiltinESMExports } from "node:module";
import { PassThrough } from "node:stream";
import { KubetrustError } from "../../src/core/base/errors.ts";
import { dutiesOf } from "../../src/programs/agent/duties.ts";
import { endOutput } from "../../src/programs/cli/output/result.ts";
import { buildProgram } from "../../src/programs/cli/program.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { runDuties } from "../../src/system/runtime/agent/loop.ts";
import { AgentMetrics } from "../../src/system/runtime/agent/metrics.ts";
import { WatchedNode } from "../../src/system/runtime/agent/watched-node.ts";
import { createLog } from "../../src/system/runtime/log.ts";
import { remembered } from "./view.ts";

export interface Result {
  /** `killed` has no exit status. */
  status: "ok" | "failed" | "killed";
  stdout: string;
  stderr: string;
  /** What the command printed, if it was asked for JSON. */
  json?;
}

export interface RunOptions {
  /** The run dies just before this rename or removal, and changes nothing from then on. */
  killAt?: number;
  /** Called when the command has asked its question. It is answered with yes once this has ended. */
  atPrompt?: () => Promise<void>;
}

interface Session extends RunOptions {
  stdout: string;
  stderr: string;
  changes: number;
  isDead: boolean;
  stdin: PassThrough;
  meanwhile?: Promise<void>;
}

const sessions = new AsyncLocalStorage<Session>();

export const clock = { shift: 0 };
const RealDate = Date;
globalThis.Date = class extends RealDate {
  constructor(...args) {
    super(...(args.length > 0 ? args : [RealDate.now() + clock.shift]));
  }
  static now() {
    return RealDate.now() + clock.shift;
  }
};

for (const name of ["stdout", "stderr"]) {
  const write = process[name].write.bind(process[name]);
  process[name].write = (text, ...rest) => {
    const session = sessions.getStore();
    if (!session) return write(text, ...rest);
    session[name] += text;
    rest.find((each) => typeof each === "function")?.();
    if (String(text).endsWith("[y/N] ")) {
      session.meanwhile = sessions.exit(async () => await session.atPrompt?.());
      session.meanwhile.finally(() => session.stdin.end("y\n")).catch(() => undefined);
    }
    return true;
  };
}
Object.defineProperty(process, "stdin", { get: () => sessions.getStore()?.stdin });

const COUNTED = ["renameSync", "rmSync"];
let depth = 0;
for (const name of [...COUNTED, "mkdirSync", "openSync", "writeFileSync", "appendFileSync", "fchmodSync"]) {
  const real = fs[name];
  fs[name] = (...args) => {
    const session = depth === 0 ? sessions.getStore() : undefined;
    if (session?.killAt && COUNTED.includes(name) && fs.existsSync(args[0]))
      session.isDead ||= ++session.changes >= session.killAt;
    if (session?.isDead) throw new Error("killed");
    depth++;
    try {
      return real(...args);
    } finally {
      depth--;
    }
  };
}

// Half of the time would go into parsing the same certificates and keys again. What these return can't be changed.
const { createPrivateKey, createPublicKey, X509Certificate } = crypto;
const privateKey = remembered((text) => {
  const [type, der] = text.split(" ");
  return createPrivateKey({ key: Buffer.from(der, "base64"), format: "der", type });
});
crypto.createPrivateKey = (input) =>
  input.format === "der" ? privateKey(`${input.type} ${input.key.toString("base64")}`) : createPrivateKey(input);
const publicKey = remembered(createPublicKey);
crypto.createPublicKey = (input) => (typeof input === "string" ? publicKey(input) : createPublicKey(input));
const certificate = remembered((der) => {
  const parsed = new X509Certificate(Buffer.from(der, "base64"));
  return Object.assign(parsed, { verify: remembered(parsed.verify.bind(parsed)) });
});
crypto.X509Certificate = new Proxy(X509Certificate, {
  construct: (_, [input]) => certificate(Buffer.from(input).toString("base64")),
});
syncBuiltinESMExports();

async function inSession(options: RunOptions, run: () => Promise<boolean>): Promise<Result> {
  const session: Session = { ...options, stdout: "", stderr: "", changes: 0, isDead: false, stdin: new PassThrough() };
  const isWell = await sessions.run(session, () =>
    run().catch((error) => {
      // Anything else would reach the user as a crash.
      if (!(error instanceof KubetrustError) && !session.isDead) throw error;
      session.stderr += `error: ${error.message}\n${error.fix ? `  fix: ${error.fix}\n` : ""}`;
      return false;
    }),
  );
  await session.meanwhile;
  const { stdout, stderr, isDead } = session;
  const status = isDead ? "killed" : isWell ? "ok" : "failed";
  return { status, stdout, stderr, json: stdout.startsWith("{") ? JSON.parse(stdout) : undefined };
}

export function kubetrust(root: string, args: string[], options: RunOptions = {}): Promise<Result> {
  return inSession(options, async () => {
    const program = await buildProgram((name) => name === args[0]);
    const line = [...args, "--root", root, "-o", "json"];
    await program.parseAsync(line, { from: "user" }).finally(() => endOutput(line));
    const { exitCode } = process;
    process.exitCode = undefined;
    return !exitCode;
  });
}

/** The duties of `kubetrust agent --once`. The command itself would turn V8's compilers off for the whole process. */
export function agentOnce(root: string, options: RunOptions = {}): Promise<Result> {
  return inSession(options, () => {
    const log = createLog("info", process.stderr);
    const node = new WatchedNode(new NodeFiles(root), {}, log);
    const settings = { restart: true, lease: true, validity: 365 * 86_400_000 };
    return runDuties({
      duties: dutiesOf({ node, settings, log, metrics: new AgentMetrics() }),
      log,
      once: true,
      signal: new AbortController().signal,
      stamp: () => node.stamp(),
      longestBackOff: 1000,
      onFailure: () => undefined,
      afterRound: async () => undefined,
    });
  });
}
