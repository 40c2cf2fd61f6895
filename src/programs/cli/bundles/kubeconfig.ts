import type { Command } from "commander";
import { addExamples } from "../options/common.ts";
import { defineCreate } from "./kubeconfig-create.ts";
import { defineSync } from "./kubeconfig-sync.ts";

export function define(command: Command): void {
  defineCreate(command.command("create").description("Print a kubeconfig that trusts all that the server may present"));
  defineSync(command.command("sync").description("Give existing kubeconfigs the CAs that they lack"));
  addExamples(
    command,
    "kubetrust kubeconfig create admin --server https://api.example.com:6443",
    "kubetrust kubeconfig sync",
  );
}
