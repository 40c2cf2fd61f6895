import { createReadStream, existsSync } from "node:fs";
import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { count, printable, requireText } from "../../../core/base/text.ts";
import type { Distribution } from "../../../core/trust/distribution.ts";
import { type Explanation, explain } from "../../../features/doctor/plan/explain/explanation.ts";
import { type LogMatch, scanLog } from "../../../features/doctor/plan/explain/log-scan.ts";
import { causeOf } from "../../../system/host/read-file.ts";
import { type CaKeyFlags, caKeyOption } from "../options/ca-key.ts";
import { addExamples, addNodeOptions, type NodeOptions, outputOption } from "../options/common.ts";
import { distributionOption } from "../options/trust.ts";
import { failWith, printResult } from "../output/result.ts";
import { note, type OutputFormat, paint } from "../output/terminal.ts";

interface Flags extends CaKeyFlags, NodeOptions {
  readonly file?: string;
  readonly distribution?: Distribution;
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument("[text...]", "the error (default: standard input)")
    .option("-f, --file <file>", "read a log from this file");
  addNodeOptions(command)
    .addOption(caKeyOption())
    .addOption(distributionOption())
    .addOption(outputOption())
    .action(run);
  addExamples(
    command,
    "kubetrust explain 'x509: certificate signed by unknown authority'",
    "journalctl -u kubelet | kubetrust explain",
  );
}

async function* readLog(file: string): AsyncGenerator<string> {
  if (file === "-" && process.stdin.isTTY) note("paste the error, then press Ctrl-D");
  const name = file === "-" ? "standard input" : file;
  let isStart = true;
  try {
    for await (const chunk of (file === "-" ? process.stdin : createReadStream(file)).setEncoding("utf8")) {
      // A crash can leave NUL bytes in the middle of a good log.
      if (isStart) requireText(chunk.slice(0, 16), name);
      isStart = false;
      yield chunk;
    }
  } catch (cause) {
    throw cause instanceof InputError ? cause : new InputError(`cannot read ${name}: ${causeOf(cause)}`, { cause });
  }
}

async function run(words: readonly string[], flags: Flags): Promise<void> {
  const text = words.join(" ");
  if (text && flags.file) throw new InputError("give a text or --file, not both");
  const scan = await scanLog(text && text !== "-" ? [text] : readLog(flags.file ?? "-"));
  const { sightings, unrecognised, leftOut } = scan;
  const explanations = sightings.length > 0 ? await explainAll(sightings, flags) : [];
  printResult(flags.output, { explanations, unrecognised: unrecognised.count, leftOut }, () =>
    explanations.map(formatExplanation).join("\n"),
  );
  if (leftOut > 0) note(`${count(leftOut, "more line")} left out, because the log has too many different errors`);
  if (unrecognised.count > 0) {
    note(`not recognised: ${count(unrecognised.count, "line")} about TLS, the first at line ${unrecognised.firstLine}`);
  }
  if (explanations.length > 0) return;
  const hint =
    words.length === 1 && existsSync(text) ? "to read that file, use --file" : "try: kubetrust doctor --live";
  const message = "kubetrust does not recognise a certificate or TLS error in this text";
  note(`${message}; ${hint}`);
  failWith("unrecognised", { message, fix: hint });
}

async function explainAll(sightings: readonly LogMatch[], flags: Flags): Promise<Explanation[]> {
  const [{ NodeFiles }, { discoverNode, readNode }, { distributionOf }, { examine }, { evidenceFor }] =
    await Promise.all([
      import("../../../system/host/files.ts"),
      import("../../../system/layouts/discover.ts"),
      import("../../../system/layouts/cluster-trust.ts"),
      import("../../../features/doctor/examine.ts"),
      import("../../../features/doctor/evidence.ts"),
    ]);
  const node = (flags.root === "/" ? readNode : discoverNode)(new NodeFiles(flags.root), {
    certDir: flags.certDir,
    caKeys: flags.caKeys,
  });
  const now = new Date();
  const report = await examine(node, { now, distribution: flags.distribution });
  return sightings.map((sighting) => {
    const distribution = flags.distribution ?? sighting.distribution ?? distributionOf(node);
    return explain(sighting, { distribution, ...evidenceFor(sighting, report, now) });
  });
}

function formatExplanation(explanation: Explanation): string {
  const { code, error, count: times, firstLine, program, client, server, cause, fix, findings, files } = explanation;
  const caller = client === program ? program : [program, client && `about ${client}`].filter(Boolean).join(", ");
  const who = [program && caller, server && `dialling ${server}`].filter(Boolean).join(" ");
  const lines = [
    ...(times > 1 || who
      ? [`seen:  ${count(times, "time")}, first at line ${firstLine}${who && `, from ${who}`}`]
      : []),
    `cause: ${cause}`,
    ...findings.map(({ subject, message }) => `file:  ${subject}: ${message}`),
    ...(findings.length === 0 ? files.map((path) => `file:  ${path}`) : []),
    ...fix.map((line, index) => `${index === 0 ? "fix:" : "    "}   ${line}`),
  ];
  return `${paint("red", code)} ${paint("bold", error)}\n${lines.map((line) => `  ${printable(line)}\n`).join("")}`;
}
