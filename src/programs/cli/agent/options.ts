// The agent's settings, which `agent` and `schedule` both take as flags or from one file.

import { isAbsolute } from "node:path";
import { type Command, Option } from "commander";
import { parseValidity } from "../../../core/base/duration.ts";
import { InputError, messageOf } from "../../../core/base/errors.ts";
import { suggestion } from "../../../core/base/suggest.ts";
import { decodeText } from "../../../core/base/text.ts";
import { isMapping, parseYaml } from "../../../core/base/yaml.ts";
import { requireValidInterval } from "../../../core/issuance/policy.ts";
import { parseAllowedSigner } from "../../../features/rotation/keys/allowed.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { LAYOUTS } from "../../../system/layouts/discover.ts";
import { requireManagementKubeconfig } from "../../../system/node/cluster-api/management.ts";
import { LOG_LEVELS, type LogLevel } from "../../../system/runtime/log.ts";
import { parseListenAddress } from "../../../system/runtime/server.ts";
import type { AgentOptions } from "../../agent/agent.ts";
import { workerRecoveryOptions } from "../kubelets/recovery-options.ts";
import { servingOptions } from "../kubelets/serving-options.ts";
import { requestSigningOptions } from "../kubelets/signing-options.ts";
import { caKeyOption } from "../options/ca-key.ts";
import { addRestartOptions } from "../options/change.ts";
import {
  addGroup,
  addNodeOptions,
  alsoUpdateOption,
  durationOption,
  HELP_GROUPS,
  isRepeatable,
  listOption,
  type NodeOptions,
  parsedOption,
  repeatableOption,
  validityOption,
} from "../options/common.ts";
import { addManagementOptions } from "../options/management.ts";
import { kubeletValidityOption } from "../renewal/kubelet-options.ts";

export interface AgentFlags extends Omit<AgentOptions, "certDir">, NodeOptions {
  readonly config?: string;
  readonly logLevel: LogLevel;
}

const CERTIFICATES = [
  ...LAYOUTS.flatMap(({ names }) => [...names.certificates, ...names.kubeconfigs, ...names.kubelet]),
];

/** The settings whose values are paths. */
export const PATH_SETTINGS: readonly string[] = [
  "config",
  "alsoUpdate",
  "ca",
  "textfile",
  "root",
  "certDir",
  "managementKubeconfig",
];

/** The settings that are maps in the config file, each with an example of an entry. */
const MAP_SETTINGS: Readonly<Record<string, string>> = {
  lifetimes: "admin.conf: 1h",
  caKeys: "ca: vault://transit/kubernetes-ca",
};

/** `--lifetime` is repeated for each certificate. In the config file it is one map, `lifetimes`. */
function lifetimeOption(): Option {
  const help = "a different lifetime for one certificate, such as admin.conf=1h";
  const option = repeatableOption("--lifetime <name=duration>", help, parseLifetime);
  return Object.assign(option, { attributeName: (): string => "lifetimes" });
}

function parseLifetime(text: string, previous: Record<string, number> = {}): Record<string, number> {
  const [, name, duration] = /^(.+)=([^=]*)$/s.exec(text.trim()) ?? [];
  if (name === undefined || duration === undefined) {
    throw new InputError(`"${text.slice(0, 64)}" is not a certificate's name and a lifetime`, {
      fix: "write it like admin.conf=1h",
    });
  }
  if (!CERTIFICATES.includes(name) && !name.startsWith("sni:")) {
    throw new InputError(`no certificate is named "${name.slice(0, 64)}"`, { fix: suggestion(name, CERTIFICATES) });
  }
  return { ...previous, [name]: parseValidity(duration) };
}

function allowSignerOption(): Option {
  const help =
    "where a CARotation may create a new CA key: a signer's URI, whose key name may end in *, or the word file";
  return repeatableOption<string[]>("--allow-signer <uri>", help, (text, previous = []) => [
    ...previous,
    parseAllowedSigner(text),
  ]);
}

function parseTextfile(path: string): string {
  if (path.endsWith(".prom")) return path;
  throw new InputError(`node-exporter reads only files whose names end in .prom, and not ${path}`);
}

/** Adds the settings, and returns their options. */
export function addAgentOptions(command: Command): readonly Option[] {
  const known = command.options.length;
  command
    .option("--config <file>", "read these settings from a YAML file; flags override it")
    .optionsGroup("Renewal:")
    .addOption(validityOption("--validity <duration>", "the lifetime of each certificate, from 1m up", "1y"))
    .addOption(durationOption("--every <duration>", "renew at this interval (default: at two thirds of the lifetime)"))
    .addOption(lifetimeOption())
    .addOption(kubeletValidityOption())
    .option("--keep-key", "reuse every private key (default: reuse only etcd's)")
    .addOption(alsoUpdateOption())
    .addOption(listOption("--ca <file>", "one more CA to keep in every kubeconfig"))
    .optionsGroup("Optional features:")
    .option("--ca-rotation", "carry out this node's part of the cluster's CARotation resources")
    .addOption(allowSignerOption())
    .option("--publish-inventory", "publish this node's certificates as a NodeInventory, without private keys");
  for (const option of [...servingOptions(), ...workerRecoveryOptions(), ...requestSigningOptions()]) {
    command.addOption(option);
  }
  addGroup(
    command,
    HELP_GROUPS.restarts,
    new Option("--no-restart", "restart nothing, and leave the restarts pending"),
    new Option("--no-lease", "restart without the Lease that lets only one control-plane node restart at a time"),
  );
  addManagementOptions(addRestartOptions(command))
    .optionsGroup("Metrics and logs:")
    .addOption(parsedOption("--listen <address>", "serve /metrics, /healthz and /readyz here", parseListenAddress))
    .addOption(parsedOption("--textfile <file>", "write the metrics to this file, for node-exporter", parseTextfile))
    .addOption(new Option("--log-level <level>", "the lowest level to log").choices(LOG_LEVELS).default("info"));
  return addNodeOptions(command).addOption(caKeyOption()).optionsGroup(HELP_GROUPS.general).options.slice(known);
}

/** Merges the command's flags over its config file, and checks the result. */
export function agentFlagsOf<T extends AgentFlags>(command: Command, settings: readonly Option[]): T {
  const { config } = command.opts<AgentFlags>();
  const flags = command.opts<T>();
  const stored = config === undefined ? {} : readConfig(config, settings);
  const typed = Object.entries(flags).filter(([name]) => command.getOptionValueSource(name) === "cli");
  const lifetimes = { ...stored.lifetimes, ...flags.lifetimes };
  const caKeys = { ...stored.caKeys, ...flags.caKeys };
  const merged = { ...flags, ...stored, ...Object.fromEntries(typed), lifetimes, caKeys };
  requireValidInterval(merged);
  requireManagementKubeconfig(merged);
  return merged;
}

function readConfig(path: string, settings: readonly Option[]): Partial<AgentFlags> {
  const document = parseYaml(decodeText(readBytes(path)), path);
  const content = document.value ?? {};
  if (!isMapping(content)) throw new InputError(`${path} is not a map of settings, such as "validity: 6h"`);
  const { version = 1, ...values } = content;
  if (version !== 1) throw new InputError(`${path} has an unsupported version: this kubetrust reads only version 1`);
  const options = new Map(settings.map((option) => [option.attributeName(), option]));
  options.delete("config");
  const entries = Object.entries(values).flatMap(([name, value]) => {
    const [option, where] = [options.get(name), `${path}:${document.lineOf([name])}`];
    if (!option) {
      const fix = suggestion(name, [...options.keys()]);
      throw new InputError(`${where}: there is no setting "${name.slice(0, 64)}"`, { fix });
    }
    try {
      return value === null ? [] : [[name, readSetting(option, value)]];
    } catch (error) {
      const fix = error instanceof InputError ? error.fix : undefined;
      throw new InputError(`${where}: ${name}: ${messageOf(error).replace(`${option.long}: `, "")}`, { fix });
    }
  });
  return Object.fromEntries(entries);
}

/** Parses a value from the config file in the same way as the matching flag. */
function readSetting(option: Option, value: unknown): unknown {
  const name = option.attributeName();
  if (!option.required) {
    if (typeof value === "boolean") return value;
    throw new InputError("it must be true or false");
  }
  let words: unknown[] = isRepeatable(option) ? [value].flat() : [value];
  const example = MAP_SETTINGS[name];
  if (example) {
    if (!isMapping(value)) throw new InputError(`it must be a map, such as "${example}"`);
    words = Object.entries(value).map((entry) => entry.join("="));
  }
  return words.reduce((previous: unknown, word) => {
    if (typeof word !== "string" && typeof word !== "number") throw new InputError("it must be a single value");
    const text = String(word);
    if (PATH_SETTINGS.includes(name) && !isAbsolute(text)) throw new InputError(`${text} is not an absolute path`);
    return option.parseArg ? option.parseArg(text, previous) : text;
  }, undefined);
}
