import { chmodSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { Counter, Gauge, Registry } from "prom-client";
import { SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { issuedAt } from "../../../core/issuance/lifetime.ts";
import { managedCredentials } from "../../../core/issuance/policy.ts";
import { allOf, find } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { causeOf } from "../../host/read-file.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import { LOOPBACK } from "../../node/loopback.ts";
import { pendingRestarts } from "../../transaction/pending-restarts.ts";
import { formatMetrics } from "../metrics-text.ts";

/** The first five labels are those of x509-certificate-exporter. */
const LABELS = ["filename", "filepath", "subject_CN", "issuer_CN", "serial_number", "certificate", "renewed_by"];

const commonName = (name: string): string => /(?:^|, )CN=((?:\\.|[^,])*)/.exec(name)?.[1] ?? "";
const seconds = (time: Date): number => time.getTime() / SECOND;

export class AgentMetrics {
  readonly registry: Registry = new Registry();
  readonly renewals: Counter = this.#counter("renewals", "Certificates renewed.", "certificate");
  readonly restarts: Counter = this.#counter("restarts", "Components restarted.", "component");
  readonly failures: Counter = this.#counter("failures", "Runs of a duty that failed.", "duty");
  /** The loopback certificate that the API server last presented. */
  loopback: Certificate | undefined;
  readonly #notBefore = this.#gauge(
    "x509_cert_not_before",
    "When the certificate becomes valid, in Unix time.",
    LABELS,
  );
  readonly #notAfter = this.#gauge("x509_cert_not_after", "When the certificate expires, in Unix time.", LABELS);
  readonly #expired = this.#gauge("x509_cert_expired", "1 if the certificate has expired.", LABELS);
  readonly #readErrors = this.#gauge("x509_read_errors", "Files that are missing or can't be read or parsed.");
  readonly #hazards = this.#gauge(
    "kubetrust_start_hazard",
    "1 for a file that would stop or harm the distribution's next start.",
    ["filepath", "severity"],
  );
  readonly #lifetime = this.#gauge(
    "kubetrust_certificate_lifetime_seconds",
    "The time from the certificate's issue to its expiry.",
    LABELS,
  );
  readonly #pendingSince = this.#gauge(
    "kubetrust_agent_restart_owed_since_timestamp_seconds",
    "Since when a component has been running on old files.",
    ["component"],
  );
  readonly #lastSuccess = this.#gauge(
    "kubetrust_agent_last_success_timestamp_seconds",
    "The end of the last round in which no duty was failing.",
  );

  #counter(name: string, help: string, label: string): Counter {
    return new Counter({
      name: `kubetrust_agent_${name}_total`,
      help,
      labelNames: [label],
      registers: [this.registry],
    });
  }

  #gauge(name: string, help: string, labelNames: readonly string[] = []): Gauge {
    return new Gauge({ name, help, labelNames, registers: [this.registry] });
  }

  succeeded(now: Date): void {
    this.#lastSuccess.set(Math.floor(seconds(now)));
  }

  /** Replaces all of the node's gauges, so that the series of a replaced certificate ends. */
  observe(graph: NodeGraph, now: Date): void {
    for (const gauge of [
      this.#notBefore,
      this.#notAfter,
      this.#expired,
      this.#lifetime,
      this.#pendingSince,
      this.#hazards,
    ])
      gauge.reset();
    const add = (name: string, path: string, renewer: string, certificate: Certificate, issuer?: Certificate): void => {
      const { subject, serialNumber, notBefore, notAfter } = certificate;
      const serial = BigInt(`0x${serialNumber.replace("-", "")}`).toString();
      const labels = [basename(path), path, commonName(subject), commonName(certificate.issuer), serial, name, renewer];
      this.#notBefore.labels(...labels).set(seconds(notBefore));
      this.#notAfter.labels(...labels).set(seconds(notAfter));
      this.#expired.labels(...labels).set(Number(notAfter < now));
      this.#lifetime.labels(...labels).set(seconds(notAfter) - seconds(issuedAt(certificate, issuer)));
    };
    for (const { name, location, certificate } of allOf(graph, "authority")) {
      add(name, location.path, "rotation", certificate);
    }
    for (const { name, location, certificate, renewer, authority } of allOf(graph, "credential")) {
      add(name, location.path, renewer, certificate, find(graph, "authority", authority)?.certificate);
    }
    if (this.loopback) add(LOOPBACK, "", "restart", this.loopback);
    // A counter that appears only with its first event hides that event from increase().
    for (const { name } of managedCredentials(graph)) this.renewals.inc({ certificate: name }, 0);
    for (const { name } of graph.consumers) this.restarts.inc({ component: name }, 0);
    for (const { subject, severity } of graph.custody?.hazards ?? []) this.#hazards.labels(subject, severity).set(1);
    this.#readErrors.set(graph.damage.length);
    for (const { consumer, since } of pendingRestarts(graph.files))
      this.#pendingSince.set({ component: consumer }, seconds(new Date(since)));
  }

  /** Writes the file atomically for node-exporter's textfile collector, which must never read a partial one. */
  async writeTo(path: string): Promise<void> {
    const text = await formatMetrics(this.registry);
    const staged = `${path}.new`;
    try {
      rmSync(staged, { force: true });
      writeFileSync(staged, text, { flag: "wx" });
      // node-exporter runs as another user, so the file must be readable whatever the umask is.
      chmodSync(staged, 0o644);
      renameSync(staged, path);
    } catch (cause) {
      throw new KubetrustError(`cannot write ${path}: ${causeOf(cause)}`, { cause });
    }
  }
}
