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
  { name: "status", summary: "show every certificate and when it really ends", load: () => import("./status.ts") },
  { name: "renew", summary: "renew certificates and restart what needs it", load: () => import("./renew.ts") },
  {
    name: "restart",
    summary: "make the restarts that are owed, or the named ones",
    load: () => import("./restart.ts"),
  },
  { name: "rollback", summary: "put back the files of the last change", load: () => import("./rollback.ts") },
  { name: "init", summary: "write a PKI and kubeconfigs in kubeadm's layout", load: () => import("./init.ts") },
  { name: "csr", summary: "write certificate requests for an external CA", load: () => import("./csr.ts") },
  { name: "import", summary: "check and install certificates from an external CA", load: () => import("./import.ts") },
  // Trust and diagnosis
  {
    name: "doctor",
    summary: "check every trust link, and print each fault with its fix",
    load: () => import("./doctor.ts"),
  },
  { name: "explain", summary: "explain a TLS error, or all those of a log", load: () => import("./explain.ts") },
  { name: "repair", summary: "make a repair that doctor asks for", load: () => import("./repair.ts") },
  { name: "bundle", summary: "make one clean CA bundle, or add CAs to one", load: () => import("./bundle.ts") },
  {
    name: "kubeconfig",
    summary: "create kubeconfigs, and keep their CAs complete",
    load: () => import("./kubeconfig.ts"),
  },
  // First boot
  {
    name: "bootstrap",
    summary: "merge, render and compare a node's first-boot config",
    load: () => import("./bootstrap.ts"),
  },
  // Webhooks
  { name: "webhook", summary: "give a webhook its own CA and serving certificate", load: () => import("./webhook.ts") },
  // The controller
  {
    name: "controller",
    summary: "keep WebhookCertificate and TrustBundle resources reconciled",
    load: () => import("./controller.ts"),
  },
  // Unattended renewal
  { name: "agent", summary: "keep this node's certificates renewed, unattended", load: () => import("./agent.ts") },
  { name: "schedule", summary: "print or install systemd units for the agent", load: () => import("./schedule.ts") },
  // Rotation
  {
    name: "rotate-ca",
    summary: "replace CAs and the service-account key while the cluster serves",
    load: () => import("./rotate-ca.ts"),
  },
  // The shell
  { name: "completion", summary: "print a shell's completion script", load: () => import("./completion.ts") },
];
