// A machine's bootstrap data is made from the Secrets some minutes before its Node appears, where the gate can see it.
import { HOUR, MINUTE } from "../../../core/base/duration.ts";
import { stringAt, valueAt } from "../../../core/base/yaml.ts";
import { bootstrapConfigOf, type ClusterObjects, pinsOf } from "../../../system/kube/cluster-api/objects.ts";
import { SECRETS, type Secret } from "../../../system/kube/resources.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { withManagement } from "../../../system/node/cluster-api/management.ts";
import { type Hold, type HoldOptions, listed } from "../cluster/hold.ts";
import type { RotationState } from "../node/state.ts";
import { isFinalStage, type Rotation, STAGE_RULES, type Stage } from "../plan/model.ts";
import { ETCD_CA, ofClusterCa } from "../plan/targets.ts";
import { CLUSTER_API, followerOf } from "./stage.ts";

/** From v1.12 on, the control-plane controller keeps the etcd client certificate that it has made for a day. */
const ETCD_CLIENT_CACHE = 24 * HOUR + 10 * MINUTE;

/** How long the management cluster may go on using the earlier keys after the signer has changed, and why. */
export function managementDelay(state: RotationState, options: HoldOptions): readonly [number, string] | undefined {
  const { authorities, compromised } = state.rotation;
  // A leaked key must not stay trusted a day for this.
  if (!followerOf(state, options) || compromised || !authorities.some(({ name }) => name === ETCD_CA)) return undefined;
  const why = "unless it has been restarted, Cluster API's control-plane controller may use the earlier etcd-ca";
  return [ETCD_CLIENT_CACHE, why];
}

/** Holds a stage while a machine is on its way that could not join after it. */
export async function joiningHold(
  node: NodeGraph,
  state: RotationState,
  stage: Stage,
  options: HoldOptions,
): Promise<Hold | undefined> {
  const management = followerOf(state, options);
  if (!management || options.offline || !(stage === "switch" || isFinalStage(stage))) return undefined;
  const names = await withManagement(node, management, (objects) => unfitMachines(objects, state.rotation, stage));
  if (names.length === 0) return undefined;
  return {
    setting: "ignore",
    message: `Cluster API is making machines from the keys of an earlier phase: ${listed(names)}`,
    fix: `wait until each Machine has joined or delete it, and give a MachinePool ten minutes; then continue with --wait, or with --ignore ${CLUSTER_API} to leave Cluster API's Secrets unchanged`,
  };
}

async function unfitMachines(objects: ClusterObjects, { authorities }: Rotation, stage: Stage): Promise<string[]> {
  const succession = ofClusterCa(authorities);
  const { signer, other } = STAGE_RULES[stage];
  /** A worker needs only the pin of one CA in cluster-info, which then gives it the others. */
  const lacksPin = (text: string): boolean =>
    succession !== undefined &&
    text.includes(succession[other].certificate.keyId) &&
    !text.includes(succession[signer].certificate.keyId);

  const names: string[] = [];
  for (const machine of await objects.list("Machine")) {
    if (stringAt(machine, "status", "nodeRef", "name") !== undefined) continue;
    const isControlPlane = machine.metadata.labels?.["cluster.x-k8s.io/control-plane"] !== undefined;
    const config = await bootstrapConfigOf(objects, valueAt(machine, "spec"));
    if (isControlPlane || lacksPin(pinsOf(config).join())) names.push(`Machine ${machine.metadata.name}`);
  }
  // A pool's bootstrap data follows the pins of its KubeadmConfig only when its token is next replaced.
  for (const pool of succession ? await objects.list("MachinePool") : []) {
    const name = stringAt(pool, "spec", "template", "spec", "bootstrap", "dataSecretName");
    const secret = name ? await objects.client.get<Secret>(SECRETS, { ...objects.ref, name }) : undefined;
    if (lacksPin(Buffer.from(secret?.data?.value ?? "", "base64").toString()))
      names.push(`MachinePool ${pool.metadata.name}`);
  }
  return names;
}
