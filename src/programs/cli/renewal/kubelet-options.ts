// The flags of `renew` that are about kubelets.

import type { Command, Option } from "commander";
import { formatDuration } from "../../../core/base/duration.ts";
import { InputError, KubetrustError } from "../../../core/base/errors.ts";
import { decodeText } from "../../../core/base/text.ts";
import type { ConfigEdit, Notice } from "../../../core/trust/plan.ts";
import { planWithKubelet } from "../../../features/renewal/kubelet.ts";
import {
  kubeletValidityEdit,
  recordKubeletValidity,
  withKubeletValidity,
} from "../../../features/renewal/kubelet-validity.ts";
import type { RenewalRequest } from "../../../features/renewal/plan/model.ts";
import type { RenewalPlan } from "../../../features/renewal/plan/renewal.ts";
import { readBytes } from "../../../system/host/read-file.ts";
import { CSR_TIMEOUT } from "../../../system/kube/kubelet-csr.ts";
import { rediscover } from "../../../system/layouts/discover.ts";
import type { ConfigResult } from "../../../system/layouts/installer.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { isEditNeeded } from "../../../system/node/cluster-steps.ts";
import { parseKubeletValidity, signingDurationOf, signingFlagName } from "../../../system/node/signing-duration.ts";
import { durationOption, parsedOption } from "../options/common.ts";
import { note, warn } from "../output/terminal.ts";

export interface KubeletFlags {
  readonly kubeletValidity?: number;
  readonly converge?: boolean;
  readonly token?: string;
  readonly csrTimeout?: number;
  readonly dryRun?: boolean;
}

export function kubeletValidityOption(): Option {
  const help = "the lifetime of kubelets' certificates in the whole cluster, from 10m up";
  return parsedOption("--kubelet-validity <duration>", help, parseKubeletValidity);
}

export function addKubeletOptions(command: Command): Command {
  return addCsrOptions(command.addOption(kubeletValidityOption()));
}

export function addCsrOptions(command: Command): Command {
  const token =
    "a bootstrap token, for a worker whose kubelet certificate is no longer accepted; - reads standard input";
  const timeout = "how long a worker waits for its request to be approved and signed";
  return command
    .addOption(parsedOption("--token <token>", token, parseToken))
    .addOption(durationOption("--csr-timeout <duration>", timeout, formatDuration(CSR_TIMEOUT)));
}

function parseToken(typed: string): string {
  const token = (typed === "-" ? decodeText(readBytes("-")) : typed).trim();
  if (/^[a-z0-9]{6}\.[a-z0-9]{16}$/.test(token)) return token;
  throw new InputError("that is not a bootstrap token, which is 6 and 16 letters or digits around a dot", {
    fix: "on a control-plane node, get one with: kubeadm token create --ttl 10m",
  });
}

/** Plans a whole renewal, including the kubelet's. `validity` is undefined unless the user gave one. */
export async function planForFlags(
  node: NodeGraph,
  request: RenewalRequest,
  flags: KubeletFlags,
  validity: number | undefined,
): Promise<RenewalPlan> {
  const plan = await planWithKubelet(node, request, { ...flags, validity, progress: note });
  if (flags.kubeletValidity === undefined || !node.apiServer) return plan;
  try {
    return withKubeletValidity(node, plan, flags.kubeletValidity);
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    return { ...plan, errors: [...plan.errors, { message: error.message, fix: error.fix, failure: error.failure }] };
  }
}

export interface ValidityRecord {
  /** The JSON field. Undefined without the flag, and in a dry run. */
  readonly kubeadmConfig?: ConfigResult | "failed";
  /** The edit that was made, or that would be. */
  readonly edits: readonly ConfigEdit[];
  /** The warning that was printed if the edit failed. */
  readonly warnings?: readonly Notice[];
}

/** Call this after the renewal, which the API server may need in order to answer. */
export async function recordForFlags(
  before: NodeGraph,
  { kubeletValidity, dryRun }: KubeletFlags,
): Promise<ValidityRecord> {
  if (kubeletValidity === undefined || !signingFlagName(before)) return { edits: [] };
  const edit = kubeletValidityEdit(before, kubeletValidity);
  if (dryRun) return { edits: edit && (await isEditNeeded(before, edit)) ? [edit] : [] };
  const node = rediscover(before);
  if (signingDurationOf(node) !== signingDurationOf(before)) {
    const lifetime = formatDuration(kubeletValidity);
    note(
      `new kubelet certificates are valid for ${lifetime}; run this on every other node too, to replace their current ones`,
    );
  }
  try {
    const kubeadmConfig = await recordKubeletValidity(node, kubeletValidity);
    if (!edit || kubeadmConfig !== "changed") return { kubeadmConfig, edits: [] };
    note(`recorded the kubelets' lifetime in ${edit.config}`);
    return { kubeadmConfig, edits: [edit] };
  } catch (error) {
    if (!(error instanceof KubetrustError)) throw error;
    warn(error.message, error.fix);
    return { kubeadmConfig: "failed", edits: [], warnings: [{ message: error.message, fix: error.fix }] };
  }
}
