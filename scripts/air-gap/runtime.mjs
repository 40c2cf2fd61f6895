// A Node program, with the loader and libraries that let it run on a Linux of any age, and their licences.
import { spawnSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync, realpathSync, statSync } from "node:fs";
import { basename, dirname, join, relative } from "node:path";

/** A program's standard output, or nothing if it is absent or fails. */
export function outputOf(program, ...args) {
  const { status, stdout } = spawnSync(program, args, { encoding: "utf8", env: { ...process.env, LC_ALL: "C" } });
  return status === 0 ? stdout.trim() : "";
}

/** Before glibc 2.34, looking up a host or a user loads these, and the host's own would not fit another libc. */
const NAME_SERVICE = ["libnss_files.so.2", "libnss_dns.so.2", "libresolv.so.2"];

/** `libraries` maps the name that the loader looks for to a file. The loader is one of them. */
export function librariesOf(node) {
  const listing = outputOf("ldd", node);
  const missing = /(\S+) => not found/.exec(listing);
  if (missing) throw new Error(`${node} needs ${missing[1]}, which is not on this machine`);
  const lines = [...listing.matchAll(/^\s*(?:(\S+) => )?(\/.*) \(0x\w+\)$/gm)];
  const libraries = new Map(lines.map(([, name, path]) => [basename(name ?? path), path]));
  const loader = [...libraries.keys()].find((name) => /^ld(-linux|64)/.test(name));
  const libc = libraries.get("libc.so.6");
  if (!loader || !libc) throw new Error(`${node} is not a Linux program that uses glibc; name another with --node`);
  // The distributions' own builds read parts of Node from other packages' files, which the node would not have.
  if ([...libraries.values()].some((path) => /^(\/usr)?\/lib.*\/libnode\.so/.test(path))) {
    throw new Error(`${node} is a distribution's build; name one from nodejs.org or conda-forge with --node`);
  }
  for (const name of NAME_SERVICE) {
    if (existsSync(join(dirname(libc), name))) libraries.set(name, join(dirname(libc), name));
  }
  return { loader, libraries };
}

function textsIn(paths) {
  const files = paths.filter((path) => statSync(path, { throwIfNoEntry: false })?.isFile());
  return files.map((path) => readFileSync(path, "utf8"));
}

function fromConda(path) {
  const prefix = dirname(dirname(path));
  const folder = join(prefix, "conda-meta");
  if (!existsSync(folder)) return undefined;
  const records = readdirSync(folder).filter((name) => name.endsWith(".json"));
  const record = textsIn(records.map((name) => join(folder, name)))
    .map((text) => JSON.parse(text))
    .find(({ files }) => files.includes(relative(prefix, path)));
  if (!record) return undefined;
  const unpacked = join(record.extracted_package_dir ?? record.link?.source ?? prefix, "info/licenses");
  const names = existsSync(unpacked) ? readdirSync(unpacked, { recursive: true }) : [];
  const installed = record.files.filter((file) => file.startsWith("share/licenses/"));
  return {
    source: { name: record.name, version: record.version, license: record.license },
    origin: `conda package ${record.name} ${record.version} ${record.build} (${record.license})`,
    texts: textsIn([...names.map((name) => join(unpacked, name)), ...installed.map((file) => join(prefix, file))]),
  };
}

function fromDebian(path) {
  // dpkg may know a file by its path from before /lib became a link to /usr/lib.
  const owner = outputOf("dpkg-query", "-S", path) || outputOf("dpkg-query", "-S", path.replace(/^\/usr/, ""));
  const name = /^([^\s,]+?)[,:] /m.exec(owner)?.[1];
  if (!name) return undefined;
  const folder = join("/usr/share/doc", name.replace(/:.*/, ""));
  const texts = textsIn([join(folder, "LICENSE"), join(folder, "copyright")]);
  const cited = texts.join().match(/\/usr\/share\/common-licenses\/[\w.+-]*\w/g) ?? [];
  const source = outputOf("dpkg-query", "-W", "-f", `\${source:Package} \${source:Version}`, name);
  const [sourceName, version] = source.split(" ");
  return {
    source: { name: sourceName, version },
    origin: `deb source package ${source}`,
    texts: [...texts, ...textsIn(cited)],
  };
}

function fromRpm(path) {
  const origin = outputOf("rpm", "-qf", "--queryformat", "%{SOURCERPM} (%{LICENSE})", path);
  if (!origin) return undefined;
  const [, name, version, license] = /^(.+)-([^-]+-[^-]+)\.src\.rpm \((.*)\)$/.exec(origin) ?? [];
  return { source: { name, version, license }, origin, texts: textsIn(outputOf("rpm", "-qfL", path).split("\n")) };
}

/** Node's own archives, and the version managers that unpack them, have the licence beside bin/. */
function fromArchive(path) {
  return { origin: "no package", texts: textsIn([join(dirname(dirname(path)), "LICENSE")]) };
}

/**
 * Where these files came from, as `{ origin, source, names, texts }` for each package. `files` maps a name to a path.
 * `source` has the name, version and licence that a package manager knows.
 */
export function licencesOf(files) {
  const packages = new Map();
  for (const [name, link] of files) {
    const path = realpathSync(link);
    const { origin, source, texts } = fromConda(path) ?? fromDebian(path) ?? fromRpm(path) ?? fromArchive(path);
    const known = packages.get(origin) ?? { names: [], texts: [] };
    packages.set(origin, {
      origin,
      source,
      names: [...known.names, name],
      texts: [...new Set([...known.texts, ...texts])],
    });
  }
  return [...packages.values()];
}
