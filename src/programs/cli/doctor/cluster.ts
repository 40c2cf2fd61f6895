import { InputError } from "../../../core/base/errors.ts";
import { count } from "../../../core/base/text.ts";
import { type Finding, orderFindings } from "../../../core/trust/findings.ts";
import { readInventory } from "../../../features/inventory/cluster.ts";
import { examineInventory } from "../../../features/inventory/cluster-findings.ts";
import { type ClusterOptions, openCluster } from "../options/cluster.ts";
import type { OutputFormat } from "../output/terminal.ts";
import { failOnFindings, printVerdict } from "./output.ts";

export interface ClusterFlags extends ClusterOptions {
  readonly live?: boolean;
  readonly horizon?: number;
  readonly timeout: number;
  readonly failOn: Finding["severity"];
  readonly output: OutputFormat | "html";
}

/** Runs `doctor --cluster`. */
export async function runOnCluster(flags: ClusterFlags): Promise<void> {
  if (flags.output === "html") throw new InputError("-o html is for a node or a kubeconfig, not for --cluster");
  const inventory = await readInventory((await openCluster(flags)).client, flags.namespace);
  const findings = orderFindings(examineInventory(inventory, { now: new Date(), horizon: flags.horizon }));
  const checked = `${count(inventory.secrets.length, "TLS Secret")} and ${count(inventory.caBundles.length, "caBundle")}`;
  printVerdict(flags.output, { findings, unchecked: [] }, checked);
  failOnFindings(findings, flags.failOn);
}
