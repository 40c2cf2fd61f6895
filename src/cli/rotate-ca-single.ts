// The modes of `rotate-ca` that take a single step.

import { writeFileSync } from "node:fs";
import { hasNeverRun, withApi } from "../cluster/rotation/api.ts";
import { editClusterInfo } from "../cluster/rotation/copies.ts";
import { InputError, KubetrustError, messageOf } from "../input/errors.ts";
import { shellQuote } from "../input/text.ts";
import { changeNode } from "../node/apply.ts";
import { discoverNode, type NodeGraph, rediscover } from "../node/discover.ts";
import type { NodeFiles } from "../node/files.ts";
import { causeOf, readBytes } from "../node/read-file.ts";
import { formatHandover } from "../node/rotation/format.ts";
import { planChainDrop } from "../node/rotation/plan.ts";
import { authorityOf, parseTargets } from "../node/rotation/start.ts";
import { readRotation } from "../node/rotation/state.ts";
import { factsOf } from "../node/status.ts";
import { authorityEnd } from "../trust/lifetime.ts";
import { describeStep, type Plan } from "../trust/plan.ts";
import { type ExtensionPlan, planExtension, withLaterEnds } from "../trust/rotation/extension.ts";
import { parseCertificates } from "../x509/certificate.ts";
import { changeOptionsOf, printChange } from "./change-options.ts";
import { confirm } from "./confirm.ts";
import { discoveryOf, type RotateFlags } from "./rotate-ca-flags.ts";
import { formatTable, note, warn } from "./terminal.ts";
import { formatDate } from "./times.ts";

function requireNoRotation(files: NodeFiles): void {
  const state = readRotation(files);
  if (!state) return;
  throw new KubetrustError(`rotation ${state.rotation.id} is under way, at ${state.stage}`, {
    fix: "finish it with kubetrust rotate-ca, or --abort it",
  });
}

async function confirmPlan(plan: Plan, question: string, flags: RotateFlags): Promise<void> {
  if (flags.yes || flags.dryRun || plan.steps.length === 0) return;
  for (const step of plan.steps) note(describeStep(step));
  await confirm(question);
}

export async function extend(files: NodeFiles, typed: readonly string[], flags: RotateFlags): Promise<void> {
  if (typed.includes("sa")) throw new InputError("the service-account key has no end to extend");
  const source = flags.newCert;
  const brought =
    source === undefined ? undefined : { source, certificates: parseCertificates(readBytes(source), source) };
  const planner = (node: NodeGraph): Promise<ExtensionPlan> => {
    requireNoRotation(files);
    const isHere = (name: string): boolean => node.materials.has(name === "etcd-ca" ? "etcd-server" : name);
    const names = parseTargets(typed).filter((name) => !typed.includes("all") || isHere(name));
    return planExtension(
      node,
      names.map((name) => authorityOf(node, name)),
      { validity: flags.validity, brought, now: new Date() },
    );
  };
  const discovery = discoveryOf(files, flags);
  if (!flags.yes) await confirmPlan(await planner(discoverNode(files, discovery)), "Extend?", flags);
  const { node, plan, outcome } = await changeNode(files, discovery, planner, changeOptionsOf("extend", flags));
  const rows = plan.extended.map((each) => [
    each.name,
    formatDate(authorityEnd(authorityOf(node, each.name))),
    formatDate(authorityEnd(each)),
  ]);
  const extended = plan.extended.map(({ name, certificate }) => ({ name, ...factsOf(certificate, new Date()) }));
  printChange(flags, plan, outcome, { extended }, formatTable(["CERTIFICATE AUTHORITY", "BEFORE", "AFTER"], rows));
  if (typed.includes("all") && node.materials.has("etcd-ca") && !node.materials.has("etcd-server"))
    warn("etcd is external, so etcd-ca is left as it is", "extend it where etcd runs");
  if (flags.dryRun || !node.apiServer) return;
  warn(
    "every other copy of the CA still ends when it did: on other nodes, in kubeconfigs elsewhere, and in the memory of running pods",
    "before then, copy the CA's certificate to each node for kubetrust rotate-ca NAME --extend --new-cert FILE, and restart those pods",
  );
  if (flags.offline || (await hasNeverRun(node))) return;
  await withApi(rediscover(node), (client) =>
    editClusterInfo(client, (held) => withLaterEnds(held, plan.extended)),
  ).catch((error: unknown) =>
    warn(
      `cluster-info was not updated: ${messageOf(error)}`,
      `once the API server is up: kubetrust rotate-ca --extend --new-cert ${shellQuote(`${node.certDir}/ca.crt`)}`,
    ),
  );
}

export async function dropChain(files: NodeFiles, flags: RotateFlags): Promise<void> {
  const planner = (node: NodeGraph): Plan => {
    requireNoRotation(files);
    return planChainDrop(node);
  };
  const discovery = { certDir: flags.certDir };
  await confirmPlan(
    planner(discoverNode(files, discovery)),
    "Pods and kubeconfigs that know only the earlier CA will fail. Go on?",
    flags,
  );
  const { plan, outcome } = await changeNode(files, discovery, planner, changeOptionsOf("drop-cross-signed", flags));
  if (plan.steps.length === 0) note("no cross-signed CA is served");
  printChange(flags, plan, outcome);
}

export function exportRotation(files: NodeFiles, flags: RotateFlags): void {
  const state = readRotation(files);
  if (!state)
    throw new KubetrustError("no rotation is under way on this node", {
      fix: "start one: kubetrust rotate-ca --until prepare",
    });
  const [path = "", keys] =
    flags.export === undefined ? [flags.exportPublic, "none" as const] : [flags.export, "new" as const];
  const text = formatHandover(state.rotation, keys);
  try {
    if (path === "-") process.stdout.write(text);
    else if (!flags.dryRun) writeFileSync(path, text, { mode: keys === "new" ? 0o600 : 0o644, flag: "wx" });
  } catch (cause) {
    throw new KubetrustError(`cannot write ${path}: ${causeOf(cause)}`, { cause });
  }
  if (keys === "new")
    warn("that file holds the new private keys", "carry it only to control-plane nodes, and then delete every copy");
}
