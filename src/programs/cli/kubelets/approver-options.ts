// The controller's flags for approving kubelets' serving requests.

import type { Command } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { parseSan, type San } from "../../../core/x509/names.ts";
import type { ApprovalPolicy } from "../../../features/kubelets/plan/approval/decision.ts";
import { AddressRange } from "../../../features/kubelets/plan/approval/hosts.ts";
import { commaListOption } from "../options/common.ts";

export interface ApproverOptions {
  readonly approveKubelets?: boolean;
  readonly kubeletRange?: readonly AddressRange[];
  readonly kubeletReserved?: readonly (string | AddressRange)[];
  readonly kubeletSharedService?: readonly string[];
}

export function addApproverOptions(command: Command): Command {
  const parseRange = (text: string): AddressRange => new AddressRange(text);
  const shared: string = "a Service whose short name and external addresses may also be a node's";
  return command
    .option("--approve-kubelets", "also approve kubelets' requests for serving certificates; needs --kubelet-range")
    .addOption(commaListOption("--kubelet-range <cidr>", "an IP range that contains the nodes' addresses", parseRange))
    .addOption(
      commaListOption(
        "--kubelet-reserved <host>",
        "a name, address or range that is never approved for a node",
        parseReserved,
      ),
    )
    .addOption(commaListOption("--kubelet-shared-service <namespace/name>", shared, parseService));
}

function parseReserved(text: string): string | AddressRange {
  if (/\/\d+$/.test(text)) return new AddressRange(text);
  const { type, value }: San = parseSan(text);
  return type === "dns" ? value : new AddressRange(`${value}/${value.includes(":") ? 128 : 32}`);
}

function parseService(text: string): string {
  if (/^[a-z0-9-]{1,63}\/[a-z0-9-]{1,63}$/.test(text)) return text;
  throw new InputError(`"${text.slice(0, 128)}" is not a Service`, { fix: "write it like kube-system/traefik" });
}

/** Undefined if the approver is off. */
export function approvalPolicyOf(options: ApproverOptions): ApprovalPolicy | undefined {
  const {
    kubeletRange: ranges = [],
    kubeletReserved: reserved = [],
    kubeletSharedService: sharedServices = [],
  } = options;
  if (!options.approveKubelets) {
    if (ranges.length + reserved.length + sharedServices.length === 0) return undefined;
    throw new InputError("--kubelet-range, --kubelet-reserved and --kubelet-shared-service need --approve-kubelets");
  }
  if (ranges.length > 0) return { ranges, reserved, sharedServices };
  throw new InputError("--approve-kubelets needs --kubelet-range, because a Node can list any address as its own", {
    fix: "give the network of your nodes, such as --kubelet-range 10.0.0.0/24; kubectl get nodes -o wide shows their addresses",
  });
}
