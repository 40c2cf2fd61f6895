import { KubetrustError } from "../../../../core/base/errors.ts";
import { type ManifestEdit, type ManifestFile, valuesOf } from "../../../../core/base/manifests.ts";
import { isMapping, type Mapping, stringAt, valueAt } from "../../../../core/base/yaml.ts";
import { dataOf } from "../../../../core/trust/secret-keys.ts";
import { damagedCaRefusal } from "../custody.ts";
import type { WebhookObjects } from "../model.ts";
import { planWebhook, type WebhookPlan } from "../plan.ts";
import {
  caBundleOf,
  formatCaSecret,
  formatServingSecret,
  readCaSecret,
  readServingSecret,
  type SecretObject,
} from "../secrets.ts";
import { ownTargets, serviceKey, type WebhookSettings } from "../settings.ts";
import { annotationsOf, describeTarget, serviceCaSecret, targetsIn, type WebhookTarget } from "../targets.ts";
import { isObject, isService, removeServiceCa, type Warning } from "./objects.ts";
import { renewerObjects } from "./renewer.ts";

export interface InstallRequest {
  readonly settings: WebhookSettings;
  readonly files: readonly ManifestFile[];
  /** What is installed now, from the cluster or an earlier output. */
  readonly installed: WebhookObjects;
  /** The renewer's image. The renewer is added only if this is set. */
  readonly image?: string | undefined;
  /** Whether a conversion found this certificate in the manifests. It is then wanted even if it has no target. */
  readonly isConverted?: boolean | undefined;
}

export interface Installation {
  readonly edit: ManifestEdit;
  readonly warnings: readonly Warning[];
  /** Undefined when no Secret is added. */
  readonly plan: WebhookPlan | undefined;
}

/** Finds the Secrets and targets in manifests, such as an earlier output. If a Secret occurs twice, the last wins. */
export function webhookObjectsIn(files: readonly ManifestFile[], settings: WebhookSettings): WebhookObjects {
  const objects = valuesOf(files);
  const secret = (name: string): unknown => {
    const found = objects.findLast((each) => isObject(each, "Secret", name, settings.namespace));
    return found && { ...found, data: dataOf(found), stringData: undefined };
  };
  return {
    caSecret: secret(settings.caSecret),
    secret: secret(settings.secret),
    targets: ownTargets(objects, settings),
  };
}

/** Whether what is installed makes any difference to the output. */
export function concernsWebhook(files: readonly ManifestFile[], settings: WebhookSettings): boolean {
  const objects = valuesOf(files);
  return ownTargets(objects, settings).length > 0 || objects.some((each) => isService(each, settings));
}

/** Returns the edit that makes, in the manifests, every step of the plan that comes before its first wait. */
export async function installWebhook(request: InstallRequest, now: Date): Promise<Installation> {
  const { files, image, isConverted = false } = request;
  const settings = { ...request.settings, takeOver: true };
  const installed = withGivenCa(request);
  const objects = valuesOf(files);
  const given = ownTargets(objects, settings);
  const warnings = isConverted ? [] : namingWarnings(objects, settings);

  // A target trusts what the installed one does, whatever placeholder its manifest has.
  const current = new Map(installed.targets.map((target) => [describeTarget(target), target]));
  const inManifests = new Set(given.map(describeTarget));
  const targets = [
    ...given.map((target) => ({
      ...target,
      caBundle: current.get(describeTarget(target))?.caBundle ?? "",
      injector: isConverted || target.injector === "service-ca" ? undefined : target.injector,
    })),
    ...[...current.values()].filter((target) => !inManifests.has(describeTarget(target))),
  ];
  const plan =
    isConverted || given.length > 0 ? await planWebhook(settings, { ...installed, targets }, now) : undefined;
  const [problem] = plan?.problems ?? [];
  if (problem && (plan?.blocked || (plan?.targets.length && !(plan.ca && plan.leaf)))) {
    throw new KubetrustError(problem.message, { fix: problem.fix, failure: "refused" });
  }
  if (plan) warnings.push(...plan.problems, ...sharedSecret(installed, settings), ...copiedKeys(installed, settings));

  const written = new Set(plan?.targets.map(describeTarget).filter((name) => inManifests.has(name)));
  const caBundle = plan?.ca && (isConverted || written.size > 0) ? caBundleOf(plan.ca) : undefined;
  for (const target of caBundle ? (plan?.targets ?? []) : []) {
    if (written.has(describeTarget(target)) || target.caBundle === caBundle) continue;
    const message = `${describeTarget(target)} is not in these manifests, and needs the new caBundle too`;
    warnings.push({ message, fix: "install its manifests as well, or run: kubetrust webhook ensure" });
  }

  // If these manifests have the Service but no target, another part of the install has created the Secrets.
  const isManaged = caBundle !== undefined || (given.length === 0 && installed.caSecret !== undefined);
  const wanted = [
    ...(plan && caBundle ? secretsOf(plan, caBundle, installed, settings) : []),
    ...(image !== undefined && isManaged ? renewerObjects(settings, plan?.targets ?? targets, image) : []),
  ];
  const counterpart = (object: Mapping): Mapping | undefined =>
    wanted.find((each) => isObject(object, each.kind, stringAt(each, "metadata", "name"), settings.namespace));
  const present = new Set(objects.map(counterpart));
  const writtenIn = (object: Mapping): WebhookTarget[] =>
    ownTargets([object], settings).filter((each) => written.has(describeTarget(each)));
  const edit: ManifestEdit = {
    concerns: (object) =>
      isManaged && (isService(object, settings) || writtenIn(object).length > 0 || counterpart(object) !== undefined),
    change(object): void {
      for (const { path } of writtenIn(object)) Object.assign(valueAt(object, ...path) as Mapping, { caBundle });
      overwrite(object, counterpart(object));
      removeServiceCa(object);
    },
    added: wanted.filter((each) => !present.has(each)),
    // New objects go right after the Namespace, before any webhook that might be asked to admit its own Secret.
    follows: (object) => isObject(object, "Namespace", settings.namespace, settings.namespace),
  };
  return { edit, warnings, plan: caBundle ? plan : undefined };
}

/** If the manifests supply a foreign CA, applying them will install it, so it is used in place of the installed CA. */
function withGivenCa({ files, installed, settings }: InstallRequest): WebhookObjects {
  const { caSecret } = webhookObjectsIn(files, settings);
  const { value, fault } = readCaSecret(caSecret);
  const isForeign = value ? value.isForeign : damagedCaRefusal("", fault, { ...installed, caSecret });
  if (isForeign) return { ...installed, caSecret };
  const wouldOverwrite = Object.keys(dataOf(caSecret)).some((field) => /^(ca|tls)\.(crt|key)$/.test(field));
  if (wouldOverwrite && readCaSecret(installed.caSecret).value?.isForeign) {
    throw new KubetrustError(
      `the manifests' Secret ${settings.caSecret} would overwrite the installed one, whose CA kubetrust did not make`,
      { fix: "remove that Secret from the manifests", failure: "refused" },
    );
  }
  return installed;
}

/** Returns the Secrets without live metadata, so that the output does not depend on where they were read. */
function secretsOf(
  { ca, leaf }: WebhookPlan,
  caBundle: string,
  installed: WebhookObjects,
  settings: WebhookSettings,
): SecretObject[] {
  if (!ca || !leaf) return [];
  const bare = (stored: unknown): unknown => stored && { type: valueAt(stored, "type"), data: valueAt(stored, "data") };
  const { namespace } = settings;
  return [
    ...(ca.isForeign ? [] : [formatCaSecret(bare(installed.caSecret), { namespace, name: settings.caSecret }, ca)]),
    formatServingSecret(bare(installed.secret), { namespace, name: settings.secret }, leaf, caBundle, {
      ...settings,
      ca,
    }),
  ];
}

/** An object that the manifests already have keeps its place and its metadata. */
function overwrite(object: Mapping, wanted: Mapping | undefined): void {
  if (!wanted) return;
  Object.assign(object, wanted, { metadata: object.metadata });
  // stringData would win over data.
  const { stringData } = object;
  if (!isMapping(stringData) || !isMapping(wanted.data)) return;
  for (const key of Object.keys(wanted.data)) delete stringData[key];
  if (Object.keys(stringData).length === 0) delete object.stringData;
}

/** Warns of what suggests that the Service or its Secret was given under the wrong name. */
export function namingWarnings(objects: readonly Mapping[], settings: WebhookSettings): Warning[] {
  return ownTargets(objects, settings).length > 0 ? mismatches(objects, settings) : [noTarget(objects, settings)];
}

function noTarget(objects: readonly Mapping[], settings: WebhookSettings): Warning {
  const others = [...new Set(objects.flatMap(targetsIn).flatMap(({ service }) => service ?? []))];
  return {
    message: `nothing in the manifests points at the Service ${serviceKey(settings)}, so no Secret is added`,
    fix:
      others.length > 0
        ? `check --namespace and --service: they point at ${others.slice(0, 5).join(", ")}`
        : "ignore this warning if these manifests have no webhook",
  };
}

/** A client-side apply stores the whole Secret in an annotation, which even a server-side one then keeps up to date. */
function copiedKeys(installed: WebhookObjects, settings: WebhookSettings): Warning[] {
  const annotation = "kubectl.kubernetes.io/last-applied-configuration";
  return (["caSecret", "secret"] as const)
    .filter((slot) => /"(ca|tls)\.key"/.test(annotationsOf(installed[slot])[annotation] ?? ""))
    .map((slot) => ({
      message: `a client-side kubectl apply has copied the key of the Secret ${settings[slot]} into an annotation`,
      fix: `apply with --server-side, and run: kubectl annotate secret -n ${settings.namespace} ${settings[slot]} ${annotation}-`,
    }));
}

/**
 * Warns if two Services share the Secret, as they do with the default names. The second looks like a renamed Service,
 * and the first works only until the certificate is renewed.
 */
function sharedSecret({ secret }: WebhookObjects, settings: WebhookSettings): Warning[] {
  const wanted = settings.names.map(({ value }) => value);
  const other = readServingSecret(secret).value?.certificate.sans.find(
    ({ value }) => value.endsWith(`.${settings.namespace}.svc`) && !wanted.includes(value),
  );
  if (!other) return [];
  return [
    {
      message: `the Secret ${settings.secret} also serves ${other.value}, a name that its next renewal drops`,
      fix: "unless that Service was renamed, give this one its own --secret and --ca-secret",
    },
  ];
}

/** Warns about objects that relied on service-ca, and that the new certificate does not serve. */
function mismatches(objects: readonly Mapping[], settings: WebhookSettings): Warning[] {
  return objects.flatMap((object): Warning[] => {
    const secret = isService(object, settings) ? serviceCaSecret(object) : undefined;
    if (secret !== undefined && secret !== settings.secret) {
      const message = `the Service asked service-ca for the Secret ${secret}, but the certificate is now in ${settings.secret}`;
      return [{ message, fix: `if the pods mount ${secret}, add: --secret ${secret}` }];
    }
    if (ownTargets([object], settings)[0]?.injector !== "service-ca") return [];
    return targetsIn(object)
      .filter(({ service }) => service !== serviceKey(settings))
      .map((target) => ({
        message: `${describeTarget(target)} points elsewhere, and no longer gets its caBundle from service-ca`,
        fix: "run the output through webhook install for its Service too, with its own --secret and --ca-secret",
      }));
  });
}
