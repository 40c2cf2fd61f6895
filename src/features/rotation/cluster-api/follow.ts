// Brings what Cluster API makes machines from to a stage of the rotation: its Secrets, and the pins of machine pools.
import { KubetrustError } from "../../../core/base/errors.ts";
import { valueAt } from "../../../core/base/yaml.ts";
import { signDrafts } from "../../../core/issuance/drafts.ts";
import type { TrustGraph } from "../../../core/trust/model.ts";
import { keyId } from "../../../core/x509/key.ts";
import { bootstrapConfigOf, type ClusterObjects, pinsOf, titleOf } from "../../../system/kube/cluster-api/objects.ts";
import { referenceTo } from "../../../system/kube/cluster-api/secrets.ts";
import type { RotationState } from "../node/state.ts";
import { foreignTarget, planSecrets, requireSafeForMachines, stageOfSecrets } from "../plan/cluster-api.ts";
import { type Rotation, STAGE_RULES, type Stage, targetsOf } from "../plan/model.ts";
import { ofClusterCa } from "../plan/targets.ts";
import { type ClusterSecrets, readSecrets, writeSecrets } from "./secrets.ts";

/** On each Secret that a rotation has changed: its id and, after a space, the stage. */
const RECORD = "kubetrust.dev/rotation";

/** The ids of the rotation's private keys that this node holds. */
export function keysOnNode({ authorities, tokens }: Rotation): string[] {
  const keys = [...authorities.flatMap(({ old, next }) => [old.key, next.key]), tokens?.old, tokens?.next];
  return keys.flatMap((key) => (key?.type === "private" ? keyId(key) : []));
}

/** Reads the rotation's Secrets, and refuses those of another cluster. Returns them with the stage that they are due. */
export async function readOwnSecrets(
  objects: ClusterObjects,
  rotation: Rotation,
  own: Stage,
): Promise<{ readonly secrets: ClusterSecrets; readonly stage: Stage }> {
  const secrets = await readSecrets(objects, targetsOf(rotation));
  const foreign = foreignTarget(secrets.graph, rotation);
  if (foreign !== undefined) throw foreignSecretError(secrets, foreign);
  const recorded = [...secrets.objects.values()].flatMap(({ metadata }) => {
    const [id, stage = ""] = metadata.annotations?.[RECORD]?.split(" ") ?? [];
    return id === rotation.id ? stage : [];
  });
  return { secrets, stage: stageOfSecrets(secrets.graph, rotation, own, recorded) };
}

export function foreignSecretError({ objects }: ClusterSecrets, target: string): KubetrustError {
  const reference = referenceTo(objects.get(target)?.metadata ?? { name: target });
  return new KubetrustError(`${reference} does not hold the ${target} of this node`, {
    fix: "check that the Cluster is this node's; if it is, store this node's certificate and key in that Secret",
    failure: "refused",
  });
}

/** It is safe to repeat, from any control-plane node. Returns the names of the objects that it has changed. */
export async function followStage(objects: ClusterObjects, node: TrustGraph, state: RotationState): Promise<string[]> {
  const { rotation, dropCas } = state;
  const { secrets, stage } = await readOwnSecrets(objects, rotation, state.stage);
  const now = new Date();
  const write = await planSecrets(secrets.graph, rotation, stage, { now, dropCas });
  requireSafeForMachines(node, secrets.graph, write, now);
  await signDrafts([write]);
  const options = { discards: keysOnNode(rotation), annotations: { [RECORD]: `${rotation.id} ${stage}` } };
  const written = await writeSecrets(objects.client, secrets, write, options);
  return [...written, ...(await followInPools(objects, rotation, stage))];
}

/**
 * The bootstrap provider computes a KubeadmConfig's pins once. A MachinePool keeps its KubeadmConfig for all its future
 * machines, and takes the pins from it whenever its token is replaced.
 */
async function followInPools(objects: ClusterObjects, { authorities }: Rotation, stage: Stage): Promise<string[]> {
  const succession = ofClusterCa(authorities);
  const { signer, other, inactiveTrust } = STAGE_RULES[stage];
  if (!succession || inactiveTrust === "leave") return [];
  const [signing, idle] = [signer, other].map((side) => `sha256:${succession[side].certificate.keyId}`);
  const changed: string[] = [];
  for (const pool of await objects.list("MachinePool")) {
    const config = await bootstrapConfigOf(objects, valueAt(pool, "spec", "template", "spec"));
    const pins = pinsOf(config);
    if (!config || !pins.some((pin) => pin === signing || pin === idle)) continue;
    const caCertHashes = [...new Set([...pins, signing, idle])].filter(
      (pin) => inactiveTrust === "add" || pin !== idle,
    );
    if (caCertHashes.join() === pins.join()) continue;
    const { metadata } = config.object;
    const spec = { joinConfiguration: { discovery: { bootstrapToken: { caCertHashes } } } };
    const patch = { metadata: { resourceVersion: metadata.resourceVersion }, spec };
    await objects.client.mergePatch(config.resource, metadata, patch);
    changed.push(titleOf(config));
  }
  return changed;
}
