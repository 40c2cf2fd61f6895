import type { Command } from "commander";
import { InputError } from "../input/errors.ts";
import { applyPlan, withNode } from "../node/apply.ts";
import { discoverNode, rediscover } from "../node/discover.ts";
import { NodeFiles } from "../node/files.ts";
import { readBytes } from "../node/read-file.ts";
import { closeRequests, requestedKeys } from "../node/requests.ts";
import { type Ending, endNotice } from "../trust/clock.ts";
import { type Delivery, planImport } from "../trust/import.ts";
import { afterSteps } from "../trust/plan.ts";
import { selectNames } from "../trust/selection.ts";
import { parseAllCertificates } from "../x509/certificate.ts";
import { parsePrivateKey } from "../x509/key.ts";
import type { San } from "../x509/names.ts";
import { addChangeOptions, type ChangeFlags, changeOptionsOf, printChange } from "./change-options.ts";
import { endFields, installedBy, reportEnds } from "./ends.ts";
import { recordSans, sansBetween } from "./kubeadm-sans.ts";
import { addExamples, addNodeOptions, listOption, type NodeOptions, outputOption, sanOption } from "./options.ts";
import { formatRenewals, renewalResults } from "./renewals.ts";
import { note, type OutputFormat } from "./terminal.ts";

interface Options extends NodeOptions, ChangeFlags {
  readonly name?: string;
  readonly key?: string;
  readonly removeSan?: San[];
  readonly alsoUpdate?: string[];
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument("<files...>", "signed certificates in PEM, each with its chain; - for standard input")
    .option("--name <name>", "the certificate that it replaces (default: the one whose request or key it matches)")
    .option("--key <file>", "its private key, if kubetrust csr did not make that")
    .addOption(sanOption("--remove-san <name>", "a name or address that the new certificate may lack"))
    .addOption(listOption("--also-update <kubeconfig>", "a copy of admin.conf to keep current"));
  addNodeOptions(addChangeOptions(command)).addOption(outputOption()).action(run);
  addExamples(command, "kubetrust import signed/*.crt", "kubetrust import api.crt --name apiserver --key api.key");
}

function readDelivery(source: string, keyFile: string | undefined): Delivery {
  const bytes = readBytes(source);
  const certificates = parseAllCertificates(bytes, source);
  if (keyFile !== undefined) return { source, certificates, key: parsePrivateKey(readBytes(keyFile), keyFile) };
  return { source, certificates, key: bytes.includes("PRIVATE KEY-----") ? parsePrivateKey(bytes, source) : undefined };
}

async function run(sources: readonly string[], options: Options): Promise<void> {
  if (sources.length > 1 && (options.name ?? options.key) !== undefined) {
    throw new InputError("--name and --key go with one file at a time");
  }
  const files = new NodeFiles(options.root);
  discoverNode(files, options);
  const read = sources.map((source) => readDelivery(source, options.key));
  const changeOptions = changeOptionsOf("import", options);
  await withNode(files, changeOptions, async () => {
    const [node, now] = [discoverNode(files, options), new Date()];
    const [name] = selectNames(node, options.name === undefined ? [] : [options.name]) ?? [];
    const deliveries = read.map((delivery) => ({ ...delivery, name }));
    const plan = planImport(node, {
      deliveries,
      requested: requestedKeys(node),
      removeSans: options.removeSan ?? [],
      now,
    });
    const outcome = await applyPlan(node, plan, changeOptions);
    if (!options.dryRun) closeRequests(rediscover(node));
    if (plan.renewed.length === 0) note("already installed");
    // A name that an outside CA has added stays out of kubeadm-config: kubeadm would demand it of every joining node.
    const lost = sansBetween(node, afterSteps(node, plan.steps)).map((change) => ({ ...change, added: [] }));
    const sans = await recordSans(node, lost, options.dryRun);
    const installed = installedBy(node, plan);
    const result = { renewed: renewalResults(plan.renewed, now), ...endFields(installed, now, sans) };
    printChange(options, plan, outcome, result, formatRenewals(plan.renewed, now));
    // The table has a certificate's own end, and its chain may end before that.
    const isInTable = ({ name, end }: Ending): boolean =>
      plan.renewed.some(({ after }) => after.name === name && end >= after.certificate.notAfter);
    reportEnds(
      installed.filter((each) => !isInTable(each) || endNotice(each, now)),
      now,
      sans,
    );
  });
}
