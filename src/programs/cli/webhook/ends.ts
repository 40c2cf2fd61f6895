import { describeExpiry, expiryNotice } from "../../../core/issuance/clock.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import type { KeyPair, WebhookCa } from "../../../features/webhook/plan/secrets.ts";
import type { WebhookSettings } from "../../../features/webhook/plan/settings.ts";
import { note, warn } from "../output/terminal.ts";

interface Outcome {
  readonly ca: WebhookCa;
  readonly leaf: KeyPair;
  readonly problems: readonly Finding[];
}

/** Reports when the serving certificate and its CA expire, as a warning if that is soon. */
export function reportWebhookExpiries({ ca, leaf, problems }: Outcome, { secret, caSecret }: WebhookSettings): void {
  const now = new Date();
  const endsWithCa = leaf.certificate.notAfter >= authorityExpiry(ca);
  const endings = [
    {
      name: `the serving certificate in ${secret}`,
      end: leaf.certificate.notAfter,
      fix: endsWithCa ? undefined : "keep a renewer running, such as: kubetrust webhook ensure --watch",
      isWarnedOf: false,
    },
    {
      name: `the CA in ${caSecret}`,
      end: authorityExpiry(ca),
      fix: "keep a renewer running, which replaces it in time",
      isWarnedOf: problems.some(({ code }) => code === "ca-ends-soon"),
    },
  ];
  for (const ending of endings) {
    const notice = ending.isWarnedOf ? undefined : expiryNotice(ending, now);
    if (notice) warn(notice.message, notice.fix);
    else note(`${ending.name} expires at ${describeExpiry(ending.end, now)}`);
  }
}
