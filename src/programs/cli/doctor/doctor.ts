import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { count } from "../../../core/base/text.ts";
import type { Distribution } from "../../../core/trust/distribution.ts";
import { orderFindings } from "../../../core/trust/findings.ts";
import { allOf } from "../../../core/trust/model.ts";
import { examine } from "../../../features/doctor/examine.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { readTrustSources, type TrustSources } from "../../../system/kube/sources.ts";
import { discoverNode, readNode } from "../../../system/layouts/discover.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import { CLUSTER_MODE_NAMESPACE, clusterModeOption } from "../options/cluster.ts";
import { addExamples, addNodeOptions, durationOption, type NodeOptions, outputOption } from "../options/common.ts";
import { failOnOption } from "../options/fail-on.ts";
import { addTrustOptions, distributionOption, trustFlagsOf } from "../options/trust.ts";
import { note } from "../output/terminal.ts";
import type { ClusterFlags } from "./cluster.ts";
import { failOnFindings, printVerdict } from "./output.ts";

interface Flags extends CaKeyFlags, NodeOptions, TrustSources, ClusterFlags {
  readonly cluster?: boolean;
  readonly distribution?: Distribution;
}

export function define(command: Command): void {
  command
    .argument(
      "[secrets...]",
      "check these Secrets (secret:NS/NAME) instead of this node; a Cluster API Secret also selects the others of its cluster",
    )
    .option("--live", "also compare what each server presents with the files, and ask each signer for a signature")
    .addOption(clusterModeOption("caKeys", "distribution", "clusterCa", "ca", "namedCert", "pinLeaf"))
    .option("-n, --namespace <name>", CLUSTER_MODE_NAMESPACE)
    .option(
      "--kubeconfig <file>",
      "check only this kubeconfig, against its server; with --cluster or Secrets, connect with it instead",
    )
    .option("--context <name>", "the context of --kubeconfig (default: the current one)")
    .addOption(
      durationOption(
        "--horizon <duration>",
        "warn about certificates that expire within this time (default: a tenth of each lifetime)",
      ),
    )
    .addOption(durationOption("--timeout <duration>", "how long to wait for a server", "5s"))
    .addOption(failOnOption());
  addNodeOptions(addTrustOptions(command))
    .addOption(caKeyOption())
    .addOption(distributionOption())
    .addOption(outputOption(["table", "json", "yaml", "html"]))
    .action(run);
  addExamples(
    command,
    "kubetrust doctor",
    "kubetrust doctor --live --horizon 30d",
    "kubetrust doctor --kubeconfig ~/.kube/config",
    "kubetrust doctor --cluster",
    "kubetrust doctor secret:default/demo-kubeconfig --live",
    "kubetrust doctor --live -o html >report.html",
  );
}

async function run(secrets: readonly string[], flags: Flags): Promise<void> {
  if (secrets.length > 0) {
    if (
      flags.cluster ||
      flags.namespace ||
      flags.certDir ||
      flags.caKeys ||
      flags.distribution ||
      trustFlagsOf(flags).length > 0
    )
      throw new InputError("Secrets cannot be combined with --cluster, --namespace, or the flags that describe a node");
    return await (await import("./secrets.ts")).runOnSecrets(secrets, flags);
  }
  if (flags.cluster) return await (await import("./cluster.ts")).runOnCluster(flags);
  if (flags.namespace !== undefined) throw new InputError("--namespace goes with --cluster");
  if (flags.context !== undefined && flags.kubeconfig === undefined)
    throw new InputError("--context needs --kubeconfig");
  const files = new NodeFiles(flags.root);
  const node = (flags.kubeconfig === undefined ? discoverNode : readNode)(files, {
    certDir: flags.certDir,
    caKeys: flags.caKeys,
  });
  const given = await readTrustSources(flags);
  const now = new Date();
  const local = await examine(node, { ...flags, now, given, trustFlags: trustFlagsOf(flags) });
  const asksApi = flags.live && flags.kubeconfig === undefined;
  const more = asksApi
    ? await (await import("../rotation/cross-signed.ts")).checkPublishedCrossSigned(node, flags.timeout)
    : [];
  const report = { ...local, diagnoses: [...local.diagnoses, ...more] };
  const findings = orderFindings(report.diagnoses);
  for (const text of report.notes) note(`note: ${text}`);
  if (flags.output === "html") {
    const { formatReport } = await import("../../../features/doctor/report/page.ts");
    process.stdout.write(formatReport(report, flags.kubeconfig, now));
  } else {
    const { graph } = report;
    const checked = `${count(allOf(graph, "credential").length, "certificate")} and ${count(graph.links.length, "link")}`;
    printVerdict(flags.output, { findings, unchecked: report.unchecked }, checked);
  }
  failOnFindings(findings, flags.failOn);
}
