import { Option } from "commander";

export function servingOptions(): Option[] {
  return [new Option("--kubelet-serving", "carry out this node's part of kubetrust kubelet-serving")];
}
