// Prints a list of the inventory in each of its formats.
import { formatTime } from "../../../core/base/duration.ts";
import { formatJson, printable } from "../../../core/base/text.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import { printResult } from "../output/result.ts";
import { type OutputFormat, printParts } from "../output/terminal.ts";
import { formatUnchecked } from "../output/unchecked.ts";
import type { Listing } from "./columns.ts";

export type InventoryFormat = OutputFormat | "csv" | "html";

export async function printListing<Row>(format: InventoryFormat, listing: Listing<Row>): Promise<void> {
  const { kind, now, fields, unchecked, isFleet, summary } = listing;
  const shown = unchecked.map(
    ({ cluster, subject, reason }): Unchecked => ({ subject: isFleet ? `${cluster}: ${subject}` : subject, reason }),
  );
  const head = { apiVersion: "kubetrust.dev/v1alpha1", kind, time: formatTime(now), ...fields };
  if (format === "html") await printParts((await import("./page.ts")).pageParts(listing, shown));
  else if (format === "csv") {
    await printParts(csvParts(listing));
    process.stderr.write(formatUnchecked(shown));
  } else {
    const table = (): string => (listing.rows.length > 0 ? `${listing.table()}\n` : "");
    const document = { ...head, [listing.rowsName]: listing.rows, unchecked };
    const human = (): string => `${table()}${printable(summary)}\n${formatUnchecked(shown)}`;
    printResult(format, document, human, (whole) => jsonParts(whole, listing));
  }
}

/** Each row is on a line of its own, which also suits grep. */
function* jsonParts<Row>(document: object, { rows, rowsName, unchecked }: Listing<Row>): Generator<string> {
  const head = { ...document, [rowsName]: undefined, unchecked: undefined };
  yield `${formatJson(head, 2).slice(0, -"\n}".length)},\n  "${rowsName}": [`;
  for (const [index, row] of rows.entries()) yield `${index > 0 ? "," : ""}\n    ${formatJson(row)}`;
  yield `\n  ],${formatJson({ unchecked }, 2).slice("{".length)}\n`;
}

/**
 * A spreadsheet runs a cell that begins with one of these signs as a formula, quoted or not, so an apostrophe comes
 * first. The same goes after a semicolon, at which the spreadsheets of many countries split a line.
 */
function csvCell(text: string): string {
  const inert = printable(text).replace(/(^|;)(?=[\s"]*[=+\-@＝＋－＠])/g, "$1'");
  return `"${inert.replaceAll('"', '""')}"`;
}

function* csvParts<Row>({ rows, columns }: Listing<Row>): Generator<string> {
  yield `${columns.map(({ name }) => name).join()}\r\n`;
  for (const row of rows) yield `${columns.map((column) => csvCell(column.text(row))).join()}\r\n`;
}
