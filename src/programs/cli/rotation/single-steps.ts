// The modes of `rotate-ca` that take a single step.

import { writeFileSync } from "node:fs";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { shellQuote } from "../../../core/base/text.ts";
import { describeExpiry, expiryNotice } from "../../../core/issuance/clock.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import type { Authority } from "../../../core/trust/model.ts";
import { allOf, find, hasMaterial } from "../../../core/trust/model.ts";
import { describeStep, type Plan } from "../../../core/trust/plan.ts";
import { hasRole } from "../../../core/trust/roles.ts";
import { readCertificates } from "../../../core/x509/formats/input.ts";
import { factsOf } from "../../../features/inventory/node.ts";
import { holdFailure } from "../../../features/rotation/cluster/hold.ts";
import { planChainDrop } from "../../../features/rotation/node/cross-signed.ts";
import { currentRotation, requireSameTrust } from "../../../features/rotation/node/current.ts";
import { formatHandover } from "../../../features/rotation/node/format.ts";
import { recordReissuedCas } from "../../../features/rotation/node/reissue.ts";
import { authorityOf, parseTargets } from "../../../features/rotation/node/start.ts";
import type { RotationState } from "../../../features/rotation/node/state.ts";
import { type ExtensionPlan, planExtension, withExtendedCas } from "../../../features/rotation/plan/extension.ts";
import { isAbortStage } from "../../../features/rotation/plan/gate.ts";
import { abortLeakWarning } from "../../../features/rotation/plan/model.ts";
import { CLUSTER_CA, ETCD_CA, TOKEN_KEY } from "../../../features/rotation/plan/targets.ts";
import { waitOutHold } from "../../../features/rotation/run.ts";
import type { NodeFiles } from "../../../system/host/files.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { writeError } from "../../../system/host/write-error.ts";
import { discoverNode } from "../../../system/layouts/discover.ts";
import { hasEtcdMember } from "../../../system/layouts/etcd-unit.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { changeNode, withNode } from "../../../system/node/apply.ts";
import { changeOptionsOf, printChange } from "../options/change.ts";
import { confirm } from "../output/confirm.ts";
import { changeFields, notePlannedChange, printDocument, printResult } from "../output/result.ts";
import { formatTable, note, warn } from "../output/terminal.ts";
import { formatDate } from "../output/times.ts";
import { extendInManagement } from "./cluster-api.ts";
import type { ClusterInfoEdit } from "./cluster-info.ts";
import { updateClusterInfo } from "./cluster-info.ts";
import { clusterDropOf } from "./cross-signed.ts";
import { discoveryOf, type RotateFlags } from "./flags.ts";

/** This only reads, so a stale state is ignored, and left for the next rotation to set aside. */
function rotationOf(files: NodeFiles, { certDir }: RotateFlags): RotationState | undefined {
  return currentRotation(files, { certDir, dryRun: true });
}

function requireNoRotation(state: RotationState | undefined): void {
  if (!state) return;
  throw new KubetrustError(`rotation ${state.rotation.id} is under way, at ${state.stage}`, {
    fix: `finish it with kubetrust rotate-ca --resume, or go back with kubetrust rotate-ca --abort${abortLeakWarning(state.rotation)}`,
    failure: "rotation-in-progress",
  });
}

/** Once a signing CA has expired, a rotation may be unable to continue or abort until that CA is extended. */
function hasExpired(authority: Authority, state: RotationState | undefined): boolean {
  // An interrupted extension leaves the earlier certificate in the state.
  const recorded = (state?.rotation.authorities ?? [])
    .flatMap(({ old, next }) => [old, next])
    .filter(({ certificate }) => certificate.keyId === authority.certificate.keyId);
  return [authority, ...recorded].some((each) => authorityExpiry(each) <= new Date());
}

/** Asks the user to confirm a plan. Returns a planner that refuses a node whose CAs have changed since then. */
async function confirmed<P extends Plan>(
  shown: NodeGraph,
  planner: (node: NodeGraph) => P | Promise<P>,
  ask: (plan: P) => Promise<void>,
  flags: RotateFlags,
): Promise<(node: NodeGraph) => P | Promise<P>> {
  if (flags.yes || flags.dryRun) return planner;
  const plan = await planner(shown);
  for (const step of plan.steps) note(describeStep(step));
  if (plan.steps.length > 0) await ask(plan);
  return (node) => {
    requireSameTrust(shown, node);
    return planner(node);
  };
}

function warnOfNearExpiry({ extended }: ExtensionPlan): void {
  for (const authority of extended) {
    const fix = "give a longer --validity; in a duration, m is minutes and d is days";
    const notice = expiryNotice({ name: authority.name, end: authorityExpiry(authority), fix }, new Date());
    if (notice) warn(notice.message, notice.fix);
  }
}

/** kubeadm's CAs expire together, so extending one of them does not bring a cluster back. */
function warnOfExpiredOthers(node: NodeGraph, { extended }: ExtensionPlan): void {
  const names = allOf(node, "authority")
    .filter((each) => hasExpired(each, undefined) && !extended.some(({ name }) => name === each.name))
    .map(({ name }) => name);
  if (names.length === 0) return;
  warn(
    `these CAs have expired too, and are not extended: ${names.join(", ")}`,
    `kubetrust rotate-ca ${names.map(shellQuote).join(" ")} --extend`,
  );
}

export async function extend(files: NodeFiles, typed: readonly string[], flags: RotateFlags): Promise<void> {
  if (typed.includes(TOKEN_KEY))
    throw new InputError("the service-account key does not expire, so it can't be extended");
  const source = flags.newCert;
  const brought =
    source === undefined ? undefined : { source, certificates: readCertificates(readBytes(source), source) };
  const planner = (node: NodeGraph): Promise<ExtensionPlan> => {
    const state = rotationOf(files, flags);
    const isHere = (name: string): boolean =>
      hasRole(node, name, "etcdServerCa") ? hasMaterial(node, "etcdServer") : node.materials.has(name);
    const known = new Set([...node.layout.names.authorities, ...allOf(node, "authority").map(({ name }) => name)]);
    const names = parseTargets(typed, [...known]).filter((name) => !typed.includes("all") || isHere(name));
    const named = names.map((name) => authorityOf(node, name));
    if (!named.some((each) => hasExpired(each, state))) requireNoRotation(state);
    return planExtension(node, named, { validity: flags.validity, brought, now: new Date() });
  };
  const discovery = discoveryOf(files, flags);
  const ask = (shown: ExtensionPlan): Promise<void> => {
    for (const each of shown.extended)
      note(`${each.name} will expire at ${describeExpiry(authorityExpiry(each), new Date())}`);
    warnOfNearExpiry(shown);
    return confirm("Extend?");
  };
  const approved = await confirmed(discoverNode(files, discovery), planner, ask, flags);
  const options = changeOptionsOf("extend", flags);
  const { node, plan, outcome } = await changeNode(files, discovery, approved, options);
  if (!flags.dryRun && rotationOf(files, flags)) {
    await withNode(files, options, async () => recordReissuedCas(node, plan.extended));
    warn("a rotation is still under way", "continue with: kubetrust rotate-ca --resume");
  }
  const rows = plan.extended.map((each) => [
    each.name,
    formatDate(authorityExpiry(authorityOf(node, each.name))),
    formatDate(authorityExpiry(each)),
  ]);
  const extended = plan.extended.map(({ name, certificate }) => ({ name, ...factsOf(certificate, new Date()) }));
  const caFile = find(node, "authority", CLUSTER_CA)?.location.path ?? "FILE";
  const change: ClusterInfoEdit = {
    edit: (held) => withExtendedCas(held, plan.extended),
    reason: "joining nodes get the CA with its later expiry",
    fix: `once the API server is up: kubetrust rotate-ca --extend --new-cert ${shellQuote(caFile)}`,
  };
  printChange(
    flags,
    await updateClusterInfo(node, plan, change, flags),
    outcome,
    { extended },
    formatTable(["CERTIFICATE AUTHORITY", "BEFORE", "AFTER"], rows),
  );
  if (flags.yes || flags.dryRun) warnOfNearExpiry(plan);
  warnOfExpiredOthers(node, plan);
  if (typed.includes("all") && node.materials.has(ETCD_CA) && !hasMaterial(node, "etcdServer"))
    warn("etcd is external, so etcd-ca is left as it is", "extend it where etcd runs");
  for (const unit of node.etcdUnit?.others ?? [])
    warn(
      `${unit} was not restarted, and holds the CAs that it read at its start`,
      `systemctl restart ${unit} # on one host at a time`,
    );
  if (!node.apiServer && !hasEtcdMember(node)) return;
  if (node.apiServer) await extendInManagement(node, plan.extended, flags);
  warn(
    "every other copy of the CA keeps its old expiry: on other nodes, in kubeconfigs elsewhere, and in the memory of running pods",
    "before then, copy the CA's certificate to each node for kubetrust rotate-ca NAME --extend --new-cert FILE, and restart those pods",
  );
}

export async function dropChain(files: NodeFiles, flags: RotateFlags): Promise<void> {
  const planner = (node: NodeGraph): Plan => {
    requireNoRotation(rotationOf(files, flags));
    return planChainDrop(node);
  };
  const discovery = { certDir: flags.certDir };
  const ask = (): Promise<void> => confirm("Pods and kubeconfigs that trust only the earlier CA will fail. Continue?");
  const node = discoverNode(files, discovery);
  const isServed = planner(node).steps.length > 0;
  const cluster = await clusterDropOf(node, flags);
  const hold = cluster && !flags.dryRun && (await waitOutHold({ wait: flags.wait, progress: note }, cluster.hold));
  if (hold) throw new KubetrustError(hold.message, { fix: hold.fix, failure: holdFailure(hold) });
  const approved = await confirmed(node, planner, ask, flags);
  // This comes first, or the agent would put back what is dropped.
  if (!flags.dryRun) await cluster?.unpublish();
  const { plan, outcome } = await changeNode(files, discovery, approved, changeOptionsOf("drop-cross-signed", flags));
  if (plan.steps.length === 0) note("no cross-signed CA is served");
  const expectedHold = flags.dryRun ? await cluster?.hold() : undefined;
  printChange(flags, plan, outcome, expectedHold && { pods: expectedHold.pods });
  if (flags.dryRun && (await cluster?.isPublished())) {
    notePlannedChange();
    note("would remove the cross-signed CA that is published in the cluster");
  }
  if (expectedHold) warn(`a real run would stop here: ${expectedHold.message}`, expectedHold.fix);
  if (isServed && flags.offline && node.apiServer)
    warn("pods were not checked, and an agent may put the cross-signed CA back", "run this again without --offline");
}

export function exportRotation(files: NodeFiles, flags: RotateFlags): void {
  const state = rotationOf(files, flags);
  if (!state)
    throw new KubetrustError("no rotation is under way on this node", {
      fix: "start one: kubetrust rotate-ca --until prepare",
      failure: "no-rotation",
    });
  const [path = "", keys] =
    flags.export === undefined ? [flags.exportPublic, "none" as const] : [flags.export, "new" as const];
  if (isAbortStage(state.stage)) {
    warn(
      `rotation ${state.rotation.id} is being aborted, so only a node that joined the cluster meanwhile needs this: there, run kubetrust rotate-ca --from FILE --until prepare, and then --abort`,
    );
  }
  const { authorities, tokens } = state.rotation;
  const hasKeys = keys === "new" && (tokens !== undefined || authorities.some(({ next }) => next.key));
  const result = { id: state.rotation.id, path, hasKeys, ...changeFields(flags.dryRun, path !== "-") };
  if (flags.dryRun) {
    const what = `rotation ${state.rotation.id}, with${hasKeys ? " its new private" : "out"} keys`;
    note(`Dry run: nothing was written. It would write ${what}, to ${path === "-" ? "standard output" : path}.`);
    printResult(flags.output, result, () => "");
    return;
  }
  const text = formatHandover(state.rotation, keys);
  try {
    if (path === "-") printDocument(text);
    else writeFileSync(path, text, { mode: keys === "new" ? 0o600 : 0o644, flag: "wx" });
  } catch (cause) {
    throw writeError(`cannot write ${path}`, cause);
  }
  if (path !== "-") printResult(flags.output, result, () => "");
  if (hasKeys)
    warn(
      "that file holds the new private keys",
      "carry it only to control-plane nodes and etcd hosts, and then delete every copy",
    );
}
