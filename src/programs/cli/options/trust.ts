// The flags that name CAs, which `doctor`, `kubeconfig`, `bundle` and `repair` share.
import { type Command, Option } from "commander";
import { DISTRIBUTIONS } from "../../../core/trust/distribution.ts";
import type { TrustSources } from "../../../system/kube/sources.ts";
import { listOption } from "./common.ts";

export function addTrustOptions(command: Command, clusterCa = "the cluster's CA (default: the node's)"): Command {
  return command
    .option("--cluster-ca <source>", clusterCa)
    .addOption(listOption("--ca <source>", "one more CA that signs for the API server"))
    .addOption(listOption("--named-cert <source>", "a named (SNI) serving certificate, with its chain"))
    .option("--pin-leaf", "trust a named certificate itself where its CA is not known")
    .addHelpText("after", "\nA source is a file, secret:NS/NAME[:KEY] or configmap:NS/NAME[:KEY].");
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
  return new Option("--distribution <name>", "whose way of fixing things to print (default: detected)").choices(
    DISTRIBUTIONS,
  );
}
