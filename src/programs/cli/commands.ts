import type { Command } from "commander";

export interface CommandEntry {
  readonly name: string;
  readonly summary: string;
  /** Only the command that runs is loaded: start-up time is most of a short run. */
  readonly load: () => Promise<{ define(command: Command): void }>;
}

/** The commands, in the order in which `--help` lists them. */
export const COMMANDS: readonly CommandEntry[] = [
  // A node's certificates
  {
    name: "status",
    summary: "show every certificate and when it really expires",
    load: () => import("./inventory/status.ts"),
  },
  { name: "renew", summary: "renew certificates and restart what needs it", load: () => import("./renewal/renew.ts") },
  {
    name: "restart",
    summary: "restart the components that need it, or the named ones",
    load: () => import("./renewal/restart.ts"),
  },
  { name: "rollback", summary: "put back the files of the last change", load: () => import("./renewal/rollback.ts") },
  { name: "init", summary: "write a PKI and kubeconfigs in kubeadm's layout", load: () => import("./renewal/init.ts") },
  { name: "csr", summary: "write certificate requests for an external CA", load: () => import("./renewal/csr.ts") },
  {
    name: "import",
    summary: "check and install certificates from an external CA",
    load: () => import("./renewal/import.ts"),
  },
  // Trust and diagnosis
  {
    name: "inventory",
    summary: "list every certificate and key of a cluster, or of several",
    load: () => import("./inventory/inventory.ts"),
  },
  {
    name: "doctor",
    summary: "check every trust link, and print each fault with its fix",
    load: () => import("./doctor/doctor.ts"),
  },
  { name: "explain", summary: "explain a TLS error, or all those of a log", load: () => import("./doctor/explain.ts") },
  { name: "repair", summary: "make a repair that doctor asks for", load: () => import("./doctor/repair.ts") },
  { name: "bundle", summary: "make one clean CA bundle, or add CAs to one", load: () => import("./bundles/bundle.ts") },
  {
    name: "kubeconfig",
    summary: "create and renew kubeconfigs, and keep their CAs complete",
    load: () => import("./bundles/kubeconfig.ts"),
  },
  // First boot
  {
    name: "bootstrap",
    summary: "merge, render and compare a node's first-boot config",
    load: () => import("./bootstrap/bootstrap.ts"),
  },
  // Webhooks
  {
    name: "webhook",
    summary: "give a webhook its own CA and serving certificate",
    load: () => import("./webhook/webhook.ts"),
  },
  // The controller
  {
    name: "controller",
    summary: "keep WebhookCertificate and TrustBundle resources reconciled",
    load: () => import("./controller.ts"),
  },
  // Unattended renewal
  {
    name: "agent",
    summary: "keep this node's certificates renewed, unattended",
    load: () => import("./agent/agent.ts"),
  },
  {
    name: "schedule",
    summary: "print or install systemd units for the agent",
    load: () => import("./agent/schedule.ts"),
  },
  // Rotation
  {
    name: "rotate-ca",
    summary: "replace CAs and the service-account key while the cluster serves",
    load: () => import("./rotation/rotate-ca.ts"),
  },
  // Kubelets
  {
    name: "kubelet-serving",
    summary: "move a cluster to kubelets that its API servers verify, or back",
    load: () => import("./kubelets/serving.ts"),
  },
  // The shell
  { name: "completion", summary: "print a shell's completion script", load: () => import("./completion.ts") },
];
