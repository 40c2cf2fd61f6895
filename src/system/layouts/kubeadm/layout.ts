// The layout of kubeadm: static pods and kubeconfigs in /etc/kubernetes, and a kubelet under systemd.

import { join } from "node:path";
import type { NodeFiles } from "../../host/files.ts";
import { readAdminCopies } from "../clients.ts";
import { namesIn } from "../common/arguments.ts";
import type { Layout } from "../layout.ts";
import type { DiscoveryOptions, Machine, Service } from "../machine.ts";
import { readOtherPods } from "../other-pods.ts";
import type { GraphReader } from "../reader.ts";
import { COMPONENTS } from "../static-pod.ts";
import { readCaFiles, readControlPlane, readSigningFlags } from "./control-plane.ts";
import { readBootstrapClient, readControlPlaneClients, readKubelet } from "./kubeconfigs.ts";
import { servingSwitch } from "./kubelet.ts";
import type { AuthorityName } from "./names.ts";
import { AUTHORITY_FILES, expectedAuthority, KUBECONFIGS, KUBERNETES_DIR, LEAVES, ROLES } from "./names.ts";
import { Site } from "./site.ts";
import { usualSubject } from "./subjects.ts";
import { trustFlags } from "./trust-flags.ts";
import { upgradeEvidence } from "./upgrade.ts";
import { requireJoinableTokenKey } from "./versions.ts";

export const kubeadm: Layout = {
  name: "kubeadm",
  configDir: KUBERNETES_DIR,
  names: {
    authorities: Object.keys(AUTHORITY_FILES),
    certificates: Object.keys(LEAVES),
    kubeconfigs: Object.keys(KUBECONFIGS),
    kubelet: [ROLES.kubeletKubeconfig, ROLES.kubeletClient, ROLES.kubeletServing],
  },
  detect: (files) => files.exists(KUBERNETES_DIR),
  read,
  expectedAuthority,
  usualAuthorityFiles: (certDir, name) => {
    const stem = `${certDir}/${AUTHORITY_FILES[name as AuthorityName]}`;
    return { certificate: `${stem}.crt`, key: `${stem}.key` };
  },
  trustFlags,
  usualSubject,
  upgradeEvidence,
  requireUsableTokenKey: requireJoinableTokenKey,
  servingSwitch,
  planInit: async (node, request) => (await import("./init.ts")).planInit(node, request),
  storedConfigName: "kubeadm-config",
  loadStoredConfig: async () => (await import("./stored-config.ts")).kubeadmConfig,
};

/** Whether the machine has files that kubeadm's reset would have removed. Canonical's have a `proxy.conf` too. */
export function isKubeadmInUse(files: NodeFiles): boolean {
  const has = (folder: string, name: string): boolean => namesIn(files, folder).includes(name);
  return (
    (has(`${KUBERNETES_DIR}/manifests`, "kube-apiserver.yaml") && has(KUBERNETES_DIR, "controller-manager.conf")) ||
    (has(KUBERNETES_DIR, "kubelet.conf") && !has(KUBERNETES_DIR, "proxy.conf"))
  );
}

function read(reader: GraphReader, options: DiscoveryOptions): Machine {
  const site = new Site(reader, options.certDir, options.mayBeEmpty ?? false);
  const { certDir, isDetached, pods, kubelet } = site;
  readCaFiles(site);
  const apiServer = readControlPlane(site);
  const etcdRoles = site.etcd?.read(certDir, pods.get("kube-apiserver"));
  const clients = isDetached
    ? []
    : [readControlPlaneClients, readKubelet, readBootstrapClient].flatMap((readSome) => readSome(site, apiServer));
  for (const path of options.alsoUpdate ?? []) clients.push(...readAdminCopies(site, apiServer, path));
  const signingFlags = apiServer && !isDetached ? readSigningFlags(site) : [];
  const own = [...COMPONENTS, "kubelet"];
  const otherPods = readOtherPods(reader, site.otherPods, [KUBERNETES_DIR, certDir], own);
  const services = new Map<string, Service>([["kubelet", { kind: "systemd", unit: "kubelet" }]]);
  for (const [name, service] of site.etcd?.services ?? []) services.set(name, service);
  for (const [name, { path }] of [...pods, ...otherPods]) services.set(name, { kind: "static-pod", manifest: path });
  const graph = reader.graph([...own, ...otherPods.keys()], { ...ROLES, ...etcdRoles });
  const unreadManifests = new Map(
    COMPONENTS.filter((component) => !pods.has(component) && !isDetached).flatMap((component) =>
      graph.damage
        .filter(({ name }) => name === join(kubelet.manifestsDir, `${component}.yaml`))
        .map((damage) => [component, damage] as const),
    ),
  );
  return {
    ...graph,
    ...site.etcd?.process,
    foreignEtcd: site.foreignEtcd,
    unreadManifests,
    certDir,
    isDetached,
    services,
    pods,
    otherPods,
    kubelet,
    apiServer,
    clients,
    signingFlags,
  };
}
