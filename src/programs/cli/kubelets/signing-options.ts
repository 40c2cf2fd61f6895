import { Option } from "commander";

export function requestSigningOptions(): Option[] {
  const help = "do not sign approved CertificateSigningRequests, even if the cluster CA's key is in a signer";
  return [new Option("--no-sign-requests", help)];
}
