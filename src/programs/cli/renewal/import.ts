import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { type Expiry, expiryNotice } from "../../../core/issuance/clock.ts";
import { selectNames } from "../../../core/issuance/selection.ts";
import { afterSteps } from "../../../core/trust/plan.ts";
import { readCertificates } from "../../../core/x509/formats/input.ts";
import { parsePrivateKey } from "../../../core/x509/key.ts";
import type { San } from "../../../core/x509/names.ts";
import { type ImportedCertificate, planImport } from "../../../features/renewal/plan/import.ts";
import { closeRequests, requestedKeys } from "../../../features/renewal/requests.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { discoverNode, rediscover } from "../../../system/layouts/discover.ts";
import { applyPlan, withNode } from "../../../system/node/apply.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { addChangeOptions, type ChangeFlags, changeOptionsOf, printChange } from "../options/change.ts";
import {
  addExamples,
  addNodeOptions,
  alsoUpdateOption,
  type NodeOptions,
  outputOption,
  sanOption,
} from "../options/common.ts";
import { expiryFields, installedBy, reportExpiries } from "../output/ends.ts";
import { note, type OutputFormat } from "../output/terminal.ts";
import { recordSans, sansBetween } from "./kubeadm-sans.ts";
import { formatRenewals, renewalResults } from "./renewals.ts";

interface Options extends NodeOptions, ChangeFlags {
  readonly name?: string;
  readonly key?: string;
  readonly removeSan?: San[];
  readonly alsoUpdate?: string[];
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument("<files...>", "signed certificates in PEM, DER or PKCS#7, each with its chain; - for standard input")
    .option("--name <name>", "the certificate that it replaces (default: the one whose request or key it matches)")
    .option("--key <file>", "the certificate's private key, unless kubetrust csr created it")
    .addOption(sanOption("--remove-san <name>", "a name or address that the new certificate may lack"))
    .addOption(alsoUpdateOption());
  addNodeOptions(addChangeOptions(command)).addOption(outputOption()).action(run);
  addExamples(command, "kubetrust import signed/*.crt", "kubetrust import api.crt --name apiserver --key api.key");
}

function readDelivery(source: string, keyFile: string | undefined): ImportedCertificate {
  const bytes = readBytes(source);
  const certificates = readCertificates(bytes, source);
  if (keyFile !== undefined) return { source, certificates, key: parsePrivateKey(readBytes(keyFile), keyFile) };
  return { source, certificates, key: bytes.includes("PRIVATE KEY-----") ? parsePrivateKey(bytes, source) : undefined };
}

async function run(sources: readonly string[], options: Options): Promise<void> {
  if (sources.length > 1 && (options.name ?? options.key) !== undefined) {
    throw new InputError("--name and --key go with one file at a time");
  }
  const files = new NodeFiles(options.root);
  discoverNode(files, options);
  requireAllowed(files, options, "renew");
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
      signingFiles: node.signingFlags.map(({ path, keyPath }) => ({
        path,
        hasKey: keyPath !== undefined && files.exists(keyPath),
      })),
      nodeArguments: [
        ...(files.root === "/" ? [] : ["--root", files.root]),
        ...(options.certDir === undefined ? [] : ["--cert-dir", node.certDir]),
      ],
    });
    const outcome = await applyPlan(node, plan, changeOptions);
    if (!options.dryRun) closeRequests(rediscover(node));
    if (plan.renewed.length === 0) note("already installed");
    // A name that an outside CA has added stays out of kubeadm-config: kubeadm would demand it of every joining node.
    const lost = sansBetween(node, afterSteps(node, plan.steps)).map((change) => ({ ...change, added: [] }));
    const { edits, ...sans } = await recordSans(node, lost, options.dryRun);
    const installed = installedBy(node, plan);
    const result = { renewed: renewalResults(plan.renewed, now), ...expiryFields(installed, now, sans) };
    printChange(options, { ...plan, clusterSteps: edits }, outcome, result, formatRenewals(plan.renewed, now));
    // The table shows only a certificate's own expiry, and its chain may expire earlier.
    const isInTable = ({ name, end }: Expiry): boolean =>
      plan.renewed.some(({ after }) => after.name === name && end >= after.certificate.notAfter);
    reportExpiries(
      installed.filter((each) => !isInTable(each) || expiryNotice(each, now)),
      now,
      sans,
    );
  });
}
