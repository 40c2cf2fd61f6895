// The systemd units that run the agent. They use nothing newer than systemd 237, which Ubuntu 18.04 has.

import { formatDuration, HOUR, MINUTE } from "../../core/base/duration.ts";
import { InputError } from "../../core/base/errors.ts";
import { printable } from "../../core/base/text.ts";
import { type Policy, shortestLifetime } from "../../core/issuance/policy.ts";
import { ENVIRONMENT_FILE } from "../../system/signers/environment.ts";

export const SERVICE = "/etc/systemd/system/kubetrust-agent.service";
export const TIMER = "/etc/systemd/system/kubetrust-agent.timer";

export interface Unit {
  readonly path: string;
  readonly content: string;
}

export interface Schedule {
  /** The command line that starts kubetrust. */
  readonly launcher: readonly [string, ...string[]];
  readonly flags: readonly string[];
  /** Each entry has the form NAME=value. */
  readonly environment: readonly string[];
  /** A CA's key is in a signer, which may be across the network. */
  readonly usesSigner?: boolean | undefined;
  /** If this is set, the agent runs from a timer instead of as a long-running service. */
  readonly timer: Policy | undefined;
}

const HEADER = "# Written by kubetrust schedule, which replaces it when it runs again.";
/** EnvironmentFile= would put the token into the process's environment, and a new one would need a restart. */
const SIGNER_LINES = [
  `# The agent reads the variables for its signers from ${ENVIRONMENT_FILE}, at each use.`,
  "Wants=network-online.target",
  "After=network-online.target",
];
const SHORTEST_FOR_TIMER = 10 * MINUTE;
const CHECK_MINUTES = [30, 15, 10, 5, 2, 1];

/** One word of a unit's setting: quoted where needed, and with nothing left for systemd to expand. */
function quote(word: string): string {
  if (/^[\w@+=:,./-]+$/.test(word)) return word;
  const escaped = printable(word.replace(/["\\]/g, "\\$&"));
  return `"${escaped.replaceAll("%", "%%")}"`;
}

/** The timer only checks whether something is due, so it fires far more often than certificates are renewed. */
function calendarFor(policy: Policy): string {
  const lifetime = shortestLifetime(policy);
  if (lifetime < SHORTEST_FOR_TIMER) {
    throw new InputError(`a timer is too coarse for a lifetime of ${formatDuration(lifetime)}`, {
      fix: `leave out --timer, or give a lifetime of ${formatDuration(SHORTEST_FOR_TIMER)} or more`,
    });
  }
  const longest = Math.min(lifetime, policy.every ?? Infinity) / 24;
  return longest >= HOUR ? "hourly" : `*:0/${CHECK_MINUTES.find((minutes) => minutes * MINUTE <= longest) ?? 1}`;
}

export function unitsFor({ launcher, flags, environment, usesSigner, timer }: Schedule): Unit[] {
  if (/["'\\$\p{Cc}]/u.test(launcher[0])) {
    throw new InputError(`systemd cannot run ${launcher[0]}: its path holds a quote, a backslash or a dollar sign`, {
      fix: "install it under a plainer path, such as /usr/local/bin",
    });
  }
  const agent = [...launcher, "agent", ...flags].map((word) => quote(word.split("$").join("$$"))).join(" ");
  const service = [
    HEADER,
    "[Unit]",
    "Description=Renew this node's Kubernetes certificates",
    ...(usesSigner ? SIGNER_LINES : []),
    "Before=kubelet.service",
    "StartLimitIntervalSec=0",
    "",
    "[Service]",
    "Type=simple",
    ...environment.map((variable) => `Environment=${quote(variable)}`),
    "# The kubelet waits for this line, so a node that was off starts with valid certificates.",
    `ExecStartPre=-${agent} --once --no-restart`,
    ...(timer ? [`ExecStart=${agent} --once`, "Restart=on-failure"] : [`ExecStart=${agent}`, "Restart=always"]),
    `RestartSec=${timer ? 30 : 5}`,
    "OOMScoreAdjust=-900",
    "SyslogIdentifier=kubetrust",
    "",
    "[Install]",
    "WantedBy=multi-user.target",
  ];
  const units = [{ path: SERVICE, content: `${service.join("\n")}\n` }];
  if (!timer) return units;
  const trigger = [
    HEADER,
    "[Unit]",
    "Description=Check whether this node's Kubernetes certificates are due",
    "",
    "[Timer]",
    `OnCalendar=${calendarFor(timer)}`,
    "AccuracySec=1s",
    "Persistent=true",
    "",
    "[Install]",
    "WantedBy=timers.target",
  ];
  return [...units, { path: TIMER, content: `${trigger.join("\n")}\n` }];
}
