// One wrong flag or CA file breaks many links, and the fix for each link alone would do harm: it would reissue good
// certificates, or trust a wrong CA. So each likely cause is undone on a copy of the node. If errors go with it, they
// become one finding about that cause.

import { KubetrustError } from "../../core/base/errors.ts";
import type { Step } from "../../core/trust/plan.ts";
import { parsePem } from "../../core/x509/pem.ts";
import type { NodeGraph, TrustFlag } from "../../system/layouts/layout.ts";
import { GraphReader } from "../../system/layouts/reader.ts";
import { flagOf, pathOnNode } from "../../system/layouts/static-pod.ts";
import { afterStep } from "../../system/transaction/preview.ts";
import type { Diagnosis, Examination } from "./examination.ts";
import { command } from "./fixes.ts";
import { planRecovery, type Recovery } from "./repair/authority.ts";
import { flagRestart } from "./repair/flag.ts";

interface Remedy {
  readonly subject: string;
  /** What is wrong with the subject, as a clause. */
  readonly cause: string;
  readonly fix: string;
  readonly step: Step;
  /** It rests on signatures, so it holds even if it brings other errors to light. */
  readonly isProven: boolean;
}

const identify = ({ code, subject, message }: Diagnosis): string => JSON.stringify([code, subject, message]);
const errorsOf = (all: readonly Diagnosis[]): Diagnosis[] => all.filter(({ severity }) => severity === "error");

/** `diagnose` runs the checks of files on a node. `found` may hold findings from handshakes as well. */
export function withRemedies(
  exam: Examination,
  node: NodeGraph,
  found: readonly Diagnosis[],
  diagnose: (node: NodeGraph) => Diagnosis[],
): Diagnosis[] {
  const before = diagnose(node);
  const known = new Set(errorsOf(before).map(identify));
  let left = [...found];
  const causes: Diagnosis[] = [];
  for (const { subject, cause, fix, step, isProven } of [...flagRemedies(exam, node), ...caRemedies(exam, node)]) {
    const after = diagnose(afterStep(node, step));
    if (!isProven && errorsOf(after).some((each) => !known.has(identify(each)))) continue;
    const remaining = new Set(after.map(identify));
    const gone = new Set(before.map(identify).filter((id) => !remaining.has(id)));
    const cured = errorsOf(left).filter((each) => gone.has(identify(each)));
    const [first] = cured;
    if (!first) continue;
    const isLost = first.code === "missing" || first.code === "unreadable";
    const links = cured.flatMap((each) => each.links ?? []);
    causes.push({
      ...first,
      subject: isLost ? first.subject : subject,
      message: `${first.message}; ${cause}`,
      fix,
      links,
    });
    left = left.filter((each) => !gone.has(identify(each)));
  }
  return [...causes, ...left];
}

function caRemedies(exam: Examination, node: NodeGraph): Remedy[] {
  return node.layout.names.authorities.flatMap((name): Remedy[] => {
    let recovery: Recovery | undefined;
    try {
      recovery = planRecovery(node, name, exam.now);
    } catch (error) {
      // The state of a rotation is damaged, which is a finding of its own.
      if (!(error instanceof KubetrustError)) throw error;
    }
    const [step] = recovery?.steps ?? [];
    if (!recovery || !step) return [];
    const cause = `${recovery.path} should hold the CA that signed this node's certificates, and ${recovery.origin}`;
    return [{ subject: recovery.path, cause, fix: command(exam, "repair", "ca", name), step, isProven: true }];
  });
}

/**
 * A flag is suspect if its file is unusable, or is the usual file of another flag. A readable file of the operator's
 * own was chosen on purpose, and the fix then changes that file.
 */
function flagRemedies(exam: Examination, node: NodeGraph): Remedy[] {
  const all = node.layout.trustFlags?.(node) ?? [];
  const usualFiles = new Set(all.flatMap(({ usual }) => [usual, usual.replace(/crt$/, "key")]));
  const isUnusable = ({ pod, flag }: TrustFlag): boolean =>
    !new GraphReader(node.files).parse(flag, { path: pathOnNode(pod, flagOf(pod, flag) ?? "") }, parsePem);
  const suspects = all.filter((each) => {
    const value = flagOf(each.pod, each.flag);
    return value && value !== each.usual && (usualFiles.has(value) || isUnusable(each));
  });
  const pairs = suspects.flatMap((certificate) => {
    const key = suspects.find(({ pod, flag }) => pod === certificate.pod && flag === certificate.keyFlag);
    return key ? [[certificate, key] as const] : [];
  });
  return [...pairs, ...suspects.map((each) => [each] as const)].flatMap((group): Remedy[] => {
    const [{ pod }] = group;
    const flags = group.map(({ flag }) => flag);
    try {
      const step = flagRestart(node, pod.component, flags);
      const named = group.map(({ flag, usual }) => `--${flag} names ${flagOf(pod, flag)} instead of ${usual}`);
      const caveat = group.some(isUnusable) ? " # unless the flag is right, and its file must be restored" : "";
      const fix = command(exam, "repair", "flag", pod.component, ...flags) + caveat;
      return step
        ? [{ subject: pod.path, cause: `in ${pod.path}, ${named.join(", and ")}`, fix, step, isProven: false }]
        : [];
    } catch (error) {
      // The usual file is not on this node.
      if (error instanceof KubetrustError) return [];
      throw error;
    }
  });
}
