import type { Command } from "commander";
import { addExamples } from "../options/common.ts";
import { defineCreate } from "./kubeconfig-create.ts";
import { defineRenew } from "./kubeconfig-renew.ts";
import { defineSync } from "./kubeconfig-sync.ts";

export function define(command: Command): void {
  defineCreate(
    command.command("create").description("Print a kubeconfig that trusts every certificate the API server may serve"),
  );
  defineRenew(
    command.command("renew").description("Renew the client certificates in users' kubeconfigs, with the same identity"),
  );
  defineSync(command.command("sync").description("Add missing CAs to existing kubeconfigs"));
  addExamples(
    command,
    "kubetrust kubeconfig create admin --server https://api.example.com:6443",
    "kubetrust kubeconfig renew alice.conf",
    "kubetrust kubeconfig sync",
  );
}
