// A kubeadm cluster of machines, as its administrator sees it from outside.
import { copyFileSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { stringify } from "yaml";
import { program, scratch } from "../context.ts";
import { ok, type Result, type RunOptions, run } from "../process.ts";
import { progress } from "../progress.ts";
import { readClient, request } from "../request.ts";
import { until } from "../until.ts";
import { blankDisk, machineFrom, programsOf, snapshot, VERSION } from "./disks.ts";
import { ETCD_TAG, kubernetesImages, REGISTRY, writeArchive } from "./images.ts";
import { ADDRESSES, type Machine, type MachineName, PATIENCE } from "./machine.ts";

const ENDPOINT = `${ADDRESSES.cp1}:6443`;
export const ADMIN_CONF = "/etc/kubernetes/admin.conf";

const KUBEADM = "kubeadm.k8s.io/v1beta4";

/** The kernel has no cpuset and one processor. Pods may run on a control-plane node. */
const REGISTRATION = { taints: [], ignorePreflightErrors: ["SystemVerification", "NumCPU"] };

const isTrue = (object, type: string): boolean =>
  object.status?.conditions?.some((each) => each.type === type && each.status === "True") ?? false;

export class MachineCluster {
  /** The first is the control-plane node that made the cluster. */
  readonly machines: Machine[];
  /** The administrator's own copy of `admin.conf`, which `fetchKubeconfig` replaces. */
  readonly adminKubeconfig = join(scratch("admin"), "kubeconfig");

  /** Whether `get` verifies the API server, which it can't once the machines' clocks are far from the host's. */
  verifiesServer = true;

  constructor(machines: Machine[]) {
    this.machines = machines;
  }

  get first(): Machine {
    return this.machines[0]!;
  }

  read(path: string): string {
    return readFileSync(path, "utf8");
  }

  async fetchKubeconfig(): Promise<void> {
    writeFileSync(`${this.adminKubeconfig}.new`, await this.first.read(ADMIN_CONF), { mode: 0o600 });
    renameSync(`${this.adminKubeconfig}.new`, this.adminKubeconfig);
  }

  /** From now on, fetches `admin.conf` every ten seconds while the first machine answers. */
  followKubeconfig(): void {
    void sleep(10_000, undefined, { ref: false })
      .then(() => this.fetchKubeconfig())
      .catch(() => {})
      .then(() => this.followKubeconfig());
  }

  /** A program outside the cluster, with the administrator's kubeconfig. */
  run(argv: string[], options: RunOptions = {}): Promise<Result> {
    const env = { KUBECONFIG: this.adminKubeconfig, HOME: join(this.adminKubeconfig, ".."), ...options.env };
    return run(argv, { timeout: PATIENCE, ...options, env });
  }

  kubectl(args: string[], options?: RunOptions): Promise<Result> {
    return this.run([program("kubectl"), ...args], options);
  }

  async apply(...items: object[]): Promise<void> {
    const stdin = JSON.stringify({ apiVersion: "v1", kind: "List", items });
    await ok(this.kubectl(["apply", "--server-side", "--force-conflicts", "--validate=false", "-f", "-"], { stdin }));
  }

  /** The object or list at an API path. It is cheaper than kubectl, for what is polled. */
  async get(path: string) {
    const { server, options } = readClient(this);
    const { status, body } = await request(server + path, {
      ...options,
      rejectUnauthorized: this.verifiesServer,
      timeout: 30_000,
    });
    if (status !== 200) throw new Error(`GET ${path}: ${status} ${body.slice(0, 300)}`);
    return JSON.parse(body);
  }

  /** Like `until`, but with a second between tries, since each takes the machine's only processor. */
  until<T>(condition: () => T | Promise<T>, what: string, timeout = PATIENCE) {
    return until(() => sleep(1000).then(condition), what, timeout);
  }

  /** Waits until every machine's kubelet is heard from, and every pod is Ready with containers of this boot. */
  async ready(): Promise<void> {
    const boots = await Promise.all(this.machines.map((machine) => machine.read("/proc/sys/kernel/random/boot_id")));
    await this.until(async () => {
      for (const [index, { name }] of this.machines.entries()) {
        const node = await this.get(`/api/v1/nodes/${name}`);
        if (!isTrue(node, "Ready") || node.status.nodeInfo.bootID !== boots[index]!.trim()) {
          throw new Error(`the node ${name} is not Ready`);
        }
      }
      const { items } = await this.get("/api/v1/pods");
      for (const machine of this.machines) {
        const own = items.filter(({ spec }) => (spec.nodeName ?? machine.name) === machine.name);
        const pods = own.filter(({ status }) => status.phase !== "Succeeded");
        const late = pods.filter(
          (pod) =>
            !isTrue(pod, "Ready") ||
            pod.status.containerStatuses.some(
              ({ state }) => !(Date.parse(state.running?.startedAt) > machine.bootedAt),
            ),
        );
        progress(`${pods.length - late.length} pods of ${machine.name} ready since ${machine.bootedAt}`);
        if (late.length > 0) throw new Error(`not Ready: ${late.map(({ metadata }) => metadata.name)}`);
        if (!pods.some(({ metadata }) => metadata.name.startsWith("kube-proxy"))) throw new Error("no kube-proxy");
      }
      return true;
    }, "every node and pod to be Ready");
  }

  /** Boots a machine that belongs to no cluster. */
  async bootBlank(name: MachineName): Promise<Machine> {
    return machineFrom(name, await blankDisk()).boot();
  }

  /**
   * Runs `kubeadm join` on a blank machine. `hash` pins the CA, and is what kubeadm prints unless it is given. With
   * `certificateKey` the machine joins the control plane.
   */
  async join(machine: Machine, { hash, certificateKey }: { hash?: string; certificateKey?: string } = {}) {
    const printed = await this.first.sh("kubeadm token create --print-join-command");
    const config = {
      apiVersion: KUBEADM,
      kind: "JoinConfiguration",
      nodeRegistration: REGISTRATION,
      discovery: {
        bootstrapToken: {
          apiServerEndpoint: ENDPOINT,
          token: /--token (\S+)/.exec(printed)![1],
          caCertHashes: hash ? [hash] : printed.match(/sha256:\w+/g),
        },
      },
      ...(certificateKey && { controlPlane: { certificateKey } }),
      timeouts: { kubernetesAPICall: "5m" },
    };
    await machine.write("/root/join.yaml", stringify(config));
    await ok(machine.run(["kubeadm", "join", "--config", "join.yaml"], { log: `${machine.name}-kubeadm` }));
    this.machines.push(machine);
    progress(`the join of ${machine.name}`);
  }

  /** Switches a worker off for good, which leaves the processor to the others. */
  async remove(machine: Machine): Promise<void> {
    this.machines.splice(this.machines.indexOf(machine), 1);
    await machine.cutPower();
    await ok(this.kubectl(["delete", "node", machine.name]));
    const selector = `spec.nodeName=${machine.name}`;
    await ok(this.kubectl(["delete", "pods", "--all-namespaces", "--force", "--field-selector", selector]));
  }
}

/** Replaces some of kubeadm, kubelet and kubectl, as a package upgrade would. */
export async function installPrograms(machine: Machine, version: string, names: string[]): Promise<void> {
  const folder = scratch("programs");
  for (const name of names) copyFileSync(join(programsOf(version), name), join(folder, name));
  await machine.sh('install -m 755 "$1"/* /usr/bin/', folder);
}

async function initialise(version: string): Promise<Machine[]> {
  const machine = await machineFrom("cp1", await blankDisk()).boot();
  if (version !== VERSION) {
    await installPrograms(machine, version, ["kubeadm", "kubelet"]);
    await machine.importImages(writeArchive(kubernetesImages(version, programsOf(version))));
  }
  const timeouts = { controlPlaneComponentHealthCheck: "10m", kubernetesAPICall: "5m" };
  const config = [
    { apiVersion: KUBEADM, kind: "InitConfiguration", nodeRegistration: REGISTRATION, timeouts },
    {
      apiVersion: KUBEADM,
      kind: "ClusterConfiguration",
      kubernetesVersion: `v${version}`,
      controlPlaneEndpoint: ENDPOINT,
      imageRepository: REGISTRY,
      etcd: { local: { imageTag: ETCD_TAG } },
      dns: { disabled: true },
    },
  ];
  await machine.write("/root/init.yaml", config.map((each) => stringify(each)).join("---\n"));
  await ok(machine.run(["kubeadm", "init", "--config", "init.yaml"], { log: "cp1-kubeadm" }));
  return (await connect([machine])).machines;
}

async function connect(machines: Machine[]): Promise<MachineCluster> {
  const cluster = new MachineCluster(machines);
  await cluster.fetchKubeconfig();
  await cluster.ready();
  return cluster;
}

async function bootSnapshot(disks: Record<string, string>): Promise<MachineCluster> {
  const machines = Object.entries(disks).map(([name, disk]) => machineFrom(name as MachineName, disk));
  return connect(await Promise.all(machines.map((machine) => machine.boot())));
}

/** A running cluster of `cp1`, and of the worker `w1` if it is asked for, from a snapshot. */
export async function startMachines({ worker = false, version = VERSION } = {}): Promise<MachineCluster> {
  const alone = () => snapshot(`one-node-${version}`, () => initialise(version));
  const withWorker = async () => {
    const disks = await alone();
    const [cluster, blank] = await Promise.all([bootSnapshot(disks), machineFrom("w1", await blankDisk()).boot()]);
    await cluster.join(blank);
    await cluster.ready();
    return cluster.machines;
  };
  const cluster = await bootSnapshot(await (worker ? snapshot(`two-nodes-${version}`, withWorker) : alone()));
  cluster.followKubeconfig();
  return cluster;
}
