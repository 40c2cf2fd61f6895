export { type MergeInput, type MergeResult, mergeBootstrapConfig, type ValueOrigin } from "./bootstrap/merge.ts";
export type { WebhookEvent } from "./daemon/webhook.ts";
export {
  keepWebhookCertificate,
  type ServingKeyPair,
  type WebhookCertificate,
  type WebhookCertificateOptions,
} from "./daemon/webhook-library.ts";
export { KubetrustError } from "./input/errors.ts";
