// The keys of Canonical Kubernetes' bootstrap config, and the type that the snap reads each one as.

export type Field =
  | "text"
  | "boolean"
  | "integer"
  | "list"
  /** A list of SANs, which is merged as a union. */
  | "names"
  /** A map of text. */
  | "map"
  /** A map of text in which null means "remove this flag". */
  | "arguments"
  /** Any value, which is passed on unchanged. */
  | "free"
  | Section;

export interface Section {
  readonly [key: string]: Field;
}

/** The config's certificate and key pairs. Each has the keys `NAME-crt` and `NAME-key`. */
export const PAIRS: readonly string[] = [
  "ca",
  "client-ca",
  "front-proxy-ca",
  "front-proxy-client",
  "etcd-ca",
  "etcd-server",
  "etcd-peer",
  "etcd-apiserver-client",
  "datastore-client",
  "apiserver",
  "apiserver-kubelet-client",
  "admin-client",
  "kube-proxy-client",
  "kube-scheduler-client",
  "kube-controller-manager-client",
  "kubelet",
  "kubelet-client",
];

const SERVICES = [
  "kube-apiserver",
  "kube-controller-manager",
  "kube-scheduler",
  "kube-proxy",
  "kubelet",
  "containerd",
  "etcd",
  "k8s-dqlite",
];

export const CONFIG: Section = {
  "cluster-config": {
    network: { enabled: "boolean", "kube-proxy-enabled": "boolean" },
    dns: { enabled: "boolean", "cluster-domain": "text", "service-ip": "text", "upstream-nameservers": "list" },
    ingress: { enabled: "boolean", "default-tls-secret": "text", "enable-proxy-protocol": "boolean" },
    "load-balancer": {
      enabled: "boolean",
      cidrs: "list",
      "l2-mode": "boolean",
      "l2-interfaces": "list",
      "bgp-mode": "boolean",
      "bgp-local-asn": "integer",
      "bgp-peer-address": "text",
      "bgp-peer-asn": "integer",
      "bgp-peer-port": "integer",
    },
    "local-storage": { enabled: "boolean", "local-path": "text", "reclaim-policy": "text", default: "boolean" },
    gateway: { enabled: "boolean" },
    "metrics-server": { enabled: "boolean" },
    "cloud-provider": "text",
    annotations: "map",
  },
  "control-plane-taints": "list",
  "pod-cidr": "text",
  "service-cidr": "text",
  "disable-rbac": "boolean",
  "disable-system-tuning": "boolean",
  "secure-port": "integer",
  "extra-sans": "names",
  "service-account-key": "text",
  "containerd-base-dir": "text",
  "extra-node-config-files": "map",
  "extra-node-containerd-config": "free",
  "datastore-type": "text",
  "datastore-servers": "list",
  "datastore-ca-crt": "text",
  "etcd-port": "integer",
  "etcd-peer-port": "integer",
  "k8s-dqlite-port": "integer",
  ...Object.fromEntries(PAIRS.flatMap((name) => ["crt", "key"].map((half) => [`${name}-${half}`, "text"]))),
  ...Object.fromEntries(SERVICES.map((name) => [`extra-node-${name}-args`, "arguments"])),
};

/** The field at `path`, or undefined for a key that is not known and for all below it. */
export function fieldAt(path: readonly string[]): Field | undefined {
  return path.reduce<Field | undefined>((parent, key) => {
    if (typeof parent === "object") return Object.hasOwn(parent, key) ? parent[key] : undefined;
    return parent === "map" || parent === "arguments" ? "text" : parent === "free" ? "free" : undefined;
  }, CONFIG);
}

/** The dotted paths at which `key` is known. They suggest where a wrongly indented key belongs. */
export function placesOf(key: string, section: Section = CONFIG): string[] {
  return Object.entries(section).flatMap(([name, field]) => [
    ...(name === key ? [name] : []),
    ...(typeof field === "object" ? placesOf(key, field).map((path) => `${name}.${path}`) : []),
  ]);
}
