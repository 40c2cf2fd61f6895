import { execFile } from "node:child_process";
import { basename } from "node:path";
import { promisify } from "node:util";
import { codeOf, KubetrustError, messageOf } from "../../core/base/errors.ts";
import { childEnvironment } from "../../system/host/child-environment.ts";
import type { NodeFiles } from "../../system/host/files.ts";
import { withNode } from "../../system/node/apply.ts";
import { commit } from "../../system/transaction/commit.ts";
import { SERVICE, TIMER, type Unit } from "./units.ts";

async function systemctl(...args: readonly string[]): Promise<void> {
  await promisify(execFile)("systemctl", args, { env: childEnvironment() }).catch((cause: unknown) => {
    throw codeOf(cause) === "ENOENT"
      ? new KubetrustError("systemctl is not installed", {
          fix: "run kubetrust agent under this machine's own init system",
          failure: "unsupported-layout",
        })
      : new KubetrustError(messageOf(cause).trim().replaceAll("\n", ": "), { cause });
  });
}

function obsoleteUnits(files: NodeFiles, units: readonly Unit[]): string[] {
  return [TIMER, SERVICE].filter(
    (path) => files.exists(path) && !units.some((unit) => basename(unit.path) === basename(path)),
  );
}

/** Whether installing these units changes anything. On a running node it always does, since it restarts them. */
export function installingChanges(files: NodeFiles, units: readonly Unit[]): boolean {
  if (obsoleteUnits(files, units).length > 0) return true;
  return units.some(({ path, content }) => files.root === "/" || files.readText(path) !== content);
}

/** Makes these the only units of the agent, and starts them. Under `--root`, only the files change. */
export async function installUnits(
  files: NodeFiles,
  units: readonly Unit[],
  progress: (message: string) => void,
): Promise<void> {
  const isLive = files.root === "/";
  const names = units.map(({ path }) => basename(path));
  const obsolete = obsoleteUnits(files, units);
  if (isLive && obsolete.length > 0) await systemctl("disable", "--now", ...obsolete.map((path) => basename(path)));
  const writes = [
    ...units.map((unit) => ({ ...unit, mode: 0o644 })),
    ...obsolete.map((path) => ({ path, content: undefined })),
  ];
  const info = { command: "schedule", reason: "the agent's units", keep: false, restarts: [] };
  const journal = await withNode(files, { command: "schedule", progress }, async () => commit(files, writes, info));
  for (const { path, after } of journal?.files ?? []) progress(`${after ? "wrote" : "removed"} ${path}`);
  if (!isLive) {
    if (names.length > 0)
      progress(`systemd can't be used with --root; on the node, run: systemctl enable --now ${names.join(" ")}`);
    return;
  }
  await systemctl("daemon-reload");
  if (names.length === 0) return;
  await systemctl("enable", ...names);
  // Restart even if no unit has changed, since the config file or kubetrust itself may have.
  await systemctl("restart", ...names);
  progress(`started ${names.join(" and ")}; follow it with: journalctl --follow --unit ${basename(SERVICE)}`);
}
