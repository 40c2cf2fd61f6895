import { type Command, Option } from "commander";
import { formatTime } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { count, shellQuote } from "../../../core/base/text.ts";
import { describeExpiry, expiryNotice } from "../../../core/issuance/clock.ts";
import { canonicalBundle, distinct } from "../../../core/trust/bundle.ts";
import type { Step } from "../../../core/trust/plan.ts";
import { serverTrust } from "../../../core/trust/server-trust.ts";
import { type Certificate, formatCertificates } from "../../../core/x509/certificate.ts";
import { readCertificateInput } from "../../../core/x509/formats/input.ts";
import { type AppendPlan, planAppend } from "../../../features/bundles/file.ts";
import { type Additions, JAVA_STORE, type TrustStoreFormat, unexpired } from "../../../features/bundles/plan/append.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import {
  CA_KEYS,
  parseReference,
  type Reference,
  readSource,
  readTrustSources,
  type TrustSources,
} from "../../../system/kube/sources.ts";
import type { Outcome } from "../../../system/node/apply.ts";
import { requireWritable } from "../../../system/transaction/write-guard.ts";
import { addChangeOptions, type ChangeFlags, printChange } from "../options/change.ts";
import { addClusterOptions, type ClusterOptions, openCluster } from "../options/cluster.ts";
import { addExamples, addNodeOptions, type NodeOptions, outputOption } from "../options/common.ts";
import { addTrustOptions } from "../options/trust.ts";
import { printResult } from "../output/result.ts";
import { note, type OutputFormat, warn } from "../output/terminal.ts";
import { changeFiles } from "./change-files.ts";

interface Flags extends NodeOptions, ChangeFlags, TrustSources, ClusterOptions {
  readonly into?: string;
  readonly format?: "pem" | "pkcs12";
  readonly dropExpired?: boolean;
  readonly allowClientCa?: boolean;
  readonly output: OutputFormat;
}

export function define(command: Command): void {
  command
    .argument("[sources...]", "files of CAs in PEM, DER or PKCS#7, Secrets, ConfigMaps, or - for standard input")
    .option("--into <target>", "add them to this file, Secret or ConfigMap, instead of printing them")
    .addOption(
      new Option(
        "--format <format>",
        "pkcs12 is a trust store for Java, with the password changeit (default: pem, unless --into ends in .p12, .pfx, .pkcs12 or .jks and holds no PEM)",
      ).choices(["pem", "pkcs12"]),
    )
    .option("--drop-expired", "leave out the CAs that have expired")
    .option(
      "--allow-client-ca",
      "let --into add to a client CA file, which makes the server accept those CAs' client certificates",
    );
  addTrustOptions(command, "the cluster's CA, which comes first");
  addNodeOptions(addChangeOptions(addClusterOptions(command, false)))
    .addOption(outputOption())
    .action(run);
  addExamples(
    command,
    "kubetrust bundle ca.crt corporate-root.pem >bundle.pem",
    "kubetrust bundle corporate-chain.p7b --format pkcs12 >truststore.p12",
    "kubetrust bundle --cluster-ca ca.crt --named-cert secret:clusters/api-tls",
    "kubetrust bundle corporate-root.pem --into /etc/haproxy/ca.pem",
    "kubetrust bundle corporate-root.pem --into configmap:clusters/trusted-cas",
  );
}

async function readInputs(sources: readonly string[], flags: Flags): Promise<Certificate[]> {
  const trust = await readTrustSources(flags, flags);
  const listed: Certificate[] = [];
  for (const each of sources) {
    const { bytes, source } = await readSource(each, CA_KEYS, flags);
    const { certificates, otherBlocks: others } = readCertificateInput(bytes, source);
    listed.push(...certificates);
    if (others.length > 0)
      warn(`ignored PEM blocks that are not certificates in ${source}: ${count(others.length, "key or other block")}`);
  }
  for (const { subject } of distinct(listed).filter(({ isCA }) => !isCA)) {
    warn(
      `"${subject}" is not a CA, so clients will stop trusting the server when it is reissued`,
      "give a serving certificate with --named-cert",
    );
  }
  const first = [...trust.clusterCa, ...listed];
  return serverTrust({ ...trust, clusterCa: first });
}

function describe({ subject, fingerprint, notAfter }: Certificate): object {
  return { subject, fingerprint, notAfter: formatTime(notAfter) };
}

/** Returns undefined for PEM. */
async function loadStoreFormat({ format, into, output }: Flags): Promise<TrustStoreFormat | undefined> {
  // Of an object, only the key names a file.
  const reference: Reference | undefined = into === undefined ? undefined : parseReference(into);
  const name: string = (reference ? reference.key : into) ?? "";
  if (format ? format === "pem" : !JAVA_STORE.test(name)) return undefined;
  if (into === undefined && output === "table" && process.stdout.isTTY) {
    throw new InputError("a PKCS#12 store is binary, and standard output is a terminal", {
      fix: "add >truststore.p12, or --into truststore.p12",
    });
  }
  return await import("../../../core/x509/formats/trust-store.ts");
}

async function run(sources: readonly string[], flags: Flags): Promise<void> {
  const { into, dropExpired, allowClientCa } = flags;
  if (into === "-")
    throw new InputError("--into needs a file, Secret or ConfigMap", { fix: "to print the bundle, leave it out" });
  if (into !== undefined) refuseKubectlStyle(into, flags);
  const store: TrustStoreFormat | undefined = await loadStoreFormat(flags);
  const now = new Date();
  const dropBefore = dropExpired ? now : undefined;
  const inputs = await readInputs(sources, flags);
  if (inputs.length === 0 && !(into && dropExpired)) {
    throw new InputError("there is nothing to bundle", { fix: "name a file, or - for standard input" });
  }
  for (const { subject, notAfter } of distinct(inputs)) {
    const ending = expiryNotice({ name: `"${subject}"`, end: notAfter }, now);
    if (notAfter >= now && ending) warn(ending.message, "add its successor before then");
    else if (ending && dropExpired) note(`left out "${subject}", which expired at ${formatTime(notAfter)}`);
    else if (ending) warn(`"${subject}" expired at ${formatTime(notAfter)}`, "leave it out with --drop-expired");
  }
  if (into === undefined) {
    const certificates = canonicalBundle(unexpired(inputs, dropBefore));
    const pem = formatCertificates(certificates);
    const pkcs12: Buffer | undefined = store?.formatTrustStore(certificates);
    const result: object = {
      certificates: certificates.map(describe),
      pem,
      ...(pkcs12 && { pkcs12: pkcs12.toString("base64") }),
    };
    return printResult(flags.output, result, () => pkcs12 ?? pem);
  }

  const additions: Additions = { certificates: inputs, dropBefore, allowClientCa, store, keepsPem: !flags.format };
  const { plan, outcome } = await append(into, additions, flags);
  const { path, added, dropped, warnings } = plan;
  printChange(flags, plan, outcome, { path, added: added.map(describe), dropped: dropped.map(describe), warnings });
  for (const { subject, notAfter } of added)
    note(
      `${flags.dryRun ? "would add" : "added"} "${subject}" to ${path}; its expiry is ${describeExpiry(notAfter, now)}`,
    );
  for (const { subject } of dropped) note(`${flags.dryRun ? "would drop" : "dropped"} "${subject}" from ${path}`);
  if (plan.steps.length === 0) note(`${path} holds all of these already`);
  for (const { message, fix } of warnings) warn(message, fix);
}

/** Refuses kubectl's `secret/name` form. That is also a valid path, so it is accepted if the folder exists. */
function refuseKubectlStyle(into: string, { root }: Flags): void {
  const [, folder, rest = ""] = /^((?:secrets?|configmaps?|cm)(?:\.v1\.?)?)\/(.+)$/i.exec(into) ?? [];
  const files = new NodeFiles(root);
  if (folder === undefined || files.exists(files.nodePath(folder))) return;
  const reference = `${/^s/i.test(folder) ? "secret" : "configmap"}:${rest.includes("/") ? "" : "NAMESPACE/"}${rest}`;
  throw new InputError(`"${into}" does not name an object, and there is no folder ${folder}`, {
    fix: `write it as ${shellQuote(reference)}; if a file of that name is meant, write ${shellQuote(`./${into}`)}`,
  });
}

async function append(
  into: string,
  additions: Additions,
  flags: Flags,
): Promise<{ plan: AppendPlan; outcome: Outcome }> {
  const reference = parseReference(into);
  if (!reference) {
    return changeFiles("bundle", flags, (node) => {
      // The planner's own refusals would suggest a way round them, and for this file there is none.
      requireWritable(node.files, [node.files.nodePath(into)], flags.certDir);
      return planAppend(node, { ...additions, into });
    });
  }
  const [{ client }, { appendToObject }] = await Promise.all([
    openCluster(flags),
    import("../../../features/bundles/object.ts"),
  ]);
  const { changed, ...result } = await appendToObject(client, reference, { ...additions, dryRun: flags.dryRun });
  const files = [{ path: result.path, content: result.content }];
  const steps: Step[] = changed ? [{ action: "write", materials: [], files, reason: "its CAs change" }] : [];
  const written = changed && !flags.dryRun ? [result.path] : [];
  return { plan: { ...result, steps }, outcome: { changed: written, restarted: [], served: [], owed: [] } };
}
