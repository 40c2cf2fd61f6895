import { InputError } from "../../core/base/errors.ts";
import type { TrustGraph } from "../../core/trust/model.ts";
import type { NodeFiles } from "../host/files.ts";
import {
  type Client,
  readAdminCopies,
  readBootstrapClient,
  readControlPlaneClients,
  readKubelet,
} from "./kubeadm/clients.ts";
import {
  type ApiServer,
  readAuthorities,
  readControlPlane,
  readSigningFlags,
  type SigningFlag,
} from "./kubeadm/control-plane.ts";
import type { KubeletSettings } from "./kubeadm/kubelet.ts";
import { COMPONENTS, type Component, KUBERNETES_DIR } from "./kubeadm/names.ts";
import { Site } from "./kubeadm/site.ts";
import { type OtherPod, readOtherPods } from "./other-pods.ts";
import { GraphReader } from "./reader.ts";
import type { StaticPod } from "./static-pod.ts";

export interface DiscoveryOptions {
  readonly certDir?: string | undefined;
  /** The certificate folder is about to be filled. */
  readonly mayBeEmpty?: boolean | undefined;
  /** Users' kubeconfigs that follow `admin.conf`. */
  readonly alsoUpdate?: readonly string[] | undefined;
}

/** One machine's trust graph, with where it came from. */
export interface NodeGraph extends TrustGraph {
  readonly files: NodeFiles;
  /** What each file held when it was read, by node path. Undefined is a file that was looked for and missing. */
  readonly contents: ReadonlyMap<string, Buffer | undefined>;
  readonly options: DiscoveryOptions;
  readonly certDir: string;
  /** `certDir` is a folder beside the node's own, so none of the node's kubeconfigs or processes are in the graph. */
  readonly isDetached: boolean;
  readonly pods: ReadonlyMap<Component, StaticPod>;
  /** The static pods of other programs that mount a material, by their names as consumers. */
  readonly otherPods: ReadonlyMap<string, OtherPod>;
  readonly kubelet: KubeletSettings;
  /** Undefined on a worker. */
  readonly apiServer: ApiServer | undefined;
  readonly clients: readonly Client[];
  readonly signingFlags: readonly SigningFlag[];
}

/** Reads a node from its files alone. The graph is empty if there is no node. */
export function readNode(files: NodeFiles, options: DiscoveryOptions = {}): NodeGraph {
  const contents = new Map<string, Buffer | undefined>();
  const reader = new GraphReader(files.noting(contents));
  const site = new Site(reader, options.certDir, options.mayBeEmpty ?? false);
  readAuthorities(site);
  const apiServer = readControlPlane(site);
  const clients = site.isDetached
    ? []
    : [readControlPlaneClients, readKubelet, readBootstrapClient].flatMap((read) => read(site, apiServer));
  for (const path of options.alsoUpdate ?? []) clients.push(...readAdminCopies(site, apiServer, path));
  const { certDir, isDetached, pods, kubelet } = site;
  const signingFlags = apiServer && !site.isDetached ? readSigningFlags(site) : [];
  const own = [...COMPONENTS, "kubelet"];
  const otherPods = readOtherPods(reader, site.otherPods, certDir, own);
  return {
    ...reader.graph([...own, ...otherPods.keys()]),
    files,
    contents,
    options,
    certDir,
    isDetached,
    pods,
    otherPods,
    kubelet,
    apiServer,
    clients,
    signingFlags,
  };
}

/** Like `readNode`, but a place without a node is an error: it is most likely a mistyped folder. */
export function discoverNode(files: NodeFiles, options: DiscoveryOptions = {}): NodeGraph {
  const node = readNode(files, options);
  if (node.materials.size > 0 || node.damage.length > 0) return node;
  const where = files.root === "/" ? "" : ` under ${files.root}`;
  throw new InputError(
    `no Kubernetes certificates in ${node.certDir} and no kubeconfigs in ${KUBERNETES_DIR}${where}`,
    {
      fix: "run this on a Kubernetes node, or check --root and --cert-dir",
    },
  );
}

/** The same node, as it is now. */
export function rediscover(node: NodeGraph): NodeGraph {
  return readNode(node.files, node.options);
}
