import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { type Command, Option } from "commander";
import { KubetrustError } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";
import type { KeyType } from "../../../core/x509/key.ts";
import type { San } from "../../../core/x509/names.ts";
import { fileNameOf, makeRequests, type SigningRequest } from "../../../features/renewal/requests.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { makeFolder } from "../../../system/host/make-folder.ts";
import { noteChange } from "../../../system/host/run-record.ts";
import { writeError } from "../../../system/host/write-error.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { withNode } from "../../../system/node/apply.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import {
  addExamples,
  addNodeOptions,
  addSanOption,
  keyTypeOption,
  type NodeOptions,
  outputOption,
  removeSanOption,
} from "../options/common.ts";
import { changeFields, printResult } from "../output/result.ts";
import { formatTable, note, type OutputFormat } from "../output/terminal.ts";

interface Options extends NodeOptions {
  readonly outDir?: string;
  readonly keepKey?: boolean;
  readonly keyType?: KeyType;
  readonly addSan?: San[];
  readonly removeSan?: San[];
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument(
      "[names...]",
      "certificate names as kubetrust status shows them (default: those that an external CA signs, or else all)",
    )
    .option("--out-dir <dir>", "write NAME.csr files there, instead of standard output")
    .addOption(new Option("--keep-key", "reuse the existing private keys").conflicts("keyType"))
    .addOption(keyTypeOption("that of the old key"))
    .addOption(addSanOption())
    .addOption(removeSanOption());
  addNodeOptions(command).addOption(outputOption()).action(run);
  addExamples(command, "kubetrust csr --out-dir requests", "kubetrust csr apiserver > apiserver.csr");
}

async function run(names: readonly string[], options: Options): Promise<void> {
  const files = new NodeFiles(options.root);
  const { outDir, addSan: addSans, removeSan: removeSans } = options;
  discoverNode(files, options);
  requireAllowed(files, options, "renew", names);
  const requests = await withNode(files, { command: "csr", progress: note }, () =>
    makeRequests(discoverNode(files, options), names, { ...options, addSans, removeSans }),
  );
  if (requests.length === 0)
    throw new KubetrustError("there is no certificate to request", { fix: "see kubetrust status", failure: "refused" });
  const saved = requests.map((request) => ({
    ...request,
    path: outDir === undefined ? undefined : save(outDir, request),
  }));
  printResult(options.output, { requests: saved, ...changeFields(false, outDir !== undefined) }, () =>
    outDir === undefined
      ? requests
          .map(({ name, request }) => (requests.length > 1 ? `# ${printable(fileNameOf(name))}\n${request}` : request))
          .join("")
      : formatTable(
          ["CERTIFICATE", "REQUEST", "TO BE SIGNED BY"],
          saved.map(({ name, path = "", issuer }) => [name, path, issuer]),
        ),
  );
  note("the keys stay on this node; install the signed certificates with: kubetrust import FILE...");
}

function save(folder: string, { name, request }: SigningRequest): string {
  const path = join(folder, `${fileNameOf(name)}.csr`);
  try {
    makeFolder(folder);
    writeFileSync(path, request);
    noteChange();
    return path;
  } catch (cause) {
    throw writeError(`cannot write ${path}`, cause);
  }
}
