// Finds what is behind each Service that a caBundle points at: its address, and the Secrets that its pods mount.

import { isIP } from "node:net";
import { forEachLimited } from "../../../core/base/concurrency.ts";
import { isMapping, listAt, stringAt, valueAt } from "../../../core/base/yaml.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { type ApiObject, describeObject, PODS, SECRETS, SERVICES } from "../../../system/kube/resources.ts";
import type { Backend, GraphDraft, SecretMount } from "../graph/model.ts";
import { isForbidden, type Lister } from "./lists.ts";

/** The Secrets of a pod's volumes, each with whether the pod needs it to start. */
function secretsOf(pod: ApiObject): [name: string, isRequired: boolean][] {
  const phase = stringAt(pod, "status", "phase");
  if (pod.metadata.deletionTimestamp || phase === "Succeeded" || phase === "Failed") return [];
  return listAt(pod, "spec", "volumes")
    .flatMap((volume) => [volume, ...listAt(volume, "projected", "sources")])
    .flatMap((source): [string, boolean][] => {
      const name = stringAt(source, "secret", "secretName") ?? stringAt(source, "secret", "name");
      return name === undefined ? [] : [[name, valueAt(source, "secret", "optional") !== true]];
    });
}

export async function readBackends(graph: GraphDraft, client: ApiClient, lister: Lister): Promise<void> {
  async function read(namespace: string, name: string): Promise<Backend> {
    const service = await client.get(SERVICES, { namespace, name });
    const [address = "", selector] = [stringAt(service, "spec", "clusterIP"), valueAt(service, "spec", "selector")];
    const labelSelector = Object.entries(isMapping(selector) ? selector : {})
      .map((pair) => pair.join("="))
      .join();
    const required = new Map<string, boolean>();
    const visit = (pod: ApiObject): void => {
      for (const [secret, isRequired] of secretsOf(pod)) required.set(secret, required.get(secret) || isRequired);
    };
    const refusal = labelSelector && (await lister.attempt(PODS, { namespace, labelSelector }, visit));
    if (refusal) graph.skip(`the pods of the Service ${namespace}/${name}`, refusal.message);
    const mounts: SecretMount[] = [];
    for (const [secret, isRequired] of required) {
      const ref = { namespace, name: secret };
      const mayBeMissing = isRequired && !graph.pairs.has(describeObject(SECRETS, ref));
      const options = { namespace, fieldSelector: `metadata.name=${secret}`, metadataOnly: true };
      let exists = false;
      const isMissing = mayBeMissing && !(await lister.attempt(SECRETS, options, () => (exists = true))) && !exists;
      mounts.push({ secret, isMissing });
    }
    return { clusterIp: isIP(address) ? address : undefined, mounts };
  }

  // An annotation can name a Service too, so the names need not be valid.
  const services = graph.caBundles.flatMap(
    ({ target }) => /^([a-z0-9-]+)\/([a-z0-9-]+)$/.exec(target.service ?? "")?.[0] ?? [],
  );
  await forEachLimited(new Set(services), 8, async (key) => {
    const [namespace = "", name = ""] = key.split("/");
    try {
      graph.backends.set(key, await read(namespace, name));
    } catch (error) {
      if (!isForbidden(error)) throw error;
      graph.skip(`the pods of the Service ${key}`, error.message);
    }
  });
}
