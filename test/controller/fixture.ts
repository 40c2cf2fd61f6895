// Short ways to act on one namespace, as its administrator.

import { formatCertificates } from "../../src/core/x509/certificate.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import type { ApiClient } from "../../src/system/kube/client.ts";
import { CONFIG_MAPS, resource, SECRETS } from "../../src/system/kube/resources.ts";
import { until } from "../harness/lab.ts";
import { applySecret } from "../harness/secrets.ts";

export const MANAGED_BY = "kubetrust.dev/managed-by";
export const pem = (...holders) => formatCertificates(holders.map(({ certificate }) => certificate));
export const resourceOf = ({ apiVersion, kind }) => resource(apiVersion, kind);
export const conditionOf = (object, type = "Ready") => object.status?.conditions?.find((each) => each.type === type);

export const tlsData = (leaf, ...chain) => ({ "tls.crt": pem(leaf, ...chain), "tls.key": formatPrivateKey(leaf.key) });

export async function inNamespace(client: ApiClient, namespace: string) {
  await client.apply(resource("v1", "Namespace"), { metadata: { name: namespace } });
  const read = (object) => client.get(resourceOf(object), object.metadata);
  const secret = (name) => client.get(SECRETS, { namespace, name });
  return {
    namespace,
    read,
    secret,
    create: (object) => client.create(resourceOf(object), object),
    patch: (object, patch) => client.mergePatch(resourceOf(object), object.metadata, patch),
    declare: (kind, name, spec) =>
      client.create(resource("kubetrust.dev/v1alpha1", kind), { metadata: { namespace, name }, spec }),
    putSecret: (name, stringData, annotations?, type?) =>
      applySecret(client, { metadata: { namespace, name, annotations }, stringData, type }),
    putConfigMap: (name, data, annotations?) =>
      client.apply(CONFIG_MAPS, { metadata: { namespace, name, annotations }, data }),
    configMap: (name) => client.get(CONFIG_MAPS, { namespace, name }),
    secretText: async (name, key) => atob((await secret(name)).data[key]),
    /** Waits until `Ready` has this reason for the present spec, and gives the resource. */
    reaches: (object, reason = "Current", message = /./) =>
      until(async () => {
        const now = await read(object);
        const ready = conditionOf(now);
        const isCurrent = ready?.observedGeneration === now.metadata.generation;
        if (isCurrent && ready.reason === reason && message.test(ready.message)) return now;
        throw new Error(JSON.stringify(ready));
      }, `${object.metadata.name} to be ${reason}`),
    events: async () => (await client.list(resource("v1", "Event"), { namespace })).items,
  };
}
