// The flags that name CAs, which `doctor`, `kubeconfig`, `bundle` and `repair` share.
import { type Command, Option } from "commander";
import { DISTRIBUTIONS } from "../../../core/trust/distribution.ts";
import type { TrustSources } from "../../../system/kube/sources.ts";
import { addGroup, HELP_GROUPS, listOption } from "./common.ts";

export function addTrustOptions(command: Command, clusterCa = "the cluster's CA (default: the node's)"): Command {
  return addGroup(
    command,
    HELP_GROUPS.trust,
    new Option("--cluster-ca <source>", clusterCa),
    listOption("--ca <source>", "another CA that issues serving certificates for the API server"),
    listOption("--named-cert <source>", "a named (SNI) serving certificate, with its chain"),
    new Option("--pin-leaf", "trust a named certificate directly if its CA is not known"),
  ).addHelpText("after", "\nA source is a file, secret:NS/NAME[:KEY] or configmap:NS/NAME[:KEY].");
}

/** Turns the parsed options back into arguments for another command line. */
export function trustFlagsOf({ clusterCa, ca = [], namedCert = [], pinLeaf }: TrustSources): string[] {
  return [
    ...(clusterCa === undefined ? [] : ["--cluster-ca", clusterCa]),
    ...ca.flatMap((source) => ["--ca", source]),
    ...namedCert.flatMap((source) => ["--named-cert", source]),
    ...(pinLeaf ? ["--pin-leaf"] : []),
  ];
}

export function distributionOption(): Option {
  return new Option(
    "--distribution <name>",
    "the Kubernetes distribution to print fixes for (default: detected)",
  ).choices(DISTRIBUTIONS);
}
