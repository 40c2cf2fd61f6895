import { basename, join, resolve } from "node:path";
import { InputError } from "../../core/base/errors.ts";
import type { YamlOptions } from "../../core/base/yaml.ts";
import { isMapping, listAt, type Mapping, parseYamlDocuments, stringAt, valueAt } from "../../core/base/yaml.ts";
import { editYaml } from "../../core/base/yaml-edit.ts";

/** The static pods, in the order in which they are restarted. */
export const COMPONENTS = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"] as const;

export type Component = (typeof COMPONENTS)[number];

export type Flags = ReadonlyMap<string, readonly string[]>;

export type Version = readonly [major: number, minor: number, patch?: number];

export function versionOf(major: string, minor: string, patch: string | undefined): Version {
  return patch === undefined ? [Number(major), Number(minor)] : [Number(major), Number(minor), Number(patch)];
}

export interface StaticPod {
  readonly component: Component;
  /** The manifest's node path. */
  readonly path: string;
  /** The version in the image's tag, or undefined if the tag has none. */
  readonly version: Version | undefined;
  readonly flags: Flags;
  /** Pairs of container path and node path, the longest container path first. */
  readonly mounts: readonly (readonly [string, string])[];
}

/** `--name=value` and `--name value`, by name without the dashes. */
export function parseFlags(words: readonly string[]): Flags {
  const flags = new Map<string, string[]>();
  for (const [index, word] of words.entries()) {
    const [, name, value] = /^--?([\w-]+)(?:=(.*))?$/s.exec(word) ?? [];
    const next = words[index + 1];
    if (name)
      flags.set(name, [
        ...(flags.get(name) ?? []),
        value ?? (next === undefined || next.startsWith("-") ? "true" : next),
      ]);
  }
  return flags;
}

/** The last value of a flag, which is the one that takes effect. */
export function flagOf(process: { readonly flags: Flags } | undefined, name: string): string | undefined {
  return process?.flags.get(name)?.at(-1) || undefined;
}

/** The flag that names the key of a certificate's flag, such as `cluster-signing-key-file`. */
export function keyFlagOf(certificateFlag: string): string {
  return certificateFlag.replace("cert-file", "key-file");
}

/** The node path of a path in the pod's container. */
export function pathOnNode(pod: StaticPod, containerPath: string): string {
  const path = resolve("/", containerPath);
  const [inside, outside] = pod.mounts.find(([mount]) => `${path}/`.startsWith(`${mount}/`)) ?? ["", ""];
  return join(outside, path.slice(inside.length));
}

function componentOf(container: unknown): Component | undefined {
  const names = [stringAt(container, "name"), basename(stringAt(container, "command", 0) ?? "")];
  return COMPONENTS.find((component) => names.includes(component));
}

function mainContainer(pod: unknown): Mapping | undefined {
  return listAt(pod, "spec", "containers").filter(isMapping).find(componentOf);
}

/** A pair of container path and node path for each of a container's hostPath volumes. */
export function mountsOf(pod: unknown, container: unknown): [string, string][] {
  return listAt(container, "volumeMounts").flatMap((mount): [string, string][] => {
    const volume = listAt(pod, "spec", "volumes").find((each) => valueAt(each, "name") === valueAt(mount, "name"));
    const [inside, outside] = [stringAt(mount, "mountPath"), stringAt(volume, "hostPath", "path")];
    return inside && outside ? [[resolve("/", inside), resolve("/", outside, stringAt(mount, "subPath") ?? "")]] : [];
  });
}

const MANIFEST: YamlOptions = { maxBytes: 2 ** 20, repeatedKeys: true };

/** The pod of a manifest. Like the kubelet, it reads only the first document. */
export function parseManifest(text: string, path: string): unknown {
  const first = parseYamlDocuments(text, path, MANIFEST).find(({ value }) => value !== null);
  if (!first) throw new InputError(`${path} is empty`);
  return first.value;
}

/** Changes the pod that `parseManifest` reads, and nothing else. */
function editPod(text: string, path: string, change: (pod: Mapping) => void): string {
  let isFirst = true;
  const changeFirst = (pod: Mapping): void => {
    if (isFirst) change(pod);
    isFirst = false;
  };
  return editYaml(text, path, changeFirst, MANIFEST);
}

/** Returns undefined for a pod that is not part of the control plane. */
export function parseStaticPod(text: string, path: string): StaticPod | undefined {
  return staticPodOf(parseManifest(text, path), path);
}

export function staticPodOf(pod: unknown, path: string): StaticPod | undefined {
  const container = mainContainer(pod);
  const component = componentOf(container);
  if (!component) return undefined;
  const image = stringAt(container, "image") ?? "";
  const [, major, minor, patch] = /:v?(\d+)\.(\d+)(?:\.(\d+))?[^/:]*(?:@.*)?$/.exec(image) ?? [];
  return {
    component,
    path,
    version: major && minor ? versionOf(major, minor, patch) : undefined,
    flags: parseFlags(
      [...listAt(container, "command"), ...listAt(container, "args")].filter((word) => typeof word === "string"),
    ),
    mounts: mountsOf(pod, container).sort(([a], [b]) => b.length - a.length),
  };
}

export const RESTART_ANNOTATION = "kubetrust.dev/restarted-at";

/** The manifest with one annotation changed, which makes the kubelet recreate the pod. */
export function withRestartAnnotation(text: string, path: string, now: Date): string {
  return editPod(text, path, (pod) => {
    if (!isMapping(pod.metadata)) throw new InputError(`${path} has no metadata`);
    const { annotations } = pod.metadata;
    pod.metadata.annotations = { ...(isMapping(annotations) && annotations), [RESTART_ANNOTATION]: now.toISOString() };
  });
}

/** The time that `withRestartAnnotation` last wrote to the manifest. */
export function lastRestartOf(text: string, path: string): string | undefined {
  return stringAt(parseManifest(text, path), "metadata", "annotations", RESTART_ANNOTATION);
}

/** The manifest with these flags set, or removed where the value is undefined or null. */
export function withFlags(
  text: string,
  path: string,
  changes: Readonly<Record<string, string | null | undefined>>,
): string {
  return editPod(text, path, (pod) => {
    const container = mainContainer(pod);
    const lists = [listAt(container, "command"), listAt(container, "args")].filter((words) => words.length > 0);
    const last = lists.at(-1);
    if (!last) throw new InputError(`${path} has no command line`);
    for (const [name, value] of Object.entries(changes)) {
      let replacement = typeof value === "string" ? [`--${name}=${value}`] : [];
      for (const words of lists) {
        for (let index = words.length - 1; index >= 0; index--) {
          const word = String(words[index]);
          if (word !== `--${name}` && !word.startsWith(`--${name}=`)) continue;
          const hasOwnWord = !word.includes("=") && !String(words[index + 1] ?? "-").startsWith("-");
          words.splice(index, hasOwnWord ? 2 : 1, ...replacement);
          replacement = [];
        }
      }
      last.push(...replacement);
    }
  });
}

/** A flag's comma-separated https URLs. */
export function httpsUrls(value: string | undefined): URL[] {
  return (value ?? "")
    .split(",")
    .flatMap((url) => URL.parse(url.trim()) ?? [])
    .filter((url) => url.protocol === "https:");
}
