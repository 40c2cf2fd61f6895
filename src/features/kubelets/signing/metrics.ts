import { Counter, Gauge, type Registry } from "prom-client";
import { SECOND } from "../../../core/base/duration.ts";
import type { SignerName } from "../../../core/trust/signer-names.ts";
import { approvedAt, type CertificateSigningRequest } from "../plan/requests.ts";

const RESULTS = ["issued", "failed", "error"] as const;

/** What the gauges show. An agent that signs nothing has no signers, and so no series. */
export interface SigningStatus {
  readonly signers: readonly SignerName[];
  readonly waiting: readonly CertificateSigningRequest[];
  readonly isActive: boolean;
}

export class SigningMetrics {
  readonly #requests: Counter;

  /** `status` is called at each scrape, since requests are signed between the agent's rounds. */
  constructor(registry: Registry, status: () => SigningStatus) {
    const gauge = (name: string, help: string, value: (status: SigningStatus) => number | undefined): Gauge =>
      new Gauge({
        name,
        help,
        labelNames: ["signer"],
        registers: [registry],
        collect(): void {
          const current = status();
          this.reset();
          for (const signer of current.signers) {
            const number = value({ ...current, waiting: current.waiting.filter((r) => r.spec.signerName === signer) });
            if (number !== undefined) this.set({ signer }, number);
          }
        },
      });
    gauge("kubetrust_agent_request_signer_active", "1 if this agent is the one that signs.", ({ isActive }) =>
      Number(isActive),
    );
    gauge("kubetrust_agent_requests_waiting", "Approved requests with no answer yet.", ({ waiting }) => waiting.length);
    gauge(
      "kubetrust_agent_request_waiting_since_timestamp_seconds",
      "When the oldest of those requests was approved.",
      ({ waiting }) =>
        waiting.length > 0 ? waiting.map(approvedAt).reduce((a, b) => Math.min(a, b)) / SECOND : undefined,
    );
    this.#requests = new Counter({
      name: "kubetrust_agent_requests_total",
      help: "Attempts to answer an approved CertificateSigningRequest.",
      labelNames: ["signer", "result"],
      registers: [registry],
      collect(): void {
        // A counter that appears only with its first event hides that event from increase().
        for (const signer of status().signers) for (const result of RESULTS) this.inc({ signer, result }, 0);
      },
    });
  }

  count(signer: SignerName, result: (typeof RESULTS)[number]): void {
    this.#requests.inc({ signer, result });
  }
}
