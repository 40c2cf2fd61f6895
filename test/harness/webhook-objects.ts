// API objects that point at a Service. `client` is a clientConfig.
import { formatPrivateKey } from "../../src/core/x509/key.ts";

const ADMISSION = "admissionregistration.k8s.io/v1";

export const INJECT = "service.beta.openshift.io/inject-cabundle";
export const SECRET_NAME = "service.beta.openshift.io/serving-cert-secret-name";

export const base64 = (text: string) => Buffer.from(text).toString("base64");

/** A Secret with these texts. */
export const secretObject = (namespace, name, texts, more?) => ({
  apiVersion: "v1",
  kind: "Secret",
  metadata: { namespace, name },
  data: Object.fromEntries(Object.entries(texts).map(([key, text]) => [key, base64(text)])),
  ...more,
});

/** A certificate, those above it, and its key, under `NAME.crt` and `NAME.key`. */
export const pairAt = (name, holder, ...above) => ({
  [`${name}.crt`]: [holder, ...above].map(({ certificate }) => certificate.pem).join(""),
  [`${name}.key`]: formatPrivateKey(holder.key),
});

export const serviceObject = (namespace, name, annotations?) => ({
  apiVersion: "v1",
  kind: "Service",
  metadata: { namespace, name, annotations },
  spec: { ports: [{ port: 443 }] },
});

/** One webhook for each client, which must admit every new ConfigMap in `namespace`. */
export function configuration(kind: "Mutating" | "Validating", name, namespace, clients, annotations?) {
  const webhooks = clients.map((clientConfig, index) => ({
    name: `hook${index}.example.com`,
    admissionReviewVersions: ["v1"],
    sideEffects: "None",
    failurePolicy: "Fail",
    clientConfig,
    namespaceSelector: { matchLabels: { "kubernetes.io/metadata.name": namespace } },
    rules: [{ apiGroups: [""], apiVersions: ["v1"], resources: ["configmaps"], operations: ["CREATE"] }],
  }));
  return { apiVersion: ADMISSION, kind: `${kind}WebhookConfiguration`, metadata: { name, annotations }, webhooks };
}

/** `things.GROUP`, stored as v1 and also served as v2. */
export function convertingCrd(group, clientConfig, annotations?) {
  const schema = { openAPIV3Schema: { type: "object" } };
  return {
    apiVersion: "apiextensions.k8s.io/v1",
    kind: "CustomResourceDefinition",
    metadata: { name: `things.${group}`, annotations },
    spec: {
      group,
      scope: "Cluster",
      names: { kind: "Thing", plural: "things" },
      versions: ["v1", "v2"].map((name) => ({ name, served: true, storage: name === "v1", schema })),
      conversion: { strategy: "Webhook", webhook: { conversionReviewVersions: ["v1"], clientConfig } },
    },
  };
}

export const apiService = (group, client) => ({
  apiVersion: "apiregistration.k8s.io/v1",
  kind: "APIService",
  metadata: { name: `v1.${group}` },
  spec: { group, version: "v1", groupPriorityMinimum: 1, versionPriority: 1, ...client },
});
