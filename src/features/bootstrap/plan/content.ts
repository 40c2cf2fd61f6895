import { createHash } from "node:crypto";

export interface NodeFile {
  readonly path: string;
  readonly mode: number;
  readonly text: string;
}

/** An enabled systemd unit. */
interface Unit {
  readonly name: string;
  readonly text: string;
}

/** What a document puts on a node, whatever its format. */
export interface NodeContent {
  readonly files: readonly NodeFile[];
  readonly units: readonly Unit[];
}

/** Such as `0644`. */
export function formatMode(mode: number): string {
  return mode.toString(8).padStart(4, "0");
}

/** Returns `sha256:` and the hash of every path, mode and content. The order of files and units does not matter. */
export function contentHash({ files, units }: NodeContent): string {
  const entries = [
    ...files.map(({ path, mode, text }) => [path, mode, text]),
    ...units.map(({ name, text }) => [name, text]),
  ];
  const lines = entries.map((entry) => `${JSON.stringify(entry)}\n`).sort();
  return `sha256:${createHash("sha256").update(lines.join("")).digest("hex")}`;
}
