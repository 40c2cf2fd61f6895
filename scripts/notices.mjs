// The licence notices of the code that a build took from node_modules.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

const RULE = "=".repeat(78);

/** One text from `[heading, licence text]` pairs. */
export function formatNotices(sections) {
  return sections.map(([heading, text]) => `${RULE}\n${heading}\n${RULE}\n\n${text.trim()}\n\n`).join("");
}

const manifestOf = (folder) => JSON.parse(readFileSync(join(folder, "package.json"), "utf8"));

function noticeOf(folder) {
  const { name, version, license, author } = manifestOf(folder);
  const texts = readdirSync(folder, { withFileTypes: true })
    .filter((entry) => entry.isFile() && /^(licen[cs]e|copying|notice|copyrightnotice)/i.test(entry.name))
    .map((entry) => readFileSync(join(folder, entry.name), "utf8"));
  if (!license && texts.length === 0) throw new Error(`${name} ${version} states no licence, so it can't be bundled`);
  const by = author ? `By ${author.name ?? author}. ` : "";
  return [
    `${name} ${version}${license ? ` (${license})` : ""}`,
    texts.join("\n\n") || `${by}The package names its licence, ${license}, and holds no text of it.`,
  ];
}

/** Each output file of these esbuild results, with the folders of the packages that have code in it. */
function foldersByOutput(results) {
  return results
    .flatMap(({ metafile }) => Object.entries(metafile.outputs))
    .map(([output, { inputs }]) => {
      const folders = Object.entries(inputs)
        .filter(([, { bytesInOutput }]) => bytesInOutput > 0)
        .flatMap(([path]) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? []);
      return [output, [...new Set(folders)]];
    });
}

/** The notices of every package that has code in the outputs of these esbuild results. */
export function bundleNotices(results) {
  const folders = foldersByOutput(results).flatMap(([, folders]) => folders);
  const sections = [...new Map([...new Set(folders)].map(noticeOf))].sort(([a], [b]) => (a < b ? -1 : 1));
  return `kubetrust contains the following software of others.\n\n${formatNotices(sections)}`;
}

/** The same packages as JSON, each with the files that hold its code. The bill of materials is made from this. */
export function bundledPackages(results) {
  const packages = new Map();
  for (const [output, folders] of foldersByOutput(results)) {
    for (const { name, version, license } of folders.map(manifestOf)) {
      const id = `${name}@${version}`;
      const files = [...new Set([...(packages.get(id)?.files ?? []), output])].sort();
      packages.set(id, { name, version, license, files });
    }
  }
  const sorted = [...packages.keys()].sort().map((id) => packages.get(id));
  return `${JSON.stringify(sorted, null, 2)}\n`;
}
