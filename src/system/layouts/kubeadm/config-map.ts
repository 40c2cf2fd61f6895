// kubeadm regenerates each manifest and the kubelet's configuration from its ConfigMaps at an upgrade or a join, and
// drops any setting that is not in them.

import { join } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { isMapping, type Mapping, parseYamlDocuments, stringAt, valueAt } from "../../../core/base/yaml.ts";
import { editYaml } from "../../../core/base/yaml-edit.ts";
import { type ApiClient, isConflict } from "../../kube/client.ts";
import { CONFIG_MAPS, type ConfigMap, describeObject, type ObjectRef } from "../../kube/resources.ts";
import type { ConfigResult } from "../installer.ts";
import type { Component } from "../static-pod.ts";
import { withServerTlsBootstrap } from "./kubelet.ts";
import { KUBERNETES_DIR } from "./names.ts";

/** By flag name, without the dashes. Undefined or null removes the flag. */
type ArgChanges = Readonly<Record<string, string | null | undefined>>;

interface WriteOptions {
  /** Only find out whether anything would change. */
  readonly dryRun?: boolean | undefined;
}

const REF = { namespace: "kube-system", name: "kubeadm-config" };
const SOURCE = `ClusterConfiguration in ${describeObject(CONFIG_MAPS, REF)}`;
const MAX_ATTEMPTS = 5;

const SECTIONS: Readonly<Record<Component, readonly string[]>> = {
  etcd: ["etcd", "local"],
  "kube-apiserver": ["apiServer"],
  "kube-controller-manager": ["controllerManager"],
  "kube-scheduler": ["scheduler"],
};

/** Sets or removes a component's `extraArgs` in the cluster's kubeadm-config, and changes nothing else in it. */
export function setExtraArgs(
  client: ApiClient,
  component: Component,
  changes: ArgChanges,
  options: WriteOptions = {},
): Promise<ConfigResult> {
  return updateConfiguration(client, (text) => withExtraArgs(text, component, changes), options);
}

/** Applies `edit` to the cluster's ClusterConfiguration. */
export function updateConfiguration(
  client: ApiClient,
  edit: (text: string) => string,
  options: WriteOptions = {},
): Promise<ConfigResult> {
  return updateEntry(client, REF, "ClusterConfiguration", edit, options);
}

/** Turns `serverTLSBootstrap` on or off in the KubeletConfiguration that kubeadm gives to every node. */
export async function setServerTlsBootstrap(
  client: ApiClient,
  isOn: boolean,
  options: WriteOptions = {},
): Promise<ConfigResult> {
  const update = (name: string): Promise<ConfigResult> => {
    const ref = { ...REF, name };
    const edit = (text: string): string => withServerTlsBootstrap(text, describeObject(CONFIG_MAPS, ref), isOn);
    return updateEntry(client, ref, "kubelet", edit, options);
  };
  const result = await update("kubelet-config");
  if (result !== "absent") return result;
  // Before 1.24, the name ends in the cluster's version.
  const cluster = (await client.get<ConfigMap>(CONFIG_MAPS, REF))?.data?.ClusterConfiguration ?? "";
  const version = /^kubernetesVersion: *["']?v?(\d+\.\d+)/m.exec(cluster)?.[1];
  return version ? await update(`kubelet-config-${version}`) : "absent";
}

/** The ClusterConfiguration's `--kubelet-certificate-authority`, or else the CA in its `certificatesDir`. */
export async function kubeletCaFile(client: ApiClient): Promise<string | undefined> {
  const text = (await client.get<ConfigMap>(CONFIG_MAPS, REF))?.data?.ClusterConfiguration;
  return text === undefined ? undefined : kubeletCaFileIn(text);
}

export function kubeletCaFileIn(text: string): string {
  const flag = "kubelet-certificate-authority";
  const documents = parseYamlDocuments(text, SOURCE).map(({ value }) => value);
  const config = documents.find((each) => valueAt(each, "kind") === "ClusterConfiguration");
  const args = valueAt(config, "apiServer", "extraArgs");
  const last = Array.isArray(args) ? args.findLast((arg) => valueAt(arg, "name") === flag) : undefined;
  const folder = stringAt(config, "certificatesDir") ?? join(KUBERNETES_DIR, "pki");
  return stringAt(last, "value") ?? stringAt(args, flag) ?? join(folder, "ca.crt");
}

/** It retries on a conflict, so no concurrent change is lost. */
async function updateEntry(
  client: ApiClient,
  ref: ObjectRef,
  key: string,
  edit: (text: string) => string,
  { dryRun }: WriteOptions,
): Promise<ConfigResult> {
  for (let attempt = 1; ; attempt++) {
    const stored = await client.get<ConfigMap>(CONFIG_MAPS, ref);
    const before = stored?.data?.[key];
    if (!stored || before === undefined) return "absent";
    const after = edit(before);
    if (after === before) return "unchanged";
    if (dryRun) return "changed";
    const { resourceVersion } = stored.metadata;
    const patch = { metadata: { resourceVersion }, data: { [key]: after } };
    try {
      await client.mergePatch(CONFIG_MAPS, ref, patch);
      return "changed";
    } catch (error) {
      if (!isConflict(error) || attempt === MAX_ATTEMPTS) throw error;
    }
  }
}

/** Applies `edit` to the ClusterConfiguration in `text`. Comments and formatting are kept. */
export function editConfiguration(text: string, edit: (config: Mapping) => void): string {
  return editYaml(text, SOURCE, (config) => {
    if (config.kind === "ClusterConfiguration") edit(config);
  });
}

/** A ClusterConfiguration with these changes. Its `extraArgs` are a map up to v1beta3, and a list from v1beta4. */
export function withExtraArgs(text: string, component: Component, changes: ArgChanges): string {
  return editConfiguration(text, (config) => {
    if (component === "etcd" && valueAt(config, "etcd", "external")) return;
    const path = SECTIONS[component];
    const takesMap = /\/v1beta[123]$/.test(stringAt(config, "apiVersion") ?? "");
    const before = valueAt(config, ...path, "extraArgs") ?? (takesMap ? {} : []);
    if (!Array.isArray(before) && !isMapping(before)) {
      throw new InputError(`${SOURCE}: ${path.join(".")}.extraArgs is neither a map nor a list`);
    }
    const after = Array.isArray(before) ? changedList(before, changes) : changedMap(before, changes);
    const [had, has] = [before, after].map((args) => Object.keys(args).length > 0);
    if (!had && !has) return;
    const section = sectionAt(config, path);
    if (has) section.extraArgs = after;
    else delete section.extraArgs;
  });
}

/** The mapping at `path`, which is made if it is not there. */
export function sectionAt(config: Mapping, path: readonly string[]): Mapping {
  return path.reduce((parent: Mapping, key) => {
    const section = isMapping(parent[key]) ? parent[key] : {};
    parent[key] = section;
    return section;
  }, config);
}

function changedMap(args: Mapping, changes: ArgChanges): Mapping {
  const isRemoved = (name: string): boolean => Object.hasOwn(changes, name) && typeof changes[name] !== "string";
  return Object.fromEntries(Object.entries({ ...args, ...changes }).filter(([name]) => !isRemoved(name)));
}

/** A list may repeat a flag. The new value replaces the last occurrence, which is the one that takes effect. */
function changedList(args: readonly unknown[], changes: ArgChanges): unknown[] {
  let list = [...args];
  for (const [name, value] of Object.entries(changes)) {
    const isFlag = (arg: unknown): boolean => valueAt(arg, "name") === name;
    if (!list.some(isFlag)) list.push({ name });
    const last = list.findLastIndex(isFlag);
    list = list.flatMap((arg, index) =>
      !isFlag(arg) ? [arg] : index === last && typeof value === "string" ? [{ name, value }] : [],
    );
  }
  return list;
}
