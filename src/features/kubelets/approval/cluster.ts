// The Nodes and Services as the watches have them, indexed by name and address.

import type { ApiClient } from "../../../system/kube/client.ts";
import { type Informer, isOlder } from "../../../system/kube/informer.ts";
import { type ApiObject, type Metadata, NODES, SERVICES } from "../../../system/kube/resources.ts";
import type { ReconcilerContext } from "../../../system/runtime/controller/reconciler.ts";
import type { ApiHosts } from "../plan/approval/api-hosts.ts";
import {
  type NodeClaims,
  nodeClaims,
  nodeTerms,
  type ServiceClaims,
  serviceClaims,
  serviceTerms,
} from "../plan/approval/claims.ts";
import type { ClusterView } from "../plan/approval/decision.ts";
import type { Grants } from "../plan/approval/grants.ts";
import { API_SERVICE } from "./api-sources.ts";

/** One list of the Nodes' versions replaces a read for each request when this many wait, and one for every ten Nodes. */
const LEAST_BURST: number = 20;
const NODES_PER_REQUEST: number = 10;

/** A request that is judged for the first time. */
export interface Arrival {
  /** On the clock of `performance.now`. */
  readonly seenAt: number;
  /** How many requests wait for their first judgement. */
  readonly backlog: number;
}

interface Listing {
  readonly startedAt: number;
  readonly nodes: Promise<ReadonlyMap<string, ApiObject>>;
}

interface Cached<Claims> extends ApiObject {
  readonly claims: Claims;
}

function trimmed({ name, namespace, resourceVersion, creationTimestamp }: Metadata): Metadata {
  return { name, namespace, resourceVersion, creationTimestamp };
}

export class WatchedCluster {
  readonly #client: ApiClient;
  readonly #nodes: Informer<Cached<NodeClaims>>;
  readonly #services: Informer<Cached<ServiceClaims>>;
  readonly #nodesWith: (term: string) => Cached<NodeClaims>[];
  readonly #servicesWith: (term: string) => Cached<ServiceClaims>[];
  #nodeCount: number = 0;
  #controlPlaneCount: number = 0;
  #listing: Listing | undefined;

  /** `onNodeChange` gets the name of a Node that is new, or whose addresses or role have changed. */
  constructor(context: ReconcilerContext, onNodeChange: (name: string) => void) {
    this.#client = context.client;
    this.#nodes = context.inform<Cached<NodeClaims>>(NODES, {
      keep: (node: ApiObject) => ({ metadata: trimmed(node.metadata), claims: nodeClaims(node) }),
    });
    this.#services = context.inform<Cached<ServiceClaims>>(SERVICES, {
      keep: (service: ApiObject) => ({ metadata: trimmed(service.metadata), claims: serviceClaims(service) }),
    });
    this.#nodesWith = this.#nodes.index(nodeTerms);
    this.#servicesWith = this.#services.index(serviceTerms);
    this.#nodes.subscribe((current, previous): void => {
      this.#nodeCount += (current ? 1 : 0) - (previous ? 1 : 0);
      this.#controlPlaneCount += (current?.claims.isControlPlane ? 1 : 0) - (previous?.claims.isControlPlane ? 1 : 0);
      const isChanged: boolean = JSON.stringify(current?.claims) !== JSON.stringify(previous?.claims);
      if (current && isChanged) onNodeChange(current.metadata.name);
    });
  }

  /** The kind whose watch is interrupted, if one is. */
  get interrupted(): string | undefined {
    return [this.#nodes, this.#services].find(({ isInterrupted }) => isInterrupted)?.resource.plural;
  }

  view(nodeName: string, api: ApiHosts, grants: Grants): ClusterView {
    return {
      api,
      grants,
      node: this.#nodes.get({ name: nodeName }),
      apiServiceAddresses: this.#services.get(API_SERVICE)?.claims.clusterAddresses ?? [],
      controlPlaneCount: this.#controlPlaneCount,
      nodesWith: this.#nodesWith,
      servicesWith: this.#servicesWith,
    };
  }

  /**
   * Whether the watch has delivered this Node's latest write. It delivers in order, so the cache then also has every
   * claim that another Node made before this one made its own.
   */
  async hasCaughtUpWith(name: string, arrival?: Arrival): Promise<boolean> {
    const listed: ApiObject | undefined = arrival && (await this.#listingAfter(arrival)?.nodes)?.get(name);
    const stored: ApiObject | undefined = listed ?? (await this.#client.get(NODES, { name }));
    const cached: ApiObject | undefined = this.#nodes.get({ name });
    if (!stored || !cached) return stored === cached;
    return !isOlder(cached, stored);
  }

  /** A list serves every request that was waiting when it began, so each pays for a bounded number of Nodes. */
  #listingAfter({ seenAt, backlog }: Arrival): Listing | undefined {
    if (this.#listing && this.#listing.startedAt >= seenAt) return this.#listing;
    if (backlog < Math.max(LEAST_BURST, this.#nodeCount / NODES_PER_REQUEST)) return undefined;
    this.#listing = { startedAt: performance.now(), nodes: this.#listVersions() };
    return this.#listing;
  }

  async #listVersions(): Promise<Map<string, ApiObject>> {
    const nodes: Map<string, ApiObject> = new Map();
    try {
      for await (const { items } of this.#client.pages(NODES, { metadataOnly: true })) {
        for (const { metadata } of items) nodes.set(metadata.name, { metadata: trimmed(metadata) });
      }
      return nodes;
    } catch (error) {
      // The requests that come next must not share this failure.
      this.#listing = undefined;
      throw error;
    }
  }
}
