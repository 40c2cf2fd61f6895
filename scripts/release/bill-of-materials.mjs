// The CycloneDX bill of materials of a release. It lists what the files contain, which package.json does not tell:
// the libraries are bundled development dependencies, and the air-gap file also carries Node and shared libraries.
import { readFileSync, realpathSync } from "node:fs";
import { basename } from "node:path";
import { librariesOf, licencesOf, outputOf } from "../air-gap/runtime.mjs";

const npmUrl = ({ name, version }) => `pkg:npm/${name.replace("@", "%40")}@${encodeURIComponent(version)}`;
const refsOf = (components) => components.map((component) => component["bom-ref"]);

function npmComponent(type, { name, version, license }) {
  const purl = npmUrl({ name, version });
  return { type, "bom-ref": purl, name, version, purl, licenses: license && [{ expression: license }] };
}

/** The versions of what is built into Node or linked to it, such as OpenSSL, are given as properties. */
function nodeFacts(node) {
  const { node: version, ...parts } = JSON.parse(outputOf(node, "--print", "JSON.stringify(process.versions)"));
  return {
    type: "platform",
    version,
    cpe: `cpe:2.3:a:nodejs:node.js:${version}:*:*:*:*:*:*:*`,
    properties: Object.entries(parts).map(([name, value]) => ({ name: `kubetrust:node-versions:${name}`, value })),
  };
}

/** One component for each package that the air-gap file takes files from. Those files are its parts. */
function runtimeComponents(node, fileComponent) {
  const files = new Map([["node", node], ...librariesOf(realpathSync(node)).libraries]);
  return licencesOf(files).map(({ origin, source, names }) => ({
    type: "library",
    "bom-ref": `runtime:${names[0]}`,
    name: source?.name ?? names.join(", "),
    version: source?.version,
    description: `Unchanged, from ${origin}`,
    // Package managers do not all use SPDX's names.
    licenses: source?.license && [{ license: { name: source.license } }],
    ...(names.includes("node") && nodeFacts(node)),
    components: names.map((name) => fileComponent(name === "node" ? "bin/node" : `lib/${name}`, files.get(name))),
  }));
}

/** `npm`, `airGap` and `chart` are the paths of the release's files. It has no time or serial number, which would vary. */
export function billOfMaterials({ manifest, npm, airGap, chart, node, sha256Of }) {
  const fileComponent = (name, path) => ({
    type: "file",
    "bom-ref": `file:${name}`,
    name,
    hashes: [{ alg: "SHA-256", content: sha256Of(path) }],
  });
  const bundled = JSON.parse(readFileSync("dist/bundled-packages.json", "utf8"));
  const libraries = bundled.map((each) => npmComponent("library", each));
  // The air-gap file has the command, and not the library.
  const ofCommand = libraries.filter((_, index) => bundled[index].files.some((file) => file.endsWith(".cjs")));
  const runtime = runtimeComponents(node, fileComponent);
  const product = npmComponent("application", manifest);
  const artifacts = [
    [npm, libraries],
    [airGap, [...ofCommand, ...runtime]],
    [chart, []],
  ].map(([path, contents]) => ({ file: fileComponent(basename(path), path), contents }));
  const files = artifacts.map(({ file }) => file);
  return {
    bomFormat: "CycloneDX",
    specVersion: "1.6",
    version: 1,
    metadata: { component: product },
    components: [...files, ...libraries, ...runtime],
    dependencies: [
      { ref: product["bom-ref"], dependsOn: refsOf(files) },
      ...artifacts.map(({ file, contents }) => ({ ref: file["bom-ref"], dependsOn: refsOf(contents) })),
    ],
  };
}
