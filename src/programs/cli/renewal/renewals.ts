// Formats each certificate before and after the change, for `renew` and `import`.
import { formatDuration, SECOND } from "../../../core/base/duration.ts";
import { issuedAt } from "../../../core/issuance/lifetime.ts";
import { hasSan } from "../../../core/issuance/selection.ts";
import type { Credential } from "../../../core/trust/model.ts";
import { describeKey } from "../../../core/x509/key.ts";
import { factsOf } from "../../../features/inventory/node.ts";
import type { Renewal } from "../../../features/renewal/plan/model.ts";
import { formatTable } from "../output/terminal.ts";
import { formatDate } from "../output/times.ts";

export function renewalResults(renewed: readonly Renewal[], now: Date): object[] {
  return renewed.map(({ before, after, reason }) => ({
    name: after.name,
    path: after.location.path,
    reason,
    newKey: before.certificate.keyId !== after.certificate.keyId,
    before: factsOf(before.certificate, now),
    after: factsOf(after.certificate, now),
  }));
}

export function formatRenewals(renewed: readonly Renewal[], now: Date): string {
  if (renewed.length === 0) return "";
  const only = (sign: string, holder: Credential, other: Credential): string[] =>
    holder.certificate.sans.filter((san) => !hasSan(other, san)).map(({ value }) => sign + value);
  const rows = renewed
    .toSorted((a, b) => (a.after.name < b.after.name ? -1 : 1))
    .map(({ before, after }) => {
      const [old, fresh] = [before.certificate, after.certificate];
      // A request to the CSR API may have waited minutes for its approval.
      const start = Math.max(now.getTime(), Math.min(issuedAt(fresh).getTime(), Date.now()));
      const left = Math.ceil((fresh.notAfter.getTime() - start) / SECOND) * SECOND;
      return [
        after.name,
        { text: formatDate(old.notAfter), colour: old.notAfter < now ? "red" : undefined } as const,
        formatDate(fresh.notAfter),
        { text: formatDuration(left), colour: "green" } as const,
        `${old.keyId === fresh.keyId ? "same" : "new"} ${describeKey(fresh.publicKey)}`,
        [...only("+", after, before), ...only("-", before, after)].join(" "),
      ];
    });
  const names = rows.some((row) => row.at(-1) !== "") ? "NAMES" : "";
  return formatTable(["CERTIFICATE", "BEFORE", "AFTER", "VALID FOR", "KEY", names], rows);
}
