// The licence notices of the code that a build took from node_modules.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

const RULE = "=".repeat(78);

/** One text from `[heading, licence text]` pairs. */
export function formatNotices(sections) {
  return sections.map(([heading, text]) => `${RULE}\n${heading}\n${RULE}\n\n${text.trim()}\n\n`).join("");
}

function noticeOf(folder) {
  const { name, version, license, author } = JSON.parse(readFileSync(join(folder, "package.json"), "utf8"));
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

/** The notices of every package that has code in the outputs of these esbuild results. */
export function bundleNotices(results) {
  const folders = results
    .flatMap(({ metafile }) => Object.values(metafile.outputs))
    .flatMap(({ inputs }) => Object.entries(inputs).filter(([, { bytesInOutput }]) => bytesInOutput > 0))
    .flatMap(([path]) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? []);
  const sections = [...new Map([...new Set(folders)].map(noticeOf))].sort(([a], [b]) => (a < b ? -1 : 1));
  return `kubetrust contains the following software of others.\n\n${formatNotices(sections)}`;
}
