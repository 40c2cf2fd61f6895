import type { Command } from "commander";

export interface CommandEntry {
  readonly name: string;
  readonly summary: string;
  /** Only the command that runs is loaded: start-up time is most of a short run. */
  readonly load: () => Promise<{ define(command: Command): void }>;
}

/** In the order of `--help`. */
export const COMMANDS: readonly CommandEntry[] = [
  // A node's certificates
  // Trust and diagnosis
  // First boot
  // Webhooks
  // The controller
  // Unattended renewal
  // Rotation
];
