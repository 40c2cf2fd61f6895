import { InputError } from "../../../../core/base/errors.ts";
import { valueAt } from "../../../../core/base/yaml.ts";
import { parseCertificates } from "../../../../core/x509/certificate.ts";
import { parsePrivateKey } from "../../../../core/x509/key.ts";
import {
  type Config,
  formatConfig,
  isConfig,
  type Layer,
  readConfig,
  settingsOf,
  showValue,
  textAt,
  type Value,
} from "./config.ts";
import { PAIRS } from "./fields.ts";
import { hasJinja } from "./jinja.ts";
import { readUserInput } from "./provider.ts";

/** The two sides of a merge, as YAML or JSON text. */
export interface MergeInput {
  /** The config that the provider generates. */
  readonly generated: string;
  /** The user's config, or a manifest with a CK8sControlPlane that holds it. */
  readonly user: string;
  /** What messages call the two texts, such as their file names. */
  readonly names?: { readonly generated?: string; readonly user?: string };
}

/** Where one value of a merged config came from. */
export interface ValueOrigin {
  /** The keys that lead to the value. Each name in `extra-sans` has an origin of its own. */
  readonly path: readonly string[];
  /** For display: keys, and whatever else may be secret, are redacted. */
  readonly value: string;
  readonly from: "generated" | "user";
  /** Such as `user.yaml, line 4`. */
  readonly location: string;
  /** The different generated value that this one replaces, redacted in the same way. */
  readonly replaces?: string;
}

export interface MergeResult {
  /** The merged config. It holds the private keys of its inputs. */
  readonly yaml: string;
  readonly warnings: readonly string[];
  readonly origins: readonly ValueOrigin[];
}

/**
 * Merges a user's Canonical Kubernetes bootstrap config over the generated one. Maps merge deeply and the user wins;
 * `extra-sans` is a union, and other lists are replaced.
 * @throws KubetrustError for a wrong type, or for a certificate and a key that do not belong together.
 */
export function mergeBootstrapConfig({ generated, user, names = {} }: MergeInput): MergeResult {
  const base = readConfig({ text: generated, source: names.generated ?? "the generated config" });
  if (Object.keys(base.config).length === 0)
    throw new InputError(`${names.generated ?? "the generated config"} is empty`);
  const { layer, secret } = readUserInput({ text: user, source: names.user ?? "the user's config" });
  if (secret) {
    throw new InputError(
      `${names.user ?? "the manifest"} takes its bootstrapConfig from the Secret ${secret.name}, which it does not hold`,
      {
        fix: `give the key ${secret.key} of that Secret as the user's config`,
      },
    );
  }
  const config = mergeLayers(base, layer);
  const unchanged = Object.keys(layer.config).length > 0 ? [] : [`${names.user ?? "the user's config"} sets nothing`];
  return {
    yaml: formatConfig(config),
    warnings: [...base.warnings, ...layer.warnings, ...unchanged],
    origins: originsOf(config, base, layer),
  };
}

export function mergeLayers(generated: Layer, user: Layer): Config {
  const merged = mergeMaps(generated.config, user.config);
  for (const pair of PAIRS) checkPair(pair, merged, generated, user);
  if (!merged["extra-sans"]) return merged;
  return { ...merged, "extra-sans": [...new Set([...namesOf(generated.config), ...namesOf(user.config)])] };
}

export function namesOf(config: Config): string[] {
  const names = config["extra-sans"];
  return Array.isArray(names) ? names.map(String) : [];
}

export function mergeMaps(base: Config, over: Config): Config {
  const merged = new Map(Object.entries(base));
  for (const [key, value] of Object.entries(over)) {
    const old = merged.get(key);
    merged.set(key, isConfig(old) && isConfig(value) ? mergeMaps(old, value) : value);
  }
  return Object.fromEntries(merged);
}

/** If the user sets a certificate or a key, the merged pair must be complete and match. Only a CA may lack its key. */
function checkPair(pair: string, merged: Config, generated: Layer, user: Layer): void {
  const [crt, key] = [`${pair}-crt`, `${pair}-key`];
  const [given, alsoGiven] = [crt, key].filter((half) => half in user.config);
  if (!given) return;
  const isCa = pair.endsWith("ca");
  const label = (half: string): string => `${(half in user.config ? user : generated).where([half])}: ${half}`;
  const refuse = (cause: string): never => {
    const external = isCa && given === crt ? `, or set ${key} to "" for a CA whose key stays elsewhere` : "";
    throw new InputError(`${label(given)} ${cause}`, { fix: `give ${crt} together with its own ${key}${external}` });
  };
  const [certificate, privateKey] = [textAt(merged, crt) ?? "", textAt(merged, key) ?? ""];
  if (!certificate && !privateKey) return;
  if (!certificate || (!privateKey && !isCa)) refuse(`is an incomplete pair: there is no ${certificate ? key : crt}`);
  const other = `${alsoGiven ? "" : "the generated "}${given === crt ? key : crt}`;
  if (hasJinja(certificate) || hasJinja(privateKey)) {
    if (!alsoGiven && privateKey) refuse(`cannot be checked against ${other}, since one of them is a template`);
    return;
  }
  const [first] = parseCertificates(certificate, label(crt));
  if (privateKey && !first.matchesKey(parsePrivateKey(privateKey, label(key)))) refuse(`does not match ${other}`);
}

function originsOf(merged: Config, generated: Layer, user: Layer): ValueOrigin[] {
  const before = new Map(settingsOf(generated.config).map((setting) => [JSON.stringify(setting.path), setting]));
  const origin = (path: readonly string[], value: Value, isUsers: boolean): ValueOrigin => ({
    path,
    value: showValue({ path, value }),
    from: isUsers ? "user" : "generated",
    location: (isUsers ? user : generated).where(path),
  });
  const generatedNames = new Set(namesOf(generated.config));
  return settingsOf(merged).flatMap(({ path, value }) => {
    if (path[0] === "extra-sans") return namesOf(merged).map((name) => origin(path, name, !generatedNames.has(name)));
    const old = before.get(JSON.stringify(path));
    const replaced = old && JSON.stringify(old.value) !== JSON.stringify(value);
    return {
      ...origin(path, value, valueAt(user.config, ...path) !== undefined),
      ...(replaced && { replaces: showValue(old) }),
    };
  });
}
