import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { type Command, Option } from "commander";
import { formatTime } from "../../../core/base/duration.ts";
import { InputError, KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { MAX_MANIFEST_BYTES, type ManifestFile, parseManifests } from "../../../core/base/manifests.ts";
import { decodeText } from "../../../core/base/text.ts";
import { listTargets, readWebhookSecrets } from "../../../features/webhook/ensure.ts";
import { concernsWebhook, installWebhook, webhookObjectsIn } from "../../../features/webhook/plan/install/manifests.ts";
import type { WebhookObjects } from "../../../features/webhook/plan/model.ts";
import { describeWebhookStep, stepsBeforeWait, type WebhookPlan } from "../../../features/webhook/plan/plan.ts";
import { serviceKey, type WebhookSettings } from "../../../features/webhook/plan/settings.ts";
import type { WebhookTarget } from "../../../features/webhook/plan/targets.ts";
import { causeOf, readBytes } from "../../../system/host/read-file.ts";
import { connect, NoClusterError } from "../../../system/kube/connect.ts";
import { addClusterOptions } from "../options/cluster.ts";
import { addExamples, listOption } from "../options/common.ts";
import { note, warn } from "../output/terminal.ts";
import { reportWebhookExpiries } from "./ends.ts";
import { addWebhookOptions, settingsFrom, type WebhookOptions } from "./options.ts";

interface Options extends WebhookOptions {
  readonly namespace: string;
  readonly filename?: readonly string[];
  readonly recursive?: boolean;
  readonly reuse?: readonly string[];
  readonly offline?: boolean;
  readonly withRenewer?: boolean;
  readonly image?: string;
}

export function defineInstall(command: Command): void {
  command
    .summary("add a webhook's Secrets and caBundles to its manifests")
    .description(
      "Prints the manifests with a CA, a serving certificate and every caBundle filled in. It writes nothing to the cluster.",
    )
    .addOption(
      listOption("-f, --filename <path>", "a file or folder of manifests; standard input is - and the default"),
    )
    .option("-R, --recursive", "also read the folders inside a folder")
    .requiredOption("-n, --namespace <name>", "the Service's namespace");
  addWebhookOptions(command)
    .addOption(listOption("--reuse <path>", "an earlier output, whose Secrets are reused instead of the cluster's"))
    .addOption(new Option("--offline", "do not look for Secrets in the cluster").conflicts(["kubeconfig", "context"]))
    .option("--with-renewer", "add a Deployment and RBAC that keep the certificates alive")
    .option("--image <image>", "the renewer's image, whose entry point is kubetrust");
  addClusterOptions(command, false).action(run);
  addExamples(
    command,
    "kubetrust webhook install -f manifests/ -n widgets --service widget-webhook | kubectl apply --server-side -f -",
    "helm template ./chart | kubetrust webhook install -n widgets --service widget-webhook --with-renewer --image IMAGE",
    "kubetrust webhook install -f operator.yaml -n widgets --service widget-webhook --reuse crds.out.yaml",
  );
}

async function run(options: Options): Promise<void> {
  const { image, filename = ["-"], reuse = [] } = options;
  if (Boolean(options.withRenewer) !== Boolean(image?.trim())) {
    throw new InputError("--with-renewer and --image go together", { fix: "give both: --with-renewer --image IMAGE" });
  }
  if (!options.filename && process.stdin.isTTY) {
    throw new InputError("no manifests were given", { fix: "name them with -f, or pipe them in" });
  }
  const settings = settingsFrom(options, options.namespace);
  const files = readManifests(filename, options);
  if (files.every(({ objects }) => objects.length === 0)) {
    throw new InputError(`there is no manifest in ${filename.map(shown).join(", ")}`, {
      fix: filename.includes("-") ? "check that the command before the pipe succeeded" : undefined,
    });
  }
  const earlier = webhookObjectsIn(readManifests(reuse, options), settings);
  const installed = concernsWebhook(files, settings) ? await findInstalled(files, earlier, settings, options) : earlier;
  const { text, warnings, plan } = await installWebhook(
    { settings, files, installed, image: image?.trim() },
    new Date(),
  );
  for (const { message, fix } of warnings) warn(message, fix);
  if (plan) report(plan, settings, image !== undefined);
  process.stdout.write(text);
}

const shown = (path: string): string => (path === "-" ? "standard input" : path);

/** As kubectl does: a folder gives its .yaml, .yml and .json files, in the order of their names. */
function expand(path: string, recursive: boolean): string[] {
  try {
    if (path === "-" || !statSync(path).isDirectory()) return [path];
    const entries = readdirSync(path, { withFileTypes: true }).sort((a, b) => (a.name < b.name ? -1 : 1));
    return entries.flatMap((entry) => {
      const inner = join(path, entry.name);
      if (entry.name.startsWith(".")) return [];
      if (!entry.isDirectory()) return /\.(ya?ml|json)$/i.test(entry.name) ? [inner] : [];
      if (!recursive) warn(`the folder ${inner} is left out`, "add -R to read it");
      return recursive ? expand(inner, true) : [];
    });
  } catch (cause) {
    throw cause instanceof InputError ? cause : new InputError(`cannot read ${path}: ${causeOf(cause)}`, { cause });
  }
}

function readManifests(paths: readonly string[], { recursive = false }: Options): ManifestFile[] {
  let size = 0;
  return paths
    .flatMap((path) => expand(path, recursive))
    .map((path) => {
      const bytes = readBytes(path, MAX_MANIFEST_BYTES);
      size += bytes.length;
      if (size > MAX_MANIFEST_BYTES) {
        throw new InputError(
          `with ${shown(path)}, the manifests pass the limit of ${MAX_MANIFEST_BYTES / 2 ** 20} MiB`,
        );
      }
      return parseManifests(decodeText(bytes), shown(path));
    });
}

/**
 * Finds what is installed, preferring the cluster, then an earlier output, then the input itself. A cluster that cannot
 * be read is an error, and is not treated as empty.
 */
async function findInstalled(
  files: readonly ManifestFile[],
  earlier: WebhookObjects,
  settings: WebhookSettings,
  options: Options,
): Promise<WebhookObjects> {
  const hasCa = (objects: WebhookObjects): boolean => objects.caSecret !== undefined;
  if (options.reuse && !hasCa(earlier)) {
    warn(`${options.reuse.join(", ")} has no Secret ${settings.namespace}/${settings.caSecret} to reuse`);
  }
  const isNamed = options.kubeconfig !== undefined || options.context !== undefined;
  const live =
    options.offline || (hasCa(earlier) && !isNamed) ? undefined : await readCluster(settings, options, isNamed);
  if (live && (hasCa(live) || live.secret !== undefined)) return live;
  const found = [earlier, webhookObjectsIn(files, settings)].find(hasCa);
  return found ?? live ?? earlier;
}

async function readCluster(
  settings: WebhookSettings,
  options: Options,
  isNamed: boolean,
): Promise<WebhookObjects | undefined> {
  try {
    const { client } = connect(options);
    const all = await listTargets(client);
    const isOwn = ({ service }: WebhookTarget): boolean => service === serviceKey(settings);
    return {
      ...(await readWebhookSecrets(client, settings)),
      targets: all.filter(isOwn),
      otherTargets: all.filter((each) => !isOwn(each)),
      serverTime: client.serverTime(),
    };
  } catch (cause) {
    if (cause instanceof NoClusterError && !isNamed)
      return void note("there is no kubeconfig, so no cluster is asked for its Secrets");
    const Failure = cause instanceof InputError ? InputError : KubetrustError;
    const fix = "make the cluster readable; or give --reuse with an earlier output, or --offline for a new CA";
    throw new Failure(`cannot tell whether the cluster has a CA already: ${messageOf(cause)}`, { cause, fix });
  }
}

function report(
  { moves, ca, leaf, next, problems }: WebhookPlan,
  settings: WebhookSettings,
  hasRenewer: boolean,
): void {
  const made = stepsBeforeWait(moves).filter(({ action }) => action !== "inject");
  for (const line of made.flatMap((move) => describeWebhookStep(move, settings))) note(line);
  if (made.length === 0) note(`the Secrets ${settings.caSecret} and ${settings.secret} are reused`);
  if (ca && leaf) reportWebhookExpiries({ ca, leaf, problems }, settings);
  if (hasRenewer || !leaf) return;
  if (next && moves.some(({ action }) => action === "wait")) {
    warn(
      "the CA is being replaced, and each install advances the rotation by one step",
      `apply this output, and install again after ${formatTime(next)}`,
    );
  }
  warn(
    `the serving certificate expires at ${formatTime(leaf.certificate.notAfter)}, and nothing here renews it`,
    "add --with-renewer --image IMAGE, unless the operator or kubetrust webhook ensure renews it",
  );
}
