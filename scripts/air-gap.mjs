// Builds the one file to carry to a host without Node: a shell script, then an archive of dist/ and a whole Node runtime.
import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import * as fs from "node:fs";
import { machine, tmpdir } from "node:os";
import { basename, dirname, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { parseArgs } from "node:util";
import { librariesOf, licencesOf, outputOf } from "./air-gap/runtime.mjs";
import { formatNotices } from "./notices.mjs";

const inCheckout = (path) => fileURLToPath(new URL(`../${path}`, import.meta.url));
const read = (path) => fs.readFileSync(inCheckout(path), "utf8");
const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");
const { version, engines } = JSON.parse(read("package.json"));

function versionOf(node) {
  const found = /^v(\d+\.\d+\.\d+)/.exec(outputOf(node, "--version"))?.[1];
  const least = engines.node.replace(">=", "");
  if (!found) throw new Error(`${node} is not a Node program that runs here`);
  if (found.localeCompare(least, "en", { numeric: true }) < 0) throw new Error(`Node ${found} is older than ${least}`);
  return found;
}

function licences(files) {
  const sections = licencesOf(files).map(({ origin, names, texts }) => {
    if (texts.length === 0) console.error(`warning: this machine has no licence text for ${names.join(", ")}`);
    const text = texts.join("\n\n") || "The build machine held no text of this licence.";
    return [`${names.join(", ")}\nunchanged, from ${origin}`, text];
  });
  const own = formatNotices([[`kubetrust ${version} (Apache-2.0)`, read("LICENSE")]]);
  return own + read("dist/THIRD-PARTY-NOTICES.txt") + formatNotices(sections);
}

/** The same inputs give the same bytes. */
function archive(folder, node, libraries) {
  const [bin, lib] = [join(folder, "bin"), join(folder, "lib")];
  for (const path of [bin, lib]) fs.mkdirSync(path);
  for (const [name, path] of libraries) fs.copyFileSync(path, join(lib, name));
  fs.copyFileSync(node, join(bin, "node"));
  const programs = fs.readdirSync(inCheckout("dist")).filter((name) => name.endsWith(".cjs"));
  for (const name of programs) fs.copyFileSync(inCheckout(`dist/${name}`), join(bin, name));
  fs.symlinkSync("bin.cjs", join(bin, "kubectl-trust"));
  fs.writeFileSync(join(bin, "LICENSES.txt"), licences([["node", node], ...libraries]));
  const fixed = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=755"];
  const payload = execFileSync("tar", ["-cf", "-", "-I", "gzip -n -3", ...fixed, "-C", folder, "bin", "lib"], {
    maxBuffer: Infinity,
  });
  // A gzip stream ends with the size of its content.
  return { payload, megabytes: Math.ceil(payload.readUInt32LE(payload.length - 4) / 1e6) };
}

function build(folder) {
  const { values } = parseArgs({ options: { node: { type: "string" }, out: { type: "string" } } });
  // npm runs a script in the checkout, wherever it was typed.
  const typed = (path) => path && resolve(process.env.INIT_CWD ?? "", path);
  const node = typed(values.node) ?? process.execPath;
  const out = typed(values.out) ?? inCheckout("out/kubetrust");
  const NODE = versionOf(node);
  const { loader, libraries } = librariesOf(fs.realpathSync(node));
  const { payload, megabytes } = archive(folder, node, libraries);

  const template = read("scripts/air-gap/launcher.sh");
  const digest = sha256(payload);
  const fields = {
    VERSION: version,
    MACHINE: machine(),
    NODE,
    LOADER: loader,
    SHA256: digest,
    ID: digest.slice(0, 16),
    MEGABYTES: megabytes,
    PAYLOAD_LINE: template.split("\n").length,
  };
  const file = Buffer.concat([Buffer.from(template.replace(/@([A-Z0-9_]+)@/g, (_, name) => fields[name])), payload]);

  fs.mkdirSync(dirname(out), { recursive: true });
  fs.writeFileSync(out, file);
  fs.chmodSync(out, 0o755);
  fs.writeFileSync(`${out}.sha256`, `${sha256(file)}  ${basename(out)}\n`);
  console.error(`kubetrust ${version} for ${machine()}, with Node ${NODE}: ${Math.ceil(file.length / 1e6)} MB`);
  console.log(`${out}\n${out}.sha256`);
}

const folder = fs.mkdtempSync(join(tmpdir(), "kubetrust-air-gap-"));
try {
  build(folder);
} catch (error) {
  console.error(`error: ${error.message}`);
  process.exitCode = 1;
} finally {
  fs.rmSync(folder, { recursive: true });
}
