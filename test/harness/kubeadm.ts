// Trees written by the real kubeadm, and the phases that fill a running cluster.
import { randomBytes } from "node:crypto";
import * as fs from "node:fs";
import { parse, stringify } from "yaml";
import { writeKubeletConfig, writeKubeletCredentials } from "./kubelet.ts";
import { DEFAULT_VERSION, LabNode, type MachineOptions } from "./node.ts";
import { ok } from "./process.ts";

export interface NodeOptions extends MachineOptions {
  /** 1.15.4 has no kubeadm to be had, so its tree is 1.25.3's with that version's images and flags. */
  version?: "1.34.3" | "1.29.4" | "1.25.3" | "1.15.4";
  /** Fields of kubeadm's ClusterConfiguration. `extraArgs` may be a plain map in every version. */
  config?: Record<string, unknown>;
  /** Give the kubelet the files that it has once it has run: a rotating client certificate and a self-signed server. */
  kubelet?: boolean;
  /** Join that node's cluster: take its CAs and service-account key. */
  sharesCAsWith?: LabNode;
}

/** The bootstrap token that `fillCluster` creates. */
export const bootstrapToken = `${randomBytes(3).toString("hex")}.${randomBytes(8).toString("hex")}`;

const SHARED = ["ca", "front-proxy-ca", "etcd/ca"]
  .flatMap((ca) => [`${ca}.crt`, `${ca}.key`])
  .concat("sa.key", "sa.pub");

function extraArgsAsList(key: string, value: unknown): unknown {
  if (key !== "extraArgs" || Array.isArray(value)) return value;
  return Object.entries(value as object).map(([name, value]) => ({ name, value }));
}

function configuration(node: LabNode, config: NodeOptions["config"]): string {
  const current = node.version === DEFAULT_VERSION;
  const apiVersion = `kubeadm.k8s.io/${current ? "v1beta4" : "v1beta3"}`;
  const init = {
    apiVersion,
    kind: "InitConfiguration",
    bootstrapTokens: [{ token: bootstrapToken }],
    localAPIEndpoint: { advertiseAddress: node.address },
    nodeRegistration: { name: node.name, criSocket: "unix:///run/no-runtime.sock" },
  };
  const cluster = {
    apiVersion,
    kind: "ClusterConfiguration",
    kubernetesVersion: `v${node.version}`,
    ...(current && { encryptionAlgorithm: "ECDSA-P256" }),
    ...config,
  };
  return `${stringify(init)}---\n${stringify(cluster, current ? extraArgsAsList : null, { version: "1.1" })}`;
}

function phase(node: LabNode, name: string): Promise<string> {
  return ok(node.kubeadm(["init", "phase", ...name.split(" "), "--config", node.kubeadmConfig]));
}

function reshapeTo115(node: LabNode): void {
  for (const component of ["kube-apiserver", "kube-controller-manager", "kube-scheduler"]) {
    const path = `/etc/kubernetes/manifests/${component}.yaml`;
    const manifest = node.read(path).replace(":v1.25.3", ":v1.15.4");
    node.write(path, manifest.replace(/path: \/(livez|readyz)/g, "path: /healthz"));
  }
  node.setFlags("kube-apiserver", {
    "insecure-port": "0",
    "service-account-issuer": undefined,
    "service-account-signing-key-file": undefined,
  });
}

/** A control-plane node as `kubeadm init` leaves it, with no process running. Keys are ECDSA on 1.34.3 unless configured. */
export async function createNode(options: NodeOptions = {}): Promise<LabNode> {
  const node = new LabNode({ ...options, version: options.version === "1.15.4" ? "1.25.3" : options.version });
  fs.writeFileSync(node.kubeadmConfig, configuration(node, options.config));
  const first = options.sharesCAsWith;
  for (const path of SHARED.map((name) => `/etc/kubernetes/pki/${name}`)) {
    if (first?.exists(path)) node.write(path, first.read(path), fs.statSync(first.path(path)).mode);
  }
  for (const name of ["certs all", "kubeconfig all", "etcd local", "control-plane all"]) await phase(node, name);
  if (first) fs.rmSync(node.path("/etc/kubernetes/super-admin.conf"), { force: true });
  if (options.version === "1.15.4") reshapeTo115(node);
  writeKubeletConfig(node);
  if (options.kubelet) await writeKubeletCredentials(node);
  return node;
}

/** A worker as `kubeadm join` and its kubelet leave it: the CA's certificate, the kubelet's files, and no CA key. */
export async function createWorker(controlPlane: LabNode, options: MachineOptions = {}): Promise<LabNode> {
  const address = options.ownNetwork ? "198.51.100.20" : "192.0.2.20";
  const node = new LabNode({ name: "worker1", address, ...options });
  const identity = ["--client-name", `system:node:${node.name}`, "--org", "system:nodes"];
  const kubeconfig = controlPlane.kubeadm(["kubeconfig", "user", ...identity, "--config", controlPlane.kubeadmConfig]);
  node.write(
    "/etc/kubernetes/kubelet.conf",
    stringify(parse(await ok(kubeconfig)), { indentSeq: false, lineWidth: 0 }),
  );
  node.write("/etc/kubernetes/pki/ca.crt", controlPlane.read("/etc/kubernetes/pki/ca.crt"), 0o644);
  fs.mkdirSync(node.path("/etc/kubernetes/manifests"));
  writeKubeletConfig(node);
  await writeKubeletCredentials(node);
  return node;
}

/** Creates the Node object that the kubelet of `node` would, through `controlPlane`. */
export async function registerNode(controlPlane: LabNode, node: LabNode): Promise<void> {
  const isControlPlane = node.exists("/etc/kubernetes/manifests/kube-apiserver.yaml");
  const labels = {
    "kubernetes.io/hostname": node.name,
    ...(isControlPlane && { "node-role.kubernetes.io/control-plane": "" }),
  };
  const status = { addresses: [{ type: "InternalIP", address: node.address }] };
  const stdin = JSON.stringify({ apiVersion: "v1", kind: "Node", metadata: { name: node.name, labels }, status });
  await ok(controlPlane.kubectl(["create", "--raw", "/api/v1/nodes", "-f", "-"], { stdin }));
}

/**
 * Runs kubeadm's phases that need the API server: admin.conf's role binding, kubeadm-config, `bootstrapToken`,
 * cluster-info and the approval of kubelets' CSRs. Then registers the node.
 */
export async function fillCluster(node: LabNode): Promise<void> {
  if (!fs.existsSync(node.kubeadmConfig)) fs.writeFileSync(node.kubeadmConfig, configuration(node, {}));
  await phase(node, "upload-config kubeadm");
  await phase(node, "bootstrap-token");
  await registerNode(node, node);
}
