import pino, { type DestinationStream, type Logger } from "pino";
import { KubetrustError, messageOf } from "../../core/base/errors.ts";
import { printableLines } from "../../core/base/text.ts";

export type Log = Logger;
export const LOG_LEVELS = ["debug", "info", "warn", "error"] as const;
export type LogLevel = (typeof LOG_LEVELS)[number];

/**
 * Writes one JSON object per line to standard error. Log a failure as `{ error }`: only its message and fix are
 * written, since its cause may hold a request, and so a key or a token.
 */
export function createLog(level: LogLevel = "info", destination: DestinationStream = standardError()): Log {
  const describe = (error: unknown): object => ({
    message: messageOf(error),
    fix: error instanceof KubetrustError ? error.fix : undefined,
  });
  return pino(
    {
      level,
      base: null,
      timestamp: pino.stdTimeFunctions.isoTime,
      formatters: { level: (label: string): object => ({ level: label }) },
      serializers: { error: describe, err: describe },
    },
    { write: (line: string): void => destination.write(printableLines(line)) },
  );
}

/** A log on a full disk must not end the process. Up to a limit, what could not be written is kept for later. */
function standardError(): DestinationStream {
  return pino.destination({ fd: 2, sync: true, maxLength: 1024 * 1024 }).on("error", () => undefined);
}
