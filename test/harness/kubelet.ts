// The kubelet's files, and the real kubelet as far as its TLS bootstrap.
import { X509Certificate } from "node:crypto";
import * as fs from "node:fs";
import { createServer } from "node:net";
import { join } from "node:path";
import { parse, stringify } from "yaml";
import { program, scratch } from "./context.ts";
import type { LabNode } from "./node.ts";
import { ok, type Process, run } from "./process.ts";
import { until } from "./until.ts";

const KUBECONFIG = "/etc/kubernetes/kubelet.conf";
const PKI = "/var/lib/kubelet/pki";
const CURRENT = `${PKI}/kubelet-client-current.pem`;

export function writeKubeletConfig(node: LabNode): void {
  const config = {
    apiVersion: "kubelet.config.k8s.io/v1beta1",
    kind: "KubeletConfiguration",
    authentication: {
      anonymous: { enabled: false },
      webhook: { enabled: true },
      x509: { clientCAFile: "/etc/kubernetes/pki/ca.crt" },
    },
    authorization: { mode: "Webhook" },
    rotateCertificates: true,
    staticPodPath: "/etc/kubernetes/manifests",
  };
  node.write("/var/lib/kubelet/config.yaml", stringify(config), 0o644);
}

/** Moves the credential of kubelet.conf into the kubelet's own store, and adds its self-signed serving pair. */
export async function writeKubeletCredentials(node: LabNode): Promise<void> {
  const kubeconfig = parse(node.read(KUBECONFIG));
  const { "client-certificate-data": certificate, "client-key-data": key } = kubeconfig.users[0].user;
  const dated = `${PKI}/kubelet-client-${new Date().toISOString().slice(0, 19).replace(/[T:]/g, "-")}.pem`;
  node.write(dated, atob(certificate) + atob(key));
  fs.symlinkSync(dated, node.path(CURRENT));
  kubeconfig.users[0].user = { "client-certificate": CURRENT, "client-key": CURRENT };
  node.write(KUBECONFIG, stringify(kubeconfig, { indentSeq: false, lineWidth: 0 }));

  // The kubelet signs its serving certificate with a CA whose key it throws away, and stores both certificates.
  const cwd = scratch();
  const stamp = Math.floor(Date.now() / 1000);
  const request = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365";
  const issue = async (name: string, options: string, extensions: string[]) => {
    const args = `${request} -keyout ${name}.key -out ${name}.crt ${options}`.split(" ");
    await ok(run([program("openssl"), ...args, ...extensions.flatMap((text) => ["-addext", text])], { cwd }));
    return fs.readFileSync(join(cwd, `${name}.crt`), "utf8");
  };
  const ca = await issue("ca", `-subj /CN=${node.name}-ca@${stamp}`, [
    "basicConstraints=critical,CA:TRUE",
    "keyUsage=critical,digitalSignature,keyEncipherment,keyCertSign",
  ]);
  const leaf = await issue("leaf", `-subj /CN=${node.name}@${stamp} -CA ca.crt -CAkey ca.key`, [
    "basicConstraints=critical,CA:FALSE",
    "keyUsage=critical,digitalSignature,keyEncipherment",
    "extendedKeyUsage=serverAuth",
    `subjectAltName=DNS:${node.name}`,
  ]);
  node.write(`${PKI}/kubelet.crt`, leaf + ca, 0o644);
  node.write(`${PKI}/kubelet.key`, fs.readFileSync(join(cwd, "leaf.key")));
}

// A kubelet that got further would change cgroups and sysctls. This one has no runtime to reach, sees no cgroup,
// finds /proc/sys and /sys read-only, and has no capability with which to undo that.
const CONFINE = `
  mount -n -t tmpfs -o ro tmpfs /sys
  mount -n --bind -o ro /proc/sys /proc/sys
  exec setpriv --bounding-set=-all --inh-caps=-all --no-new-privs "$@"`;

/** The command line that runs `argv` as confined as the kubelet is. */
export function confined(argv: string[]): string[] {
  return ["unshare", "--mount", "sh", "-ec", CONFINE, "confine", ...argv];
}

function spawnKubelet(node: LabNode, flag: string): Process {
  const flags = [
    flag,
    `--kubeconfig=${KUBECONFIG}`,
    `--cert-dir=${PKI}`,
    `--root-dir=${scratch("kubelet")}`,
    "--container-runtime-endpoint=unix:///run/no-runtime.sock",
    "--v=2",
  ];
  return node.spawn(confined([program("kubelet"), ...flags]), { log: `${node.name}-kubelet` });
}

/** Starts the real kubelet on the node's files, and gives the end of the client certificate that it says it loaded. */
export async function kubeletsView(node: LabNode): Promise<Date> {
  const kubelet = spawnKubelet(node, "--rotate-certificates");
  const said = () =>
    /Certificate (?:expiration is |rotation deadline determined.* expiration=")(\S+) (\S+) \+0000/.exec(kubelet.stderr);
  const [, day, time] = await until(said, "the kubelet to load its certificate").finally(() => kubelet.stop(0));
  return new Date(`${day}T${time}Z`);
}

/** Starts the real kubelet as kubeadm's unit does, on files that it refuses, and gives the errors that it logged. */
export async function kubeletsRefusal(node: LabNode): Promise<string> {
  const { stderr } = await spawnKubelet(node, "--bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf").wait();
  return stderr.replace(/^(?!E\d{4} ).*\n/gm, "");
}

/** Runs the real kubelet until it has replaced its client certificate, which must be due. */
export async function rotateKubelet(node: LabNode): Promise<void> {
  // A runtime that never answers holds the kubelet at the point where it would otherwise end.
  const runtime = createServer((socket) => socket.unref().on("error", () => {})).listen(
    node.path("/run/no-runtime.sock"),
  );
  const old = node.read(CURRENT);
  const kubelet = spawnKubelet(node, "--rotate-certificates");
  try {
    await until(() => node.read(CURRENT) !== old, "the kubelet to rotate its certificate");
  } finally {
    await kubelet.stop(0);
    runtime.close();
  }
}

export interface Bootstrap {
  certificate?: X509Certificate;
  /** The kubelet's own words, when it got no certificate. */
  error?: string;
}

/**
 * Runs the real kubelet on `node` with the bootstrap kubeconfig `text`, until it has a client certificate or has said
 * why not. Its kubelet.conf and current certificate are removed first, and on success are the real kubelet's.
 * Signing takes a filled cluster with a controller-manager.
 */
export async function bootstrapKubelet(node: LabNode, text: string, timeout = 90_000): Promise<Bootstrap> {
  for (const path of [KUBECONFIG, CURRENT]) fs.rmSync(node.path(path), { force: true });
  const bootstrap = "/etc/kubernetes/bootstrap-kubelet.conf";
  node.write(bootstrap, text);
  const kubelet = spawnKubelet(node, `--bootstrap-kubeconfig=${bootstrap}`);
  const complaint = () => /^.*(Failed to connect to apiserver.*(x509|tls):|command failed).*\n/m.exec(kubelet.stderr);
  const joined = () => node.exists(KUBECONFIG) && node.read(KUBECONFIG).includes("client-key");
  try {
    await until(() => joined() || complaint() || !kubelet.running, "the kubelet's TLS bootstrap", timeout);
  } finally {
    await kubelet.stop(0);
    fs.rmSync(node.path(bootstrap));
  }
  if (joined()) return { certificate: new X509Certificate(node.read(CURRENT)) };
  return { error: (complaint()?.[0] ?? kubelet.stderr).trim() };
}
