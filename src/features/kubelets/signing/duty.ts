// Signs approved CertificateSigningRequests on a control-plane node whose CA key is in a signer.
import { SECOND } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { ApiError } from "../../../system/kube/client.ts";
import { REQUESTS } from "../../../system/kube/kubelet-csr.ts";
import { liveHolderOf } from "../../../system/kube/lease.ts";
import { nodeConnection } from "../../../system/node/api-client.ts";
import { agentSigners } from "../../../system/node/request-signing.ts";
import { announceAgent, SIGNING_LEASE } from "../../../system/node/signing-agent.ts";
import { type Duty, type DutyContext, type DutyResult, isPreStart } from "../../../system/runtime/agent/duty.ts";
import { createNoticeLogger } from "../../../system/runtime/agent/notices.ts";
import { type CertificateSigningRequest, isWaiting } from "../plan/requests.ts";
import { SigningAccount } from "./account.ts";
import { signerFlagsDuty } from "./flags-duty.ts";
import { SigningMetrics, type SigningStatus } from "./metrics.ts";
import { type Recorder, Responder, SignerOutage } from "./responder.ts";
import { SigningSession } from "./session.ts";

export interface RequestSigningSettings {
  readonly once?: boolean | undefined;
  /** False leaves approved requests to another program. */
  readonly signRequests?: boolean | undefined;
}

/** What these duties need of other features. */
export interface SigningLinks {
  readonly record: Recorder;
  readonly isRotating: () => boolean;
}

const NAME = "requests";
const IDLE: SigningStatus = { signers: [], waiting: [], isActive: false };
/** A rotation may move the key in the middle of a long round, so the node is looked at between rounds too. */
const LOOK_INTERVAL = 5 * SECOND;

export function requestSigningDuties(context: DutyContext<RequestSigningSettings>, links: SigningLinks): Duty[] {
  const { once, signRequests = true } = context.settings;
  const signs = signRequests && !isPreStart(context.settings);
  const signing = signs ? [(once ? singlePassDuty : watchingDuty)(context, links.record)] : [];
  return [signerFlagsDuty(context, links.isRotating), ...signing];
}

function watchingDuty(context: DutyContext, record: Recorder): Duty {
  const { node, log, metrics } = context;
  let current: { readonly session: SigningSession; readonly identity: string } | undefined;
  const signingMetrics = new SigningMetrics(metrics.registry, () => current?.session.status ?? IDLE);
  const logNotices = createNoticeLogger(log);
  let closing: Promise<unknown> = Promise.resolve();
  let isSigner = false;
  let stopStandingBy: (() => void) | undefined;

  function endSession(): void {
    closing = Promise.all([closing, current?.session.close()]);
    current = undefined;
  }

  /** Starts, replaces or ends the session to suit the node's files. */
  function follow(): void {
    const { graph } = node;
    const signers = agentSigners(graph);
    isSigner = signers.length > 0;
    if (!isSigner) {
      if (current) endSession();
      return;
    }
    const identity = [nodeConnection(graph, "administrator").server, ...signers].join();
    if (current?.identity === identity) return;
    endSession();
    const responder = new Responder(context, signingMetrics, record);
    current = { session: new SigningSession(context, responder, signers), identity };
  }

  function standBy(): void {
    if (stopStandingBy || !node.graph.apiServer) return;
    const stopAnnouncing = announceAgent(node.graph);
    const timer = setInterval(() => {
      try {
        follow();
        logNotices([]);
      } catch (error) {
        // A node that can't be read is reported by the rounds, and may have nothing to sign.
        if (isSigner) logNotices([{ message: `cannot sign requests yet: ${messageOf(error)}` }]);
      }
    }, LOOK_INTERVAL).unref();
    stopStandingBy = (): void => {
      clearInterval(timer);
      stopAnnouncing();
    };
  }

  async function run(): Promise<DutyResult> {
    standBy();
    follow();
    const fault = current?.session.fault;
    if (fault) throw fault;
    return {};
  }

  async function close(): Promise<void> {
    stopStandingBy?.();
    endSession();
    await closing;
  }

  standBy();
  return { name: NAME, run, close, hasPendingEvent: () => current?.session.fault !== undefined };
}

/** Answers the requests that wait now, unless a running agent holds the Lease. */
function singlePassDuty(context: DutyContext, record: Recorder): Duty {
  const { node, log, metrics } = context;
  let status = IDLE;
  const responder = new Responder(context, new SigningMetrics(metrics.registry, () => status), record);
  const logNotices = createNoticeLogger(log);

  async function run(): Promise<DutyResult> {
    const signers = agentSigners(node.graph);
    if (signers.length === 0) return {};
    const account = new SigningAccount(node);
    const { client } = account;
    const waiting: CertificateSigningRequest[] = [];
    const notice = {
      message: "requests are signed only when this runs, so a join or a kubelet's renewal waits for the next run",
      fix: "keep an agent running on a control-plane node: kubetrust schedule, without --timer",
    };
    try {
      try {
        await account.token();
        if (await liveHolderOf(client, SIGNING_LEASE)) return {};
        for await (const { items } of client.pages<CertificateSigningRequest>(REQUESTS))
          waiting.push(...items.filter((request) => isWaiting(request, signers)));
      } catch (error) {
        // The agent works without an API server, so an outage is only a warning.
        if (!(error instanceof ApiError) || error.status === 403) throw error;
        logNotices([{ message: `no request was signed: ${error.message}` }]);
        return {};
      }
      logNotices([notice]);
      const left = new Set(waiting);
      const errors: KubetrustError[] = [];
      for (const request of waiting) {
        try {
          await responder.answer(client, request);
          left.delete(request);
        } catch (error) {
          if (!(error instanceof KubetrustError)) throw error;
          errors.push(error);
          if (error instanceof SignerOutage || client.outage()) break;
        }
      }
      status = { signers, waiting: [...left], isActive: false };
      if (errors[0]) throw errors[0];
      return {};
    } finally {
      client.close();
    }
  }

  return { name: NAME, run };
}
