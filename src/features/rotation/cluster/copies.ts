// The copies of a cluster's trust that live in its API.

import type { KeyObject } from "node:crypto";
import { compactVerify } from "jose";
import { type Anchor, anchorsIn } from "../../../core/trust/anchors.ts";
import { type Certificate, parseCertificates } from "../../../core/x509/certificate.ts";
import { publicHalf } from "../../../core/x509/key.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { keyOf } from "../../../system/kube/informer.ts";
import { CONFIG_MAPS, type ConfigMap, SECRETS, type Secret } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { AUTHENTICATION, applyClusterSteps, CLUSTER_INFO, readPublished } from "../../../system/node/cluster-steps.ts";
import type { ClusterRequest } from "../node/cluster-plan.ts";
import { planAfterEnd, planAfterStage } from "../node/cluster-plan.ts";
import { isRotationKey } from "../plan/anchors.ts";
import type { Succession } from "../plan/model.ts";
import { containsCa, type Rotation, STAGE_RULES, type Stage } from "../plan/model.ts";
import { isCopyOf } from "../plan/published.ts";
import { trustFor } from "../plan/stage.ts";
import { ofClusterCa } from "../plan/targets.ts";

const ROOT_CA = { namespace: "kube-system", name: "kube-root-ca.crt" };

/** The CAs that joining nodes are given; undefined if the cluster has no cluster-info. */
export async function clusterInfoCas(client: ApiClient): Promise<Certificate[] | undefined> {
  const { bundles, objects } = await readPublished(client, [CLUSTER_INFO]);
  return objects[0]?.data?.kubeconfig === undefined ? undefined : bundles.flatMap(({ certificates }) => certificates);
}

/** Updates the API's copies after a control-plane node has completed a stage on its disk. */
export async function publishStageTrust(
  client: ApiClient,
  node: NodeGraph,
  rotation: Rotation,
  stage: Stage,
  request: ClusterRequest = {},
): Promise<void> {
  if (!ofClusterCa(rotation.authorities)) return;
  const published = await readPublished(client, [CLUSTER_INFO]);
  await applyClusterSteps(client, node, published, planAfterStage(node, published.bundles, rotation, stage, request));
}

/** Updates the API's copies after every control-plane node has completed the last stage. */
export async function publishFinalTrust(
  client: ApiClient,
  node: NodeGraph,
  rotation: Rotation,
  stage: Stage,
  request: ClusterRequest = {},
): Promise<void> {
  const published = await readPublished(client, [AUTHENTICATION]);
  await applyClusterSteps(client, node, published, planAfterEnd(node, published.bundles, rotation, stage, request));
}

/** The CAs beside the rotation's own that the API's copies of its trust stores would hold after `retire`. */
export async function otherPublishedCas(client: ApiClient, rotation: Rotation): Promise<Anchor[]> {
  const refs = ofClusterCa(rotation.authorities) ? [AUTHENTICATION, CLUSTER_INFO] : [AUTHENTICATION];
  const { bundles } = await readPublished(client, refs);
  const anchors = rotation.authorities.flatMap((succession) =>
    bundles
      .filter((bundle) => isCopyOf(bundle, succession))
      .flatMap(({ certificates, location }) =>
        anchorsIn(trustFor(certificates, succession, "retire", true), location.path),
      ),
  );
  return anchors.filter(({ keyId }) => !isRotationKey(keyId, rotation));
}

/** Names a copy that Kubernetes itself keeps, and that does not yet trust what `stage` does. */
export async function laggingCopy(
  client: ApiClient,
  rotation: Rotation,
  stage: Stage,
  withPods: boolean,
): Promise<string | undefined> {
  const { signer, other, inactiveTrust } = STAGE_RULES[stage];
  const lags = (certificates: readonly Certificate[], succession: Succession): boolean => {
    const [hasSigner, hasOther] = [
      containsCa(certificates, succession[signer]),
      containsCa(certificates, succession[other]),
    ];
    return (hasSigner || hasOther) && !(hasSigner && hasOther === (inactiveTrust === "add"));
  };
  const { bundles } = await readPublished(client, rotation.authorities.length > 0 ? [AUTHENTICATION] : []);
  const isBehind = rotation.authorities.some((succession) =>
    bundles.some((bundle) => isCopyOf(bundle, succession) && lags(bundle.certificates, succession)),
  );
  if (isBehind) return keyOf(AUTHENTICATION);
  const cluster = withPods ? ofClusterCa(rotation.authorities) : undefined;
  const pem = cluster && (await client.get<ConfigMap>(CONFIG_MAPS, ROOT_CA))?.data?.["ca.crt"];
  return cluster && pem && lags(parseCertificates(pem, ROOT_CA.name), cluster) ? keyOf(ROOT_CA) : undefined;
}

/** The token Secrets that stop working with the key that `stage` drops. Nothing refreshes those. */
export async function legacyTokens(client: ApiClient, { tokens }: Rotation, stage: Stage): Promise<string[]> {
  if (!tokens) return [];
  const names: string[] = [];
  for await (const { items } of client.pages<Secret>(SECRETS, {
    fieldSelector: "type=kubernetes.io/service-account-token",
  })) {
    for (const { metadata, data } of items) {
      const token = Buffer.from(data?.token ?? "", "base64").toString();
      if (await isSignedBy(token, tokens[STAGE_RULES[stage].other]))
        names.push(`${metadata.namespace}/${metadata.name}`);
    }
  }
  return names;
}

/** Legacy tokens have no key id, so the signature is checked instead. */
function isSignedBy(token: string, key: KeyObject): Promise<boolean> {
  return compactVerify(token, publicHalf(key)).then(Boolean, () => false);
}
