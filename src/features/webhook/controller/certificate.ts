import { formatTime, parseDuration, SECOND } from "../../../core/base/duration.ts";
import { count } from "../../../core/base/text.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import { missingFrom } from "../../../core/trust/bundle.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import { keyOf } from "../../../system/kube/informer.ts";
import { annotationNames, MANAGED_BY, missingAnnotationError } from "../../../system/runtime/controller/consent.ts";
import {
  type CustomResourceObject,
  CustomResourceStore,
  customResource,
  describeFault,
  type ReconcileResult,
  RefusalError,
  throwIfTransient,
} from "../../../system/runtime/controller/declared.ts";
import type { ObjectClient } from "../../../system/runtime/controller/dependencies.ts";
import type { ReconcileHandler, Reconciler, ReconcilerContext } from "../../../system/runtime/controller/reconciler.ts";
import { certificatesIn, type WebhookCa } from "../plan/secrets.ts";
import { type WebhookRequest, type WebhookSettings, webhookSettings } from "../plan/settings.ts";
import type { WebhookTarget } from "../plan/targets.ts";
import { WebhookPassRunner } from "./upkeep.ts";

type Durations = "validity" | "caValidity" | "grace";
type Spec = Omit<WebhookRequest, "namespace" | Durations> & { readonly [field in Durations]?: string };

interface Status {
  readonly notAfter: string | undefined;
  readonly caNotAfter: string | undefined;
  readonly rotation: string | undefined;
  readonly service: string;
  readonly targets: readonly string[];
}

/** The schema, with its descriptions, is in deploy/chart/templates/webhookcertificates.yaml. */
type WebhookCertificate = CustomResourceObject<Spec, Status>;

interface Outcome extends ReconcileResult {
  readonly status?: Status | undefined;
  readonly again?: number | undefined;
  /** Problems that break nothing yet, but that an operator must fix soon. The summary includes them too. */
  readonly warnings?: readonly RefusalError[] | undefined;
}

export const webhookCertificates: Reconciler = { name: "WebhookCertificate", start };

const serviceOf = ({ metadata, spec }: WebhookCertificate): string => keyOf({ ...metadata, name: spec.service });
const objectOf = ({ kind, name }: WebhookTarget): string => `${kind}/${name}`;

function start(context: ReconcilerContext): ReconcileHandler {
  const kind = customResource("WebhookCertificate");
  const certificates = new CustomResourceStore<WebhookCertificate>(context, kind, context.namespace);
  certificates.exportExpiry("When the serving certificate of a WebhookCertificate expires, in Unix time.");
  const forService = certificates.informer.index((each) => [serviceOf(each)]);
  const wake = (service: string): void => {
    for (const { metadata } of forService(service)) context.enqueue(keyOf(metadata));
  };
  // When two resources name one Service, a change to either can decide which is the oldest, and so is reconciled.
  certificates.informer.subscribe((current, previous) => {
    const [now, before] = [current && serviceOf(current), previous && serviceOf(previous)];
    if (now !== before) for (const service of [now, before]) wake(service ?? "");
  });
  const upkeep = new WebhookPassRunner(context, wake);
  /** The warnings for which this leader has already recorded an Event, by resource. */
  const warned = new Map<string, readonly string[]>();

  async function warn(key: string, owner: WebhookCertificate, warnings: readonly RefusalError[]): Promise<void> {
    for (const each of warnings.filter(({ message }) => !warned.get(key)?.includes(message))) {
      await context.events.record(owner, "Warning", each.reason, describeFault(each));
    }
    warned.set(
      key,
      warnings.map(({ message }) => message),
    );
  }

  async function reconcileCertificate(key: string, owner: WebhookCertificate, objects: ObjectClient): Promise<Outcome> {
    const age = ({ metadata }: WebhookCertificate): string => `${metadata.creationTimestamp} ${metadata.name}`;
    const older = forService(serviceOf(owner)).find((other) => age(other) < age(owner));
    if (older) {
      const message = `WebhookCertificate ${older.metadata.name} is older, and names the same Service`;
      return {
        summary: "",
        faults: [new RefusalError("Conflict", message, "delete one of the two")],
        conflicts: [message],
      };
    }
    const settings = settingsOf(owner);
    const targets = upkeep.targetsOf(settings);
    const refuseTarget = (target: WebhookTarget, ca: WebhookCa | undefined): RefusalError | undefined =>
      refusalFor(owner, target, ca);
    const pass = await upkeep.run(key, { owner, settings, targets, refuseTarget }, objects);
    const errors = pass.problems.filter(({ severity }) => severity === "error");
    const managed = targets.filter((target) => isManaged(owner, target)).map(objectOf);
    const warnings = pass.problems.filter(({ severity }) => severity === "warning").map(asRefusal);
    const current = `the certificate is current, and its CA is in ${count(pass.targets.length, "caBundle")}`;
    return {
      summary: [current, ...warnings.map(describeFault)].join("; "),
      warnings,
      faults: errors.map(asRefusal),
      conflicts: errors.filter(({ code }) => ["contested", "other-injector"].includes(code)).map((is) => is.message),
      again: pass.again,
      status: pass.ca && {
        notAfter: pass.leaf && formatTime(pass.leaf.certificate.notAfter),
        caNotAfter: formatTime(authorityExpiry(pass.ca)),
        rotation: pass.waiting,
        service: settings.service,
        targets: [...new Set([...managed, ...pass.targets.map(objectOf)])].sort(),
      },
    };
  }

  return {
    keys: (): string[] => certificates.keys(),
    async reconcile(key, objects): Promise<number | undefined> {
      const owner = certificates.get(key);
      if (!owner) {
        warned.delete(key);
        return void upkeep.forget(key);
      }
      const outcome = await reconcileCertificate(key, owner, objects).catch(
        (error: unknown): Outcome => ({ summary: "", faults: [error], conflicts: [] }),
      );
      await certificates.report(owner, outcome.status, outcome);
      if (outcome.warnings) await warn(key, owner, outcome.warnings);
      throwIfTransient(outcome.faults);
      // Services are not watched, so poll for the annotation that permits the take-over.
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
 * Returns why `owner` may not write the target's caBundle, if it may not. A target that points at the Service may be
 * written as long as it trusts no other CA. Replacing another CA or injector could break or hijack a working webhook,
 * so that needs an annotation from someone who may edit the target. Anyone can copy a CA's certificate into a Secret,
 * so a CA counts as the owner's only if the Secret also holds its key.
 */
function refusalFor(
  owner: WebhookCertificate,
  target: WebhookTarget,
  ca: WebhookCa | undefined,
): RefusalError | undefined {
  const object = { metadata: { name: target.name, annotations: target.annotations } };
  if (isManaged(owner, target) && !target.injector) return undefined;
  // Where no annotation would help, the planner reports the other injector.
  const { takeOver, fromCertManager } = owner.spec;
  const isLeftToInjector = target.injector && !(target.injector === "cert-manager" ? fromCertManager : takeOver);
  if (annotationNames(object, MANAGED_BY, owner) || isLeftToInjector) return undefined;
  const trusted = certificatesIn(target.caBundle);
  const isFree = trusted.length === 0 || (ca !== undefined && trustsOnly(ca, trusted));
  if (isFree && !target.injector) return undefined;
  const { message, fix } = missingAnnotationError(target, object, MANAGED_BY, owner);
  return new RefusalError("NotPermitted", `${message}, and it already uses another CA or injector`, fix);
}

/** Whether a bundle trusts this CA, and otherwise holds only the retiring CAs that this CA replaces. */
function trustsOnly(ca: WebhookCa, bundle: readonly Certificate[]): boolean {
  const others = missingFrom([ca.certificate, ...ca.chain], bundle);
  return others.length < bundle.length && missingFrom(ca.retiring, others).length === 0;
}

/**
 * Whether the status lists the target as managed. An object may have webhooks of several Services, so the list no
 * longer counts once the spec names another Service.
 */
function isManaged({ spec, status }: WebhookCertificate, target: WebhookTarget): boolean {
  return status?.service === spec.service && (status.targets ?? []).includes(objectOf(target));
}

/** A fix names flags. Outside a command that it quotes, each stands for a field of the resource. */
const SPEC_FIELDS: Readonly<Record<string, string>> = {
  "--take-over": "spec.takeOver",
  "--from-cert-manager": "spec.fromCertManager",
  "--ca-secret": "spec.caSecret",
  "--require-ca": "spec.requireCa",
  "--secret": "spec.secret",
  "--san": "spec.sans",
};

function asRefusal({ code, message, fix }: Finding): RefusalError {
  const reason = code.replace(/(?:^|-)(.)/g, (_, letter: string) => letter.toUpperCase());
  // The cause names a CA that was created only to simulate the rotation, so it would change the status on every pass.
  const stable = code === "rotation-held" ? message.replace(/ would fail: .*/s, " would fail") : message;
  const inSpec = fix.replace(/(?<!webhook (?:install|ensure) [^,;]*)--[a-z-]+/g, (flag) => SPEC_FIELDS[flag] ?? flag);
  return new RefusalError(reason, stable, inSpec);
}
