import { type Command, Option } from "commander";
import { DAY, formatDuration, HOUR, SECOND } from "../../core/base/duration.ts";
import { InputError } from "../../core/base/errors.ts";
import { bootstrapMerge } from "../../features/bootstrap/controller/reconciler.ts";
import { trustBundles } from "../../features/bundles/controller/reconciler.ts";
import { sharedTrustBundles } from "../../features/bundles/controller/shared/reconciler.ts";
import { inventoryMetrics } from "../../features/inventory/metrics.ts";
import { approverAnnotations } from "../../features/kubelets/approval/presence.ts";
import { kubeletApprover } from "../../features/kubelets/approval/reconciler.ts";
import type { ApprovalPolicy } from "../../features/kubelets/plan/approval/decision.ts";
import { caRotations } from "../../features/rotation/controller/reconciler.ts";
import { webhookCertificates } from "../../features/webhook/controller/certificate.ts";
import { serviceCa } from "../../features/webhook/controller/service-ca.ts";
import { createLog, LOG_LEVELS, type LogLevel } from "../../system/runtime/log.ts";
import { type ListenAddress, OUTAGE_LIMIT, parseListenAddress } from "../../system/runtime/server.ts";
import { runController } from "../controller/run.ts";
import { type ApproverOptions, addApproverOptions, approvalPolicyOf } from "./kubelets/approver-options.ts";
import { addClusterOptions, type ClusterOptions, openCluster } from "./options/cluster.ts";
import { addExamples, durationOption, parsedOption, repeatableOption } from "./options/common.ts";

interface Options extends ClusterOptions, ApproverOptions {
  readonly watchNamespace?: string;
  readonly serviceCa?: boolean;
  readonly caRotation?: boolean;
  readonly inventory?: boolean;
  readonly bootstrapMerge?: string;
  readonly webhookListen: ListenAddress;
  readonly sharedBundles?: boolean;
  readonly sourceNamespace?: readonly string[];
  readonly secretTargets?: boolean;
  readonly listen: ListenAddress;
  readonly outageLimit: number;
  readonly leaseName: string;
  readonly leaseDuration: number;
  readonly resync: number;
  readonly workers: number;
  readonly logLevel: LogLevel;
}

export function define(command: Command): void {
  command.description(
    "Reconciles WebhookCertificate and TrustBundle resources until it is stopped. The Helm chart installs it.",
  );
  command
    .addOption(
      parsedOption(
        "--watch-namespace <name>",
        "reconcile resources in this namespace only (default: all)",
        parseNamespace,
      ),
    )
    .optionsGroup("Optional features:")
    .option("--ca-rotation", "also reconcile CARotation resources")
    .option(
      "--bootstrap-merge <service>",
      "also merge the config of labelled CK8sControlPlanes in a webhook; name its Service, which is in the Lease's namespace",
    )
    .addOption(
      parsedOption("--webhook-listen <address>", "where to serve that webhook", parseListenAddress).default(
        parseListenAddress(":9443"),
        ":9443",
      ),
    )
    .option("--inventory", "also export the cluster's inventory and findings as metrics, read again at each resync")
    .option("--service-ca", "also honour the two annotations of OpenShift's service-ca")
    .option("--shared-bundles", "also reconcile SharedTrustBundle resources, which write to every namespace")
    .addOption(
      repeatableOption<string[]>(
        "--source-namespace <name>",
        "a namespace whose Secrets and ConfigMaps a SharedTrustBundle may read",
        (text, previous = []) => [...previous, parseNamespace(text)],
      ),
    )
    .option("--secret-targets", "let a SharedTrustBundle write Secrets as well as ConfigMaps");
  addApproverOptions(command.optionsGroup("Approving kubelets' requests:"))
    .optionsGroup("Running the controller:")
    .addOption(
      parsedOption("--listen <address>", "where to serve /healthz, /readyz and /metrics", parseListenAddress).default(
        parseListenAddress(":8080"),
        ":8080",
      ),
    )
    .addOption(
      durationOption(
        "--outage-limit <duration>",
        "how long the API server may be unreachable before /healthz fails",
        formatDuration(OUTAGE_LIMIT),
      ),
    )
    .option("--lease-name <name>", "the Lease through which replicas choose their leader", "kubetrust-controller")
    .addOption(
      durationOption(
        "--lease-duration <duration>",
        "how long replicas wait before they replace a leader that has stopped",
        "15s",
      ),
    )
    .addOption(
      durationOption("--resync <duration>", "how often to reconcile every resource, even if it has not changed", "10m"),
    )
    .addOption(
      parsedOption("--workers <count>", "how many resources of a kind to work on at once", parseWorkers).default(16),
    )
    .addOption(new Option("--log-level <level>", "the lowest level to log").choices(LOG_LEVELS).default("info"));
  addClusterOptions(command, "the namespace of the Lease (default: the context's, or the pod's own)").action(run);
  addExamples(
    command,
    "kubetrust controller -n kubetrust",
    "kubetrust controller -n kubetrust --service-ca",
    "kubetrust controller -n kubetrust --shared-bundles --source-namespace corporate-pki",
    "kubetrust controller -n kubetrust --approve-kubelets --kubelet-range 10.0.0.0/24",
    "kubetrust controller -n team-a --watch-namespace team-a --listen 127.0.0.1:8080",
  );
}

function parseNamespace(text: string): string {
  if (/^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$/.test(text)) return text;
  throw new InputError(`"${text.slice(0, 64)}" is not the name of one namespace`);
}

function parseWorkers(text: string): number {
  if (/^\d+$/.test(text) && Number(text) >= 1 && Number(text) <= 256) return Number(text);
  throw new InputError(`"${text.slice(0, 64)}" is not a whole number from 1 to 256`);
}

function requireWithin(flag: string, value: number, least: number, most: number): void {
  if (value >= least && value <= most) return;
  throw new InputError(`${flag} must be from ${formatDuration(least)} to ${formatDuration(most)}`);
}

async function run(options: Options): Promise<void> {
  const { watchNamespace, listen, outageLimit, resync, workers, bootstrapMerge: service } = options;
  requireWithin("--lease-duration", options.leaseDuration, 2 * SECOND, HOUR);
  requireWithin("--resync", resync, SECOND, DAY);
  const { sourceNamespace: sourceNamespaces = [], secretTargets = false } = options;
  if (!options.sharedBundles && (sourceNamespaces.length > 0 || secretTargets)) {
    throw new InputError("--source-namespace and --secret-targets need --shared-bundles");
  }
  const policy: ApprovalPolicy | undefined = approvalPolicyOf(options);
  const { connection, namespace } = await openCluster(options);
  const stop = new AbortController();
  // Only the first signal is handled, so a second one ends the process immediately.
  for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => stop.abort());

  const reconcilers = [
    webhookCertificates,
    trustBundles,
    ...(options.sharedBundles ? [sharedTrustBundles({ sourceNamespaces, secretTargets })] : []),
    ...(options.serviceCa ? [serviceCa] : []),
    ...(options.caRotation ? [caRotations] : []),
    ...(service === undefined ? [] : [bootstrapMerge]),
    ...(options.inventory ? [inventoryMetrics(connection)] : []),
    ...(policy ? [kubeletApprover(policy, connection)] : []),
  ];
  const lease = { namespace, name: options.leaseName, duration: options.leaseDuration };
  const bootstrapWebhook = service === undefined ? undefined : { namespace, service, listen: options.webhookListen };
  const log = createLog(options.logLevel);
  await runController(
    {
      connection,
      reconcilers,
      watchNamespace,
      listen,
      outageLimit,
      resync,
      workers,
      lease,
      leaseAnnotations: policy && ((identity: string) => approverAnnotations(identity, policy.ranges)),
      bootstrapWebhook,
      log,
    },
    stop.signal,
  );
}
