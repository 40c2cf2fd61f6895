import type { Option } from "commander";
import type { Endpoint } from "../../../core/kubeconfig/read.ts";
import {
  parseRecoveryLimit,
  parseRecoveryServer,
  RECOVERY_PORT,
} from "../../../features/kubelets/recovery/settings.ts";
import { parseListenAddress } from "../../../system/runtime/server.ts";
import { parsedOption } from "../options/common.ts";

export function workerRecoveryOptions(): Option[] {
  return [
    parsedOption(
      "--worker-recovery <limit>",
      "on every node: let a worker get a new kubelet certificate for this long after its own has expired",
      parseRecoveryLimit,
    ),
    parsedOption(
      "--recovery-listen <address>",
      `where a control-plane node answers workers (default: :${RECOVERY_PORT})`,
      parseListenAddress,
    ),
    parsedOption<Endpoint[]>(
      "--recovery-server <host[:port]>",
      "a control-plane node that a worker asks, in place of the host in kubelet.conf (repeatable)",
      (text, previous = []) => [...previous, ...text.split(",").map(parseRecoveryServer)],
    ),
  ];
}
