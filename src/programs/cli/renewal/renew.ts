import { type Command, Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { deviation } from "../../../core/issuance/convergence.ts";
import { managedCredentials } from "../../../core/issuance/policy.ts";
import { sanTargets, selectNames } from "../../../core/issuance/selection.ts";
import { allOf, type Credential } from "../../../core/trust/model.ts";
import { afterSteps, type Notice } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import type { KeyType } from "../../../core/x509/key.ts";
import type { San } from "../../../core/x509/names.ts";
import type { RenewalPlan } from "../../../features/renewal/plan/renewal.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { changeNode } from "../../../system/node/apply.ts";
import { type ManagementSettings, requireManagementKubeconfig } from "../../../system/node/cluster-api/management.ts";
import { staleCopies } from "../../../system/node/user-copies.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import {
  addChangeOptions,
  type ChangeFlags,
  changeOptionsOf,
  printChange,
  restartWarnings,
} from "../options/change.ts";
import {
  addExamples,
  addNodeOptions,
  addSanOption,
  alsoUpdateOption,
  HELP_GROUPS,
  keyTypeOption,
  type NodeOptions,
  outputOption,
  removeSanOption,
  validityOption,
} from "../options/common.ts";
import { type FailOnFlags, failOnOption } from "../options/fail-on.ts";
import { addManagementOptions } from "../options/management.ts";
import { expiryResults, expiryWarnings, installedBy, reportExpiries } from "../output/ends.ts";
import { failOnErrors, failWith } from "../output/result.ts";
import { note, type OutputFormat, printNotice } from "../output/terminal.ts";
import { clearExpiryForFlags } from "./cluster-api.ts";
import { appliedSanChanges, recordSans } from "./kubeadm-sans.ts";
import { addKubeletOptions, type KubeletFlags, planForFlags, recordForFlags } from "./kubelet-options.ts";
import { formatRenewals, renewalResults } from "./renewals.ts";

interface Options extends CaKeyFlags, NodeOptions, ChangeFlags, FailOnFlags, KubeletFlags, ManagementSettings {
  readonly validity: number;
  readonly ifDue?: boolean;
  readonly keepKey?: boolean;
  readonly keyType?: KeyType;
  readonly addSan?: San[];
  readonly removeSan?: San[];
  readonly alsoUpdate?: string[];
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument("[names...]", "certificate names as kubetrust status shows them, or kubelet (default: all)")
    .addOption(validityOption("--validity <duration>", "the new lifetime, from 1m up", "1y"))
    .option("--if-due", "renew only certificates that are broken or past two thirds of their lifetime")
    .addOption(
      new Option(
        "--converge",
        "like --if-due, but also renew certificates whose lifetime or key type is not the one that you give",
      ).implies({ ifDue: true }),
    )
    .addOption(new Option("--keep-key", "reuse the existing private keys").conflicts("keyType"))
    .addOption(keyTypeOption("that of the old key"))
    .addOption(addSanOption())
    .addOption(removeSanOption())
    .addOption(alsoUpdateOption());
  addKubeletOptions(command.optionsGroup("Kubelets:")).optionsGroup(HELP_GROUPS.general);
  addNodeOptions(addManagementOptions(addChangeOptions(command)))
    .addOption(caKeyOption())
    .addOption(failOnOption())
    .addOption(outputOption())
    .action(run);
  addExamples(
    command,
    "kubetrust renew",
    "kubetrust renew --validity 15m",
    "kubetrust renew apiserver --add-san api.example.com",
    "kubetrust renew --if-due --also-update ~/.kube/config",
    "kubetrust renew --if-due --kubelet-validity 15m",
    "kubetrust renew --converge --validity 90d --key-type ECDSA-P256 --fail-on warning",
    "kubetrust renew --ca-key ca=vault://transit/kubernetes-ca",
    "kubetrust renew kubelet --token abcdef.0123456789abcdef",
  );
}

async function run(names: readonly string[], options: Options, command: Command): Promise<void> {
  const { validity, ifDue, converge, keepKey = false, keyType, addSan, removeSan } = options;
  const given = command.getOptionValueSource("validity") === "default" ? undefined : validity;
  if (converge && (given ?? keyType ?? options.kubeletValidity) === undefined) {
    throw new InputError("--converge has no lifetime or key type to compare the certificates with", {
      fix: "add --validity, --key-type or --kubelet-validity",
    });
  }
  const failsOnWarning = options.failOn === "warning";
  requireManagementKubeconfig(options);
  const files = new NodeFiles(options.root);
  requireAllowed(files, options, "renew", names);
  let now = new Date();
  const { node, plan, outcome } = await changeNode(
    files,
    options,
    async (node) => {
      now = new Date();
      const request = { names, ifDue, keyType, addSans: addSan, removeSans: removeSan, now };
      const choices = { validity: (): number => validity, keepKey: (): boolean => keepKey };
      const differs = (each: Credential): string | undefined =>
        deviation(node, each, { validity: given, keyType }, now);
      const checks = { alsoDue: converge ? differs : undefined, warnsOfUnmet: converge || failsOnWarning };
      const plan = await planForFlags(node, { ...request, ...choices, ...checks }, options, given);
      announce(node, plan);
      return plan;
    },
    changeOptionsOf("renew", options),
  );
  const { renewed, skipped } = plan;
  const repaired = plan.repaired.map(({ material, reason }) => ({
    name: material.name,
    path: material.location.path,
    reason,
  }));
  const recorded = await recordForFlags(node, options);
  const selected = selectNames(node, names);
  const asked = { addSans: addSan, removeSans: removeSan };
  const targets = sanTargets(node, selected, asked).map(({ name }) => name);
  const sans = await recordSans(node, appliedSanChanges(afterSteps(node, plan.steps), targets, asked), options.dryRun);
  const installed = installedBy(node, plan);
  // The table and the plan's own warnings already cover the renewed certificates.
  const others = installed.filter(({ name }) => !renewed.some(({ after }) => after.name === name));
  const copies = staleCopies(afterSteps(node, plan.steps), now).map(({ message, fix }) => ({ message, fix }));
  const isServingNew = renewed.some(({ after }) => hasRole(node, after.name, "apiServer"));
  const planned = afterSteps(node, plan.steps);
  const expiry = await clearExpiryForFlags(planned, options, isServingNew, options.dryRun ? node : planned);
  const errors = [...plan.errors, ...expiry.errors];
  const warnings = [
    ...plan.warnings,
    ...copies,
    ...sans.warnings,
    ...expiry.warnings,
    ...unusedFlags(node, selected, options),
  ];
  const result = {
    renewed: renewalResults(renewed, now),
    repaired,
    skipped,
    warnings: [...warnings, ...expiryWarnings(others, now)],
    errors,
    ends: expiryResults(installed, now),
    kubeadmSans: sans.kubeadmSans,
    kubeadmConfig: recorded.kubeadmConfig,
    expiryCleared: expiry.cleared,
  };
  printChange(
    options,
    { ...plan, clusterSteps: [...recorded.edits, ...sans.edits] },
    outcome,
    result,
    formatRenewals(renewed, now),
  );
  for (const { path, reason } of repaired) note(`${options.dryRun ? "would update" : "updated"} ${path}: ${reason}`);
  if (files.root === "/" && outcome.restarted.some(({ confirmed }) => !confirmed))
    note("the components may take a few minutes to start; check them with: kubetrust doctor --live");
  if (!options.dryRun && renewed.some(({ before }) => before.certificate.notAfter < now))
    note("other nodes may have expired certificates too, even if they show Ready; on each one, run: kubetrust doctor");
  reportExpiries(others, now, { warnings });
  for (const error of expiry.errors) printNotice(error);
  // A run that could renew nothing, as on a worker of Canonical Kubernetes, must not pass for a renewal.
  const isLeftToOthers = !ifDue && node.custody && managedCredentials(node).length === 0;
  failOnErrors("incomplete", errors);
  if (isLeftToOthers) failWith("unsupported-layout", { message: "kubetrust can renew no certificate of this node" });
  if (failsOnWarning)
    failOnErrors("findings", [...result.warnings, ...(recorded.warnings ?? []), ...restartWarnings(outcome)]);
}

/** Warns about flags that had no effect, because their certificates are not among the named ones. */
function unusedFlags(node: NodeGraph, selected: ReadonlySet<string> | undefined, options: Options): Notice[] {
  if (!selected) return [];
  const copies = allOf(node, "credential").filter(({ copyOf }) => hasRole(node, copyOf, "admin"));
  const { admin, kubeletClient, kubeletKubeconfig } = node.roles;
  const isLeftOut = (...names: readonly (string | undefined)[]): boolean =>
    !names.some((name) => name && selected.has(name));
  return [
    ...(options.alsoUpdate && isLeftOut(admin, ...copies.map(({ name }) => name))
      ? [{ message: `--also-update did nothing, as ${admin} is not among the names`, fix: `name ${admin} too` }]
      : []),
    ...(options.token !== undefined && isLeftOut(kubeletClient, kubeletKubeconfig)
      ? [{ message: "--token did nothing, as kubelet is not among the names", fix: "name kubelet too" }]
      : []),
  ];
}

/** Prints what will not be renewed. This comes before the restarts, which may take minutes. */
function announce(node: NodeGraph, { errors, skipped, repaired }: RenewalPlan): void {
  for (const error of errors) printNotice(error);
  const isCopied = (name: string): boolean =>
    hasRole(node, name, "admin") &&
    repaired.some(({ material }) => material.kind === "credential" && material.copyOf === name);
  for (const { name, reason } of skipped)
    note(
      isCopied(name)
        ? `only the copy of ${name} needs an update; ${name} itself stays as it is (${reason})`
        : `skipped ${name}: ${reason}`,
    );
}
