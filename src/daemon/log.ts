import pino, { type DestinationStream, type Logger } from "pino";
import { KubetrustError, messageOf } from "../input/errors.ts";

export type Log = Logger;
export const LOG_LEVELS = ["debug", "info", "warn", "error"] as const;
export type LogLevel = (typeof LOG_LEVELS)[number];

/**
 * One JSON object a line, on standard error. Log a failure as `{ error }`: only its message and fix are written,
 * since its cause may hold a request, and so a key or a token.
 */
export function createLog(
  level: LogLevel = "info",
  destination: DestinationStream = pino.destination({ fd: 2, sync: true }),
): Log {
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
    destination,
  );
}
