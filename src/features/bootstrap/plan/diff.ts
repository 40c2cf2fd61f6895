import { formatTime } from "../../../core/base/duration.ts";
import { InputError } from "../../../core/base/errors.ts";
import { decodeBase64, decodeText } from "../../../core/base/text.ts";
import { parseKubeconfig } from "../../../core/kubeconfig/read.ts";
import { distinct, missingFrom } from "../../../core/trust/bundle.ts";
import { type Certificate, parseCertificates } from "../../../core/x509/certificate.ts";
import { readConfig, type Setting, settingsOf, showValue } from "./config/config.ts";
import { formatMode } from "./content.ts";
import { type Part, readRender } from "./read-render.ts";

export interface Difference {
  /** A path on the node, a unit, or a Secret's key. */
  readonly file: string;
  /** The setting inside the file, where it has settings. */
  readonly field?: string | undefined;
  /** It never quotes a key, a token or a line of a file. */
  readonly message: string;
  readonly certificate?: { readonly subject: string; readonly sha256: string; readonly notAfter: string };
}

type Change = Omit<Difference, "file">;

export interface RenderedDocument {
  readonly text: string;
  readonly source: string;
}

/** Holds one value for each of the two documents. */
type Pair<T> = readonly [T, T];

/** How the files of two rendered documents differ. The documents may be of different formats. */
export function diffRenders(a: RenderedDocument, b: RenderedDocument): Difference[] {
  const names: Pair<string> = [a.source, b.source];
  const [left, right] = [readRender(a.text, a.source), readRender(b.text, b.source)];
  return [...new Set([...left.keys(), ...right.keys()])].sort().flatMap((file) => {
    const [one, other] = [left.get(file), right.get(file)];
    const changes =
      one && other ? diffParts(file, [one, other], names) : [{ message: `only in ${names[one ? 0 : 1]}` }];
    return changes.map((change) => ({ file, ...change }));
  });
}

/** Every certificate in a rendered document's files, also those inside a config or a kubeconfig. */
export function certificatesInText({ text, source }: RenderedDocument): Certificate[] {
  const texts = [...(attempt(() => readRender(text, source)) ?? [])].flatMap(([file, { bytes }]) => {
    const settings = attempt(() => settingsIn(file, decodeText(bytes)));
    return settings ? [...settings.values()].map((entry) => entry.text) : decodeText(bytes);
  });
  return distinct(texts.flatMap((each) => attempt(() => parseCertificates(each, source)) ?? []));
}

function diffParts(file: string, [a, b]: Pair<Part>, names: Pair<string>): Change[] {
  const mode =
    a.mode === b.mode
      ? []
      : [{ message: `mode ${contrast([formatMode(a.mode ?? 0), formatMode(b.mode ?? 0)], names)}` }];
  if (a.bytes.equals(b.bytes)) return mode;
  const texts: Pair<string> = [decodeText(a.bytes), decodeText(b.bytes)];
  const settings = attempt(() => [settingsIn(file, texts[0]), settingsIn(file, texts[1])] as const);
  const changes =
    settings?.[0] && settings[1] ? diffSettings([settings[0], settings[1]], names) : diffCertificates(texts, names);
  return [...mode, ...(changes.length > 0 ? changes : [{ message: describeBytes(texts) }])];
}

const contrast = (values: Pair<string>, names: Pair<string>): string =>
  `${values[0]} in ${names[0]}, ${values[1]} in ${names[1]}`;

/** Runs `read`, and returns undefined if the file is not in the format that it expects. */
function attempt<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch (error) {
    if (error instanceof InputError) return undefined;
    throw error;
  }
}

interface Entry {
  readonly text: string;
  readonly shown: string;
}

/** The settings of a snap's config or of a kubeconfig, by their dotted paths. */
function settingsIn(file: string, text: string): Map<string, Entry> | undefined {
  if (file.endsWith("config.yaml")) {
    const entry = (setting: Setting): Entry => ({
      text: typeof setting.value === "string" ? setting.value : JSON.stringify(setting.value),
      shown: showValue(setting),
    });
    return new Map(
      settingsOf(readConfig({ text, source: file }).config).map((each) => [each.path.join("."), entry(each)]),
    );
  }
  if (!/^"?clusters"?:|^ *"clusters":/m.test(text)) return undefined;
  const { clusters, users } = parseKubeconfig(text, file);
  const entries = new Map<string, Entry>();
  const add = (
    path: string,
    value: string | { data: string } | { path: string } | undefined,
    isPublic = false,
  ): void => {
    const content =
      typeof value === "object" ? ("data" in value ? decodeText(decodeBase64(value.data, file)) : value.path) : value;
    if (content !== undefined)
      entries.set(path, { text: content, shown: isPublic && !content.includes("@") ? content : "(redacted)" });
  };
  for (const { name, server, authorities } of clusters) {
    add(`clusters.${name}.server`, server, true);
    add(`clusters.${name}.certificate-authority-data`, authorities);
  }
  for (const { name, certificate, key, token } of users) {
    add(`users.${name}.client-certificate-data`, certificate);
    add(`users.${name}.client-key-data`, key);
    add(`users.${name}.token`, token);
  }
  return entries;
}

function diffSettings([a, b]: Pair<ReadonlyMap<string, Entry>>, names: Pair<string>): Change[] {
  return [...new Set([...a.keys(), ...b.keys()])].sort().flatMap((field): Change[] => {
    const [one, other] = [a.get(field), b.get(field)];
    if (one?.text === other?.text) return [];
    const certificates = one && other ? diffCertificates([one.text, other.text], names) : [];
    if (certificates.length > 0) return certificates.map((change) => ({ field, ...change }));
    if (one && other && one.shown === other.shown) return [{ field, message: describeBytes([one.text, other.text]) }];
    return [{ field, message: contrast([one?.shown ?? "not set", other?.shown ?? "not set"], names) }];
  });
}

function diffCertificates(texts: Pair<string>, names: Pair<string>): Change[] {
  const [a, b] = texts.map((text) => (text.trim() === "" ? [] : attempt(() => parseCertificates(text, ""))));
  if (!a || !b) return [];
  const onlyIn = (own: readonly Certificate[], others: readonly Certificate[], name: string): Change[] =>
    missingFrom(others, own).map(({ subject, fingerprint, notAfter }) => ({
      message: `the certificate "${subject}" (SHA-256 ${fingerprint.slice(0, 16)}, until ${formatTime(notAfter)}) is only in ${name}`,
      certificate: { subject, sha256: fingerprint, notAfter: formatTime(notAfter) },
    }));
  const changes = [...onlyIn(a, b, names[0]), ...onlyIn(b, a, names[1])];
  if (changes.length > 0) return changes;
  if (a.length !== b.length)
    return [{ message: `the same certificates, repeated in ${names[a.length > b.length ? 0 : 1]}` }];
  const inOrder = a.every((each, index) => each.fingerprint === b[index]?.fingerprint);
  return [{ message: `the same certificates, ${inOrder ? `but ${describeBytes(texts)}` : "in another order"}` }];
}

function describeBytes([a, b]: Pair<string>): string {
  if (a === b) return "the bytes differ, in a byte order mark or outside UTF-8";
  if (a.replaceAll("\r\n", "\n") === b.replaceAll("\r\n", "\n")) return "the line endings differ";
  if (a.trimEnd() === b.trimEnd()) return "the white space at the end differs";
  const [lines, others] = [a.split("\n"), b.split("\n")];
  if (lines.length === 1 && others.length === 1) return "the value differs";
  const index = lines.findIndex((line, at) => line !== others[at]);
  return `the text differs from line ${(index < 0 ? lines.length : index) + 1}`;
}
