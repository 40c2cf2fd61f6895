export { KubetrustError } from "./core/base/errors.ts";
export {
  type MergeInput,
  type MergeResult,
  mergeBootstrapConfig,
  type ValueOrigin,
} from "./features/bootstrap/plan/config/merge.ts";
export type { WebhookEvent } from "./features/webhook/keeper.ts";
export {
  keepWebhookCertificate,
  type ServingKeyPair,
  type WebhookCertificate,
  type WebhookCertificateOptions,
} from "./features/webhook/library.ts";
