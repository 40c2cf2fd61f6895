// Worker recovery as a duty of the agent: a control-plane node serves it, and a worker uses it.

import { Gauge } from "prom-client";
import { earliest, formatDuration, formatTime, later, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { type Endpoint, formatServer, parseServer } from "../../../core/kubeconfig/read.ts";
import type { Credential } from "../../../core/trust/model.ts";
import { kubeletCredential } from "../../../system/layouts/kubelet-identity.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { type Duty, type DutyContext, type DutyResult, isPreStart } from "../../../system/runtime/agent/duty.ts";
import { createNoticeLogger } from "../../../system/runtime/agent/notices.ts";
import { contextFor, type Listener, startListener } from "./listener.ts";
import { shareLeaks } from "./record.ts";
import { type LeakedKeys, RecoveryService } from "./service.ts";
import { RECOVERY_PORT, type WorkerRecoverySettings } from "./settings.ts";
import { contact, restoration, workerOf } from "./worker.ts";

type Context = DutyContext<WorkerRecoverySettings>;

/** A record may be deleted, and a Node may register again, without any change on the worker. */
const RECORD_AGAIN = 10 * MINUTE;
const RECORDED_METRIC = "kubetrust_worker_recovery_recorded";
const FIRST_RETRY = 2 * SECOND;
const LONGEST_RETRY = 30 * SECOND;

export function workerRecoveryDuties(context: Context, leakedOn: LeakedKeys): Duty[] {
  const { workerRecovery: limit, recoveryListen, recoveryServer } = context.settings;
  if (limit === undefined && (recoveryListen ?? recoveryServer)) {
    const fix = "add --worker-recovery with a limit, such as 30d";
    context.log.warn({ fix }, "--recovery-listen and --recovery-server do nothing without --worker-recovery");
  }
  // The kubelet waits for the unit's first run, which therefore must not wait for the network.
  if (limit === undefined || isPreStart(context.settings)) return [];
  // An agent may start before its machine has joined, or outlive a reset, so the machine's role can change.
  let serving: Part | undefined;
  let asking: Part | undefined;
  const run = async (): Promise<DutyResult> => {
    if (!context.node.graph.apiServer) {
      await serving?.close?.();
      asking ??= workerPart(context);
      return await asking.run();
    }
    await asking?.close?.();
    asking = undefined;
    serving ??= controlPlanePart(context, limit, leakedOn);
    return await serving.run();
  };
  const close = async (): Promise<void> => await serving?.close?.();
  return [{ name: "worker-recovery", run, close, onClockJump: () => asking?.onClockJump?.() }];
}

type Part = Omit<Duty, "name">;

function controlPlanePart(context: Context, limit: number, leakedOn: LeakedKeys): Part {
  const { node, settings, log } = context;
  const service = new RecoveryService(context, limit, leakedOn);
  const logNotices = createNoticeLogger(log);
  let listener: Listener | undefined;

  /** This node goes by its own knowledge meanwhile, so an API server that is down is only a warning. */
  async function publishLeaks(): Promise<DutyResult> {
    const leaked = leakedOn(node.graph);
    if (leaked.length === 0) return {};
    try {
      const client = nodeClient(node.graph, "administrator");
      await shareLeaks(client, leaked).finally(() => client.close());
      logNotices([]);
      return {};
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      logNotices([{ message: `cannot tell the other control-plane nodes which keys have leaked: ${error.message}` }]);
      return { next: later(new Date(), LONGEST_RETRY) };
    }
  }

  async function run(): Promise<DutyResult> {
    if (settings.once) {
      const message = "--worker-recovery needs an agent that keeps running on a control-plane node";
      logNotices([{ message, fix: "leave out --timer or --once here; workers may keep them" }]);
      return {};
    }
    contextFor(node.graph, "");
    if (!listener) {
      listener = await startListener(
        node,
        settings.recoveryListen ?? { host: undefined, port: RECOVERY_PORT },
        service,
      );
      log.info({ port: listener.port, limit: formatDuration(limit) }, "answering workers");
    }
    return await publishLeaks();
  }

  async function close(): Promise<void> {
    listener?.close();
    listener = undefined;
  }

  return { run, close };
}

function workerPart({ node, settings, log, metrics }: Context): Part {
  const logNotices = createNoticeLogger(log);
  const isRecorded = new Gauge({
    name: RECORDED_METRIC,
    help: "1 if the control plane confirmed at the last contact that it has recorded the kubelet's current key.",
    registers: [metrics.registry],
  });
  /** The certificate of the last try, whether that was recorded, and when to try again on the monotonic clock. */
  let last:
    | { readonly fingerprint: string | undefined; readonly succeeded: boolean; readonly until: number }
    | undefined;
  let retry = FIRST_RETRY;

  /** Tries each service in turn. */
  async function ask(): Promise<Credential> {
    const worker = workerOf(node.graph);
    const usual = (): Endpoint => ({ host: parseServer(worker.kubeconfig.cluster.server).host, port: RECOVERY_PORT });
    const errors: KubetrustError[] = [];
    for (const endpoint of settings.recoveryServer ?? [usual()]) {
      try {
        const after = await contact(node, worker, endpoint);
        const { name, certificate } = after;
        if (after !== worker.credential) {
          log.info({ certificate: name, expires: formatTime(certificate.notAfter) }, "got a certificate by recovery");
          metrics.renewals.inc({ certificate: name });
        } else if (!last?.succeeded || last.fingerprint !== certificate.fingerprint) {
          log.info({ certificate: name }, "the kubelet's key is recorded");
        }
        return after;
      } catch (error) {
        if (!(error instanceof KubetrustError)) throw error;
        const address = formatServer(endpoint).replace("https://", "");
        errors.push(new KubetrustError(`${address}: ${error.message}`, error));
      }
    }
    const fix =
      errors.find((each) => each.fix)?.fix ??
      "give the control plane's agents --worker-recovery, and open their port; behind a load balancer, name them here with --recovery-server";
    throw new KubetrustError(errors.map(({ message }) => message).join("; "), { fix });
  }

  async function attempt(): Promise<void> {
    const before = kubeletCredential(node.graph)?.certificate;
    try {
      const { fingerprint } = (await ask()).certificate;
      last = { fingerprint, succeeded: true, until: performance.now() + RECORD_AGAIN };
      retry = FIRST_RETRY;
      isRecorded.set(1);
      logNotices([]);
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      // The loop's own back-off grows to minutes, and a cluster that has just started refuses for about that long.
      const until = performance.now() + retry * (0.5 + Math.random() / 2);
      last = { fingerprint: before?.fingerprint, succeeded: false, until };
      retry = Math.min(2 * retry, LONGEST_RETRY);
      isRecorded.set(0);
      const hasExpired = before !== undefined && before.notAfter < new Date();
      const message = `${hasExpired ? "cannot recover the kubelet's certificate" : "cannot have the kubelet's key recorded"}: ${error.message}`;
      if (settings.once && hasExpired) throw new KubetrustError(message, error);
      logNotices([{ message, fix: error.fix }]);
    }
  }

  /** The end of the certificate as the last round saw it, if that was still to come. */
  let end: Date | undefined;

  async function run(): Promise<DutyResult> {
    const { steps } = await node.change(restoration);
    if (steps.length > 0) log.warn("the kubelet's certificate file was empty, so the last known one is put back");
    const current = kubeletCredential(node.graph)?.certificate;
    const hasJustExpired = end !== undefined && end < new Date();
    if (!last || last.fingerprint !== current?.fingerprint || performance.now() >= last.until || hasJustExpired)
      await attempt();
    const [now, notAfter] = [new Date(), kubeletCredential(node.graph)?.certificate.notAfter];
    end = notAfter && notAfter >= now ? notAfter : undefined;
    const next = later(now, (last?.until ?? 0) - performance.now());
    return { next: end ? earliest(next, later(end, SECOND)) : next };
  }

  function onClockJump(): void {
    last = undefined;
    retry = FIRST_RETRY;
  }

  // A gauge that stayed at 0 would keep its alert firing.
  return { run, onClockJump, close: async () => metrics.registry.removeSingleMetric(RECORDED_METRIC) };
}
