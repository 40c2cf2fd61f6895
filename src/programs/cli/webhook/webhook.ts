import type { Command } from "commander";
import { addExamples } from "../options/common.ts";
import { defineEnsure } from "./ensure.ts";
import { defineInstall } from "./install.ts";

export function define(command: Command): void {
  defineInstall(command.command("install"));
  defineEnsure(command.command("ensure"));
  addExamples(
    command,
    "kubetrust webhook install -f manifests/ -n widgets --service widget-webhook | kubectl apply --server-side -f -",
    "kubetrust webhook ensure -n widgets --service widget-webhook --watch",
  );
}
