// A stand-in for the kubelet: it runs a node's static pods as processes and follows their manifests.
import { existsSync, readdirSync, readFileSync } from "node:fs";
import { context, logFile } from "./context.ts";
import { fillCluster } from "./kubeadm.ts";
import type { LabNode } from "./node.ts";
import { type Pod, parsePod, startPod } from "./pod.ts";
import type { Process } from "./process.ts";
import { request } from "./request.ts";
import { until } from "./until.ts";

const MANIFESTS = "/etc/kubernetes/manifests";
const SECURE_PORTS: Record<string, string> = {
  "kube-apiserver": "6443",
  "kube-controller-manager": "10257",
  "kube-scheduler": "10259",
};

/** An API server that has watches open uses all of its grace, and with one node no load balancer can tell. */
const SHORT_GRACE = 2000;

/** The components that most suites need. */
export const API_ONLY = ["etcd", "kube-apiserver"];

export interface ControlPlaneOptions {
  /** The components to run; every manifest by default. */
  components?: string[];
  /** Milliseconds from a manifest's change to the restart. The real kubelet takes up to 20 s. */
  restartDelay?: number;
  /** Milliseconds from SIGTERM to SIGKILL. With "pod", a restart takes the manifest's, as under a real kubelet. */
  grace?: number | "pod";
  /** Run `fillCluster` once the API server is ready. */
  fill?: boolean;
  /** False returns without waiting for anything to be ready. */
  wait?: boolean;
}

export interface PodEvent {
  /** For `invalid`, the file's name. */
  component: string;
  /** `restart` and `remove` follow a manifest, and are recorded as the old process is told to stop. */
  kind: "start" | "restart" | "remove" | "crash" | "invalid";
  /** As `Date.now()`. */
  at: number;
}

/** One file of the manifests folder. */
interface Slot {
  text?: string;
  wanted?: Pod;
  /** When `wanted` first differed from `pod`. */
  changedAt?: number;
  pod?: Pod;
  process?: Process;
  stopping?: Promise<void>;
  notBefore: number;
}

export class ControlPlane {
  readonly node: LabNode;
  readonly events: PodEvent[] = [];
  restartDelay: number;
  grace: number | "pod";
  readonly #components: string[] | undefined;
  readonly #slots = new Map<string, Slot>();
  /** Components that a test stopped. */
  readonly #held = new Set<string>();
  #timer: NodeJS.Timeout | undefined;

  constructor(node: LabNode, options: ControlPlaneOptions = {}) {
    if (!context().needs.includes("control-plane")) throw new Error('add control-plane to the "// needs:" line');
    this.node = node;
    this.restartDelay = options.restartDelay ?? 300;
    this.grace = options.grace ?? SHORT_GRACE;
    this.#components = options.components && [...options.components];
  }

  /** The components restarted because their manifest changed, in order. */
  get restarts(): string[] {
    return this.events.filter(({ kind }) => kind === "restart").map(({ component }) => component);
  }

  /** The components that ended by themselves, in order. */
  get crashes(): string[] {
    return this.events.filter(({ kind }) => kind === "crash").map(({ component }) => component);
  }

  /** Forgets the events so far, for the next test of the file. */
  clearEvents(): void {
    this.events.length = 0;
  }

  pid(component: string): number | undefined {
    const process = this.#slotsOf(component)[0]?.process;
    return process?.running ? process.pid : undefined;
  }

  /** All that the component has printed, over all its restarts. */
  log(component: string): string {
    const path = logFile(`${this.node.name}-${component}`);
    return existsSync(path) ? readFileSync(path, "utf8") : "";
  }

  /** Starts one component, also one left out at first, or the whole node. Does not wait: see `ready`. */
  start(component?: string): void {
    if (component) {
      this.#held.delete(component);
      this.#components?.push(component);
    } else this.#held.clear();
    this.#timer ??= setInterval(() => this.#sync(), 100).unref();
    this.#sync();
  }

  /** Stops one component until `start`, or switches the whole node off at once. */
  async stop(component?: string): Promise<void> {
    if (component) this.#held.add(component);
    else {
      clearInterval(this.#timer);
      this.#timer = undefined;
    }
    await Promise.all(this.#slotsOf(component).map((slot) => this.#halt(slot, component ? SHORT_GRACE : 0)));
  }

  /** Stops, starts and waits. Not counted in `restarts`. */
  async restart(component?: string): Promise<void> {
    await this.stop(component);
    this.start(component);
    await this.ready();
  }

  /** Waits until no restart is pending, every component listens, and the API server says that it is ready. */
  async ready(timeout = 120_000): Promise<void> {
    const allServe = async () => {
      if (!this.#timer) throw new Error("the node is stopped");
      this.#sync();
      for (const slot of this.#slots.values()) {
        const pod = slot.wanted ?? slot.pod;
        if (!pod || !this.#shouldRun(pod)) continue;
        if (slot.changedAt === undefined && !slot.stopping && slot.process?.running && (await this.#serves(pod)))
          continue;
        throw new Error(`${pod.component} is not ready\n${this.log(pod.component).slice(-1500)}`);
      }
      return true;
    };
    await until(allServe, `the control plane of ${this.node.name}`, timeout);
  }

  async #serves(pod: Pod): Promise<boolean> {
    const flag = pod.args.findLast((arg) => arg.startsWith("--secure-port="))?.split("=")[1];
    const port = pod.component === "etcd" ? "2379" : (flag ?? SECURE_PORTS[pod.component]);
    if (!port) return true;
    if (pod.component === "kube-apiserver") {
      const url = `https://${this.node.address}:${port}/${pod.version.startsWith("1.15.") ? "healthz" : "readyz"}`;
      const response = await request(url, { rejectUnauthorized: false }).catch(() => undefined);
      return response?.status === 200;
    }
    // These listen on the node's loopback, which a test can't dial when the node has its own network.
    const listening = new RegExp(`:${Number(port).toString(16).padStart(4, "0")} 0+:0000 0A `, "i");
    const tables = ["tcp", "tcp6"].map((name) => `/proc/${this.node.pid}/net/${name}`).filter(existsSync);
    return tables.some((table) => listening.test(readFileSync(table, "utf8")));
  }

  #slotsOf(component?: string): Slot[] {
    return [...this.#slots.values()].filter((slot) => !component || slot.pod?.component === component);
  }

  #shouldRun({ component }: Pod): boolean {
    return !this.#held.has(component) && (this.#components?.includes(component) ?? true);
  }

  #record(kind: PodEvent["kind"], component: string): void {
    this.events.push({ component, kind, at: Date.now() });
  }

  #halt(slot: Slot, grace: number): Promise<void> | undefined {
    slot.stopping ??= slot.process?.stop(grace).then(() => {
      slot.process = slot.stopping = undefined;
    });
    return slot.stopping;
  }

  #sync(): void {
    const files = this.node.exists(MANIFESTS) ? readdirSync(this.node.path(MANIFESTS)) : [];
    for (const file of files) {
      if (!file.startsWith(".") && !this.#slots.has(file)) this.#slots.set(file, { notBefore: 0 });
    }
    for (const [file, slot] of this.#slots) {
      this.#readManifest(file, slot);
      if (!slot.stopping) this.#reconcile(slot);
    }
  }

  #readManifest(file: string, slot: Slot): void {
    let text: string | undefined;
    try {
      text = this.node.read(`${MANIFESTS}/${file}`);
    } catch {
      // Removed, or a folder: no pod.
    }
    if (text === slot.text) return;
    slot.text = text;
    try {
      slot.wanted = text === undefined ? undefined : parsePod(text);
    } catch {
      slot.wanted = undefined;
      this.#record("invalid", file);
    }
  }

  #reconcile(slot: Slot): void {
    const now = Date.now();
    if (slot.process && !slot.process.running) {
      this.#record("crash", slot.pod!.component);
      slot.process = undefined;
      slot.notBefore = now + 1000;
    }
    if (!slot.process) slot.pod = slot.wanted;
    slot.changedAt = slot.wanted?.identity === slot.pod?.identity ? undefined : (slot.changedAt ?? now);

    if (slot.changedAt !== undefined && now >= slot.changedAt + this.restartDelay) {
      this.#record(slot.wanted ? "restart" : "remove", slot.pod!.component);
      void this.#halt(slot, this.grace === "pod" ? slot.pod!.grace : this.grace);
    } else if (slot.pod && !slot.process && now >= slot.notBefore && this.#shouldRun(slot.pod)) {
      this.#record("start", slot.pod.component);
      slot.process = startPod(this.node, slot.pod);
    }
  }
}

/** Starts the static pods of `node`. Nodes without a network of their own share ports, so run one of those at a time. */
export async function startControlPlane(node: LabNode, options: ControlPlaneOptions = {}): Promise<ControlPlane> {
  const plane = new ControlPlane(node, options);
  plane.start();
  if (options.wait === false) return plane;
  await plane.ready();
  if (options.fill) await fillCluster(node);
  plane.clearEvents();
  return plane;
}
