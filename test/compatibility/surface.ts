// Reads a build's interface from the build itself: from its help, its output, its chart and its library.
import { cpSync, existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parseAllDocuments } from "yaml";
import { type LabNode, ok, repository, run, scratch } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { editConf, PKI, redate } from "../node/tree.ts";
import { type Build, releases } from "./builds.ts";
import { jsonFacts, metricFacts, type Schema, schemaFacts } from "./facts.ts";

const read = (build: Build, path: string): string => readFileSync(build.path(path), "utf8");

/** The entries under every heading of `--help`, each as its heading, its term and its description. */
function entries(help: string): { heading: string; term: string; text: string }[] {
  return [...help.matchAll(/^(\S.*):\n((?: {2}.*\n?)+)/gm)].flatMap(([, heading, section]) => {
    const lines = section!.replace(/\n {3,}/g, "  ").match(/\S.*/g) ?? [];
    return lines.map((line) => ({ heading: heading!, term: line.split("  ")[0]!, text: line.replace(/ +/g, " ") }));
  });
}

/** The commands whose names match `only`, with their flags, short forms and choices. */
export async function commandFacts(build: Build, only: RegExp, words: string[] = []): Promise<string[]> {
  const help = await ok(run(build.command([...words, "--help"])));
  const name = ["kubetrust", ...words].join(" ");
  const facts = [name];
  const all = entries(help).filter(({ heading }) => heading !== "Examples");
  const inputs = all.filter(({ heading, term }) => heading === "Arguments" || term.startsWith("-"));
  for (const { term, text } of inputs) {
    const [, short, long = "argument", value = ""] = /^(?:(-\w), )?(--\S+)?( [<[])?/.exec(term)!;
    const choices = /\(choices: ((?:"[^"]*"(?:, )?)+)/.exec(text)?.[1]?.match(/[^", ]+/g) ?? [];
    facts.push(`${name} ${long}${value && " VALUE"}`, ...choices.map((each) => `${name} ${long} may be ${each}`));
    if (short) facts.push(`${name} ${short} is ${long}`);
    if (text.includes("(repeatable)")) facts.push(`${name} ${long} may be repeated`);
  }
  // Headings differ between releases, so commands are the other entries of a help whose usage takes a command.
  const commands = /^Usage: .* \[command\]$/m.test(help) ? all.filter((each) => !inputs.includes(each)) : [];
  for (const { term } of commands) {
    const word = term.split(" ")[0]!;
    if (word !== "help" && only.test(word)) facts.push(...(await commandFacts(build, only, [...words, word])));
  }
  return facts;
}

/** The codes that the manual lists and that the built command holds. */
export function findingFacts(build: Build): string[] {
  const command = read(build, "dist/kubetrust.cjs");
  // The first release has all of its codes in docs/doctor.md.
  const pages = ["docs/doctor.md", "docs/reference/doctor.md", "docs/reference/explain.md"].filter((page) =>
    existsSync(build.path(page)),
  );
  const manual = pages.map((page) => read(build, page)).join("\n");
  const listed = [...manual.matchAll(/^\| `([a-z-]+)` /gm)].map(([, code]) => code!);
  // The first release holds its code in JSON strings, where each quote has a backslash.
  return listed.filter((code) => new RegExp(`"${code}\\\\?"`).test(command)).map((code) => `finding ${code}`);
}

/** The exit status of a command, and for `-o json` its fields and the findings that it names. */
export async function resultFacts(build: Build, node: LabNode, line: string, env = {}): Promise<string[]> {
  const { status, stdout } = await build.run(node, line.split(" "), { env });
  const output = line.endsWith("-o json") && stdout ? JSON.parse(stdout) : {};
  const findings: { code: string; severity: string }[] = output.findings ?? [];
  return [
    `${line} exits with ${status}`,
    ...jsonFacts(output, `${line} `),
    ...findings.map(({ code, severity }) => `${line} finds the ${severity} ${code}`),
  ];
}

const ON_A_SOUND_NODE = [
  "status -o json",
  `status ${PKI} -o json`,
  "doctor -o json",
  "explain x509: certificate signed by unknown authority -o json",
  "renew --dry-run -o json",
  "renew --no-restart -o json",
  "status --root / -o json",
  "rollback --list -o json",
  "rollback --no-restart -o json",
  "restart -o json",
  "init --node-name cp1 --advertise-address 192.0.2.10 -o json",
  "csr apiserver -o json",
  `import ${PKI}/apiserver.crt --no-restart -o json`,
  "repair certificate etcd-peer -o json",
  "repair signer -o json",
  "bundle corporate.crt -o json",
  "bundle corporate.crt --into bundle.pem -o json",
  "kubeconfig sync --ca corporate.crt -o json",
  `bootstrap merge --generated generated.yaml --user user.yaml --explain -o json`,
  `bootstrap diff generated.yaml user.yaml -o json`,
  "schedule --every 2h --validity 6h -o json",
  "rotate-ca --dry-run -o json",
  "rotate-ca --yes --until trust -o json",
  "rotate-ca --status -o json",
  "rotate-ca --yes -o json",
  "rotate-ca --extend --validity 20y --yes -o json",
  "agent --once --validity 6h --no-restart --textfile agent.prom",
  "renew --no-such-flag",
  "renew no-such-certificate",
  "rotate-ca --abort --yes",
];
const ON_A_DAMAGED_NODE = [
  "doctor --horizon 30d -o json",
  "status --cert-dir /etc/kubernetes/pki -o json",
  "renew --if-due",
];

function damage(node: LabNode): void {
  redate(node, "apiserver", -10, -1);
  redate(node, "etcd/peer", 1, 10);
  redate(node, "etcd/server", -300, 3);
  node.write(`${PKI}/front-proxy-client.key`, node.read(`${PKI}/apiserver.key`));
  node.write(`${PKI}/apiserver-etcd-client.crt`, "");
  rmSync(node.path(`${PKI}/apiserver-kubelet-client.crt`));
  editConf(node, "admin.conf", ({ cluster }) => Object.assign(cluster, { server: "https://lb.example:6443" }));
  editConf(node, "scheduler.conf", ({ cluster }) =>
    Object.assign(cluster, { "certificate-authority-data": btoa(node.read("/root/corporate.crt")) }),
  );
}

/** Takes a copy of `stock` through the commands that need no API server, as far as they match `only`. */
export async function outputFacts(build: Build, stock: LabNode, only: RegExp): Promise<string[]> {
  const facts: string[] = [];
  const [sound, damaged] = [stock.clone(), stock.clone()];
  for (const node of [sound, damaged]) node.write("/root/corporate.crt", makeAuthority("corporate").certificate.pem);
  cpSync(releases[0]!.path("examples/bootstrap"), sound.path("/root"), { recursive: true });
  damage(damaged);
  const isChosen = (line: string) => only.test(line);
  for (const line of ON_A_SOUND_NODE.filter(isChosen)) facts.push(...(await resultFacts(build, sound, line)));
  for (const line of ON_A_DAMAGED_NODE.filter(isChosen)) facts.push(...(await resultFacts(build, damaged, line)));
  return [...facts, ...metricFacts(sound.read("/root/agent.prom"))];
}

interface Definition {
  kind: string;
  spec: {
    group: string;
    scope: string;
    names: { kind: string; plural: string; shortNames?: string[] };
    versions: { name: string; served: boolean; schema: { openAPIV3Schema: Schema } }[];
  };
}

/** The chart's values, the fields of its custom resources, and those of the cluster document. */
export async function schemasFacts(build: Build): Promise<string[]> {
  const values = "image.repository=registry.example.com/kubetrust,caRotation.enabled=true";
  const helm = ["helm", "template", "kubetrust", build.path("deploy/chart"), "--set", values];
  const objects = parseAllDocuments(await ok(run(helm, { env: { HOME: scratch() } })));
  const definitions = objects
    .map((each): Definition | null => each.toJS())
    .filter((each) => each?.kind === "CustomResourceDefinition");
  return [
    ...schemaFacts(JSON.parse(read(build, "deploy/chart/values.schema.json")), "values"),
    ...schemaFacts(JSON.parse(read(build, "schemas/cluster-bootstrap.schema.json")), "ClusterBootstrap"),
    ...definitions.flatMap((definition) => {
      const { group, scope, names, versions } = definition!.spec;
      return [
        ...[names.plural, ...(names.shortNames ?? [])].map((name) => `${name}.${group} is ${names.kind}, ${scope}`),
        ...versions
          .filter(({ served }) => served)
          .flatMap(({ name, schema }) => schemaFacts(schema.openAPIV3Schema, `${name} ${names.kind}`)),
      ];
    }),
  ];
}

export async function packageFacts(build: Build): Promise<string[]> {
  const library = await import(build.path("dist/index.js"));
  return [
    ...Object.entries(library).map(([name, value]) => `export ${name}: ${typeof value}`),
    ...Object.keys(JSON.parse(read(build, "package.json")).bin).map((name) => `program ${name}`),
  ];
}

/** The compiler's complaints when `current` stands in for each value and type that `released` declares. */
export async function typeErrors(released: Build, current: Build): Promise<string[]> {
  const cwd = scratch("types");
  const types = read(released, "dist/index.d.ts");
  const claims = [...types.matchAll(/^export declare (\w+) (\w+)/gm)].map(([, kind, name]) =>
    kind === "interface" || kind === "type"
      ? `export const ${name}: keyof Current.${name} = {} as keyof Released.${name};`
      : `export const ${name}: typeof Released.${name} = Current.${name};`,
  );
  const imports = ['import type * as Released from "./released.js";', 'import * as Current from "./current.js";'];
  writeFileSync(join(cwd, "released.d.ts"), types);
  writeFileSync(join(cwd, "current.d.ts"), read(current, "dist/index.d.ts"));
  writeFileSync(join(cwd, "claims.ts"), [...imports, ...claims].join("\n"));
  const { status, stdout, stderr } = await run(
    [join(repository, "node_modules/.bin/tsc"), "--strict", "--noEmit", "claims.ts"],
    { cwd },
  );
  return status === 0 ? [] : (stdout + stderr).trim().split("\n");
}
