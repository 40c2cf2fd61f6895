import { type Command, Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { editManifests, type ManifestEdit } from "../../../core/base/manifests.ts";
import { type WebhookRequest, webhookSettings } from "../../../features/webhook/plan/settings.ts";
import { addClusterOptions } from "../options/cluster.ts";
import { addExamples, listOption } from "../options/common.ts";
import { convertForGitOps, convertWithKeys, type Input, installForGitOps, installWithKeys } from "./install-forms.ts";
import { Installed, type ReuseOptions } from "./installed.ts";
import { addWebhookOptions, type WebhookOptions } from "./options.ts";
import { readManifests, shown } from "./read-manifests.ts";

interface Options extends Partial<WebhookOptions>, ReuseOptions {
  readonly filename?: readonly string[];
  readonly gitops?: boolean;
  readonly withRenewer?: boolean;
  readonly image?: string;
}

const READS_CLUSTER = ["reuse", "kubeconfig", "context"];

export function defineInstall(command: Command): void {
  command
    .summary("add a webhook's Secrets and caBundles to its manifests")
    .description(
      "Prints the manifests with a CA, a serving certificate and every caBundle filled in. It writes nothing to the cluster.",
    )
    .addOption(
      listOption("-f, --filename <path>", "a file or folder of manifests; the default, -, reads standard input"),
    )
    .option("-R, --recursive", "also read the folders inside a folder")
    .option("--take-over", "find the webhooks, and replace cert-manager, kube-webhook-certgen and service-ca for them")
    .option("-n, --namespace <name>", "the Service's namespace; with --take-over, that of objects which name none")
    .option(
      "--service <name>",
      "the Service in front of the webhook server; with --take-over, the only one to convert",
    );
  addWebhookOptions(command)
    .addOption(listOption("--reuse <path>", "an earlier output, whose Secrets are reused instead of the cluster's"))
    .addOption(new Option("--offline", "do not look for Secrets in the cluster").conflicts(["kubeconfig", "context"]))
    .addOption(
      new Option(
        "--gitops",
        "print no private key; add a WebhookCertificate for the controller, or the renewer with --with-renewer",
      ).conflicts(READS_CLUSTER),
    )
    .addOption(
      new Option(
        "--from-cert-manager",
        "as --take-over, and have the controller or the renewer replace a running cert-manager",
      ).conflicts(READS_CLUSTER),
    )
    .option("--with-renewer", "add a Deployment and RBAC that renew the certificates")
    .option("--image <image>", "the renewer's image, whose entry point is kubetrust");
  addClusterOptions(command, false).action(run);
  addExamples(
    command,
    "kubetrust webhook install -f dist/install.yaml --take-over | kubectl apply --server-side -f -",
    "kubetrust webhook install -f dist/install.yaml --take-over --gitops --with-renewer --image IMAGE",
    "kubetrust webhook install -f manifests/ -n widgets --service widget-webhook | kubectl apply --server-side -f -",
    "helm template ./chart | kubetrust webhook install -n widgets --service widget-webhook --with-renewer --image IMAGE",
    "kubetrust webhook install -f operator.yaml -n widgets --service widget-webhook --reuse crds.out.yaml",
  );
}

/** The settings that were typed. The default names of the Secrets must not outrank those in the manifests. */
function givenSettings(options: Options, command: Command): Partial<WebhookRequest> {
  const typed = (name: "secret" | "caSecret"): string | undefined =>
    command.getOptionValueSource(name) === "default" ? undefined : options[name];
  const given = { ...options, secret: typed("secret"), caSecret: typed("caSecret"), sans: options.san };
  const { namespace, service, secret, secretKeys, caSecret, sans } = given;
  if (service === undefined ? !options.takeOver && !options.fromCertManager : namespace === undefined) {
    throw new InputError("the webhook is not named", {
      fix: "give --namespace and --service; or, to find every webhook in the manifests, --take-over without --service",
    });
  }
  if (service === undefined && (secret ?? secretKeys ?? caSecret ?? given.requireCa ?? sans) !== undefined) {
    throw new InputError("--secret, --secret-keys, --ca-secret, --require-ca and --san are for one webhook", {
      fix: "name it with --namespace and --service",
    });
  }
  // A mistake in a flag is an error, and not a reason to leave a webhook unconverted.
  webhookSettings({ ...given, namespace: namespace ?? "default", service: service ?? "webhook" });
  return given;
}

async function run(options: Options, command: Command): Promise<void> {
  const { image, filename = ["-"] } = options;
  const given = givenSettings(options, command);
  if (Boolean(options.withRenewer) !== Boolean(image?.trim())) {
    throw new InputError("--with-renewer and --image go together", { fix: "give both: --with-renewer --image IMAGE" });
  }
  if (options.fromCertManager && !options.gitops && !options.withRenewer) {
    throw new InputError("--from-cert-manager needs something in the cluster that carries out the take-over", {
      fix: "add --with-renewer --image IMAGE, or --gitops if the controller runs; or use: kubetrust webhook ensure --from-cert-manager",
    });
  }
  if (!options.filename && process.stdin.isTTY) {
    throw new InputError("no manifests were given", { fix: "name them with -f, or pipe them in" });
  }
  const files = readManifests(filename, options.recursive);
  if (files.every(({ objects }) => objects.length === 0)) {
    throw new InputError(`there is no manifest in ${filename.map(shown).join(", ")}`, {
      fix: filename.includes("-") ? "check that the command before the pipe succeeded" : undefined,
    });
  }
  process.stdout.write(editManifests(files, await editsFor({ files, image: image?.trim() }, given, options)));
}

async function editsFor(input: Input, given: Partial<WebhookRequest>, options: Options): Promise<ManifestEdit[]> {
  const { takeOver, fromCertManager, gitops, namespace = "", service = "" } = options;
  // Keys in the output would race with cert-manager, so a live take-over leaves all the issuing to the cluster.
  if (fromCertManager || (takeOver && gitops)) return convertForGitOps(input, { given });
  if (takeOver) return await convertWithKeys(input, { given }, new Installed(input.files, options));
  const settings = webhookSettings({ ...given, namespace, service });
  if (gitops) return installForGitOps({ ...input, settings });
  return await installWithKeys(input, settings, new Installed(input.files, options));
}
