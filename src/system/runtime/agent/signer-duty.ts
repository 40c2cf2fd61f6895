import { Counter, Gauge } from "prom-client";
import { formatDuration, MINUTE, SECOND } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import { shortestLifetime } from "../../../core/issuance/policy.ts";
import { SignerError } from "../../../core/x509/signer.ts";
import { probeSigner, type RemoteAuthority, remoteAuthorities } from "../../signers/probe.ts";
import { renewSignerToken } from "../../signers/signer.ts";
import { type Duty, type DutyContext, type DutyResult, isPreStart } from "./duty.ts";

/** What is known of one CA's signer. */
interface Watch {
  readonly uri: string;
  isProbing: boolean;
  /** The number of probes in a row that failed. It is undefined until the first has ended. */
  failures: number | undefined;
  /** When to probe again, on the monotonic clock. */
  probeAt: number;
  /** The last warning about its token, which is not repeated. */
  warning?: string | undefined;
}

/**
 * Asks each signer for a signature at intervals, so that an outage is known long before a renewal needs the signer.
 * Each probe also renews Vault's token. The probes run beside the other duties, which a slow signer must not delay.
 */
export function signerDuty({ node, settings, log, metrics }: DutyContext): Duty {
  const interval = Math.max(5 * SECOND, Math.min(shortestLifetime(settings) / 30, 5 * MINUTE));
  const watches = new Map<string, Watch>();
  const registers = [metrics.registry];
  const up = new Gauge({
    name: "kubetrust_signer_up",
    help: "1 if the CA's signer made a valid signature at the last probe.",
    labelNames: ["ca"],
    registers,
  });
  const failed = new Counter({
    name: "kubetrust_signer_failures_total",
    help: "Probes of a CA's signer that failed.",
    labelNames: ["ca", "reason"],
    registers,
  });
  const tokenExpiry = new Gauge({
    name: "kubetrust_signer_token_expiry_timestamp_seconds",
    help: "When the token for the CA's signer expires, unless it is renewed.",
    labelNames: ["ca"],
    registers,
  });
  const tokenLifetime = new Gauge({
    name: "kubetrust_signer_token_lifetime_seconds",
    help: "The TTL with which the token for the CA's signer was issued.",
    labelNames: ["ca"],
    registers,
  });
  let hasNews = false;

  function record(ca: string, watch: Watch, error: KubetrustError | undefined): void {
    const earlier = watch.failures ?? 0;
    const delay = error ? Math.min(SECOND * 2 ** earlier, interval) : interval;
    watch.failures = error ? earlier + 1 : 0;
    watch.probeAt = performance.now() + delay;
    up.set({ ca }, Number(!error));
    if (error) {
      failed.inc({ ca, reason: error instanceof SignerError ? error.reason : "failed" });
      log.error({ ca, error, retryIn: formatDuration(delay) }, "the signer can't sign");
    } else if (earlier > 0) log.info({ ca }, "the signer signs again");
    // The metrics' file is written only after a round.
    hasNews ||= Boolean(error) !== earlier > 0;
  }

  function forgetToken(ca: string): void {
    for (const gauge of [tokenExpiry, tokenLifetime]) gauge.remove({ ca });
  }

  /** The signer works, so trouble with its token is only a warning. */
  async function keepToken(ca: string, watch: Watch): Promise<void> {
    let warning: string | undefined;
    try {
      const life = await renewSignerToken(watch.uri);
      if (!life || watches.get(ca) !== watch) forgetToken(ca);
      else {
        tokenExpiry.set({ ca }, Math.round((Date.now() + life.left) / SECOND));
        tokenLifetime.set({ ca }, life.lifetime / SECOND);
        watch.probeAt = Math.min(watch.probeAt, performance.now() + Math.max(SECOND, life.left / 3));
        if (life.left < life.lifetime / 10) warning = "the signer's token expires soon, and can't be extended";
      }
    } catch (error) {
      if (!(error instanceof KubetrustError)) throw error;
      warning = `the signer's token may expire, since it was not renewed: ${error.message}`;
    }
    if (warning && warning !== watch.warning) {
      const fix = "use a periodic token that has Vault's default policy, or let Vault Agent supply one";
      log.warn({ ca, fix }, warning);
    }
    watch.warning = warning;
  }

  async function probe({ name, signer }: RemoteAuthority, watch: Watch): Promise<void> {
    watch.isProbing = true;
    try {
      const error = await probeSigner(signer);
      if (watches.get(name) !== watch) return;
      record(name, watch, error);
      if (!error) await keepToken(name, watch);
    } catch (error) {
      watch.probeAt = performance.now() + interval;
      log.error({ ca: name, error }, "the signer could not be probed");
    } finally {
      watch.isProbing = false;
    }
  }

  const isDue = ({ isProbing, probeAt }: Watch): boolean => !isProbing && performance.now() >= probeAt;

  async function run(): Promise<DutyResult> {
    hasNews = false;
    const authorities = isPreStart(settings) ? [] : remoteAuthorities(node.graph);
    for (const [ca, { uri }] of watches) {
      if (authorities.some(({ name, signer }) => name === ca && signer.uri === uri)) continue;
      watches.delete(ca);
      up.remove({ ca });
      forgetToken(ca);
    }
    const probes = authorities.flatMap((authority) => {
      const { name, signer } = authority;
      const watch = watches.get(name) ?? { uri: signer.uri, isProbing: false, failures: undefined, probeAt: 0 };
      watches.set(name, watch);
      const isWanted = settings.once ? watch.failures === undefined : isDue(watch);
      return isWanted ? probe(authority, watch) : [];
    });
    if (settings.once) await Promise.all(probes);
    return {};
  }

  return {
    name: "signers",
    run,
    hasPendingEvent: () => hasNews || (!settings.once && [...watches.values()].some(isDue)),
  };
}
