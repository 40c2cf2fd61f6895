import type { Option } from "commander";
import type { Endpoint } from "../../../core/kubeconfig/read.ts";
import {
  parseRecoveryLimit,
  parseRecoveryServer,
  RECOVERY_PORT,
} from "../../../features/kubelets/recovery/settings.ts";
import { parseListenAddress } from "../../../system/runtime/server.ts";
import { parsedOption, repeatableOption } from "../options/common.ts";

export function workerRecoveryOptions(): Option[] {
  return [
    parsedOption(
      "--worker-recovery <limit>",
      "let a worker replace its kubelet certificate for this long after it has expired; set it on every node",
      parseRecoveryLimit,
    ),
    parsedOption(
      "--recovery-listen <address>",
      `where a control-plane node listens for recovery requests (default: :${RECOVERY_PORT})`,
      parseListenAddress,
    ),
    repeatableOption<Endpoint[]>(
      "--recovery-server <host[:port]>",
      "a control-plane node that a worker sends recovery requests to, instead of the host in kubelet.conf",
      (text, previous = []) => [...previous, ...text.split(",").map(parseRecoveryServer)],
    ),
  ];
}
