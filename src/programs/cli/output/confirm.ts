import { createInterface } from "node:readline";
import { InputError } from "../../../core/base/errors.ts";
import { printable } from "../../../core/base/text.ts";

/** Asks on standard error, and goes on only after a yes. */
export async function confirm(question: string): Promise<void> {
  process.stderr.write(`${printable(question)} [y/N] `);
  const lines = createInterface({ input: process.stdin });
  const { value } = await lines[Symbol.asyncIterator]().next();
  lines.close();
  if (!process.stdin.isTTY) process.stderr.write("\n");
  if (!/^y(es)?$/i.test(String(value).trim())) {
    throw new InputError("not confirmed, so nothing was changed", {
      fix: "answer yes, or give --yes",
      failure: "not-confirmed",
    });
  }
}
