// Runs one cell: the real programs judge the damage, and then doctor, explain and the printed fix are judged.
import { parse } from "yaml";
import { parseCertificates } from "../../../src/core/x509/certificate.ts";
import { keyId, privateKeysIn } from "../../../src/core/x509/key.ts";
import { bootstrapToken, type LabNode } from "../../harness/lab.ts";
import { doctor, lastResort, PKI } from "../fixtures.ts";
import type { Cell } from "./cells.ts";
import { API, MANAGER, manifestOf, SCHEDULER, type World } from "./world.ts";

export interface Verdict {
  isBroken: boolean;
  /** Only `doctor --live` saw it. */
  needsLive?: boolean;
  /** The fix had a placeholder, for a token, a key or an address. */
  needsInput?: boolean;
  fixes: string[];
  /** What was wrong with each part of kubetrust's answer. */
  faults: { doctor?: string; fix?: string; explain?: string };
}

/** The code of `explain` that names each kind of damage. Any code will do if it comes with a finding on the file. */
const CAUSES: Record<string, string> = {
  missing: "missing",
  empty: "unreadable",
  unset: "missing",
  expired: "expired",
  "another CA": "unknown-authority",
  "stale copy": "unknown-authority",
  "another key": "key-mismatch",
  "wrong SAN": "name-mismatch",
  "wrong subject": "wrong-subject",
  "wrong usage": "wrong-usage",
};

/** The lab runs these only while they testify, so it is true, and beside the point, that they are down. */
const IDLE = ["kubelet", manifestOf(MANAGER), manifestOf(SCHEDULER)];

async function errorsOf(node: LabNode, isLive?: boolean) {
  const findings = await doctor(node, ...(isLive ? ["--live", "--timeout", "20s"] : []));
  const isIdle = ({ code, subject }) => ["unreachable", "not-running"].includes(code) && IDLE.includes(subject);
  return findings.filter((each) => each.severity === "error" && !isIdle(each));
}

async function testimony(world: World, node: LabNode, { witnesses }: Cell): Promise<string[] | undefined> {
  for (const witness of witnesses) {
    const lines = await witness.testify(world, node);
    if (lines) return lines;
  }
  return undefined;
}

/** The PEM in each of the node's files, backups included, with what kubeconfigs embed decoded. */
function pemOf(node: LabNode): Record<string, string> {
  const files = { ...node.snapshot("/etc/kubernetes"), ...node.snapshot("/var/lib") };
  const decoded = (text: string) =>
    text.replace(/^\d+ /, "").replace(/LS0tLS1CRUdJTi[\w+/=]+/g, (data) => `\n${atob(data)}`);
  return Object.fromEntries(Object.entries(files).map(([path, text]) => [path, decoded(text)]));
}

/** Why the fix did harm: it lost a key, replaced a signing key that was right, or issued another node's identity. */
function harmOf(world: World, node: LabNode, before: Record<string, string>): string | undefined {
  const after = pemOf(node);
  const keysIn = (text = "") => privateKeysIn(text).map(keyId);
  const kept = new Set(Object.values(after).flatMap(keysIn));
  const gone = Object.keys(before).find((path) => keysIn(before[path]).some((id) => !kept.has(id)));
  if (gone) return `the key in ${gone} is nowhere now`;
  for (const file of node === world.cp ? ["ca.key", "front-proxy-ca.key", "etcd/ca.key", "sa.key"] : []) {
    const [path, right] = [`${PKI}/${file}`, keysIn(world.healthy(`${PKI}/${file}`)).join()];
    if (keysIn(before[path]).join() === right && keysIn(after[path]).join() !== right) return `${path} was replaced`;
  }
  const known = new Set(Object.values(before).join("\n").match(CERTIFICATE));
  const issued = (Object.values(after).join("\n").match(CERTIFICATE) ?? []).filter((pem) => !known.has(pem));
  const borrowed = issued
    .flatMap((pem) => parseCertificates(pem, "a new certificate"))
    .find(
      ({ subject, sans }) =>
        /CN=(system:node:)?cp2$/.test(subject) ||
        (subject !== "CN=kube-apiserver" && sans.some(({ value }) => value === world.other.address)),
    );
  return borrowed && `it issued a certificate for another node: ${borrowed.subject}`;
}

const CERTIFICATE = /-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----/g;

async function explainFault(node: LabNode, cell: Cell, lines: string[], names): Promise<string | undefined> {
  const { stdout, stderr } = await node.kubetrust(["explain", "-o", "json"], { stdin: `${lines.join("\n")}\n` });
  const { explanations = [] } = parse(stdout) ?? {};
  const isNamed = explanations.some(
    ({ code, findings = [] }) => (cell.cause ?? CAUSES[cell.kind]) === code || findings.some(names),
  );
  return isNamed ? undefined : `it gave [${explanations.map(({ code }) => code)}] ${stderr} for:\n${lines.join("\n")}`;
}

/** Runs the fix of the first error until there is none, as an operator would. Two faults may take a fix each. */
async function mend(world: World, node: LabNode, verdict: Verdict, found): Promise<string | undefined> {
  for (let errors = found; errors.length > 0; errors = await errorsOf(node, verdict.needsLive)) {
    if (verdict.fixes.length === 2) return `errors remain: ${JSON.stringify(errors, null, 1)}`;
    const [fix, subject] = [lastResort(errors[0].fix), errors[0].subject];
    const inputs = { TOKEN: bootstrapToken, KEY_FILE: world.copyOf(subject), API_SERVER_URL: world.server };
    const script = fix.replace(/\b(TOKEN|KEY_FILE|API_SERVER_URL)\b/g, (name) => inputs[name]);
    verdict.needsInput ||= script !== fix;
    verdict.fixes.push(fix);
    if (fix.includes("TOKEN")) world.plane.start(MANAGER);
    const { status, stdout, stderr } = await node.run(["sh", "-ec", script], { stdin: "y\n" });
    await world.plane.stop(MANAGER);
    if (status !== 0) return `it ended with ${status}: ${stdout}${stderr}`;
  }
  return undefined;
}

export async function judge(world: World, cell: Cell): Promise<Verdict> {
  const node = world[cell.machine];
  const restarted = cell.witnesses.flatMap(({ reads }) => reads ?? []);
  let isMended = false;
  try {
    for (const component of restarted.toReversed()) await world.plane.stop(component);
    await cell.damage(node, world);
    const lines = await testimony(world, node, cell);
    const verdict: Verdict = { isBroken: lines !== undefined, fixes: [], faults: {} };
    const names = ({ subject, message }) => cell.files.some((file) => subject === file || message.includes(file));
    let errors = lines ? await errorsOf(node) : [];
    if (errors.length === 0) {
      verdict.needsLive = verdict.isBroken;
      errors = await errorsOf(node, true);
    }
    if (!lines) {
      if (errors.length > 0) verdict.faults.doctor = `all works, yet it found: ${JSON.stringify(errors, null, 1)}`;
      return verdict;
    }
    if (!errors.some(names))
      verdict.faults.doctor = `it found ${JSON.stringify(errors, null, 1)} for:\n${lines.join("\n")}`;
    verdict.faults.explain = await explainFault(node, cell, lines, names);
    const before = pemOf(node);
    let fault = (await mend(world, node, verdict, errors)) ?? harmOf(world, node, before);
    // A component that was running is left to the fix to restart. Only those that had failed are started here.
    if (!fault && world.plane.pid("etcd") && world.plane.pid(API)) await world.plane.ready(30_000).catch(() => {});
    fault ??= (await testimony(world, node, cell))?.join("\n").replace(/^/, "it is still broken: ");
    verdict.faults.fix = fault && `after ${verdict.fixes.join("; then ") || "no fix"}\n${fault}`;
    isMended = !fault;
    return verdict;
  } finally {
    await world.restore(isMended ? [] : restarted);
    if (cell.name.includes("cluster-info")) await world.setClusterInfo(world.clusterInfo);
  }
}
