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
  repeatableOption,
  validityOption,
} from "../options/common.ts";
import { addManagementOptions } from "../options/management.ts";
import type { RotateFlags } from "./flags.ts";
import { newCaKeyOption } from "./new-keys.ts";
import { rotate } from "./phases.ts";
import { parseCommonName, writeRequest } from "./request.ts";
import { dropChain, exportRotation, extend } from "./single-steps.ts";
import { showRotation } from "./status.ts";

const MODES = ["resume", "abort", "extend", "from", "export", "exportPublic", "dropCrossSigned", "status"];

function keyIdOption(flags: string, description: string): Option {
  return repeatableOption<string[]>(flags, description, (text, previous = []) => [...previous, parseKeyId(text)]);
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
    .option("-y, --yes", "do not ask for confirmation")
    .option("--dry-run", "print the whole plan and change nothing")
    .addOption(new Option("--until <phase>", "pause after this phase").choices(PHASES))
    .option("--wait", "wait for other nodes, tokens and pods, instead of exiting")
    .option("--compromised", "the old key has leaked: do not cross-sign with it, and keep it in no backup")
    .addOption(
      listOption(
        "--also-update <kubeconfig>",
        "a copy of admin.conf to update as well; ~/.kube/config is updated without this flag",
      ),
    )
    .optionsGroup("Instead of starting a rotation:")
    .addOption(mode("--status", "show the rotation's progress on this node", ...asksNothing))
    .addOption(mode("--resume", "continue the rotation that is under way, and never start one", "newCert", "newKey"))
    .addOption(mode("--abort", "return to the old CA; this is possible until the retire phase", ...asksNothing))
    .addOption(
      mode("--extend", "reissue the CA with a later expiry date and the same key", "until", "newKey", "newCaKey"),
    )
    .addOption(
      mode(
        "--drop-cross-signed",
        "stop serving the cross-signed certificate; clients that trust only an earlier CA then fail",
        ...asksNothing,
      ),
    )
    .optionsGroup("The new CA:")
    .addOption(validityOption("--validity <duration>", "the new CA's lifetime", "10y"))
    .addOption(keyTypeOption("that of the old CA"))
    .option("--new-cert <file>", "use this certificate as the new CA, such as a corporate intermediate")
    .option("--new-key <file>", "the key of --new-cert")
    .addOption(newCaKeyOption())
    .addOption(
      new Option(
        "--request <file>",
        "only write a signing request for the new CA; pass the signed certificate to --new-cert later",
      ).conflicts([...MODES, "until", "newCert", "newKey", "compromised", "retire"]),
    )
    .addOption(
      parsedOption("--common-name <name>", "the common name in the request that --request writes", parseCommonName),
    )
    .option(
      "--allow-client-ca",
      "accept a --new-cert that also issues a named (SNI) serving certificate, although it will then authenticate clients",
    )
    .optionsGroup("Several nodes:")
    .addOption(
      mode(
        "--export <file>",
        "write the rotation with its new keys, for the other control-plane nodes and etcd hosts",
        ...asksNothing,
      ),
    )
    .addOption(mode("--export-public <file>", "write the rotation without keys, for workers", ...asksNothing))
    .addOption(mode("--from <file>", "join the rotation that another node has exported", "newCert", "newKey"))
    .optionsGroup("When the rotation stops to wait or ask:")
    .addOption(
      listOption(
        "--ignore <name>",
        "do not wait for this node, etcd member, credential, token Secret or pod, or for cluster-api; it may lose access at retire",
      ),
    )
    .option("--offline", "do not call the API server or check the other nodes; use it when the API server is down")
    .option(
      "--clients-ready",
      "confirm that every client trusts the new CA, so that no cross-signed certificate is needed; on an etcd host that finds no API server, confirm that etcd's clients are ready for each phase of this run",
    )
    .addOption(
      durationOption(
        "--settle <duration>",
        "how long to wait between the switch and retire phases (default: 24h10m for sa, or 1h if compromised; 5m with other nodes)",
      ),
    )
    .addOption(
      keyIdOption(
        "--keep-ca <key-id>",
        "keep trusting this other CA; with --compromised, every other CA needs --keep-ca or --drop-ca",
      ),
    )
    .addOption(
      keyIdOption("--drop-ca <key-id>", "also stop trusting this other CA in the retire phase").conflicts([
        "abort",
        "extend",
        "dropCrossSigned",
      ]),
    )
    .addOption(
      keyIdOption(
        "--retire <key-id>",
        "the CA to retire when two are trusted, such as after the rotation's state was lost",
      ).conflicts([...MODES, "newCert", "newKey", "newCaKey", "keyType"]),
    )
    .addOption(caKeyOption());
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
