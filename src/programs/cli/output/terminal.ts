import { styleText } from "node:util";
import { KubetrustError, messageOf } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";

export type Colour = "red" | "yellow" | "green" | "bold" | "dim";
export type Cell = string | { readonly text: string; readonly colour: Colour | undefined };

/** Text that is safe to print, in colour on a terminal unless NO_COLOR is set. */
export function paint(colour: Colour | undefined, text: string, stream: NodeJS.WriteStream = process.stdout): string {
  const coloured = colour !== undefined && stream.isTTY && !process.env.NO_COLOR && process.env.TERM !== "dumb";
  return coloured ? styleText(colour, printable(text), { validateStream: false }) : printable(text);
}

/** Prints a progress message on standard error. */
export function note(message: string): void {
  process.stderr.write(`${printable(message)}\n`);
}

export function warn(message: string, fix?: string): void {
  printLabelled("warning", "yellow", message, fix);
}

export function printError(error: unknown): void {
  printLabelled("error", "red", messageOf(error), error instanceof KubetrustError ? error.fix : undefined);
}

/** Prints an error that does not end the run. */
export function printNotice({ message, fix }: { readonly message: string; readonly fix?: string | undefined }): void {
  printLabelled("error", "red", message, fix);
}

function printLabelled(label: string, colour: Colour, message: string, fix: string | undefined): void {
  const next = fix === undefined ? "" : `  fix: ${printable(fix)}\n`;
  process.stderr.write(`${paint(colour, `${label}:`, process.stderr)} ${printable(message)}\n${next}`);
}

/** Columns as kubectl prints them. */
export function formatTable(header: readonly string[], rows: readonly (readonly Cell[])[]): string {
  const lines = [header.map((text): Cell => ({ text, colour: "bold" })), ...rows];
  const texts = lines.map((row) => row.map((cell) => printable(typeof cell === "string" ? cell : cell.text)));
  const widths = header.map((_, column) => texts.reduce((width, row) => Math.max(width, row[column]?.length ?? 0), 0));
  const format = (row: readonly string[], line: number): string =>
    row
      .map((text, column) => {
        const cell = lines[line]?.[column];
        const painted = typeof cell === "object" ? paint(cell.colour, text) : text;
        return painted + " ".repeat((widths[column] ?? 0) - text.length + 3);
      })
      .join("");
  return texts.map((row, line) => `${format(row, line).trimEnd()}\n`).join("");
}

export type OutputFormat = "table" | "json" | "yaml";

const CHUNK_LENGTH = 64 * 1024;

/** Writes a chunk at a time, so that the whole text of a large cluster is never in memory. */
export async function printParts(parts: Iterable<string>): Promise<void> {
  const write = (text: string): Promise<unknown> => new Promise((resolve) => process.stdout.write(text, resolve));
  let chunk = "";
  for (const part of parts) {
    chunk += part;
    if (chunk.length < CHUNK_LENGTH) continue;
    await write(chunk);
    chunk = "";
  }
  await write(chunk);
}
