// Nodes in memory: real certificates and keys in a trust graph, which the real stage planner changes.
import assert from "node:assert/strict";
import { createPublicKey } from "node:crypto";
import { fileURLToPath } from "node:url";
import { formatTime, YEAR } from "../../../src/core/base/duration.ts";
import { signDrafts } from "../../../src/core/issuance/drafts.ts";
import { reissue } from "../../../src/core/issuance/reissue.ts";
import { allOf, find, graphOf, withMaterials } from "../../../src/core/trust/model.ts";
import { afterSteps } from "../../../src/core/trust/plan.ts";
import { publishFinalTrust, publishStageTrust } from "../../../src/features/rotation/cluster/copies.ts";
import { isFinalStage, isValidTransition, STAGE_RULES } from "../../../src/features/rotation/plan/model.ts";
import { planStage } from "../../../src/features/rotation/plan/stage.ts";
import { NodeFiles } from "../../../src/system/host/files.ts";
import { kubeadm } from "../../../src/system/layouts/kubeadm/layout.ts";
import { ROLES } from "../../../src/system/layouts/kubeadm/names.ts";
import { makeAuthority, makeCredential, newKey } from "../../harness/pki.ts";

/** Each CA of a control-plane node, and the certificate that stands for all that it signs there. */
export const LEAVES = { ca: "apiserver", "etcd-ca": "etcd-server", "front-proxy-ca": "front-proxy-client" };

/** Every simulated cluster starts with the same keys, and all its leaves share one. */
const [leafKey, tokenKey] = [newKey(), newKey()];
const authorities = Object.keys(LEAVES).map((name) => makeAuthority(name));
const issued = new WeakMap();

function leaf(name: string, commonName: string, issuer) {
  if (!issued.has(issuer.certificate)) issued.set(issuer.certificate, new Map());
  const known = issued.get(issuer.certificate);
  if (!known.has(commonName)) known.set(commonName, makeCredential(name, issuer, { commonName, key: leafKey }));
  return known.get(commonName);
}

const bundleOf = ({ name, location }, certificates) => ({
  kind: "bundle",
  name: `${name}.crt`,
  location,
  certificates,
});
const tokenKeys = (name, key) => ({ kind: "token-keys", name, location: { path: `/${name}` }, keys: [key] });

/** What `kubeadm init` makes, and `kubeadm join --control-plane` copies. */
export const FIRST_KEYS = graphOf(
  [
    ...authorities.flatMap((each) => [each, bundleOf(each, [each.certificate])]),
    tokenKeys("sa.key", tokenKey),
    tokenKeys("sa.pub", createPublicKey(tokenKey)),
  ],
  [],
  [],
  ROLES,
);

/** A root without any of a node's files, for the code that looks for one that is not in the graph. */
const place = { files: new NodeFiles(fileURLToPath(new URL(".", import.meta.url))), certDir: "/pki" };

function nodeGraph(materials, apiServer) {
  return {
    ...graphOf(materials, [], [], ROLES),
    layout: kubeadm,
    services: new Map(),
    ...place,
    apiServer,
    pods: new Map(),
    options: {},
    signingFlags: [],
    clients: [],
  };
}

/** `donor` is the graph whose CAs and keys it copies. `signer` is the CA of the controller-manager that leads. */
export function controlPlaneGraph(name: string, donor, signer) {
  const shared = [...donor.materials.values()].filter(({ kind }) => kind !== "credential");
  const leaves = allOf(donor, "authority").map((each) => leaf(LEAVES[each.name], name, each));
  return nodeGraph([...shared, ...leaves, leaf("kubelet-client", `system:node:${name}`, signer)], { named: [] });
}

/** `trusted` are the CAs in cluster-info. */
export function workerGraph(name: string, trusted, signer) {
  const ca = { ...authorities[0], certificate: trusted[0], key: undefined };
  return nodeGraph([ca, bundleOf(ca, trusted), leaf("kubelet-client", `system:node:${name}`, signer)], undefined);
}

/** What a stage needs of the world around the node. */
export interface Surroundings {
  api(use): Promise<unknown>;
  /** A point at which others may act, and at which the process may be killed. */
  pause(): Promise<void>;
  /** The CA with which the controller-manager that leads signs. */
  signer(): unknown;
  /** A stage that is resumed had its turn before it was interrupted. */
  restarted(node: SimulatedNode, isResumed: boolean): void;
}

export class SimulatedNode {
  readonly name: string;
  /** Its files, and what its processes have loaded of them. */
  disk;
  loaded;
  state;
  isAlive = true;
  /** The operator has deleted its Node for good, or put it in `spec.ignore`. */
  isGivenUp = false;
  /** The cluster could not know the truth about it for a while, so it has no claim to be kept connected. */
  isUnprotected = false;

  constructor(name: string, graph) {
    this.name = name;
    this.disk = graph;
    this.loaded = graph;
  }

  get controlPlane(): boolean {
    return this.disk.apiServer !== undefined;
  }

  /** The steps of `enterStage`, on the graph instead of files. Returns what to wait for, if anything. */
  async enter(stage, { first, admit }, around: Surroundings): Promise<string | undefined> {
    const before = this.state ?? first;
    const isRepeat = before.stage === stage;
    assert.ok(
      isValidTransition(before.stage, before.completedAt !== undefined, stage),
      `${this.name}: ${before.stage} to ${stage}`,
    );
    const isResumed = isRepeat && this.state !== undefined;
    const { rotation } = before;
    const request = { now: new Date(), keepKey: () => true };
    let plan = await planStage(this.disk, rotation, stage, request);
    if (plan.pending.length > 0) {
      const signer = around.signer();
      if (!signer.certificate.equals(rotation.authorities[0][STAGE_RULES[stage].signer].certificate))
        return "the controller-manager still signs with the other CA";
      const fresh = plan.pending.map((each) =>
        reissue(each, signer, { key: each.key, validity: YEAR, now: request.now }),
      );
      await around.pause();
      plan = await planStage(this.disk, rotation, stage, { ...request, issued: fresh });
    }
    const hold = isRepeat ? undefined : await admit?.(before);
    if (hold) return hold.message;
    const switchedAt = stage === "switch" && !isRepeat ? formatTime(new Date()) : before.switchedAt;
    this.state = { ...before, stage, switchedAt, completedAt: isRepeat ? before.completedAt : undefined };
    await around.pause();
    await signDrafts(plan.steps);
    if (plan.steps.length > 0) this.disk = this.#reread(afterSteps(this.disk, plan.steps));
    await around.pause();
    if (this.loaded !== this.disk) {
      this.loaded = this.disk;
      around.restarted(this, isResumed);
    }
    if (this.controlPlane) await around.api((client) => publishStageTrust(client, this.disk, rotation, stage));
    const completedAt = this.state.completedAt ?? formatTime(new Date());
    this.state = {
      ...this.state,
      completedAt,
      switchedAt: switchedAt && (isFinalStage(stage) ? switchedAt : completedAt),
    };
    return undefined;
  }

  async end(around: Surroundings): Promise<void> {
    const { rotation, stage, completedAt } = this.state;
    assert.ok(isFinalStage(stage) && completedAt, `${this.name} ends at ${stage}`);
    if (this.controlPlane) await around.api((client) => publishFinalTrust(client, this.disk, rotation, stage));
    this.state = undefined;
  }

  /** On a worker, the CA is whichever comes first in its file. */
  #reread(graph) {
    if (this.controlPlane) return { ...this.disk, materials: graph.materials };
    const [certificate] = find(graph, "bundle", "ca.crt").certificates;
    return withMaterials({ ...this.disk, materials: graph.materials }, [
      { ...find(graph, "authority", "ca"), certificate },
    ]);
  }
}
