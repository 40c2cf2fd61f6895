import type { Command } from "commander";

interface CommandEntry {
  readonly name: string;
  readonly summary: string;
  /** Only the command that runs is loaded: start-up time is most of a short run. */
  readonly load: () => Promise<{ define(command: Command): void }>;
}

/** The commands under their headings in `--help`. The most urgent job comes first. */
export const COMMAND_GROUPS: Readonly<Record<string, readonly CommandEntry[]>> = {
  "Find out what is wrong:": [
    {
      name: "doctor",
      summary: "check certificates and trust, and print a fix for each fault",
      load: () => import("./doctor/doctor.ts"),
    },
    {
      name: "status",
      summary: "show each certificate of this node and when it expires",
      load: () => import("./inventory/status.ts"),
    },
    {
      name: "explain",
      summary: "explain a TLS error, or every TLS error in a log",
      load: () => import("./doctor/explain.ts"),
    },
    {
      name: "inventory",
      summary: "list the certificates and keys of one or more clusters",
      load: () => import("./inventory/inventory.ts"),
    },
  ],
  "Fix a node:": [
    {
      name: "renew",
      summary: "renew certificates, and restart the components that use them",
      load: () => import("./renewal/renew.ts"),
    },
    {
      name: "restart",
      summary: "carry out pending restarts, or restart the named components",
      load: () => import("./renewal/restart.ts"),
    },
    {
      name: "rollback",
      summary: "undo the last change by restoring its backup",
      load: () => import("./renewal/rollback.ts"),
    },
    { name: "repair", summary: "make a repair that doctor recommends", load: () => import("./doctor/repair.ts") },
  ],
  "Replace a CA:": [
    {
      name: "rotate-ca",
      summary: "replace or extend CAs, or replace the service-account key",
      load: () => import("./rotation/rotate-ca.ts"),
    },
  ],
  "Renew automatically:": [
    {
      name: "schedule",
      summary: "print or install the systemd units that run the agent",
      load: () => import("./agent/schedule.ts"),
    },
    {
      name: "agent",
      summary: "renew this node's certificates whenever they are due",
      load: () => import("./agent/agent.ts"),
    },
    {
      name: "controller",
      summary: "run the in-cluster controller for kubetrust's resources",
      load: () => import("./controller.ts"),
    },
  ],
  "Set up trust for clients, webhooks and kubelets:": [
    {
      name: "kubeconfig",
      summary: "create and renew kubeconfigs, and add the CAs that they lack",
      load: () => import("./bundles/kubeconfig.ts"),
    },
    {
      name: "bundle",
      summary: "build a CA bundle, or add CAs to an existing one",
      load: () => import("./bundles/bundle.ts"),
    },
    {
      name: "webhook",
      summary: "give a webhook its own CA and serving certificate",
      load: () => import("./webhook/webhook.ts"),
    },
    {
      name: "kubelet-serving",
      summary: "make API servers verify kubelets' serving certificates",
      load: () => import("./kubelets/serving.ts"),
    },
  ],
  "Use an external CA:": [
    {
      name: "csr",
      summary: "write certificate signing requests for an external CA",
      load: () => import("./renewal/csr.ts"),
    },
    {
      name: "import",
      summary: "check and install certificates from an external CA",
      load: () => import("./renewal/import.ts"),
    },
  ],
  "Set up a new node:": [
    {
      name: "init",
      summary: "write a PKI and kubeconfigs in kubeadm's layout",
      load: () => import("./renewal/init.ts"),
    },
    {
      name: "bootstrap",
      summary: "merge, render and compare a node's first-boot config",
      load: () => import("./bootstrap/bootstrap.ts"),
    },
  ],
  "Other commands:": [
    { name: "completion", summary: "print a shell's completion script", load: () => import("./completion.ts") },
  ],
};
