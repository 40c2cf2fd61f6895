import { type Command, Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { count, decodeText, printable } from "../../../core/base/text.ts";
import { BOOTSTRAP_ROLES, FORMATS, IGNITION_VERSIONS } from "../../../features/bootstrap/plan/inputs.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { addClusterOptions } from "../options/cluster.ts";
import { addExamples, durationOption, outputOption } from "../options/common.ts";
import { failWith, printDocument, printResult } from "../output/result.ts";
import { formatTable, note, type OutputFormat, warn } from "../output/terminal.ts";
import type { RenderOptions } from "./render.ts";

export function define(command: Command): void {
  const merge = command
    .command("merge")
    .description("merge a user's Canonical Kubernetes bootstrap config over the generated one")
    .requiredOption("--generated <file>", "the config that the provider generates; - is standard input")
    .requiredOption("--user <file>", "the user's config, or a manifest with a CK8sControlPlane; - is standard input")
    .option("--explain", "print where each value came from, with keys redacted, in place of the config")
    .addOption(outputOption())
    .action(runMerge);
  addExamples(
    merge,
    "kubetrust bootstrap merge --generated generated.yaml --user user.yaml >config.yaml",
    "kubetrust bootstrap merge --generated generated.yaml --user control-plane.yaml --explain",
  );

  const render = command
    .command("render")
    .description("render a node's first-boot documents, after the trust checks")
    .option("-f, --filename <file>", "the cluster document; - is standard input")
    .addOption(new Option("--format <format>", "what to render").choices(FORMATS).makeOptionMandatory())
    .addOption(
      new Option("--role <role>", "the node's role (default: control-plane; worker for nodepool)").choices([
        ...BOOTSTRAP_ROLES,
        "master",
      ]),
    )
    .option("--root-ca <source>", "the root CA (default: cas.root, or tls/root-ca.crt beside the document)")
    .option(
      "--kube-ca <source>",
      "the kube-ca (default: cas.kube, or tls/kube-ca.crt beside the document, if it exists)",
    )
    .option("--create-cas", "make and store the root and client CAs that do not exist yet")
    .option("--from-cluster <ns/name>", "read the endpoint, networks, settings and CAs of this Cluster API cluster")
    .addOption(
      durationOption("--wait [duration]", "with --from-cluster, wait for the endpoint and the CAs").preset("10m"),
    )
    .addOption(
      new Option("--ignition-version <version>", "for the formats that hold Ignition (default: 3.2.0)").choices(
        IGNITION_VERSIONS,
      ),
    )
    .option("--hash", "print the content hash in place of the document")
    .action(async (options: RenderOptions) => (await import("./render.ts")).runRender(options));
  addClusterOptions(render, "the namespace of --from-cluster NAME, and of the rendered Secrets and ConfigMap");
  addExamples(
    render,
    "kubetrust bootstrap render -f cluster.yaml --format k8s-snap --create-cas",
    "kubetrust bootstrap render --from-cluster default/demo --wait --format cluster-api | kubectl apply --server-side -f -",
    "kubetrust bootstrap render -f cluster.yaml --format machineconfig --role worker --kube-ca kube-ca.crt",
  );

  const diff = command
    .command("diff")
    .description("say which file and which certificate differ between two renders; exit 1 if any does")
    .argument("<a>", "a rendered document of any format; - is standard input")
    .argument("<b>", "the document to compare it with")
    .addOption(outputOption())
    .action(runDiff);
  addExamples(diff, "kubetrust bootstrap diff first-boot.yaml later.yaml");
  addExamples(command, "kubetrust bootstrap render -f cluster.yaml --format cloud-init");
}

function readBoth(first: string, second: string): [{ text: string; source: string }, { text: string; source: string }] {
  if (first === "-" && second === "-") throw new InputError("only one of the two can be standard input");
  const read = (path: string): { text: string; source: string } => ({
    text: decodeText(readBytes(path)),
    source: path === "-" ? "standard input" : path,
  });
  return [read(first), read(second)];
}

interface MergeOptions {
  readonly generated: string;
  readonly user: string;
  readonly explain?: boolean;
  readonly output: OutputFormat;
}

async function runMerge(options: MergeOptions): Promise<void> {
  if (options.output === "json" && !options.explain)
    throw new InputError("the merged config is always YAML", { fix: "-o json goes with --explain" });
  const { mergeBootstrapConfig } = await import("../../../features/bootstrap/plan/config/merge.ts");
  const [generated, user] = readBoth(options.generated, options.user);
  const names = { generated: generated.source, user: user.source };
  const { yaml, warnings, origins } = mergeBootstrapConfig({ generated: generated.text, user: user.text, names });
  for (const warning of warnings) warn(warning);
  if (!options.explain) {
    printDocument(yaml);
    return;
  }
  const cut = (text: string): string => (text.length > 60 ? `${text.slice(0, 59)}…` : text);
  printResult(options.output, { origins }, () =>
    formatTable(
      ["KEY", "VALUE", "FROM", "WHERE", "REPLACES"],
      origins.map(({ path, value, from, location, replaces = "" }) => [
        path.join(".").slice(0, 200),
        cut(value),
        { text: from, colour: from === "user" ? "green" : undefined },
        location,
        cut(replaces),
      ]),
    ),
  );
}

async function runDiff(a: string, b: string, { output }: { readonly output: OutputFormat }): Promise<void> {
  const { diffRenders } = await import("../../../features/bootstrap/plan/diff.ts");
  const sides = readBoth(a, b);
  const differences = diffRenders(...sides);
  printResult(output, { differences }, () =>
    differences
      .map(({ file, field, message }) => `${printable([file, field, message].filter(Boolean).join(": "))}\n`)
      .join(""),
  );
  if (differences.length > 0) failWith("differences", { message: count(differences.length, "difference") });
  if (output !== "table") return;
  if (differences.length > 0) note(count(differences.length, "difference"));
  else
    note(
      sides[0].text === sides[1].text
        ? "the documents are identical"
        : "the documents are not identical, but hold the same files",
    );
}
