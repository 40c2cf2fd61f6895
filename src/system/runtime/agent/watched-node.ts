import { statSync } from "node:fs";
import { dirname } from "node:path";
import { InputError } from "../../../core/base/errors.ts";
import { locationsOf } from "../../../core/trust/model.ts";
import type { Plan } from "../../../core/trust/plan.ts";
import type { NodeFiles } from "../../host/files.ts";
import { statePath } from "../../host/state-folder.ts";
import { discoverNode } from "../../layouts/discover.ts";
import type { NodeGraph } from "../../layouts/layout.ts";
import type { DiscoveryOptions } from "../../layouts/machine.ts";
import { applyPlan, type ChangeOptions, withNode } from "../../node/apply.ts";
import { freeReserve, isDiskFull } from "../../transaction/reserve.ts";
import type { Log } from "../log.ts";

/** A node's graph, which is read again only when one of its files has changed. */
export class WatchedNode {
  readonly files: NodeFiles;
  readonly #discovery: DiscoveryOptions;
  readonly #log: Log;
  #paths: readonly string[] = [];
  #read: { readonly graph: NodeGraph; readonly stamp: string } | undefined;
  /** Why a kubeconfig of `--also-update` is left out of the graph. */
  lostCopies: readonly InputError[] = [];

  constructor(files: NodeFiles, discovery: DiscoveryOptions, log: Log) {
    this.files = files;
    this.#discovery = discovery;
    this.#log = log;
  }

  /**
   * Returns a value that changes with the node's files. It is polled, since a watch is lost if its folder is replaced.
   */
  stamp(): string {
    return this.#paths.map(stampOf).join();
  }

  get graph(): NodeGraph {
    // The stamp is taken before reading, so that a change made meanwhile is not missed.
    const stamp = this.stamp();
    if (this.#read?.stamp === stamp) return this.#read.graph;
    const graph = this.#discover();
    this.#read = { graph, stamp };
    const paths = [
      graph.layout.configDir,
      graph.certDir,
      graph.kubelet.manifestsDir,
      graph.kubelet.configPath ?? [],
      statePath(this.files, "owed.json"),
      [...graph.pods.values(), ...graph.clients].map(({ path }) => path),
      [...graph.materials.values()].flatMap(locationsOf).map(({ path }) => path),
      [...graph.contents.keys()],
      // A new drop-in shows only in its folder.
      graph.etcdUnit?.sources.map(dirname) ?? [],
      graph.damage.map(({ location }) => location.path),
      this.#discovery.alsoUpdate?.map((path) => this.files.nodePath(path)) ?? [],
    ].flat();
    // A link's folder is watched too: the kubelet rotates by pointing a link elsewhere.
    const links = paths.filter((path) => this.files.realPath(path) !== path).map(dirname);
    this.#paths = [...new Set([...paths, ...links].map((path) => this.files.hostPath(path)))];
    return graph;
  }

  /** A user who deletes or replaces their kubeconfig must not stop the cluster's renewal. */
  #discover(): NodeGraph {
    const { certDir, caKeys, alsoUpdate = [] } = this.#discovery;
    const read = (copies: readonly string[]): NodeGraph =>
      discoverNode(this.files, { certDir, caKeys, alsoUpdate: copies });
    const lost: InputError[] = [];
    this.lostCopies = lost;
    try {
      return read(alsoUpdate);
    } catch {
      const usable = alsoUpdate.filter((path) => {
        try {
          return read([path]);
        } catch (error) {
          if (!(error instanceof InputError)) throw error;
          lost.push(error);
          return false;
        }
      });
      return read(usable);
    }
  }

  /** Runs `use` under the node's lock, after finishing or undoing any interrupted change. */
  async locked<T>(use: (options: ChangeOptions) => Promise<T>): Promise<T> {
    // A rollback would restore certificates that are about to expire, so a failure keeps the new files.
    const options: ChangeOptions = { command: "agent", rollBack: false, progress: (text) => this.#log.info(text) };
    const attempt = (): Promise<T> => withNode(this.files, options, () => use(options));
    try {
      return await attempt();
    } catch (error) {
      if (!isDiskFull(error)) throw error;
      this.#log.warn("the disk is full, so the space that was set aside is used");
      freeReserve(this.files);
      return await attempt();
    }
  }

  /** Applies a plan's writes, and leaves its restarts pending. The lock is taken only if the plan has steps. */
  async change<P extends Plan>(planner: (graph: NodeGraph) => P | Promise<P>): Promise<P> {
    const seen = this.graph;
    const first = await planner(seen);
    if (first.steps.length === 0) return first;
    return await this.locked(async (options) => {
      const { graph } = this;
      const plan = graph === seen ? first : await planner(graph);
      await applyPlan(graph, plan, { ...options, restart: false });
      return plan;
    });
  }
}

function stampOf(hostPath: string): string {
  try {
    const stats = statSync(hostPath, { throwIfNoEntry: false });
    return stats ? `${stats.ino}/${stats.size}/${stats.ctimeMs}` : "absent";
  } catch {
    return "unreadable";
  }
}
