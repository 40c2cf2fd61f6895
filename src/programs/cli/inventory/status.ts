import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { looksLikeReference } from "../../../core/base/text.ts";
import { type CertificateFacts, type CertificateReport, statusOfNode } from "../../../features/inventory/node.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { readLoopback } from "../../../system/node/loopback.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import {
  addClusterOptions,
  CLUSTER_MODE_NAMESPACE,
  type ClusterOptions,
  clusterModeOption,
} from "../options/cluster.ts";
import { addExamples, addNodeOptions, type NodeOptions, outputOption } from "../options/common.ts";
import { failOnErrors, printResult } from "../output/result.ts";
import { type Cell, formatTable, note, type OutputFormat, printNotice, warn } from "../output/terminal.ts";
import { formatDate, residualCell, roughly } from "../output/times.ts";

interface Options extends CaKeyFlags, NodeOptions, ClusterOptions {
  readonly cluster?: boolean;
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command.argument(
    "[sources...]",
    "show the certificates in these files, folders or Secrets (secret:NS/NAME) instead of this node's",
  );
  addNodeOptions(command).addOption(caKeyOption()).addOption(clusterModeOption("caKeys"));
  addClusterOptions(command, CLUSTER_MODE_NAMESPACE).addOption(outputOption()).action(run);
  addExamples(
    command,
    "kubetrust status",
    "kubetrust status --root /mnt/node -o json",
    "kubetrust status ~/.kube /etc/ssl/private",
    "kubetrust status secret:default/demo-ca secret:default/demo-kubeconfig",
    "kubetrust status --cluster",
  );
}

async function run(paths: readonly string[], options: Options): Promise<void> {
  if (paths.length > 0 && (options.cluster || options.certDir))
    throw new InputError("paths cannot be combined with --cluster or --cert-dir");
  if (paths.length > 0 && options.caKeys) throw new InputError("--ca-key describes this node, so it takes no paths");
  if (options.cluster) return await (await import("./cluster.ts")).runClusterStatus(options);
  if (options.namespace ?? (paths.some(looksLikeReference) ? undefined : (options.kubeconfig ?? options.context))) {
    throw new InputError("--kubeconfig, --context and --namespace go with --cluster", {
      fix: "the first two also work with secret:NS/NAME",
    });
  }
  if (paths.length > 0) return await (await import("./paths.ts")).runPathStatus(paths, options);
  const node = discoverNode(new NodeFiles(options.root), options);
  const loopback = await readLoopback(node);
  const now = new Date();
  const status = statusOfNode(node, now, loopback);
  printResult(options.output, status, () => formatStatus(status, now));
  for (const each of status.certificateAuthorities) {
    if (each.missing || !each.signer) continue;
    const copy = each.keyPath ? `, and also in ${each.keyPath}` : "";
    note(`the key of ${each.name} is at ${each.signer}${copy}; to check that it signs, run: kubetrust doctor --live`);
  }
  if (status.tokenSigner)
    note(`service-account tokens are signed at ${status.tokenSigner}, and not with a key on this node`);
  for (const { message, fix } of status.warnings) warn(message, fix);
  for (const { component, reason } of status.owedRestarts) {
    warn(`${component} needs a restart: ${reason}`, "kubetrust restart");
  }
  for (const error of status.errors) printNotice(error);
  failOnErrors("findings", status.errors);
}

function formatStatus(status: CertificateReport, now: Date): string {
  const { certificates, certificateAuthorities, kubeconfigs, loopbackCertificate } = status;
  const life = ({ notBefore, expirationDate }: CertificateFacts, isDue = false): Cell[] => [
    formatDate(expirationDate),
    residualCell(notBefore, expirationDate, now, isDue ? "yellow" : "green"),
  ];
  const effective = (each: { expirationDate: string; effectiveExpirationDate: string }): Cell =>
    each.effectiveExpirationDate === each.expirationDate
      ? { text: "same", colour: "dim" }
      : { text: formatDate(each.effectiveExpirationDate), colour: "yellow" };
  const external = (each: { externallyManaged: boolean }): string => (each.externallyManaged ? "yes" : "no");

  const waitOf = (each: { renewalDue: string }): number => Date.parse(each.renewalDue) - now.getTime();
  const due = (wait: number): Cell => (wait > 0 ? `in ${roughly(wait)}` : { text: "now", colour: "yellow" });

  const leaves = certificates.flatMap((each) => {
    if (each.missing) return [];
    const wait = waitOf(each);
    return [
      [
        each.name,
        ...life(each, wait <= 0),
        each.caName || "-",
        external(each),
        effective(each),
        due(wait),
        each.renewedBy === "distribution" ? status.layout : each.renewedBy,
      ],
    ];
  });
  const inMemory = (loopbackCertificate ? [loopbackCertificate] : []).map((each) => [
    each.name,
    ...life(each, waitOf(each) <= 0),
    due(waitOf(each)),
    "restarting kube-apiserver",
  ]);
  const authorities = certificateAuthorities.flatMap((each) =>
    each.missing ? [] : [[each.name, ...life(each), external(each), effective(each)]],
  );
  const trusted = kubeconfigs.flatMap(({ name, certificateAuthorities }) =>
    certificateAuthorities.map((each) => [name, each.caName ?? `${each.subject} (not this node's)`, ...life(each)]),
  );
  const times = ["EXPIRES", "RESIDUAL TIME"];
  const tables: [string[], Cell[][]][] = [
    [
      [
        "CERTIFICATE",
        ...times,
        "CERTIFICATE AUTHORITY",
        "EXTERNALLY MANAGED",
        "EFFECTIVE END",
        "RENEWAL DUE",
        "RENEWED BY",
      ],
      leaves,
    ],
    [["CERTIFICATE AUTHORITY", ...times, "EXTERNALLY MANAGED", "EFFECTIVE END"], authorities],
    [["KUBECONFIG", "TRUSTS THE CA", "CA EXPIRES", "RESIDUAL TIME"], trusted],
    [["IN MEMORY ONLY", ...times, "RENEWAL DUE", "RENEWED BY"], inMemory],
  ];
  return tables
    .filter(([, rows]) => rows.length > 0)
    .map(([header, rows]) => formatTable(header, rows))
    .join("\n");
}
