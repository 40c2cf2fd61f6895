// Finds the layout of a machine, and reads the machine with it.

import { InputError } from "../../core/base/errors.ts";
import { suggestion } from "../../core/base/suggest.ts";
import type { NodeFiles } from "../host/files.ts";
import { noteNode } from "../host/run-record.ts";
import { canonical } from "./canonical/layout.ts";
import { etcd } from "./etcd/layout.ts";
import { k0s } from "./k0s/layout.ts";
import { k3s, rke2 } from "./k3s/layout.ts";
import { isKubeadmInUse, kubeadm } from "./kubeadm/layout.ts";
import { kubeletCredential, nodeNameOf } from "./kubelet-identity.ts";
import type { Layout, NodeGraph } from "./layout.ts";
import type { DiscoveryOptions } from "./machine.ts";
import { microk8s } from "./microk8s/layout.ts";
import { GraphReader } from "./reader.ts";
import { unrecognised } from "./unrecognised/layout.ts";

/** Every layout. The first that recognises a machine reads it. */
export const LAYOUTS: readonly Layout[] = [canonical, k3s, rke2, microk8s, k0s, unrecognised, etcd, kubeadm];

/**
 * A machine that no layout detects is read as kubeadm's, since `--cert-dir` may name any folder, and `init` may start
 * from an empty one. So is a folder that is not a distribution's own, and a node of kubeadm's with another's leftovers.
 */
export function layoutOf(files: NodeFiles, options?: DiscoveryOptions): Layout {
  const certDir = options?.certDir;
  const owner =
    certDir === undefined ? undefined : LAYOUTS.find((each) => each.keepsFolder?.(files, files.nodePath(certDir)));
  const isKubeadms = certDir !== undefined || isKubeadmInUse(files);
  return (
    owner ?? LAYOUTS.find((layout) => !(isKubeadms && layout.keepsFolder) && layout.detect(files, options)) ?? kubeadm
  );
}

/** Reads a node from its files alone. The graph is empty if there is no node. */
export function readNode(
  files: NodeFiles,
  options: DiscoveryOptions = {},
  layout: Layout = layoutOf(files, options),
): NodeGraph {
  const contents = new Map<string, Buffer | undefined>();
  const machine = layout.read(
    new GraphReader(files.recordingReads(contents), options.previews, options.caKeys),
    options,
  );
  const names = layout.names.authorities;
  const unknown = Object.keys(options.caKeys ?? {}).find(
    (name) => !names.includes(name) && !machine.materials.has(name),
  );
  if (unknown !== undefined) {
    throw new InputError(`a key is given for "${unknown}", and a ${layout.name} machine has no CA of that name`, {
      fix: suggestion(unknown, names),
    });
  }
  if (kubeletCredential(machine)) noteNode(() => nodeNameOf(machine));
  return { ...machine, layout, files, contents, options };
}

/** Like `readNode`, but it throws if it finds no node, since the most likely cause is a mistyped folder. */
export function discoverNode(files: NodeFiles, options: DiscoveryOptions = {}): NodeGraph {
  const node = readNode(files, options);
  if (node.materials.size > 0 || node.damage.length > 0) return node;
  const where = files.root === "/" ? "" : ` under ${files.root}`;
  throw new InputError(
    `no Kubernetes certificates in ${node.certDir} and no kubeconfigs in ${node.layout.configDir}${where}`,
    {
      fix: "run this on a Kubernetes node or a host whose unit gives etcd its certificates, or check --root and --cert-dir; to read any other files: kubetrust status FOLDER",
      failure: "no-node",
    },
  );
}

/** Reads the same node again. */
export function rediscover(node: NodeGraph): NodeGraph {
  return readNode(node.files, node.options, node.layout);
}
