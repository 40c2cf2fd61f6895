// A control-plane agent's answers to workers: it records their keys, and gives a certificate to one that has expired.

import type { KeyObject } from "node:crypto";
import { Counter } from "prom-client";
import { formatTime, MINUTE } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { requireCorrectClock } from "../../../core/issuance/clock.ts";
import { issue } from "../../../core/issuance/issuing.ts";
import { type Authority, find } from "../../../core/trust/model.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import { parseCsr } from "../../../core/x509/csr.ts";
import { leafIdentity } from "../../../core/x509/identity.ts";
import { keyId } from "../../../core/x509/key.ts";
import { type ApiClient, isLostRace } from "../../../system/kube/client.ts";
import { LEASES } from "../../../system/kube/lease.ts";
import { type ApiObject, NODES } from "../../../system/kube/resources.ts";
import { ApiError } from "../../../system/kube/transport.ts";
import { kubeletSubject } from "../../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { signingLifetime } from "../../../system/node/signing-duration.ts";
import type { DutyContext } from "../../../system/runtime/agent/duty.ts";
import { EventRecorder } from "../../../system/runtime/controller/events.ts";
import { Allowance } from "./limits.ts";
import { type Answer, decodeRequest, type SignedRequest } from "./messages.ts";
import { predatesLeak, readRecord, shareLeaks, writeRecord } from "./record.ts";
import {
  type Claim,
  nodeOf,
  REASONS,
  type Refusal,
  recordingRefusal,
  recoveryRefusal,
  refusal,
  standingOf,
  TOKEN_FIX,
  type Trust,
} from "./rules.ts";

const MAX_AT_ONCE = 32;

const NO_API: Answer = {
  result: "refused",
  message: "the control plane's agent can't use its API server",
  fix: "wait if the control plane is starting; otherwise see the log of the agent there",
};

/** The ids of the keys that this machine knows to have leaked. A rotation keeps them. */
export type LeakedKeys = (node: NodeGraph) => readonly string[];

/** Who is asking. `vouch` is called once they have shown that they hold a kubelet's key. */
export interface Caller {
  readonly address: string;
  vouch(): void;
}

/** One request whose sender holds the key of a certificate for `name`, with the files as they were when it came. */
interface Inquiry {
  readonly request: SignedRequest;
  readonly name: string;
  readonly address: string;
  readonly graph: NodeGraph;
  readonly trust: Trust;
  readonly client: ApiClient;
}

export class RecoveryService {
  readonly #context: DutyContext;
  readonly #limit: number;
  readonly #leakedOn: LeakedKeys;
  readonly #requests: Counter;
  /** These count by key and not by node, so that the thief of an earlier key can't use up the node's share. */
  readonly #perKey = new Allowance(30, MINUTE);
  readonly #keysAtWork = new Set<string>();
  readonly #nodesBeingSigned = new Set<string>();
  /** A refusal that repeats is counted each time, but reported only now and then. */
  readonly #reports = new Allowance(1, 10 * MINUTE);
  readonly #strangerReports = new Allowance(5, MINUTE);

  constructor(context: DutyContext, limit: number, leakedOn: LeakedKeys) {
    this.#context = context;
    this.#limit = limit;
    this.#leakedOn = leakedOn;
    this.#requests = new Counter({
      name: "kubetrust_worker_recovery_requests_total",
      help: "Requests of workers to have a key recorded or a certificate replaced, by their result.",
      labelNames: ["result"],
      registers: [context.metrics.registry],
    });
    for (const result of ["recorded", "recovered", "dropped", ...REASONS]) this.#requests.inc({ result }, 0);
  }

  /** Counts a connection that ended without a request. */
  countDropped(): void {
    this.#requests.inc({ result: "dropped" });
  }

  /** Answers the line that came in reply to `challenge`. It never rejects. */
  async answer(line: string, challenge: string, caller: Caller): Promise<Answer> {
    const { address } = caller;
    try {
      const { graph } = this.#context.node;
      const trust = this.#trustOf(graph);
      const sender = await authenticate(line, challenge, trust).catch((error) =>
        refusal("malformed", messageOf(error)),
      );
      if ("reason" in sender) return this.#refuseStranger(sender, address);
      const id = sender.request.certificate.keyId;
      if (this.#keysAtWork.has(id) || this.#keysAtWork.size >= MAX_AT_ONCE || !this.#perKey.take(id))
        return this.#refuseStranger(refusal("busy", `too many requests, with one for ${sender.name}`), address);
      caller.vouch();
      const client = nodeClient(graph, "administrator");
      this.#keysAtWork.add(id);
      try {
        const leaked = await shareLeaks(client, trust.leaked);
        const answer = await this.#inquire({ ...sender, address, graph, trust: { ...trust, leaked }, client });
        if (answer.result !== "refused") this.#requests.inc({ result: answer.result });
        return answer;
      } catch (error) {
        if (!(error instanceof ApiError) || isLostRace(error)) throw error;
        // The sender has a kubelet's key, and this answer says nothing about its Node or its record.
        this.#refuseStranger(failure(error), address);
        return NO_API;
      } finally {
        this.#keysAtWork.delete(id);
        client.close();
      }
    } catch (error) {
      return this.#refuseStranger(failure(error), address);
    }
  }

  #trustOf(graph: NodeGraph): Trust {
    const roots = find(graph, "bundle", graph.apiServer?.clientCa)?.certificates ?? [];
    const authority = find(graph, "authority", graph.roles.clientCa);
    const intermediates = authority?.chain.length ? [authority.certificate, ...authority.chain] : [];
    return { roots, intermediates, leaked: this.#leakedOn(graph), now: new Date() };
  }

  /** A stranger learns nothing but that the answer is no. */
  #refuseStranger({ reason, message, fix }: Refusal, address: string): Answer {
    this.#requests.inc({ result: reason });
    if (this.#strangerReports.take(reason))
      this.#context.log.warn({ reason, address, fix }, `refused a recovery request: ${message.slice(0, 512)}`);
    return { result: "refused" };
  }

  async #inquire(inquiry: Inquiry): Promise<Answer> {
    const { request, name, address, trust, client } = inquiry;
    const { certificate, csr } = request;
    const node = await client.get(NODES, { name });
    if (!node || node.metadata.deletionTimestamp)
      return this.#refuseStranger(refusal("no-node", `there is no Node ${name}`, TOKEN_FIX), address);
    const record = await readRecord(client, node);
    const hasRecordedKey = record !== undefined && (await request.isSignedBy(record.certificate));
    const claim: Claim = { certificate, node, record, hasRecordedKey };
    const acting = csr === undefined ? this.#record(inquiry, claim) : this.#recover(inquiry, claim, csr);
    const outcome = await acting.catch(failure);
    if ("result" in outcome) return outcome;

    const { reason, message, fix } = outcome;
    this.#requests.inc({ result: reason });
    const [event, what] = csr === undefined ? ["RecoveryKeyRefused", "record a key"] : ["RecoveryRefused", "recover"];
    if (this.#reports.take(`${node.metadata.uid} ${event} ${reason}`)) {
      const text = `refused to ${what} for ${address} (${reason}): ${message}${fix ? `; fix: ${fix}` : ""}`;
      await this.#event(client, node, "Warning", event, text);
    }
    // Only the node itself is told why. A failure's message is about this machine, and stays here.
    const isNode = hasRecordedKey || trust.now <= certificate.notAfter;
    if (!isNode) return { result: "refused" };
    if (reason === "failed")
      return { result: "refused", message: "the control plane's agent failed; its log says why" };
    return { result: "refused", message, fix };
  }

  async #record({ client, trust, address }: Inquiry, claim: Claim): Promise<Answer | Refusal> {
    const { certificate, node, record } = claim;
    const refused = recordingRefusal(claim, trust);
    if (refused) return refused;
    const isFirst = !record || predatesLeak(record, trust.leaked);
    if (!isFirst && record.certificate.equals(certificate)) return { result: "recorded" };
    await writeRecord(client, node, { certificate, leaked: trust.leaked }, record);
    const text = `recorded the key of certificate ${certificate.serialNumber}, from ${address}`;
    // With short lifetimes, an Event for each rotation would bury the Node's other Events.
    if (isFirst) await this.#event(client, node, "Normal", "RecoveryKeyRecorded", text);
    else this.#context.log.info({ node: node.metadata.name }, text);
    return { result: "recorded" };
  }

  async #recover(inquiry: Inquiry, claim: Claim, csr: string): Promise<Answer | Refusal> {
    const { name, graph, trust, client, address } = inquiry;
    const { node, record } = claim;
    const lease = await client.get(LEASES, { namespace: "kube-node-lease", name });
    const refused = recoveryRefusal(claim, lease, this.#limit, trust);
    if (refused) return refused;
    const key = requestedKey(csr, name, claim.certificate);
    if ("reason" in key) return key;
    const authority = find(graph, "authority", graph.roles.clientCa);
    if (!authority)
      throw new KubetrustError("this node has no client CA that can be read", { fix: "kubetrust doctor" });
    // An answer that was lost is given again. So a node reaches the signer once in a lifetime, however often it asks.
    if (record && trust.now < record.certificate.notAfter) {
      const text = `gave ${address} the recorded certificate ${record.certificate.serialNumber}, which is still valid`;
      await this.#event(client, node, "Normal", "Recovered", text);
      return recovered(record.certificate, authority);
    }
    if (this.#nodesBeingSigned.has(name)) return refusal("busy", "a certificate for this node is being signed");

    this.#nodesBeingSigned.add(name);
    try {
      const certificate = this.#draft(inquiry, key, authority);
      const standing = standingOf(certificate, trust);
      if (standing === "leaked") return refusal("compromised", `the key of ${authority.name} has leaked`);
      if (standing === "unknown") return refusal("retired-ca", `the API server does not accept ${authority.name}`);
      await certificate.sign();
      // A signer may be slow, and the Node may have been deleted or come back meanwhile.
      const present = await client.get(NODES, { name });
      if (!present || present.metadata.uid !== node.metadata.uid || present.metadata.deletionTimestamp)
        return refusal("no-node", "the Node was deleted", TOKEN_FIX);
      const late = recoveryRefusal({ ...claim, node: present }, lease, this.#limit, trust);
      if (late) return late;
      // If two control-plane nodes sign at once, only one can write the record, and the other sends nothing.
      await writeRecord(client, node, { certificate, leaked: trust.leaked }, record);
      const text = `gave ${address} certificate ${certificate.serialNumber}, valid until ${formatTime(certificate.notAfter)}, to replace one that expired at ${formatTime(claim.certificate.notAfter)}`;
      await this.#event(client, node, "Normal", "Recovered", text);
      return recovered(certificate, authority);
    } finally {
      this.#nodesBeingSigned.delete(name);
    }
  }

  /** Only the key comes from the request. */
  #draft({ name, graph, trust: { now } }: Inquiry, key: KeyObject, authority: Authority): Certificate {
    requireCorrectClock(graph, now);
    const identity = leafIdentity({ ...kubeletSubject(name), usages: ["client"] });
    const validity = signingLifetime(graph, this.#context.settings.kubeletValidity);
    return issue({ identity, key, validity, now }, authority);
  }

  #event(client: ApiClient, node: ApiObject, type: "Normal" | "Warning", reason: string, text: string): Promise<void> {
    return new EventRecorder(client, this.#context.log).record(node, type, reason, text);
  }
}

/** Needs neither the API nor the signer, so nobody without a kubelet's key can cause a call to those. */
async function authenticate(
  line: string,
  challenge: string,
  trust: Trust,
): Promise<Pick<Inquiry, "request" | "name"> | Refusal> {
  const request = decodeRequest(line);
  const { certificate } = request;
  if (request.challenge !== challenge) return refusal("wrong-challenge", "it is not for this connection's challenge");
  if (standingOf(certificate, trust) === "unknown") {
    const message = `"${certificate.subject}" is not a client certificate from a CA that the API server accepts`;
    return refusal("unknown-ca", message, "a worker whose CA was retired must join again");
  }
  const name = nodeOf(certificate);
  if (name === undefined) return refusal("not-a-kubelet", `"${certificate.subject}" is not a kubelet`);
  if (await request.isSignedBy(certificate)) return { request, name };
  return refusal("bad-signature", `the key of "${certificate.subject}" has not signed it`);
}

function requestedKey(csr: string, name: string, expired: Certificate): KeyObject | Refusal {
  try {
    const { publicKey, commonName } = parseCsr(Buffer.from(csr), "the request");
    if (commonName !== kubeletSubject(name).commonName) return refusal("bad-request", "it asks for another name");
    return keyId(publicKey) === expired.keyId ? refusal("bad-request", "it asks for no new key") : publicKey;
  } catch (error) {
    return refusal("bad-request", messageOf(error));
  }
}

function recovered(certificate: Certificate, { certificate: ca, chain, crossSigned = [] }: Authority): Answer {
  return { result: "recovered", certificates: formatCertificates([certificate, ca, ...chain, ...crossSigned]) };
}

function failure(error: unknown): Refusal {
  if (isLostRace(error)) return refusal("busy", "another request has just changed the record");
  return refusal("failed", messageOf(error), error instanceof KubetrustError ? error.fix : undefined);
}
