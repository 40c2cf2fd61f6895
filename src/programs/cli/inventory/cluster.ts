import { formatTime } from "../../../core/base/duration.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import { readInventory, servingSecrets } from "../../../features/inventory/cluster.ts";
import { type CertificateFacts, factsOf } from "../../../features/inventory/node.ts";
import { describeTarget } from "../../../features/webhook/plan/targets.ts";
import { type ClusterOptions, openCluster } from "../options/cluster.ts";
import { type Cell, formatTable, note, type OutputFormat, printNotice, printResult } from "../output/terminal.ts";
import { formatDate, residualCell } from "../output/times.ts";

/** Runs `status --cluster`. */
export async function runClusterStatus(options: ClusterOptions & { readonly output: OutputFormat }): Promise<void> {
  const inventory = await readInventory((await openCluster(options)).client, options.namespace);
  const secretsOf = servingSecrets(inventory);
  const now = new Date();

  const secrets = inventory.secrets.map(({ namespace, name, managedBy, certificates, authorities, damage }) => {
    const [certificate, ...sent] = certificates;
    const end =
      certificate && authorityExpiry({ certificate, chain: issuersOf(certificate, [...sent, ...authorities]) });
    return {
      namespace,
      name,
      managedBy: managedBy ?? null,
      certificate: certificate ? factsOf(certificate, now) : null,
      effectiveExpirationDate: end ? formatTime(end) : null,
      error: damage ?? null,
    };
  });
  const caBundles = inventory.caBundles.map(({ target, certificates, damage }) => ({
    kind: target.kind,
    name: target.name,
    webhook: target.entry ?? null,
    host: target.host,
    managedBy: target.injector ?? secretsOf(target)[0]?.managedBy ?? null,
    certificateAuthorities: certificates.map((each) => factsOf(each, now)),
    error: damage ?? null,
  }));
  const errors = inventory.refused.map(({ error: { message, fix } }) => ({ message, fix }));

  const life = (facts: CertificateFacts | null | undefined, error: string | null): Cell[] =>
    facts
      ? [
          facts.subject || "-",
          formatDate(facts.expirationDate),
          residualCell(facts.notBefore, facts.expirationDate, now, "green"),
        ]
      : [error ? { text: "(unreadable)", colour: "red" } : "(none)", "-", "-"];
  const secretRows = secrets.map(({ namespace, name, certificate, effectiveExpirationDate: end, managedBy, error }) => [
    `${namespace}/${name}`,
    ...life(certificate, error),
    end === null ? "-" : end === certificate?.expirationDate ? "same" : formatDate(end),
    managedBy ?? "-",
  ]);
  const bundleRows = caBundles.flatMap(({ kind, name, webhook, certificateAuthorities: all, managedBy, error }) =>
    (all.length > 0 ? all : [undefined]).map((facts) => [
      describeTarget({ kind, name, entry: webhook ?? undefined }),
      ...life(facts, error),
      managedBy ?? "-",
    ]),
  );
  const times = ["EXPIRES", "RESIDUAL TIME"];
  const tables = [
    secretRows.length > 0 && formatTable(["SECRET", "SUBJECT", ...times, "EFFECTIVE END", "MANAGED BY"], secretRows),
    bundleRows.length > 0 && formatTable(["CABUNDLE OF", "TRUSTS THE CA", ...times, "MANAGED BY"], bundleRows),
  ].filter(Boolean);
  const status = { apiVersion: "kubetrust.dev/v1alpha1", kind: "ClusterStatus", secrets, caBundles, errors };
  printResult(options.output, status, () => tables.join("\n"));
  if (tables.length + errors.length === 0)
    note(`no TLS Secret and no caBundle in ${options.namespace ?? "the cluster"}`);
  for (const error of errors) printNotice(error);
  if (errors.length > 0) process.exitCode = 1;
}
