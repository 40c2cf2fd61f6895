import type { Command } from "commander";
import { addExamples } from "./options.ts";
import { defineEnsure } from "./webhook-ensure.ts";
import { defineInstall } from "./webhook-install.ts";

export function define(command: Command): void {
  defineInstall(command.command("install"));
  defineEnsure(command.command("ensure"));
  addExamples(
    command,
    "kubetrust webhook install -f manifests/ -n widgets --service widget-webhook | kubectl apply --server-side -f -",
    "kubetrust webhook ensure -n widgets --service widget-webhook --watch",
  );
}
