// Reads the names and addresses of the API afresh. It takes five small requests, whatever the size of the cluster.

import { SECOND } from "../../../core/base/duration.ts";
import { parseServer } from "../../../core/kubeconfig/read.ts";
import { handshake } from "../../../system/host/handshake.ts";
import { type ApiClient, ApiError, type Connection } from "../../../system/kube/client.ts";
import { type ApiObject, CONFIG_MAPS, ENDPOINT_SLICES, resource } from "../../../system/kube/resources.ts";
import { CLUSTER_INFO } from "../../../system/node/cluster-steps.ts";
import { type ApiHosts, apiHostsOf } from "../plan/approval/api-hosts.ts";

export const API_SERVICE = { namespace: "default", name: "kubernetes" } as const;
/** A failure is shared for this long, so that many requests do not each repeat it. */
const RETRY_PAUSE: number = 2 * SECOND;

interface Reading {
  readonly startedAt: number;
  readonly hosts: Promise<ApiHosts>;
  readonly isRunning: boolean;
  readonly usableUntil: number;
}

/** Lets the requests that wait at one time share a reading. */
export class ApiHostsReader {
  readonly #client: ApiClient;
  readonly #connection: Connection;
  #latest: Reading | undefined;

  constructor(client: ApiClient, connection: Connection) {
    this.#client = client;
    this.#connection = connection;
  }

  /** A reading that began after `time`, on the clock of `performance.now`. It rejects if any part failed. */
  async after(time: number): Promise<ApiHosts> {
    for (;;) {
      const latest: Reading | undefined = this.#latest;
      if (latest && latest.startedAt >= time && performance.now() < latest.usableUntil) return await latest.hosts;
      if (latest?.isRunning) await latest.hosts.catch(() => undefined);
      else this.#start();
    }
  }

  #start(): void {
    const startedAt: number = performance.now();
    const reading: Reading = { startedAt, hosts: this.#read(), isRunning: true, usableUntil: Infinity };
    const end = (usableUntil: number): void => void Object.assign(reading, { isRunning: false, usableUntil });
    reading.hosts.then(
      () => end(Infinity),
      () => end(performance.now() + RETRY_PAUSE),
    );
    this.#latest = reading;
  }

  async #read(): Promise<ApiHosts> {
    const client: ApiClient = this.#client;
    const { server, tlsServerName, reloadCa, ca } = this.#connection;
    const via: Connection = { ...this.#connection, ca: reloadCa?.() ?? ca };
    const [kubeadmConfig, clusterInfo, endpoints, serviceCidrs, [leaf]] = await Promise.all([
      client.get(CONFIG_MAPS, { namespace: "kube-system", name: "kubeadm-config" }),
      client.get(CONFIG_MAPS, CLUSTER_INFO),
      client.get(ENDPOINT_SLICES, API_SERVICE),
      this.#serviceCidrs(),
      // The certificate is not verified, since its names can only keep a request from being approved.
      handshake({ ...parseServer(server), serverName: tlsServerName, via }),
    ]);
    return apiHostsOf({ kubeadmConfig, clusterInfo, endpoints, serviceCidrs, served: leaf.sans });
  }

  /** The kind is served from Kubernetes 1.33. */
  async #serviceCidrs(): Promise<ApiObject[]> {
    try {
      return (await this.#client.list(resource("networking.k8s.io/v1", "ServiceCIDR"))).items;
    } catch (error) {
      if (error instanceof ApiError && error.status === 404) return [];
      throw error;
    }
  }
}
