import { type Command, Option } from "commander";
import { formatDuration, formatTime } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { count, printable } from "../../../core/base/text.ts";
import { type Installed, installedCa, installedLeaf } from "../../../core/issuance/installed.ts";
import { distinct, issuersOf } from "../../../core/trust/bundle.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { detailsOf } from "../../../core/x509/details.ts";
import type { KeyType } from "../../../core/x509/key.ts";
import type { RenewOutcome, RenewPlan } from "../../../features/bundles/users/renew.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { CSR_TIMEOUT } from "../../../system/kube/kubelet-csr.ts";
import { readTrustSources, type TrustSources } from "../../../system/kube/sources.ts";
import { readNode } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import type { ClusterOptions } from "../options/cluster.ts";
import {
  addExamples,
  addNodeOptions,
  durationOption,
  keyTypeOption,
  listOption,
  type NodeOptions,
  outputOption,
  validityOption,
} from "../options/common.ts";
import { addTrustOptions } from "../options/trust.ts";
import { confirm } from "../output/confirm.ts";
import { expiryFields, reportExpiries } from "../output/ends.ts";
import { changeFields, printResult } from "../output/result.ts";
import { formatTable, note, type OutputFormat, warn } from "../output/terminal.ts";
import { readPair } from "./kubeconfig-create.ts";

interface Flags extends CaKeyFlags, NodeOptions, TrustSources, ClusterOptions {
  readonly user?: string[];
  readonly validity?: number;
  readonly newKey?: boolean;
  readonly keyType?: KeyType;
  readonly signer?: string;
  readonly signerKey?: string;
  readonly csrApi?: boolean;
  readonly approve: boolean;
  readonly csrTimeout: number;
  readonly yes?: boolean;
  readonly dryRun?: boolean;
  readonly output: OutputFormat;
}

export function defineRenew(command: Command): void {
  command
    .argument("<files...>", "kubeconfigs, which are changed in place")
    .addOption(listOption("--user <name>", "renew only this user entry, instead of every user of this cluster"))
    .addOption(validityOption("--validity <duration>", "the certificate's lifetime (default: that of the old one)"))
    .option("--new-key", "also replace the private key")
    .addOption(keyTypeOption("keep the key"))
    .addOption(caKeyOption().conflicts("signer"))
    .option("--signer <source>", "the CA that signs clients (default: the node's cluster CA)")
    .option("--signer-key <source>", "its key (default: from the same source)")
    .addOption(new Option("--csr-api", "use the CSR API, even if the CA's key is available").conflicts("signer"))
    .option(
      "--kubeconfig <file>",
      "the kubeconfig that calls the CSR API (default: the node's admin.conf, or else the first file itself)",
    )
    .option("--context <name>", "the context of --kubeconfig, or else of the first file")
    .addOption(
      new Option("--no-approve", "use the CSR API, and leave the approval to somebody else").conflicts("signer"),
    )
    .addOption(
      durationOption(
        "--csr-timeout <duration>",
        "how long to wait for approval and signing",
        formatDuration(CSR_TIMEOUT),
      ),
    )
    .option("-y, --yes", "do not ask for confirmation")
    .option("--dry-run", "check the files, show the identities, and change nothing");
  addNodeOptions(addTrustOptions(command)).addOption(outputOption()).action(run);
  addExamples(
    command,
    "kubetrust kubeconfig renew /home/alice/.kube/config",
    "kubetrust kubeconfig renew ci.conf --validity 30d --new-key --yes",
    "kubetrust kubeconfig renew alice.conf --kubeconfig admin.conf",
  );
}

async function run(paths: readonly string[], flags: Flags): Promise<void> {
  if (flags.signerKey && !flags.signer) throw new InputError("--signer-key needs --signer");
  const { applyRenew, planRenew } = await import("../../../features/bundles/users/renew.ts");
  const node = readNode(new NodeFiles(flags.root), { certDir: flags.certDir, caKeys: flags.caKeys });
  const plan = await planRenew(node, {
    ...flags,
    paths,
    users: flags.user,
    csrApi: flags.csrApi || !flags.approve,
    timeout: flags.csrTimeout,
    given: await readTrustSources(flags, flags),
    signer: flags.signer === undefined ? undefined : await readPair(flags.signer, flags.signerKey, flags),
    progress: note,
  });
  const action = `${count(plan.renewals.length, "certificate")} ${plan.issuer.description}`;
  if (flags.dryRun) {
    const last = `Dry run: nothing was changed. It would renew ${action}, and write ${plan.paths.join(", ")}.`;
    printResult(flags.output, resultOf(node, plan), () => `${formatIdentities(plan)}\n${printable(last)}\n`);
  } else process.stderr.write(formatIdentities(plan));
  for (const { message, fix } of plan.warnings) warn(message, fix);
  if (flags.dryRun) return;
  if (flags.yes) note(`renewing ${action}`);
  else await confirm(`Renew ${action}?`);

  const outcome = await applyRenew(node, plan, note);
  const rows = usersOf(plan, outcome).map(({ path, user, notAfter }) => [path, user, notAfter ?? ""]);
  printResult(flags.output, resultOf(node, plan, outcome), () => formatTable(["FILE", "ENTRY", "EXPIRES"], rows));
  note(`wrote ${count(plan.paths.length, "file")}; the old content is in backup ${outcome.backup}`);
  note("an old certificate works until it expires, since Kubernetes can't revoke one");
  reportExpiries(installedBy(node, plan, outcome), new Date(), outcome);
}

interface RenewedUser {
  readonly path: string;
  readonly user: string;
  readonly commonName: string;
  readonly groups: readonly string[];
  readonly subject: string;
  readonly sans: readonly string[];
  readonly validity: string;
  readonly newKey: boolean;
  readonly oldNotAfter: string;
  /** These two are null in a dry run. */
  readonly notAfter: string | null;
  readonly serialNumber: string | null;
}

function usersOf({ renewals, issuer }: RenewPlan, outcome?: RenewOutcome): RenewedUser[] {
  return renewals.flatMap((renewal) => {
    const { old, users, validity, isNewKey } = renewal;
    const { commonName, organizations, sans } = detailsOf(old);
    const fresh = outcome?.issued.get(renewal)?.[0];
    return users.map(({ file, entry }) => ({
      path: file.path,
      user: entry.name,
      commonName,
      groups: organizations,
      subject: old.subject,
      sans: issuer.via === "ca" ? sans.map(({ value }) => value) : [],
      validity: formatDuration(validity),
      newKey: isNewKey,
      oldNotAfter: formatTime(old.notAfter),
      notAfter: fresh ? formatTime(fresh.notAfter) : null,
      serialNumber: fresh?.serialNumber ?? null,
    }));
  });
}

function formatIdentities(plan: RenewPlan): string {
  const users = usersOf(plan);
  const rows = users.map(({ path, user, commonName, groups, oldNotAfter, validity, newKey }) => [
    path,
    user,
    commonName,
    groups.map((group) => (/[\s,"]/.test(group) ? JSON.stringify(group) : group)).join(",") || "<none>",
    oldNotAfter,
    validity,
    newKey ? "new" : "kept",
  ]);
  const lines = [
    ...users
      .filter(({ sans }) => sans.length > 0)
      .map(({ user, sans }) => `"${user}" also keeps the names ${sans.join(", ")}`),
    ...plan.updates.map(({ file, entry, added, removed }) => {
      const changes = [
        ...added.map(({ subject }) => `gains "${subject}"`),
        ...removed.map(({ subject }) => `loses the leaked "${subject}"`),
      ];
      return `the CA data of "${entry}" in ${file.path} ${changes.join(", ") || "is rewritten"}`;
    }),
  ];
  const table = formatTable(["FILE", "ENTRY", "USER", "GROUPS", "OLD EXPIRY", "NEW LIFETIME", "KEY"], rows);
  return table + lines.map((line) => `${printable(line)}\n`).join("");
}

function installedBy(node: NodeGraph, { issuer, updates }: RenewPlan, outcome?: RenewOutcome): Installed[] {
  return [
    ...[...(outcome?.issued.values() ?? [])].map(([leaf, ...chain]) =>
      installedLeaf(
        `the certificate of ${detailsOf(leaf).commonName}`,
        leaf,
        issuersOf(leaf, [...chain, ...issuer.cas.accepted]),
      ),
    ),
    ...distinct(updates.flatMap(({ added }) => added)).map((certificate) => installedCa(certificate, node)),
  ];
}

function resultOf(node: NodeGraph, plan: RenewPlan, outcome?: RenewOutcome): object {
  const subjects = (certificates: readonly Certificate[]): string[] => certificates.map(({ subject }) => subject);
  const warnings = [...plan.warnings, ...(outcome?.warnings ?? [])];
  return {
    ...changeFields(!outcome, plan.paths.length > 0),
    via: plan.issuer.via,
    renewed: usersOf(plan, outcome),
    entries: plan.updates.map(({ file, entry, added, removed }) => ({
      path: file.path,
      entry,
      added: subjects(added),
      removed: subjects(removed),
    })),
    changed: outcome ? plan.paths : [],
    backup: outcome?.backup,
    ...expiryFields(installedBy(node, plan, outcome), new Date(), { warnings }),
  };
}
