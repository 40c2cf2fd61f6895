export { type MergeInput, type MergeResult, mergeBootstrapConfig, type ValueOrigin } from "./bootstrap/merge.ts";
export { KubetrustError } from "./input/errors.ts";
