import { keyOf } from "../../cluster/informer.ts";
import type { Secret } from "../../cluster/resources.ts";
import { formatTime, parseDuration, SECOND } from "../../input/duration.ts";
import { count } from "../../input/text.ts";
import { missingFrom } from "../../trust/bundle.ts";
import type { Finding } from "../../trust/findings.ts";
import { authoritiesIn, certificatesIn } from "../../trust/webhook-secrets.ts";
import { type WebhookRequest, type WebhookSettings, webhookSettings } from "../../trust/webhook-settings.ts";
import type { Target } from "../../trust/webhook-targets.ts";
import { MANAGED_BY, names, unnamed } from "./consent.ts";
import { customResource, Declarations, type Declared, Refusal, throwIfTransient, type Verdict } from "./declared.ts";
import type { Objects } from "./dependencies.ts";
import type { Context, Reconciler, Work } from "./reconciler.ts";
import { WebhookUpkeep } from "./webhook-upkeep.ts";

type Durations = "validity" | "caValidity" | "grace";
type Spec = Omit<WebhookRequest, "namespace" | Durations> & { readonly [field in Durations]?: string };

interface Status {
  readonly notAfter: string | undefined;
  readonly caNotAfter: string | undefined;
  readonly rotation: string | undefined;
  readonly service: string;
  readonly targets: readonly string[];
}

/** Its schema, with the descriptions, is deploy/chart/templates/webhookcertificates.yaml. */
type WebhookCertificate = Declared<Spec, Status>;

interface Outcome extends Verdict {
  readonly status?: Status | undefined;
  readonly again?: number | undefined;
}

export const webhookCertificates: Reconciler = { name: "WebhookCertificate", start };

const serviceOf = ({ metadata, spec }: WebhookCertificate): string => keyOf({ ...metadata, name: spec.service });
const objectOf = ({ kind, name }: Target): string => `${kind}/${name}`;

function start(context: Context): Work {
  const kind = customResource("WebhookCertificate");
  const certificates = new Declarations<WebhookCertificate>(context, kind, context.namespace);
  certificates.exportExpiry("When the serving certificate of a WebhookCertificate ends, in Unix time.");
  const forService = certificates.informer.index((each) => [serviceOf(each)]);
  const wake = (service: string): void => {
    for (const { metadata } of forService(service)) context.enqueue(keyOf(metadata));
  };
  // Of two for one Service, either may be the one that counts now.
  certificates.informer.subscribe((current, previous) => {
    const [now, before] = [current && serviceOf(current), previous && serviceOf(previous)];
    if (now !== before) for (const service of [now, before]) wake(service ?? "");
  });
  const upkeep = new WebhookUpkeep(context, wake);

  async function keep(key: string, owner: WebhookCertificate, objects: Objects): Promise<Outcome> {
    const age = ({ metadata }: WebhookCertificate): string => `${metadata.creationTimestamp} ${metadata.name}`;
    const elder = forService(serviceOf(owner)).find((other) => age(other) < age(owner));
    if (elder) {
      const message = `WebhookCertificate ${elder.metadata.name} is older, and names the same Service`;
      return { summary: "", faults: [new Refusal("Conflict", message, "delete one of the two")], conflicts: [message] };
    }
    const settings = settingsOf(owner);
    const targets = upkeep.targetsOf(settings);
    const refuseTarget = (target: Target, secrets: readonly Secret[]): Refusal | undefined =>
      refusalFor(owner, target, secrets);
    const pass = await upkeep.run(key, { owner, settings, targets, refuseTarget }, objects);
    const errors = pass.problems.filter(({ severity }) => severity === "error");
    const kept = targets.filter((target) => isKept(owner, target)).map(objectOf);
    return {
      summary: `the certificate is current, and its CA is in ${count(pass.targets.length, "caBundle")}`,
      faults: errors.map(asRefusal),
      conflicts: errors.filter(({ code }) => ["contested", "other-injector"].includes(code)).map((is) => is.message),
      again: pass.again,
      status: pass.ca && {
        notAfter: pass.leaf && formatTime(pass.leaf.certificate.notAfter),
        caNotAfter: formatTime(pass.ca.certificate.notAfter),
        rotation: pass.waiting,
        service: settings.service,
        targets: [...new Set([...kept, ...pass.targets.map(objectOf)])].sort(),
      },
    };
  }

  return {
    keys: (): string[] => certificates.keys(),
    async reconcile(key, objects): Promise<number | undefined> {
      const owner = certificates.get(key);
      if (!owner) return void upkeep.forget(key);
      const outcome = await keep(key, owner, objects).catch(
        (error: unknown): Outcome => ({ summary: "", faults: [error], conflicts: [] }),
      );
      await certificates.report(owner, outcome.status, outcome);
      throwIfTransient(outcome.faults);
      // No watch tells when the Service gives its word.
      const mayWaitForService = owner.spec.takeOver && outcome.faults.length > 0;
      return outcome.again ?? (mayWaitForService ? 5 * SECOND : undefined);
    },
  };
}

function settingsOf({ metadata: { namespace = "" }, spec }: WebhookCertificate): WebhookSettings {
  const [validity, caValidity, grace] = [spec.validity, spec.caValidity, spec.grace].map((text) =>
    text === undefined ? undefined : parseDuration(text),
  );
  return webhookSettings({ ...spec, namespace, validity, caValidity, grace });
}

/**
 * A target that points at the Service has asked for a CA, as long as it trusts nobody else's. To displace another CA
 * or injector could break or hijack a webhook that works, so that takes the word of someone who may edit the target.
 */
function refusalFor(owner: WebhookCertificate, target: Target, secrets: readonly Secret[]): Refusal | undefined {
  const object = { metadata: { name: target.name, annotations: target.annotations } };
  if (isKept(owner, target) && !target.injector) return undefined;
  // Without a take-over, the planner reports another injector in better words.
  if (names(object, MANAGED_BY, owner) || (target.injector && !owner.spec.takeOver)) return undefined;
  const trusted = certificatesIn(target.caBundle);
  const isFree = trusted.length === 0 || missingFrom(secrets.flatMap(authoritiesIn), trusted).length === 0;
  if (isFree && !target.injector) return undefined;
  const { message, fix } = unnamed(target, object, MANAGED_BY, owner);
  return new Refusal("NotPermitted", `${message}, and another CA or injector has it`, fix);
}

/** An object may have webhooks of several Services, so a claim ends when the spec names another. */
function isKept({ spec, status }: WebhookCertificate, target: Target): boolean {
  return status?.service === spec.service && (status.targets ?? []).includes(objectOf(target));
}

function asRefusal({ code, message, fix }: Finding): Refusal {
  const reason = code.replace(/(?:^|-)(.)/g, (_, letter: string) => letter.toUpperCase());
  // The cause names a CA that was made only to try the rotation, so it would change the status at every pass.
  const stable = code === "rotation-held" ? message.replace(/ would fail: .*/s, " would fail") : message;
  return new Refusal(reason, stable, fix.replace("--take-over", "spec.takeOver"));
}
