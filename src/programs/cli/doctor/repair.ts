import type { Command } from "commander";
import { describeStep, type Plan, type Restart } from "../../../core/trust/plan.ts";
import { parsePrivateKey } from "../../../core/x509/key.ts";
import { planAuthority } from "../../../features/doctor/repair/authority.ts";
import { type CertificateRepair, planCertificate } from "../../../features/doctor/repair/certificate.ts";
import { flagRestart } from "../../../features/doctor/repair/flag.ts";
import { planKey } from "../../../features/doctor/repair/key.ts";
import { type KeyFileRepair, planKeyFile, removeKeyFile } from "../../../features/doctor/repair/key-file.ts";
import { type KubeletRepair, planKubelet } from "../../../features/doctor/repair/kubelet.ts";
import { planCleanPem, planClientTrust, planSigner } from "../../../features/doctor/repair/repairs.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { readTrustSources, type TrustSources } from "../../../system/kube/sources.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { changeNode, type Outcome, withNode } from "../../../system/node/apply.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { changeFiles } from "../bundles/change-files.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import { addChangeOptions, type ChangeFlags, changeOptionsOf, printChange } from "../options/change.ts";
import { addExamples, addNodeOptions, alsoUpdateOption, type NodeOptions, outputOption } from "../options/common.ts";
import { addTrustOptions } from "../options/trust.ts";
import { confirm } from "../output/confirm.ts";
import { expiryFields, installedBy, reportExpiries } from "../output/ends.ts";
import { notePlannedChange } from "../output/result.ts";
import { note, type OutputFormat, warn } from "../output/terminal.ts";
import { addCsrOptions } from "../renewal/kubelet-options.ts";
import { printPurge } from "../rotation/purge.ts";
import type { CaStartFlags } from "./repair-ca-start.ts";
import { defineClusterInfo } from "./repair-cluster-info.ts";

interface Flags extends CaKeyFlags, NodeOptions, ChangeFlags, TrustSources {
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  const add = (usage: string, description: string, example: string): Command =>
    addExamples(
      addNodeOptions(addChangeOptions(command.command(usage).description(description)))
        .addOption(caKeyOption())
        .addOption(outputOption()),
      `kubetrust repair ${example}`,
    );
  add(
    "certificate <name>",
    "Issue a certificate from the right CA, with the usages that it needs",
    "certificate etcd-peer",
  )
    .option("--reset-subject", "replace its subject with the one that kubeadm would use on this node")
    .action((name: string, flags: Flags & CertificateRepair) =>
      repair(flags, (node) => planCertificate(node, name, new Date(), flags)),
    );
  add("ca", "Restore a CA's certificate from a copy on this node, or rebuild it from its key", "ca etcd-ca")
    .argument("<name>", "ca, etcd-ca or front-proxy-ca")
    .action((name: string, flags: Flags) => repair(flags, (node) => planAuthority(node, name, new Date())));
  add("key", "Restore a CA's key or the service-account key from your copy of it", "key ca --from /mnt/backup/ca.key")
    .argument("<name>", "ca, etcd-ca, front-proxy-ca or sa")
    .requiredOption("--from <file>", "the key; - reads standard input")
    .action((name: string, flags: Flags & { readonly from: string }) => {
      const key = parsePrivateKey(readBytes(flags.from), flags.from);
      return repair(flags, (node) => planKey(node, name, key, flags.from));
    });
  add(
    "key-file",
    "Delete a CA's key file, after checking that a signer holds the same key",
    "key-file ca --ca-key ca=vault://transit/kubernetes-ca",
  )
    .argument("<name>", "ca, etcd-ca or front-proxy-ca")
    .option(
      "--without-agent",
      "continue even if no agent is ready to renew certificates and sign requests through the signer",
    )
    .option("-y, --yes", "do not ask for confirmation")
    .action(repairKeyFile);
  add("flag", "Reset a static pod's certificate flags to kubeadm's files", "flag kube-apiserver etcd-cafile")
    .argument("<component>", "etcd, kube-apiserver or kube-controller-manager")
    .argument("<flags...>", "the flags' names, without leading dashes or values")
    .action((component: string, names: string[], flags: Flags) =>
      repair(flags, (node) => ({ steps: [flagRestart(node, component, names) ?? []].flat() })),
    );
  addCsrOptions(
    add("kubelet", "Replace the kubelet's lost or unusable client certificate and kubeconfig", "kubelet --token -"),
  )
    .option("--node-name <name>", "this node's name (default: the kubelet's own, if the node's files confirm it)")
    .option("--server <url>", "the API server, if no kubeconfig here names it")
    .action((flags: Flags & KubeletRepair) =>
      repair(flags, (node) => planKubelet(node, { ...flags, progress: note }, new Date())),
    );
  defineClusterInfo(command);
  add(
    "ca-start [names...]",
    "Reissue a CA that is not valid yet because the clock was ahead when it was created",
    "ca-start ca",
  )
    .option("--new-cert <file>", "the CA certificate that this command has already reissued on another node")
    .addOption(alsoUpdateOption())
    .action(async (names: string[], flags: CaStartFlags) =>
      (await import("./repair-ca-start.ts")).repairCaStart(names, flags),
    );
  add(
    "cross-signed",
    "Serve the cross-signed CA certificate on a node that joined after a rotation",
    "cross-signed",
  ).action(async (flags: Flags) => repair(flags, (await import("../rotation/cross-signed.ts")).planCrossSigned));
  add(
    "signer",
    "Point kube-controller-manager's signing flags at a single CA certificate, or turn them off",
    "signer",
  ).action((flags: Flags) => repair(flags, planSigner));
  addTrustOptions(
    add(
      "client-trust <file>",
      "Remove CAs that are not the cluster's from a client CA file",
      "client-trust /etc/kubernetes/pki/ca.crt",
    ),
  ).action(async (file: string, flags: Flags) => {
    const given = await readTrustSources(flags);
    await repair(flags, (node) => planClientTrust(node, file, given));
  });
  add(
    "pem <file>",
    "Reformat a PEM file so that Kubernetes reads all of it",
    "pem /etc/kubernetes/pki/etcd/ca.crt",
  ).action(async (file: string, flags: Flags) =>
    report(flags, await changeFiles("repair", flags, (node) => planCleanPem(node, file))),
  );
  addExamples(command, "kubetrust repair signer --dry-run");
}

async function repair(flags: Flags, planner: (node: NodeGraph) => Plan | Promise<Plan>): Promise<void> {
  const files = new NodeFiles(flags.root);
  requireAllowed(files, flags, "repair");
  report(flags, await changeNode(files, flags, planner, changeOptionsOf("repair", flags)));
}

async function repairKeyFile(name: string, flags: Flags & KeyFileRepair & { readonly yes?: boolean }): Promise<void> {
  const [files, options] = [new NodeFiles(flags.root), changeOptionsOf("repair", flags)];
  requireAllowed(files, flags, "repair");
  if (!flags.dryRun && !flags.yes) {
    // The question comes after the refusals, and before the lock is taken.
    const { uri } = await planKeyFile(discoverNode(files, flags), name, { ...flags, dryRun: true });
    await confirm(`Delete this node's copies of the key of ${name}, and sign at ${uri} from now on?`);
  }
  const { node, plan, outcome } = await changeNode(files, flags, (each) => planKeyFile(each, name, flags), options);
  const purge = flags.dryRun ? undefined : await withNode(files, options, () => removeKeyFile(node, plan));
  const removed = plan.hasFile ? [plan.keyPath] : [];
  printChange(flags, plan, outcome, { signer: plan.uri, removed, ...purge });
  const copies = [...removed, "the copies that kubetrust and kubeadm have made"].join(" and ");
  if (!purge && plan.hasFile) notePlannedChange();
  if (!purge) return note(`would ask ${plan.uri} for a signature, and then remove ${copies}`);
  for (const path of removed) note(`removed ${path}`);
  printPurge(purge);
  note(`${name} now signs at ${plan.uri}`);
}

function report(flags: Flags, { node, plan, outcome }: { node: NodeGraph; plan: Plan; outcome: Outcome }): void {
  const [now, installed] = [new Date(), installedBy(node, plan)];
  const [write] = plan.steps;
  if (!flags.dryRun) note(write ? describeStep(write) : "there is nothing to repair");
  printChange(flags, plan, outcome, expiryFields(installed, now));
  reportExpiries(installed, now);
  const restart = plan.steps.find((step): step is Restart => step.action === "restart" && step.flags !== undefined);
  if (!restart) return;
  const changed = Object.entries(restart.flags ?? {}).map(([name, value]) => `${name}=${value}`);
  if (write === restart) {
    note(
      `if kube-system/kubeadm-config overrides these flags of ${restart.consumer}, correct it too, or an upgrade undoes this`,
    );
    return;
  }
  // The ConfigMap applies to every node, and the controller-manager would fail on a node that lacks the new file.
  warn(
    "kubeadm upgrade drops a flag that its configuration does not hold",
    `run this on every control-plane node, then add ${changed.join(", ")} to controllerManager.extraArgs in kube-system/kubeadm-config`,
  );
}
