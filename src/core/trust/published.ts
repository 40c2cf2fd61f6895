// The bundles that a cluster publishes in its API. They are part of the graph, so that a plan that changes them is
// checked like any other.

import type { Certificate } from "../x509/certificate.ts";
import type { Usage } from "../x509/details.ts";
import type { Bundle, Link, TrustGraph } from "./model.ts";
import { sameContent, withMaterials } from "./model.ts";
import type { ClusterStep, Write } from "./plan.ts";

export interface PublishedBundle extends Bundle {
  /**
   * Joining nodes verify the API server with cluster-info. Aggregated API servers verify clients and the front proxy.
   */
  readonly use: "joining" | "client" | "front-proxy";
}

function linksOf({ roles }: TrustGraph, { name: bundle, use }: PublishedBundle): Link[] {
  const link = (
    presenter: string | undefined,
    credential: string | undefined,
    verifier: string,
    usage: Usage,
  ): Link[] => (presenter && credential ? [{ presenter, credential, verifier, bundle, usage }] : []);
  if (use === "joining") return link("kube-apiserver", roles.apiServer, "joining nodes", "server");
  if (use === "client") return link(roles.admin, roles.admin, "aggregated API servers", "client");
  return link("kube-apiserver", roles.frontProxyClient, "aggregated API servers", "client");
}

/** Adds these bundles to the graph, with a link for each verifier that relies on them. */
export function withPublished<G extends TrustGraph>(graph: G, bundles: readonly PublishedBundle[]): G {
  const links = [...graph.links, ...bundles.flatMap((bundle) => linksOf(graph, bundle))];
  return { ...withMaterials(graph, bundles), links };
}

/** One write of the bundles that `edit` changes, or no step if it changes none. */
export function planPublished(
  bundles: readonly PublishedBundle[],
  edit: (bundle: PublishedBundle) => readonly Certificate[],
  reason: string,
): Write[] {
  const materials = bundles.flatMap((bundle) => {
    const after = { ...bundle, certificates: edit(bundle) };
    return sameContent(after, bundle) ? [] : [after];
  });
  return materials.length > 0 ? [{ action: "write", materials, reason }] : [];
}

/** The bundles after these steps have been applied. */
export function publishedAfter(bundles: readonly PublishedBundle[], steps: readonly ClusterStep[]): PublishedBundle[] {
  const written = steps.flatMap((step) => (step.action === "write" ? step.materials : []));
  return bundles.map((bundle) => {
    const latest = written.findLast(({ name }) => name === bundle.name);
    return latest?.kind === "bundle" ? { ...bundle, certificates: latest.certificates } : bundle;
  });
}
