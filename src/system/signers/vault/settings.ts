// How to reach Vault or OpenBao, from the variables that their own commands read.
import { existsSync, readdirSync, statSync } from "node:fs";
import { homedir } from "node:os";
import { isAbsolute, join } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { formatPrivateKey, parsePrivateKey } from "../../../core/x509/key.ts";
import { NodeFiles } from "../../host/files.ts";
import { readHostStore } from "../../host/host-store.ts";
import { causeOf, readBytes } from "../../host/read-file.ts";
import { ENVIRONMENT_FILE, readSecretFile, storedVariables, timeLimit, type Variables } from "../environment.ts";

export interface VaultSettings {
  readonly address: URL;
  /** Without a token, a Vault Agent or Proxy at the address may add its own. */
  readonly token: { readonly value: string; readonly source: string } | undefined;
  readonly namespace: string | undefined;
  readonly timeout: number;
  readonly followsRedirect: boolean;
  readonly serverName: string | undefined;
  /** In PEM, as are the client's certificate and key. */
  readonly ca: string | undefined;
  readonly cert: string | undefined;
  readonly key: string | undefined;
}

interface Setting {
  readonly variable: string;
  readonly value: string;
}

/** As in OpenBao, BAO_ wins over VAULT_. */
function settingIn(variables: Variables, name: string): Setting | undefined {
  const variable = [`BAO_${name}`, `VAULT_${name}`].find((each) => variables[each]?.trim());
  return variable === undefined ? undefined : { variable, value: variables[variable]?.trim() ?? "" };
}

function addressIn(variables: Variables): Setting | undefined {
  return settingIn(variables, "AGENT_ADDR") ?? settingIn(variables, "ADDR");
}

/** The process wins over the file. If it names another server, the file is left out, so its token stays with its own. */
export function readVaultSettings(own: Variables = process.env): VaultSettings {
  const stored = storedVariables();
  const [ownAddress, storedAddress] = [own, stored].map((each) => addressIn(each)?.value.replace(/\/+$/, ""));
  const sources = ownAddress && storedAddress && ownAddress !== storedAddress ? [own] : [own, stored];
  const first = <T>(read: (variables: Variables) => T | undefined): T | undefined =>
    sources.reduce<T | undefined>((found, each) => found ?? read(each), undefined);
  const get = (name: string): Setting | undefined => first((each) => settingIn(each, name));
  const address = parseAddress(first(addressIn));
  const [cert, key, timeout, namespace] = ["CLIENT_CERT", "CLIENT_KEY", "CLIENT_TIMEOUT", "NAMESPACE"].map(get);
  const [caFile, caFolder] = ["CACERT", "CAPATH"].map(get);
  if (Boolean(cert) !== Boolean(key)) throw new InputError("VAULT_CLIENT_CERT and VAULT_CLIENT_KEY must both be set");
  return {
    address,
    token: first(tokenIn) ?? tokenAt(join(homedir(), ".vault-token"), true),
    namespace: namespace && headerValue(namespace.value, namespace.variable),
    timeout: timeLimit(timeout?.variable ?? "", timeout?.value),
    followsRedirect: !/^(1|t|true)$/i.test(get("DISABLE_REDIRECTS")?.value ?? ""),
    serverName: get("TLS_SERVER_NAME")?.value,
    ca: address.protocol === "https:" || caFile || caFolder ? trustedCas(caFile, caFolder) : undefined,
    cert: cert && certificatesAt(cert.value),
    key: key && formatPrivateKey(parsePrivateKey(readBytes(key.value), key.value)),
  };
}

function parseAddress(setting: Setting | undefined): URL {
  const fix = `set VAULT_ADDR=https://HOST:8200 in ${ENVIRONMENT_FILE}, or in the environment`;
  if (!setting) throw new InputError("neither VAULT_ADDR nor BAO_ADDR is set", { fix });
  const url = URL.parse(setting.value);
  if (url && ["https:", "http:", "unix:"].includes(url.protocol) && !url.username && !url.password && !url.search)
    return url;
  throw new InputError(`${setting.variable} is not an https, http or unix URL without a login or query`, { fix });
}

function headerValue(value: string, source: string): string {
  if (/^[!-~]+$/.test(value)) return value;
  throw new InputError(`${source} holds a space, a line break or a character outside ASCII`);
}

function tokenIn(variables: Variables): VaultSettings["token"] {
  const [token, file] = [settingIn(variables, "TOKEN"), settingIn(variables, "TOKEN_PATH")];
  if (token) return { value: headerValue(token.value, token.variable), source: token.variable };
  // The token itself may have been put there, and an error about a missing file would quote it.
  if (file && !isAbsolute(file.value)) {
    throw new InputError(`${file.variable} is not an absolute path`, { fix: "the token itself goes in VAULT_TOKEN" });
  }
  return file ? tokenAt(file.value, false) : undefined;
}

function tokenAt(path: string, isOptional: boolean): VaultSettings["token"] {
  const text = isOptional && !existsSync(path) ? "" : readSecretFile(path).trim();
  if (text !== "") return { value: headerValue(text, path), source: path };
  if (!isOptional) throw new InputError(`${path} is empty, and should hold a token`);
  return undefined;
}

function certificatesAt(path: string): string {
  return formatCertificates(parseCertificates(readBytes(path), path));
}

/** Without a setting, Vault's command trusts the host's store, and so does this. Node would use a list of its own. */
function trustedCas(file: Setting | undefined, folder: Setting | undefined): string | undefined {
  if (file) return certificatesAt(file.value);
  if (folder) return filesIn(folder).map(certificatesAt).join("");
  return formatCertificates(readHostStore(new NodeFiles("/")).flatMap((each) => each.certificates)) || undefined;
}

function filesIn({ variable, value: folder }: Setting): string[] {
  let paths: string[];
  try {
    paths = readdirSync(folder).map((name) => join(folder, name));
  } catch (cause) {
    throw new InputError(`cannot list ${folder}, which ${variable} names: ${causeOf(cause)}`, { cause });
  }
  const files = paths.filter((path) => statSync(path, { throwIfNoEntry: false })?.isFile());
  if (files.length === 0) throw new InputError(`${folder}, which ${variable} names, holds no file`);
  return files;
}
