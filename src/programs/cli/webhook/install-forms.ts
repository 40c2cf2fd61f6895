// The two forms of `webhook install`: with the keys in the manifests, and with something that issues them later.

import { formatTime } from "../../../core/base/duration.ts";
import { KubetrustError } from "../../../core/base/errors.ts";
import type { ManifestEdit, ManifestFile } from "../../../core/base/manifests.ts";
import { shellQuote } from "../../../core/base/text.ts";
import type { ConversionRequest } from "../../../features/webhook/plan/convert/choice.ts";
import { type Conversion, planConversion } from "../../../features/webhook/plan/convert/conversion.ts";
import { declareWebhook, type GitOpsRequest } from "../../../features/webhook/plan/install/gitops.ts";
import {
  concernsWebhook,
  type InstallRequest,
  installWebhook,
  webhookObjectsIn,
} from "../../../features/webhook/plan/install/manifests.ts";
import type { WebhookObjects } from "../../../features/webhook/plan/model.ts";
import { describeWebhookStep, stepsBeforeWait, type WebhookPlan } from "../../../features/webhook/plan/plan.ts";
import { secretOwner } from "../../../features/webhook/plan/secrets.ts";
import { namingFlags, serviceKey, type WebhookSettings } from "../../../features/webhook/plan/settings.ts";
import { note, warn } from "../output/terminal.ts";
import { reportWebhookExpiries } from "./ends.ts";
import type { Installed } from "./installed.ts";

/** What every webhook of one run shares. */
export interface Input {
  readonly files: readonly ManifestFile[];
  readonly image: string | undefined;
}

export async function installWithKeys(
  input: Input,
  settings: WebhookSettings,
  found: Installed,
): Promise<ManifestEdit[]> {
  const installed = concernsWebhook(input.files, settings) ? await found.find(settings) : found.earlier(settings);
  return [await install({ ...input, settings, installed })];
}

export async function convertWithKeys(
  input: Input,
  request: ConversionRequest,
  found: Installed,
): Promise<ManifestEdit[]> {
  const first = planConversion(input.files, request);
  const installed = new Map<string, WebhookObjects>();
  const absentCas = new Set<string>();
  for (const { settings, hasGivenCa } of first.webhooks) {
    const objects = await found.find(settings);
    installed.set(serviceKey(settings), objects);
    const caSecret = objects.caSecret ?? webhookObjectsIn(input.files, settings).caSecret;
    if (hasGivenCa && caSecret === undefined) absentCas.add(`${settings.namespace}/${settings.caSecret}`);
  }
  const conversion = absentCas.size > 0 ? planConversion(input.files, { ...request, absentCas }) : first;
  const requests = conversion.webhooks.flatMap(({ settings }): InstallRequest[] => {
    const objects = installed.get(serviceKey(settings));
    return objects ? [{ ...input, settings, installed: objects, isConverted: true }] : [];
  });
  requireNoLiveCertManager(requests);
  reportConversion(conversion);
  const edits = [conversion.edit];
  for (const each of requests) edits.push(await install(each));
  return edits;
}

export function installForGitOps(request: GitOpsRequest): ManifestEdit[] {
  const { edit, warnings } = declareWebhook(request);
  for (const { message, fix } of warnings) warn(message, fix);
  return edit ? [edit] : [];
}

export function convertForGitOps(input: Input, request: ConversionRequest): ManifestEdit[] {
  const conversion = planConversion(input.files, request);
  const { webhooks } = conversion;
  reportConversion(conversion);
  const edits = webhooks.flatMap(({ settings, certificate, hasGivenCa }) => {
    const { namespace, service, caSecret } = settings;
    if (hasGivenCa && webhookObjectsIn(input.files, settings).caSecret === undefined) {
      const consent = `, with the annotation kubetrust.dev/managed-by: WebhookCertificate/${service}`;
      warn(
        `the Secret ${namespace}/${caSecret} of the CA is not in the manifests, and no certificate is issued without it`,
        `make sure that the cluster has it${input.image === undefined ? consent : ""}`,
      );
    }
    // The right to delete a Certificate goes only to what replaces one.
    const fromCertManager = certificate === undefined ? undefined : settings.fromCertManager;
    const declared = { ...settings, fromCertManager, requireCa: hasGivenCa || settings.requireCa };
    return installForGitOps({ ...input, settings: declared, certificate, isConverted: true });
  });
  if (!request.given.fromCertManager && webhooks.some(({ certificate }) => certificate !== undefined)) {
    warn(
      "this output does not replace a running cert-manager, and would leave its certificates without an injector",
      "for a cluster where cert-manager has already issued them, add --from-cert-manager",
    );
  }
  return [conversion.edit, ...edits];
}

/** Applying the output would end cainjector's work, but leave the Certificate, whose next renewal nothing would trust. */
function requireNoLiveCertManager(requests: readonly InstallRequest[]): void {
  const live = requests.filter(({ installed }) => secretOwner(installed.secret) === "cert-manager");
  if (live.length === 0) return;
  const secrets = live.map(({ settings }) => `${settings.namespace}/${settings.secret}`);
  const commands = live.map(({ settings }) => {
    const sans = (settings.sans ?? []).map((san) => ` --san ${shellQuote(san)}`).join("");
    return `kubetrust webhook ensure ${namingFlags(settings)}${sans} --from-cert-manager`;
  });
  throw new KubetrustError(`cert-manager keeps ${secrets.join(" and ")} in the cluster, and an apply cannot stop it`, {
    fix: `add --from-cert-manager, with --gitops or --with-renewer; or first run: ${commands.join(" && ")}`,
    failure: "refused",
  });
}

function reportConversion({ webhooks, removed, warnings }: Conversion): void {
  for (const { source, settings } of webhooks) note(`${source} is converted: ${namingFlags(settings)}`);
  if (removed.length > 0) note(`removed from the manifests: ${removed.join(", ")}`);
  for (const { message, fix } of warnings) warn(message, fix);
  if (webhooks.length > 0 || removed.length > 0) return;
  warn(
    "there is nothing to convert, so the manifests are unchanged",
    warnings.length > 0 ? undefined : "ignore this warning if they have no webhook, or are converted already",
  );
}

async function install(request: InstallRequest): Promise<ManifestEdit> {
  const { edit, warnings, plan } = await installWebhook(request, new Date());
  for (const { message, fix } of warnings) warn(message, fix);
  if (plan) report(plan, request.settings, request.image !== undefined);
  return edit;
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
