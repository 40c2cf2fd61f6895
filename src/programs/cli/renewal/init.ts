import { existsSync, mkdirSync } from "node:fs";
import { hostname } from "node:os";
import { dirname } from "node:path";
import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { installedBetween } from "../../../core/issuance/installed.ts";
import { parseServer } from "../../../core/kubeconfig/read.ts";
import type { Notice } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import type { KeyType } from "../../../core/x509/key.ts";
import { canonicalIp, parseSan, type San } from "../../../core/x509/names.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { readNode } from "../../../system/layouts/discover.ts";
import { type Version, versionOf } from "../../../system/layouts/static-pod.ts";
import { applyPlan, withNode } from "../../../system/node/apply.ts";
import { afterStep } from "../../../system/transaction/preview.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import { addChangeOptions, type ChangeFlags, changeOptionsOf, printChange } from "../options/change.ts";
import {
  addExamples,
  addNodeOptions,
  keyTypeOption,
  type NodeOptions,
  outputOption,
  parsedOption,
  sanOption,
  validityOption,
} from "../options/common.ts";
import { expiryFields, reportExpiries } from "../output/ends.ts";
import { formatTable, type OutputFormat } from "../output/terminal.ts";

interface Options extends CaKeyFlags, NodeOptions, ChangeFlags {
  readonly nodeName?: string;
  readonly advertiseAddress: string;
  readonly bindPort: number;
  readonly controlPlaneEndpoint?: string;
  readonly san?: San[];
  readonly serviceCidr: string;
  readonly dnsDomain: string;
  readonly clusterName: string;
  readonly kubernetesVersion?: Version;
  readonly externalEtcd?: boolean;
  readonly keyType?: KeyType;
  readonly validity: number;
  readonly caValidity: number;
  readonly output: OutputFormat;
}

const DRY_RUN_RESULTS = { kept: "would keep", created: "would create", replaced: "would replace" } as const;

export function define(command: Command): void {
  command
    .option("--node-name <name>", "the node's name (default: the hostname)")
    .addOption(parsedOption("--advertise-address <ip>", "the API server's address", parseAddress).makeOptionMandatory())
    .addOption(parsedOption("--bind-port <port>", "the API server's port", parsePort).default(6443))
    .option("--control-plane-endpoint <host[:port]>", "the address that all control-plane nodes share")
    .addOption(sanOption("--san <name>", "another DNS name or IP address of the API server"))
    .option("--service-cidr <cidr>", "the cluster's Service IP range", "10.96.0.0/12")
    .option("--dns-domain <domain>", "the cluster's DNS domain", "cluster.local")
    .option("--cluster-name <name>", "the cluster's name in kubeconfigs", "kubernetes")
    .addOption(
      parsedOption(
        "--kubernetes-version <version>",
        "use the certificate subjects that this version of kubeadm uses",
        parseVersion,
      ),
    )
    .option("--external-etcd", "write nothing for etcd")
    .addOption(keyTypeOption("that of the cluster CA, or RSA-2048"))
    .addOption(validityOption("--validity <duration>", "the lifetime of new certificates", "1y"))
    .addOption(validityOption("--ca-validity <duration>", "the lifetime of new CAs", "10y"))
    .addOption(caKeyOption());
  addNodeOptions(addChangeOptions(command)).addOption(outputOption()).action(run);
  addExamples(command, "kubetrust init --node-name cp1 --advertise-address 192.0.2.10 --san api.example.com");
}

function parseAddress(text: string): string {
  const address = canonicalIp(text.trim());
  if (!address || address === "0.0.0.0" || address === "::")
    throw new InputError(`"${text}" is not the IP address of a node`);
  return address;
}

function parsePort(text: string): number {
  const port = Number(text);
  if (!/^\d+$/.test(text.trim()) || port < 1 || port > 65535) throw new InputError(`"${text}" is not a port`);
  return port;
}

function parseVersion(text: string): Version {
  const [, major, minor, patch] = /^v?(\d+)\.(\d+)(?:\.(\d+))?(?:[.+-].*)?$/.exec(text.trim()) ?? [];
  if (!major || !minor) throw new InputError(`"${text}" is not a version`, { fix: "write it like 1.34 or v1.34.3" });
  return versionOf(major, minor, patch);
}

async function run(options: Options): Promise<void> {
  // The --root folder is created if it is missing, but its parent must exist, so that a mistyped path fails.
  const { root, dryRun } = options;
  if (root !== "" && !dryRun && !existsSync(root) && existsSync(dirname(root))) mkdirSync(root);
  const files = new NodeFiles(root);
  const {
    advertiseAddress: host,
    bindPort: port,
    controlPlaneEndpoint: endpoint,
    keyType,
    externalEtcd = false,
  } = options;
  const nodeName = parseSan(options.nodeName ?? hostname()).value;
  const shared =
    endpoint === undefined
      ? undefined
      : parseServer(/:\d+\/?$/.test(endpoint) ? endpoint : `${endpoint.replace(/\/$/, "")}:${port}`);
  requireAllowed(files, options, "init");
  const changeOptions = changeOptionsOf("init", options);
  await withNode(files, changeOptions, async () => {
    const node = readNode(files, { certDir: options.certDir, caKeys: options.caKeys, mayBeEmpty: true });
    const version = options.kubernetesVersion ?? node.pods.get("kube-apiserver")?.version;
    const identity = { nodeName, local: { host, port }, shared, sans: options.san ?? [], version };
    const now = new Date();
    if (!node.layout.planInit) throw new InputError(`init can't write the files of ${node.layout.name}`);
    const plan = await node.layout.planInit(node, { ...options, ...identity, keyType, externalEtcd, now });
    const installed = installedBetween(node, plan.steps.reduce(afterStep, node));
    const outcome = await applyPlan(node, plan, changeOptions);
    const rows = plan.items.map(({ name, action, reason }) => {
      const result = dryRun ? DRY_RUN_RESULTS[action] : action;
      return [name, reason ? `${result}: ${reason}` : result];
    });
    const remarks = {
      warnings: installed.some(({ name }) => hasRole(node, name, "apiServer")) ? sanWarnings(options.san) : [],
    };
    const result = { items: plan.items, ...expiryFields(installed, now, remarks) };
    printChange(options, plan, outcome, result, formatTable(["NAME", "RESULT"], rows));
    reportExpiries(installed, now, remarks);
  });
}

function sanWarnings(sans: readonly San[] = []): Notice[] {
  const names = sans.map(({ value }) => value).join(", ");
  const notice = {
    message: `kubeadm leaves ${names} out when it regenerates apiserver, unless its configuration has the same names`,
    fix: "list them under apiServer.certSANs, or give them to kubeadm init with --apiserver-cert-extra-sans",
  };
  return sans.length > 0 ? [notice] : [];
}
