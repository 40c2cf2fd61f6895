// A marker file beside the CAs says which rotation they are in. It holds no private key, and no progress. The state
// folder may be lost, restored or left by an earlier cluster, but the marker stays with the CA files.
import { join } from "node:path";
import { readState } from "../../../system/host/state-folder.ts";
import type { NodeGraph } from "../../../system/layouts/layout.ts";
import { commit } from "../../../system/transaction/commit.ts";
import type { Rotation } from "../plan/model.ts";
import { decodeRotation, encodeRotation } from "./format.ts";

interface Mark {
  readonly version: 1;
  readonly rotation: unknown;
}

export function markPath({ certDir }: NodeGraph): string {
  return join(certDir, ".kubetrust-rotation");
}

/** The rotation that was last begun on these files, without private keys, unless it has ended. */
export function readMark(node: NodeGraph): Rotation | undefined {
  const mark = readState<Mark>(node.files, markPath(node), 1);
  return mark && decodeRotation(mark.rotation, markPath(node));
}

/** Writes the marker file, or removes it if `rotation` is undefined. The caller must hold the lock. */
export function saveMark(node: NodeGraph, rotation: Rotation | undefined): void {
  const mark: Mark | undefined = rotation && { version: 1, rotation: encodeRotation(rotation, "public") };
  const content = mark && `${JSON.stringify(mark, null, 2)}\n`;
  const info = { command: "rotate-ca", reason: "the rotation's mark", keep: false, restarts: [] };
  commit(node.files, [{ path: markPath(node), content, mode: 0o644 }], info);
}
