import { type Command, Option } from "commander";
import { InputError } from "../../../core/base/errors.ts";
import { parseKeyId } from "../../../features/rotation/plan/anchors.ts";
import { PHASES } from "../../../features/rotation/plan/model.ts";
import { NodeFiles } from "../../../system/host/files.ts";
import { requireManagementKubeconfig } from "../../../system/node/cluster-api/management.ts";
import { requireAllowed } from "../../../system/transaction/write-guard.ts";
import { caKeyOption } from "../options/ca-key.ts";
import { addRestartOptions } from "../options/change.ts";
import {
  addExamples,
  addNodeOptions,
  durationOption,
  keyTypeOption,
  listOption,
  outputOption,
  parsedOption,
  validityOption,
} from "../options/common.ts";
import { addManagementOptions } from "../options/management.ts";
import type { RotateFlags } from "./flags.ts";
import { newCaKeyOption } from "./new-keys.ts";
import { showRotation } from "./output.ts";
import { rotate } from "./phases.ts";
import { parseCommonName, writeRequest } from "./request.ts";
import { dropChain, exportRotation, extend } from "./single-steps.ts";

const MODES = ["resume", "abort", "extend", "from", "export", "exportPublic", "dropCrossSigned", "status"];

function keyIdOption(flags: string, description: string): Option {
  return parsedOption<string[]>(flags, `${description} (repeatable)`, (text, previous = []) => [
    ...previous,
    parseKeyId(text),
  ]);
}

export function define(command: Command): void {
  const mode = (flags: string, description: string, ...alsoConflicts: string[]): Option => {
    const option = new Option(flags, description);
    return option.conflicts([
      ...MODES.filter((name) => name !== option.attributeName()),
      "compromised",
      "keyType",
      ...alsoConflicts,
    ]);
  };
  const asksNothing = ["until", "newCert", "newKey", "newCaKey"];
  command
    .argument("[targets...]", "ca, etcd-ca, front-proxy-ca, sa or all (default: ca, or the rotation that is under way)")
    .option("-y, --yes", "do not ask first")
    .option("--dry-run", "print the whole plan and change nothing")
    .addOption(new Option("--until <phase>", "pause after this phase").choices(PHASES))
    .addOption(mode("--resume", "continue the rotation that is under way, and never start one", "newCert", "newKey"))
    .addOption(mode("--status", "show where this node stands", ...asksNothing))
    .addOption(mode("--abort", "return to the old CA, from any point before retire", ...asksNothing))
    .addOption(mode("--extend", "only give the CA a later end, with the same key", "until", "newKey", "newCaKey"))
    .option("--compromised", "the old key has leaked: no cross-signing, and no backup keeps it")
    .option("--new-cert <file>", "bring the new CA, such as a corporate intermediate")
    .option("--new-key <file>", "the key of --new-cert")
    .addOption(caKeyOption())
    .addOption(newCaKeyOption())
    .addOption(
      new Option(
        "--request <file>",
        "only write a request for the new CA, whose answer is given to --new-cert",
      ).conflicts([...MODES, "until", "newCert", "newKey", "compromised", "retire"]),
    )
    .addOption(parsedOption("--common-name <name>", "the name that --request asks for", parseCommonName))
    .option("--allow-client-ca", "let --new-cert be an issuer of a named serving certificate")
    .addOption(keyIdOption("--keep-ca <key-id>", "another CA that stays trusted; --compromised asks about each"))
    .addOption(
      keyIdOption("--drop-ca <key-id>", "another CA that retire drops too").conflicts([
        "abort",
        "extend",
        "dropCrossSigned",
      ]),
    )
    .addOption(
      keyIdOption("--retire <key-id>", "the CA to retire where two are trusted, as after the state was lost").conflicts(
        [...MODES, "newCert", "newKey", "newCaKey", "keyType"],
      ),
    )
    .addOption(validityOption("--validity <duration>", "the new CA's lifetime", "10y"))
    .addOption(keyTypeOption("that of the old CA"))
    .option(
      "--clients-ready",
      "every client has the new CA: continue without a cross-signed one, or drop it; for an etcd that shows no API server, its clients are ready for each phase of this run",
    )
    .addOption(
      durationOption(
        "--settle <duration>",
        "the time between switch and retire (default: 24h10m for sa, or 1h if compromised; 5m with other nodes)",
      ),
    )
    .addOption(
      listOption("--ignore <name>", "a node, etcd member, credential, token Secret or pod to skip, or cluster-api"),
    )
    .addOption(
      listOption("--also-update <kubeconfig>", "a copy of admin.conf that follows, as ~/.kube/config does by itself"),
    )
    .addOption(
      mode(
        "--export <file>",
        "write the rotation with its new keys, for the other control-plane nodes and hosts of etcd",
        ...asksNothing,
      ),
    )
    .addOption(mode("--export-public <file>", "write the rotation without keys, for workers", ...asksNothing))
    .addOption(mode("--from <file>", "join the rotation that another node has exported", "newCert", "newKey"))
    .option("--wait", "wait for other nodes, tokens and pods, instead of stopping there")
    .option("--offline", "do not call the API server, and do not check the other nodes")
    .addOption(
      mode("--drop-cross-signed", "stop serving the chain for clients that know only an earlier CA", ...asksNothing),
    );
  addNodeOptions(addRestartOptions(addManagementOptions(command)))
    .addOption(outputOption())
    .action(run);
  addExamples(
    command,
    "kubetrust rotate-ca --dry-run",
    "kubetrust rotate-ca ca etcd-ca front-proxy-ca --until trust",
    "kubetrust rotate-ca --resume",
    "kubetrust rotate-ca all --extend",
    "kubetrust rotate-ca --new-cert corporate.crt --new-key corporate.key",
    "kubetrust rotate-ca --new-ca-key ca=vault://transit/kubernetes-ca",
  );
}

async function run(targets: readonly string[], flags: RotateFlags): Promise<void> {
  requireManagementKubeconfig(flags);
  const files = new NodeFiles(flags.root);
  if (flags.status) return showRotation(files, flags);
  requireAllowed(files, flags, "rotate");
  if (flags.extend) return extend(files, targets, flags);
  if (flags.dropCrossSigned) return dropChain(files, flags);
  if (flags.export !== undefined || flags.exportPublic !== undefined) return exportRotation(files, flags);
  if (flags.request !== undefined) return writeRequest(files, targets, flags.request, flags);
  if (flags.commonName !== undefined) throw new InputError("--common-name goes with --request");
  if (flags.newCert === undefined && flags.newKey !== undefined)
    throw new InputError("--new-cert and --new-key go together");
  if (flags.retire && targets.length > 0)
    throw new InputError("--retire takes no targets: the key id says which CA it is");
  return rotate(files, targets, flags);
}
