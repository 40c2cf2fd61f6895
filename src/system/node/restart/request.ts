import { spawn } from "node:child_process";
import { once } from "node:events";
import { setTimeout as sleep } from "node:timers/promises";
import { formatDuration, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { codeOf, KubetrustError, messageOf } from "../../../core/base/errors.ts";
import type { FlagChanges } from "../../../core/trust/plan.ts";
import { childEnvironment } from "../../host/child-environment.ts";
import { listenerOn } from "../../host/listeners.ts";
import { noteChange, notePossibleChange } from "../../host/run-record.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { manifestOf } from "../../layouts/machine.ts";
import { endpointOf } from "../../layouts/servers.ts";
import { withFlags, withRestartAnnotation } from "../../layouts/static-pod.ts";
import { commit } from "../../transaction/commit.ts";
import { pendingRestarts } from "../../transaction/pending-restarts.ts";
import { healthError } from "../health.ts";

/** The kubelet may take 20 s to notice a manifest, and an API server over a minute to drain and start. */
export const RESTART_TIMEOUT: number = 4 * MINUTE;

export interface RestartOptions {
  /** A shell command that restarts a component, in place of the manifest and systemd. */
  readonly restartCommand?: string | undefined;
  readonly restartTimeout?: number | undefined;
  /** False leaves the API server in its load balancer, and the firewall alone. */
  readonly drain?: boolean | undefined;
}

/**
 * Requests a restart. Returns why that is impossible from here, or undefined once it has been requested. With
 * `isQueued`, systemd does not wait until the unit is ready.
 */
export async function requestRestart(
  node: NodeGraph,
  consumer: string,
  { restartCommand, restartTimeout = RESTART_TIMEOUT }: RestartOptions,
  isQueued = false,
): Promise<string | undefined> {
  const flags = pendingRestarts(node.files).find((each) => each.consumer === consumer)?.flags;
  if (restartCommand !== undefined) {
    if (flags) setFlags(node, consumer, flags);
    // The name is one of our own, never text from a file.
    const script = restartCommand.replaceAll("{component}", consumer);
    await run("the restart command", ["/bin/sh", "-c", script, "sh", consumer], consumer, restartTimeout);
    return undefined;
  }
  const service = node.services.get(consumer);
  if (service?.kind === "systemd") {
    if (node.files.root !== "/") return "systemd can't be used with --root";
    const verb = service.mayBeOff ? "try-restart" : "restart";
    try {
      const words = [verb, ...(isQueued ? ["--no-block"] : []), service.unit];
      await run(`systemctl ${words.join(" ")}`, ["systemctl", ...words], consumer, restartTimeout);
      return undefined;
    } catch (error) {
      if (codeOf(error) === "ENOENT") return "systemctl is not installed";
      throw error;
    }
  }
  if (consumer === "etcd" && node.etcdUnit) return "its systemd unit was not found";
  return markForRestart(node, consumer, flags) ? undefined : "it has no static-pod manifest";
}

/** Changes a static pod's manifest so that the kubelet recreates the pod. Returns false if there is no manifest. */
export function markForRestart(node: NodeGraph, consumer: string, flags?: FlagChanges): boolean {
  return editManifest(node, consumer, (text, path) =>
    withRestartAnnotation(flags ? withFlags(text, path, flags) : text, path, new Date()),
  );
}

/** The kubelet recreates a running pod whose flags change. */
export function setFlags(node: NodeGraph, consumer: string, flags: FlagChanges): void {
  editManifest(node, consumer, (text, path) => withFlags(text, path, flags));
}

function editManifest(node: NodeGraph, consumer: string, edit: (text: string, path: string) => string): boolean {
  const path = manifestOf(node, consumer);
  const manifest = path && node.files.readText(path);
  if (!path || !manifest) return false;
  const content = edit(manifest, path);
  commit(node.files, [{ path, content }], { command: "restart", reason: consumer, keep: false, restarts: [] });
  return true;
}

async function run(
  what: string,
  argv: readonly [string, ...string[]],
  consumer: string,
  timeout: number,
): Promise<void> {
  const [program, ...args] = argv;
  const env = childEnvironment({ KUBETRUST_COMPONENT: consumer });
  // The command's output counts as progress, so it goes to standard error.
  const child = spawn(program, args, { env, stdio: ["ignore", 2, 2] });
  const timer = setTimeout(() => child.kill("SIGKILL"), timeout);
  const [status, signal] = await once(child, "exit").finally(() => clearTimeout(timer));
  if (status === 0) return noteChange();
  notePossibleChange();
  const outcome = child.killed ? `did not finish within ${formatDuration(timeout)}` : `exited with ${status ?? signal}`;
  throw new KubetrustError(`${what} ${outcome}`, { failure: "restart-failed" });
}

/** The process of a consumer that runs now, if any. */
export function processOf(node: NodeGraph, consumer: string): string | undefined {
  return listenerOn(endpointOf(node, consumer)?.port);
}

/** Whether a consumer may be running on old files. Another program's pod has no known port, so it always may be. */
export function mayBeRunning(node: NodeGraph, consumer: string): boolean {
  return node.otherPods.has(consumer) || processOf(node, consumer) !== undefined;
}

/** Calls `check` until it reports no error or the timeout passes. Returns its last error. */
export async function pollUntilHealthy(
  check: () => Promise<string | undefined>,
  timeout: number,
): Promise<string | undefined> {
  const start = performance.now();
  for (;;) {
    const lastError = await check().catch(messageOf);
    const elapsed = performance.now() - start;
    if (lastError === undefined || elapsed >= timeout) return lastError;
    await sleep(Math.min(100 + elapsed / 20, SECOND / 2));
  }
}

/** Like `pollUntilHealthy`, but rejects with the last error. */
export async function awaitHealth(
  check: () => Promise<string | undefined>,
  timeout: number = RESTART_TIMEOUT,
): Promise<void> {
  const lastError = await pollUntilHealthy(check, timeout);
  if (lastError)
    throw new KubetrustError(`it was not healthy within ${formatDuration(timeout)}: ${lastError}`, {
      failure: "restart-failed",
    });
}

/** Waits for a process other than `old` whose credential is accepted. */
export function awaitNewProcess(
  node: NodeGraph,
  consumer: string,
  old: string | undefined,
  timeout?: number,
): Promise<void> {
  return awaitHealth(async () => {
    const current = processOf(node, consumer);
    if (current !== undefined && current === old) return "its old process still runs";
    const error = await healthError(node, consumer);
    if (error) return error;
    // A process opens its port before it has read all its files, and a bad file can still make it exit.
    await sleep(SECOND / 2);
    return processOf(node, consumer) === current ? undefined : "it keeps exiting";
  }, timeout);
}
