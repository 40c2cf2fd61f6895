import { Option } from "commander";

export function requestSigningOptions(): Option[] {
  const help = "leave approved requests to another program, though the cluster CA's key is in a signer";
  return [new Option("--no-sign-requests", help)];
}
