// Plans `webhook install --take-over`: the certificates that kubetrust issues, and what then leaves the manifests.

import { type ManifestEdit, type ManifestFile, valuesOf } from "../../../../core/base/manifests.ts";
import { isMapping, listAt, type Mapping, stringAt, valueAt } from "../../../../core/base/yaml.ts";
import { removeAnnotations, type Warning } from "../install/objects.ts";
import { serviceKey, type WebhookSettings } from "../settings.ts";
import { annotationsOf, injectionAnnotations, serviceCaAnnotations, targetsIn } from "../targets.ts";
import { injectionSources, isScaffolding, unusedIssuers, whyKept } from "./cert-manager.ts";
import { failurePolicies, unusedAccess } from "./certgen.ts";
import { type ConversionRequest, certificateOf, chooseClaims } from "./choice.ts";
import { type Claim, KEEP_CERT_MANAGER, type Obstacle } from "./claim.ts";
import { CERT_MANAGER, groupOf, ManifestSet, nameOf } from "./manifest-set.ts";
import { mountsOf } from "./mounts.ts";

export interface ConvertedWebhook {
  readonly settings: WebhookSettings;
  /** What asked for the certificate, such as `Certificate widgets/serving-cert`. */
  readonly source: string;
  /** The name of cert-manager's Certificate, if it was one. */
  readonly certificate: string | undefined;
  /** Whether `settings.caSecret` is a CA Issuer's Secret, which kubetrust must not make. */
  readonly hasGivenCa: boolean;
}

export interface Conversion {
  readonly webhooks: readonly ConvertedWebhook[];
  /** Takes out the other issuers' objects and annotations. Each webhook's own edit adds what replaces them. */
  readonly edit: ManifestEdit;
  /** The objects that the edit removes, such as `Issuer widgets/selfsigned`. */
  readonly removed: readonly string[];
  readonly warnings: readonly Warning[];
}

const leftAlone = (subject: string, { reason, fix }: Obstacle): Warning => ({
  message: `${subject} is not converted, since ${reason}`,
  fix,
});

export function planConversion(files: readonly ManifestFile[], request: ConversionRequest): Conversion {
  const { given } = request;
  const set = new ManifestSet(valuesOf(files), given.namespace);
  const { converted, left } = chooseClaims(set, request);
  const scaffolding = [...left.keys()].filter((claim) => {
    const certificate = certificateOf(claim);
    return certificate !== undefined && claim.services.length === 0 && isScaffolding(set, certificate);
  });
  const services = new Set([...converted.values()].map(serviceKey));
  const isConverted = (object: Mapping): boolean => targetsIn(object).some(({ service = "" }) => services.has(service));
  const asksFor = (object: Mapping, certificate: Mapping): boolean =>
    injectionSources(set, certificate).some(
      ([key, value]) => valueAt(object, "metadata", "annotations", key) === value,
    );
  const staying = set.objects.filter((object) => targetsIn(object).length > 0 && !isConverted(object));

  const removed = new Set([...converted.keys(), ...scaffolding].flatMap(({ replaces }) => replaces));
  const isInjected = (certificate: Mapping): boolean => staying.some((object) => asksFor(object, certificate));
  for (const object of [...unusedIssuers(set, [...removed], isInjected), ...unusedAccess(set, removed)])
    removed.add(object);
  const certificates = [...removed].filter(({ kind }) => kind === "Certificate");
  const injections = (object: Mapping): string[] => injectionAnnotations(annotationsOf(object), "cert-manager");
  // kubebuilder also annotates CRDs that have no conversion webhook.
  const losesInjection = (object: Mapping): boolean =>
    injections(object).length > 0 && (isConverted(object) || certificates.some((each) => asksFor(object, each)));
  const policies = failurePolicies(set, removed);
  const policyOf = (object: Mapping): string | undefined => policies.get(`${object.kind}/${nameOf(object)}`);
  const ids = new Set([...removed].map((object) => set.idOf(object)));

  const edit: ManifestEdit = {
    concerns: (object) => losesInjection(object) || policyOf(object) !== undefined,
    change(object): void {
      if (losesInjection(object)) removeAnnotations(object, injections(object));
      for (const webhook of unpatched(object, policyOf(object))) webhook.failurePolicy = policyOf(object);
    },
    removes: (object) => ids.has(set.idOf(object)),
    added: [],
    follows: () => false,
  };
  const named = new Set([...left.keys()].flatMap(({ replaces }) => replaces));
  const isNamed = (object: Mapping): boolean =>
    removed.has(object) ||
    named.has(object) ||
    losesInjection(object) ||
    targetsIn(object).some(({ service }) => service !== undefined);
  const isUnknown: boolean = given.service !== undefined && converted.size + left.size === 0;
  const unknown: Warning = {
    message: `no webhook, Certificate or Job of the manifests is for the Service ${given.namespace}/${given.service}`,
    fix: "check --namespace and --service, or leave --service out to find every webhook",
  };
  const warnings = [
    ...(isUnknown ? [unknown] : []),
    ...[...left].filter(([claim]) => !scaffolding.includes(claim)).map(([claim, why]) => leftAlone(claim.subject, why)),
    ...(given.service === undefined ? set.objects : []).flatMap((object) =>
      isNamed(object) ? [] : stillNeeds(set, object, removed),
    ),
    ...[...converted].flatMap(([claim, settings]) => differences(set, claim, settings)),
    ...set.objects
      .filter((object) => policyOf(object) === "Fail" && unpatched(object, "Fail").length > 0)
      .map((object) => ({
        message: `${set.describe(object)} has the failurePolicy Fail from the start, and not only after a Job has run`,
        fix: "if it must admit objects of these manifests, apply them again once its pods are ready",
      })),
  ];
  const webhooks = [...converted].map(([claim, settings]): ConvertedWebhook => {
    const certificate = certificateOf(claim);
    const hasGivenCa = claim.request.caSecret === settings.caSecret;
    return { settings, source: claim.subject, certificate: certificate && nameOf(certificate), hasGivenCa };
  });
  return { webhooks, edit, removed: [...removed].map((object) => set.describe(object)), warnings };
}

/** The webhooks whose failure policy differs from the one that a Job would have given them. */
function unpatched(configuration: Mapping, policy: string | undefined): Mapping[] {
  return listAt(configuration, "webhooks")
    .filter(isMapping)
    .filter((webhook) => policy !== undefined && (stringAt(webhook, "failurePolicy") ?? "Fail") !== policy);
}

/** Names an object that is no certificate, and goes on needing cert-manager or service-ca. */
function stillNeeds(set: ManifestSet, object: Mapping, removed: ReadonlySet<Mapping>): Warning[] {
  const subject = set.describe(object);
  if (groupOf(object) === CERT_MANAGER) return [leftAlone(subject, whyKept(set, object, removed))];
  const annotations = annotationsOf(object);
  const theirs = Object.keys(annotations).find((key) => /^cert-manager\.io\/(inject-|(cluster-)?issuer$)/.test(key));
  if (theirs)
    return [leftAlone(subject, { reason: `its ${theirs} is for no converted webhook`, fix: KEEP_CERT_MANAGER })];
  if (object.kind === "Service" || object.kind === "Secret" || serviceCaAnnotations(annotations).length === 0)
    return [];
  const fix = "service-ca's CA does not sign for a converted Service: give its clients the ca.crt of its Secret";
  return [leftAlone(subject, { reason: "it asks for service-ca's own CA", fix })];
}

/** What will not work as it did, or as the manifests expect. */
function differences(set: ManifestSet, claim: Claim, { namespace, secret }: WebhookSettings): Warning[] {
  const frozen = set.workloads.filter(
    (each) => each.namespace === namespace && mountsOf(each).some((is) => is.secret === secret && is.isSubPath),
  );
  const warnings = frozen.map(({ object }) => ({
    message: `${set.describe(object)} mounts the Secret ${secret} with a subPath, so its pods never see a renewal`,
    fix: "mount the whole Secret",
  }));
  const template = ["labels", "annotations"].flatMap((field) =>
    Object.keys(valueAt(certificateOf(claim), "spec", "secretTemplate", field) ?? {}),
  );
  const lost = template.filter((key) => !key.startsWith(`${CERT_MANAGER}/`));
  if (lost.length === 0) return warnings;
  const message = `the Secret ${namespace}/${secret} does not get ${lost.join(", ")} from the secretTemplate of ${claim.subject}`;
  return [...warnings, { message, fix: "if something needs them, put them on the Secret, where kubetrust keeps them" }];
}
