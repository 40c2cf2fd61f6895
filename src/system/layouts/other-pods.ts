// The static pods of other programs, such as kube-vip. It is unknown whether they reload the files that they mount.
import { dirname, join, relative } from "node:path";
import { KubetrustError } from "../../core/base/errors.ts";
import { listAt, stringAt } from "../../core/base/yaml.ts";
import { locationsOf } from "../../core/trust/model.ts";
import type { NodeFiles } from "../host/files.ts";
import type { GraphReader } from "./reader.ts";
import { mountsOf } from "./static-pod.ts";

export interface OtherPod {
  readonly name: string;
  readonly namespace: string;
  /** The manifest's node path. */
  readonly path: string;
  /** Pairs of container path and node path, for all its containers. */
  readonly mounts: readonly (readonly [string, string])[];
  /** Its containers' command lines and environment values. */
  readonly words: readonly string[];
}

const DNS_NAME = /^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$/;

/** Returns undefined for a manifest that the kubelet would not run. */
export function otherPodOf(manifest: unknown, path: string): OtherPod | undefined {
  const name = stringAt(manifest, "metadata", "name") ?? "";
  const namespace = stringAt(manifest, "metadata", "namespace") || "default";
  if (stringAt(manifest, "kind") !== "Pod" || !DNS_NAME.test(name) || !DNS_NAME.test(namespace)) return undefined;
  const containers = ["initContainers", "containers"].flatMap((field) => listAt(manifest, "spec", field));
  const words = containers.flatMap((container) => [
    ...listAt(container, "command"),
    ...listAt(container, "args"),
    ...listAt(container, "env").map((variable) => stringAt(variable, "value")),
  ]);
  return {
    name,
    namespace,
    path,
    mounts: containers.flatMap((container) => mountsOf(manifest, container)),
    words: words.filter((word) => typeof word === "string"),
  };
}

function isIn(path: string, folder: string): boolean {
  return folder === "/" || `${path}/`.startsWith(`${folder}/`);
}

/**
 * Whether a pod uses a file. A broad mount such as `/` or `/etc` counts only if the pod refers to the file.
 */
function usesFile(files: NodeFiles, { mounts, words }: OtherPod, path: string, folders: readonly string[]): boolean {
  const real = files.realPath(path);
  const ownFolders = folders.map((folder) => files.realPath(folder));
  return mounts.some(([inside, outside]) => {
    const source = sourceOf(files, outside);
    if (source === undefined || !isIn(real, source)) return false;
    if (source === real || ownFolders.some((folder) => isIn(source, folder))) return true;
    const isNamed = words.some((word) => word.includes(join(inside, relative(source, real))));
    return isNamed || (source === dirname(real) && dirname(source) !== "/");
  });
}

/** A mount of another program's pod that can't be resolved is ignored. */
function sourceOf(files: NodeFiles, path: string): string | undefined {
  try {
    return files.realPath(path);
  } catch (error) {
    if (error instanceof KubetrustError) return undefined;
    throw error;
  }
}

/**
 * Records each pod as a consumer of the materials that it mounts, and returns those that have any, by consumer name.
 * A mount of one of the layout's own `folders` counts for every file below it.
 */
export function readOtherPods(
  reader: GraphReader,
  pods: readonly OtherPod[],
  folders: readonly string[],
  taken: readonly string[],
): Map<string, OtherPod> {
  const consumers = new Map<string, OtherPod>();
  for (const pod of pods) {
    const isTaken = taken.includes(pod.name) || consumers.has(pod.name);
    // If two manifests define one pod, the kubelet may run either, so both become consumers.
    const consumer = isTaken ? pod.path : pod.name;
    for (const material of reader.materials.values()) {
      if (!locationsOf(material).some(({ path }) => usesFile(reader.files, pod, path, folders))) continue;
      reader.reads(consumer, material.name, "restart");
      consumers.set(consumer, pod);
    }
  }
  return consumers;
}
