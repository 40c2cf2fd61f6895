// The copies of a cluster's trust that live in its API.

import type { KeyObject } from "node:crypto";
import { compactVerify } from "jose";
import { decodeBase64 } from "../../../core/base/text.ts";
import { parseKubeconfig } from "../../../core/kubeconfig/read.ts";
import { editKubeconfig, type KubeconfigChange } from "../../../core/kubeconfig/write.ts";
import { type Anchor, anchorsIn } from "../../../core/trust/anchors.ts";
import { type Certificate, formatCertificates, parseCertificates } from "../../../core/x509/certificate.ts";
import { publicHalf } from "../../../core/x509/key.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { CONFIG_MAPS, type ConfigMap, type ObjectRef, SECRETS, type Secret } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { flagOf } from "../../../system/layouts/static-pod.ts";
import { SIGNER } from "../node/stage-plan.ts";
import { isOwn } from "../plan/anchors.ts";
import { holds, isLast, type Rotation, STANCES, type Stage } from "../plan/model.ts";
import { trustFor, withoutDropped } from "../plan/stage.ts";
import { CLUSTER_CA, ofClusterCa } from "../plan/targets.ts";

const MANAGER = "kube-controller-manager";
const CLUSTER_INFO = { namespace: "kube-public", name: "cluster-info" };
const ROOT_CA = { namespace: "kube-system", name: "kube-root-ca.crt" };
export const AUTHENTICATION: ObjectRef = { namespace: "kube-system", name: "extension-apiserver-authentication" };
const AUTHENTICATION_KEYS: Readonly<Record<string, string>> = {
  ca: "client-ca-file",
  "front-proxy-ca": "requestheader-client-ca-file",
};

type Edit = (certificates: readonly Certificate[]) => readonly Certificate[];

async function editKey(client: ApiClient, ref: ObjectRef, key: string, edit: (text: string) => string): Promise<void> {
  const stored = await client.get<ConfigMap>(CONFIG_MAPS, ref);
  const before = stored?.data?.[key];
  const after = before && edit(before);
  if (!stored || after === before) return;
  await client.mergePatch(CONFIG_MAPS, ref, {
    metadata: { resourceVersion: stored.metadata.resourceVersion },
    data: { [key]: after },
  });
}

function embeddedIn(text: string): { entry: string; certificates: readonly Certificate[] }[] {
  const source = CLUSTER_INFO.name;
  return parseKubeconfig(text, source).clusters.flatMap(({ name, authorities }) =>
    authorities && "data" in authorities
      ? [{ entry: name, certificates: parseCertificates(decodeBase64(authorities.data, source), source) }]
      : [],
  );
}

/** The controller-manager signs the new content for each bootstrap token by itself. */
export function editClusterInfo(client: ApiClient, edit: Edit): Promise<void> {
  return editKey(client, CLUSTER_INFO, "kubeconfig", (text) => {
    const changes = embeddedIn(text).flatMap(({ entry, certificates }): KubeconfigChange[] => {
      const pem = formatCertificates(edit(certificates));
      return pem === formatCertificates(certificates) ? [] : [{ entry, field: "certificate-authority", pem }];
    });
    return changes.length > 0 ? editKubeconfig(text, CLUSTER_INFO.name, changes) : text;
  });
}

/** The CAs that joining nodes are given; undefined if the cluster has no cluster-info. */
export async function clusterInfoCas(client: ApiClient): Promise<Certificate[] | undefined> {
  const text = (await client.get<ConfigMap>(CONFIG_MAPS, CLUSTER_INFO))?.data?.kubeconfig;
  return text === undefined ? undefined : embeddedIn(text).flatMap(({ certificates }) => certificates);
}

/** After a control-plane node has completed a stage on its disk. */
export async function followStage(
  client: ApiClient,
  node: NodeGraph,
  rotation: Rotation,
  stage: Stage,
  dropCas?: readonly string[],
): Promise<void> {
  const cluster = ofClusterCa(rotation.authorities);
  if (!cluster) return;
  await editClusterInfo(client, (certificates) => {
    // The others have retired the old CA without this node, which must not bring it back.
    if (holds(certificates, cluster.next) && !holds(certificates, cluster.old) && stage !== "retire")
      return certificates;
    return trustFor(withoutDropped(certificates, rotation, stage, dropCas), cluster, stage, true);
  });
  // The copy may be there before the flag names it, and an upgrade must find the flag from trust's first write on.
  const moved = node.signingFlags.flatMap(({ flag, path }) => {
    const value = flagOf(node.pods.get(MANAGER), flag);
    if (path.endsWith(SIGNER)) return [[flag, value]];
    return value && node.files.exists(path + SIGNER) ? [[flag, value + SIGNER]] : [];
  });
  if (!isLast(stage) && moved.length > 0)
    await (await node.layout.storedConfig?.())?.setFlags(client, MANAGER, Object.fromEntries(moved));
}

/** After every control-plane node has completed the last stage. */
export async function followEnd(
  client: ApiClient,
  node: NodeGraph,
  rotation: Rotation,
  stage: Stage,
  dropCas?: readonly string[],
): Promise<void> {
  const restored = node.signingFlags.filter(({ path }) => node.files.exists(path + SIGNER));
  const changes = restored.map(({ flag, path }) => {
    const isDefault = flag === "cluster-signing-cert-file" && path === `${node.certDir}/ca.crt`;
    return [flag, isDefault ? undefined : flagOf(node.pods.get(MANAGER), flag)];
  });
  if (changes.length > 0)
    await (await node.layout.storedConfig?.())?.setFlags(client, MANAGER, Object.fromEntries(changes));
  // API servers add their CAs to this ConfigMap, and take one out only when it has expired.
  for (const succession of rotation.authorities) {
    const key = AUTHENTICATION_KEYS[succession.name];
    if (!key) continue;
    await editKey(client, AUTHENTICATION, key, (pem) => {
      const certificates = parseCertificates(pem, AUTHENTICATION.name);
      const wanted = trustFor(withoutDropped(certificates, rotation, stage, dropCas), succession, stage, true);
      return wanted === certificates ? pem : formatCertificates(wanted);
    });
  }
}

/** The CAs beside the rotation's own that the API's copies of its trust stores would hold after `retire`. */
export async function otherPublishedCas(client: ApiClient, rotation: Rotation): Promise<Anchor[]> {
  const authentication = (await client.get<ConfigMap>(CONFIG_MAPS, AUTHENTICATION))?.data;
  const anchors: Anchor[] = [];
  for (const succession of rotation.authorities) {
    const pem = authentication?.[AUTHENTICATION_KEYS[succession.name] ?? ""];
    const copies = [
      [AUTHENTICATION, pem ? parseCertificates(pem, AUTHENTICATION.name) : undefined] as const,
      [CLUSTER_INFO, succession.name === CLUSTER_CA ? await clusterInfoCas(client) : undefined] as const,
    ];
    for (const [{ namespace, name }, certificates = []] of copies)
      anchors.push(...anchorsIn(trustFor(certificates, succession, "retire", true), `configmap:${namespace}/${name}`));
  }
  return anchors.filter(({ keyId }) => !isOwn(keyId, rotation));
}

/** Names a copy that Kubernetes itself keeps, and that does not yet trust what `stage` does. */
export async function laggingCopy(
  client: ApiClient,
  rotation: Rotation,
  stage: Stage,
  withPods: boolean,
): Promise<string | undefined> {
  const { signer, other, theOther } = STANCES[stage];
  for (const succession of rotation.authorities) {
    const copies = [
      [AUTHENTICATION, AUTHENTICATION_KEYS[succession.name]] as const,
      [ROOT_CA, withPods && succession.name === CLUSTER_CA && "ca.crt"] as const,
    ];
    for (const [ref, key] of copies) {
      const pem = key && (await client.get<ConfigMap>(CONFIG_MAPS, ref))?.data?.[key];
      if (!pem) continue;
      const certificates = parseCertificates(pem, ref.name);
      const [hasSigner, hasOther] = [holds(certificates, succession[signer]), holds(certificates, succession[other])];
      if ((hasSigner || hasOther) && !(hasSigner && hasOther === (theOther === "add")))
        return `${ref.namespace}/${ref.name}`;
    }
  }
  return undefined;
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
      if (await isSignedBy(token, tokens[STANCES[stage].other])) names.push(`${metadata.namespace}/${metadata.name}`);
    }
  }
  return names;
}

/** Old tokens name no key, so the signature tells. */
function isSignedBy(token: string, key: KeyObject): Promise<boolean> {
  return compactVerify(token, publicHalf(key)).then(Boolean, () => false);
}
