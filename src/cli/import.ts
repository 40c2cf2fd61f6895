import type { Command } from "commander";
import { InputError } from "../input/errors.ts";
import { applyPlan, withNode } from "../node/apply.ts";
import { discoverNode, rediscover } from "../node/discover.ts";
import { NodeFiles } from "../node/files.ts";
import { readBytes } from "../node/read-file.ts";
import { closeRequests, requestedKeys } from "../node/requests.ts";
import { type Delivery, planImport } from "../trust/import.ts";
import { selectNames } from "../trust/selection.ts";
import { parseCertificates } from "../x509/certificate.ts";
import { parsePrivateKey } from "../x509/key.ts";
import type { San } from "../x509/names.ts";
import { addChangeOptions, type ChangeFlags, changeOptionsOf, printChange } from "./change-options.ts";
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
  const certificates = parseCertificates(bytes, source);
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
    printChange(
      options,
      plan,
      outcome,
      { renewed: renewalResults(plan.renewed, now) },
      formatRenewals(plan.renewed, now),
    );
  });
}
