export { KubetrustError } from "./input/errors.ts";
