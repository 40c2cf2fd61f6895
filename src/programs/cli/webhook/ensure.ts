import { setTimeout as sleep } from "node:timers/promises";
import { type Command, Option } from "commander";
import { DAY, formatTime, SECOND } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { count, printable } from "../../../core/base/text.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import {
  type Change,
  listTargets,
  type Pass,
  readWebhookSecrets,
  reconcileWebhook,
} from "../../../features/webhook/ensure.ts";
import { describeWebhookStep } from "../../../features/webhook/plan/plan.ts";
import { formatKeyPair } from "../../../features/webhook/plan/secrets.ts";
import { serviceKey, type WebhookSettings } from "../../../features/webhook/plan/settings.ts";
import { describeTarget, OPT_IN, type WebhookTarget } from "../../../features/webhook/plan/targets.ts";
import { planInCluster } from "../../../features/webhook/survey.ts";
import { describeDeletion, describeServiceChange, findTakeOver } from "../../../features/webhook/take-over.ts";
import { holdsKeyPair, writeKeyPair } from "../../../system/host/key-pair-files.ts";
import { type ApiClient, ApiError } from "../../../system/kube/client.ts";
import { type ListenAddress, parseListenAddress } from "../../../system/runtime/server.ts";
import { addClusterOptions, openCluster } from "../options/cluster.ts";
import { addExamples, durationOption, outputOption, parsedOption } from "../options/common.ts";
import { changeFields, failOnErrors, printResult } from "../output/result.ts";
import { note, type OutputFormat, printError, warn } from "../output/terminal.ts";
import { reportWebhookExpiries } from "./ends.ts";
import { addWebhookOptions, settingsFrom, type WebhookOptions } from "./options.ts";

interface Options extends WebhookOptions {
  readonly watch?: boolean;
  readonly dryRun?: boolean;
  readonly certDir?: string;
  readonly listen?: ListenAddress;
  readonly outageLimit?: number;
  readonly resync?: number;
  readonly timeout: number;
  readonly output: OutputFormat;
}

export function defineEnsure(command: Command): void {
  command
    .summary("create, repair and renew a webhook's certificates in a cluster")
    .description("Brings a webhook's CA, serving certificate and caBundles up to date, once or continuously.");
  command.requiredOption("--service <name>", "the Service in front of the webhook server");
  addClusterOptions(addWebhookOptions(command), "the Service's namespace (default: the context's, or the pod's own)")
    .option("--take-over", "replace OpenShift's service-ca or kube-webhook-certgen")
    .option("--from-cert-manager", "replace cert-manager, and delete the Certificate that writes the Secret")
    .addOption(
      new Option(
        "--drop-foreign-cas",
        "remove CAs that kubetrust did not create from the caBundles, even if the webhook server is unreachable",
      ).conflicts("watch"),
    )
    .option("--cert-dir <dir>", "also write tls.crt and tls.key to this folder")
    .addOption(new Option("--watch", "keep running, and log in JSON").conflicts(["dryRun", "timeout", "output"]))
    .addOption(
      parsedOption("--listen <address>", "with --watch: serve /healthz, /readyz and /metrics", parseListenAddress),
    )
    .addOption(
      durationOption(
        "--outage-limit <duration>",
        "with --listen: how long the API server may be unreachable before /healthz fails (default: 15m)",
      ),
    )
    .addOption(
      durationOption("--resync <duration>", "with --watch: how often to read every object again (default: 10m)"),
    )
    .addOption(durationOption("--timeout <duration>", "how long to retry a failing request", "30s"))
    .option("--dry-run", "print the plan, and change nothing")
    .addOption(outputOption())
    .action(run);
  addExamples(
    command,
    "kubetrust webhook ensure -n widgets --service widget-webhook",
    "kubetrust webhook ensure -n widgets --service widget-webhook --watch --listen :8080",
    "kubetrust webhook ensure -n widgets --service widget-webhook --secret widget-tls --take-over --dry-run",
    "kubetrust webhook ensure -n widgets --service widget-webhook --secret webhook-server-cert --from-cert-manager",
  );
}

async function run(options: Options): Promise<void> {
  const { watch, listen, outageLimit, resync, certDir } = options;
  if (!watch && (listen || resync !== undefined)) throw new InputError("--listen and --resync need --watch");
  if (!listen && outageLimit !== undefined) throw new InputError("--outage-limit needs --listen");
  if (resync !== undefined && (resync < SECOND || resync > DAY)) throw new InputError("--resync must be from 1s to 1d");
  const { client, namespace } = await openCluster(options);
  const settings = settingsFrom(options, namespace);
  if (watch) {
    const { runRenewer } = await import("../../../features/webhook/renewer.ts");
    const stop = new AbortController();
    for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => stop.abort());
    return await runRenewer(client, settings, { listen, outageLimit, resync, certDir }, stop.signal);
  }
  await (options.dryRun ? printPlan : ensureOnce)(client, settings, options);
}

function reportProblems(problems: readonly Finding[], targets: number, settings: WebhookSettings): void {
  for (const { severity, message, fix } of problems) {
    if (severity === "warning") warn(message, fix);
    else printError(new KubetrustError(message, { fix }));
  }
  const errors = problems.filter(({ severity }) => severity === "error");
  failOnErrors("findings", errors);
  // A target that is refused or skipped still points at the Service.
  if (targets > 0 || problems.some(({ severity, code }) => severity === "error" || code === "unverified-target"))
    return;
  warn(
    `nothing in the cluster points at the Service ${serviceKey(settings)}`,
    `check --namespace and --service; annotate a URL webhook with ${OPT_IN}=${serviceKey(settings)}`,
  );
}

async function printPlan(client: ApiClient, settings: WebhookSettings, { output, certDir }: Options): Promise<void> {
  const targets = await listTargets(client, settings);
  const objects = { ...(await readWebhookSecrets(client, settings)), targets };
  const options = { allTargets: (): Promise<WebhookTarget[]> => listTargets(client), dryRun: true };
  const plan = await planInCluster(client, settings, objects, options);
  const { service, certificates, refusal } = await findTakeOver(client, settings, objects, plan, options);
  const problems = refusal ? [refusal, ...plan.problems] : plan.problems;
  const steps = [
    ...(service ? [describeServiceChange(service)] : []),
    ...certificates.map(describeDeletion),
    ...(refusal ? [] : plan.moves.flatMap((move) => describeWebhookStep(move, settings))),
  ];
  // Where there are steps, the certificate may be an unsigned preview, and they already are a change.
  const isCopyStale =
    steps.length === 0 &&
    certDir !== undefined &&
    plan.leaf !== undefined &&
    !holdsKeyPair(certDir, formatKeyPair(plan.leaf));
  if (isCopyStale) note(`would write tls.crt and tls.key to ${certDir}`);
  reportProblems(problems, targets.length, settings);
  const result = { steps, problems, ...changeFields(true, steps.length > 0 || isCopyStale) };
  printResult(output, result, () => `${steps.map(printable).join("\n") || "nothing to do"}\n`);
}

/**
 * Reconciles with retries. It waits for a new CA to propagate, which takes seconds, but leaves the grace period to a
 * later run.
 */
async function converge(
  client: ApiClient,
  settings: WebhookSettings,
  timeout: number,
  onChange: (change: Change) => void,
): Promise<Pass> {
  const deadline = Date.now() + timeout;
  for (let failures = 0, waits = 0; ; ) {
    try {
      const targets = await listTargets(client, settings);
      const pass = await reconcileWebhook(client, settings, {
        targets,
        allTargets: () => listTargets(client),
        onWrite: (_, __, change) => onChange(change),
      });
      if (pass.waiting !== "propagation" || !pass.next) return pass;
      const pause = Math.max(pass.next.getTime() - Date.now(), 0);
      // A slow first pass may use up the time, and is no sign of another writer.
      if (waits++ > 1 && Date.now() > deadline + settings.propagation) {
        throw new KubetrustError("the new CA does not stay in the targets: something else keeps rewriting them", {
          failure: "changed-meanwhile",
        });
      }
      note("waiting until every API server has seen the new CA");
      await sleep(pause + 1);
    } catch (error) {
      const pause = Math.min(250 * 2 ** failures++, 5 * SECOND);
      if (!(error instanceof ApiError) || Date.now() + pause > deadline) throw error;
      warn(`${error.message}; trying again`);
      await sleep(pause);
    }
  }
}

async function ensureOnce(client: ApiClient, settings: WebhookSettings, options: Options): Promise<void> {
  const changes: Change[] = [];
  const { problems, targets, ca, leaf, waiting, next } = await converge(client, settings, options.timeout, (change) => {
    changes.push(change);
    note(change.message);
  });
  if (leaf && options.certDir !== undefined) writeKeyPair(options.certDir, formatKeyPair(leaf));
  reportProblems(problems, targets.length, settings);
  if (ca && leaf) reportWebhookExpiries({ ca, leaf, problems }, settings);
  // kubetrust does not replace a foreign CA, so no run can extend a certificate that expires with that CA.
  const needsNextCa = ca?.isForeign && !waiting && leaf && leaf.certificate.notAfter >= authorityExpiry(ca);
  const result = {
    ...changeFields(false, changes.length > 0),
    changes,
    problems,
    targets: targets.map(describeTarget),
    notAfter: leaf ? formatTime(leaf.certificate.notAfter) : null,
    caNotAfter: ca ? formatTime(authorityExpiry(ca)) : null,
    nextRun: next && !(needsNextCa && next >= authorityExpiry(ca)) ? formatTime(next) : null,
  };
  printResult(options.output, result, () => {
    if (!leaf) return "";
    const then = waiting ? "drop the old CA" : "renew";
    const again = result.nextRun ? `; run again after ${result.nextRun} to ${then}` : "";
    const outlook = needsNextCa ? `; well before then, store the next CA in ${settings.caSecret} and run again` : again;
    const line = `${settings.namespace}/${settings.secret} is valid until ${result.notAfter} for ${count(targets.length, "target")}${outlook}`;
    return `${printable(line)}\n`;
  });
}
