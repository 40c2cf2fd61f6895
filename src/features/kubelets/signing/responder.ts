// Answers one approved request, with a certificate or with the reason why it gets none.
import { setTimeout as sleep } from "node:timers/promises";
import { formatTime, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";
import { signerOf } from "../../../core/issuance/issuing.ts";
import type { Authority } from "../../../core/trust/model.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { SIGNER_NAMES, type SignerName } from "../../../core/trust/signer-names.ts";
import { type Certificate, type Certificates, formatCertificates } from "../../../core/x509/certificate.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { type ApiClient, ApiError, isLostRace } from "../../../system/kube/client.ts";
import { REQUESTS } from "../../../system/kube/kubelet-csr.ts";
import { nodeClient } from "../../../system/node/api-client.ts";
import { agentSigners, authorityFor } from "../../../system/node/request-signing.ts";
import { signingLifetime } from "../../../system/node/signing-duration.ts";
import type { DutyContext } from "../../../system/runtime/agent/duty.ts";
import { draftAnswer } from "../plan/issuance.ts";
import { type CertificateSigningRequest, checkRequest } from "../plan/requests.ts";
import type { SigningMetrics } from "./metrics.ts";

/** This allows 20 signatures a second, which is the controller-manager's default limit on its own writes. */
const SPACING = SECOND / 20;
const LONGEST_PAUSE = 30 * SECOND;
/** A certificate whose write has failed is offered again for this long, so that a retry costs no signature. */
const REUSE = MINUTE;

/** Adds a certificate to the cluster's record of issued ones, or else to the node's. It returns any warnings. */
export type Recorder = (
  files: NodeFiles,
  issued: { readonly certificate: Certificate; readonly issuedAt: Date; readonly how: string },
  client?: ApiClient,
) => Promise<Notice[]>;

/** The CA could not sign, through no fault of the request. */
export class SignerOutage extends KubetrustError {
  /** How long until the signer is asked again, for any request. */
  readonly retryIn: number;

  constructor(cause: unknown, retryIn: number) {
    const fix = cause instanceof KubetrustError ? cause.fix : undefined;
    super(`approved requests are left waiting: ${messageOf(cause)}`, { cause, fix });
    this.retryIn = retryIn;
  }
}

/** It handles one request at a time. Each write is conditional, so a request never gets two answers. */
export class Responder {
  /** The signer's failures since its last signature. */
  failures = 0;
  readonly #context: DutyContext;
  readonly #metrics: SigningMetrics;
  readonly #recorder: Recorder;
  readonly #unsent = new Map<string | undefined, { readonly certificates: Certificates; readonly until: number }>();
  /** When the signer may next be asked, on the monotonic clock. */
  #nextAt = 0;
  #outage: unknown;

  constructor(context: DutyContext, metrics: SigningMetrics, recorder: Recorder) {
    this.#recorder = recorder;
    this.#context = context;
    this.#metrics = metrics;
  }

  /** Returns the object as it was written, or undefined if the request has changed or is no longer this node's. */
  async answer(client: ApiClient, request: CertificateSigningRequest): Promise<CertificateSigningRequest | undefined> {
    const { graph } = this.#context.node;
    const signer = agentSigners(graph).find((name) => name === request.spec.signerName);
    const authority = signer && authorityFor(graph, signer);
    if (!signer || !authority) return undefined;
    const longest = signingLifetime(graph, this.#context.settings.kubeletValidity);
    try {
      const answer = await this.#certificatesFor(request, signer, authority, longest);
      return await (typeof answer === "string"
        ? this.#refuse(client, request, signer, answer)
        : this.#deliver(client, request, signer, answer));
    } catch (error) {
      if (isLostRace(error)) return undefined;
      if (!(error instanceof SignerOutage)) this.#metrics.count(signer, "error");
      throw error;
    }
  }

  /** The signed certificate with its chain, or why the request gets none. */
  async #certificatesFor(
    request: CertificateSigningRequest,
    signer: SignerName,
    authority: Authority,
    longest: number,
  ): Promise<Certificates | string> {
    for (const [uid, { until }] of this.#unsent) if (until < performance.now()) this.#unsent.delete(uid);
    const unsent = this.#unsent.get(request.metadata.uid)?.certificates;
    if (unsent?.[0].isSignedBy(authority.certificate)) return unsent;
    const { content, fault } = checkRequest(request, signer);
    if (!content) return fault;

    const wait = this.#nextAt - performance.now();
    if (wait > 0 && this.failures > 0) throw new SignerOutage(this.#outage, wait);
    if (wait > 0) await sleep(wait);
    const now = new Date();
    await this.#guarded(signer, async () => signerOf(authority, now));
    let certificates: Certificates;
    try {
      certificates = draftAnswer(request, content, authority, longest, now);
    } catch (error) {
      // The CA is usable, so the cause is in the request, which must not hold up the others.
      return `no certificate can be issued for it: ${messageOf(error)}`;
    }
    this.#nextAt = performance.now() + SPACING;
    await this.#guarded(signer, () => certificates[0].sign());
    this.failures = 0;
    this.#unsent.set(request.metadata.uid, { certificates, until: performance.now() + REUSE });
    return certificates;
  }

  /** A failure pauses the signer for all requests, so an outage costs the same however many are waiting. */
  async #guarded(signer: SignerName, use: () => Promise<unknown>): Promise<void> {
    try {
      await use();
    } catch (error) {
      const pause = Math.min(SECOND * 2 ** this.failures++, LONGEST_PAUSE);
      this.#nextAt = performance.now() + pause;
      this.#outage = error;
      this.#metrics.count(signer, "error");
      throw new SignerOutage(error, pause);
    }
  }

  async #deliver(
    client: ApiClient,
    request: CertificateSigningRequest,
    signer: SignerName,
    certificates: Certificates,
  ): Promise<CertificateSigningRequest> {
    const { log } = this.#context;
    const { name, uid } = request.metadata;
    const status = { ...request.status, certificate: btoa(formatCertificates(certificates)) };
    let written: CertificateSigningRequest;
    try {
      written = await client.replace(REQUESTS, { ...request, status }, { subresource: "status" });
    } catch (error) {
      // Go is stricter with the names of a certificate than with those of a request.
      const isInvalid = error instanceof ApiError && error.status === 422 && /status\.certificate/.test(error.message);
      if (!isInvalid) throw error;
      return await this.#refuse(client, request, signer, "the API server can't read a certificate with these names");
    }
    this.#unsent.delete(uid);
    const [certificate] = certificates;
    const { subject, serialNumber: serial, notAfter } = certificate;
    const requester = request.spec.username;
    log.info({ request: name, signer, requester, subject, serial, expires: formatTime(notAfter) }, "signed a request");
    this.#metrics.count(signer, "issued");
    if (signer === SIGNER_NAMES.client) await this.#record(certificate, name);
    return written;
  }

  /** A person's certificate can't be revoked, and its request is deleted after an hour, so the inventory keeps it. */
  async #record(certificate: Certificate, request: string): Promise<void> {
    const { log, node } = this.#context;
    const issued = { certificate, issuedAt: new Date(), how: `the request ${request}` };
    let client: ApiClient | undefined;
    try {
      client = nodeClient(node.graph, "administrator");
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
    }
    const notices = await this.#recorder(node.files, issued, client).finally(() => client?.close());
    for (const { message } of notices) log.warn(message);
  }

  async #refuse(
    client: ApiClient,
    request: CertificateSigningRequest,
    signer: SignerName,
    message: string,
  ): Promise<CertificateSigningRequest> {
    const failed = { type: "Failed", status: "True", reason: "SignerValidationFailure", message: printable(message) };
    const status = { conditions: [...(request.status?.conditions ?? []), failed] };
    const written = await client.replace(REQUESTS, { ...request, status }, { subresource: "status" });
    const requester = request.spec.username;
    this.#context.log.warn({ request: request.metadata.name, signer, requester, reason: message }, "refused a request");
    this.#metrics.count(signer, "failed");
    return written;
  }
}
