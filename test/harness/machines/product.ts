// kubetrust in the forms that reach a real node: the air-gap file, and the image.
import { readFileSync, realpathSync } from "node:fs";
import { dirname, join, posix } from "node:path";
import { program, repository, scratch } from "../context.ts";
import { ok, run } from "../process.ts";
import { RELEASES, releaseProgram } from "../releases.ts";
import { debianRoot, layer, nodeLayers, REGISTRY, writeArchive } from "./images.ts";
import type { Machine } from "./machine.ts";

export const IMAGE = `${REGISTRY}/kubetrust`;

/** The built checkout of the latest release. The suite must need `releases`. */
export function releasedCheckout(): string {
  return dirname(dirname(realpathSync(program(releaseProgram(RELEASES.at(-1)!)))));
}

const airGapFolders = new Map<string, string>();

/** A folder with the two files of `npm run air-gap`. */
export async function airGapFolder(checkout = repository): Promise<string> {
  if (!airGapFolders.has(checkout)) {
    const folder = scratch("air-gap");
    await ok(run([process.execPath, join(checkout, "scripts/air-gap.mjs"), "--out", join(folder, "kubetrust")]));
    airGapFolders.set(checkout, folder);
  }
  return airGapFolders.get(checkout)!;
}

/** Installs the air-gap file, and has it unpack itself. */
export async function installKubetrust(machine: Machine, checkout = repository, name = "kubetrust"): Promise<void> {
  const script = 'install -m 755 "$1/kubetrust" "/usr/local/bin/$2"; "$2" --version; sync';
  await machine.sh(script, await airGapFolder(checkout), name);
}

/**
 * An archive of the image `IMAGE:tag`, with the files, user, entry point and command of the last stage of the checkout's
 * Dockerfile. The base is this harness's own, and the files of earlier stages come from the checkout and from Debian 13.
 */
export function kubetrustImage(tag: string, checkout = repository): string {
  const stage = readFileSync(join(checkout, "deploy/Dockerfile"), "utf8")
    .split(/^FROM .*$/m)
    .at(-1)!;
  const sources: Record<string, (path: string) => string> = {
    context: (path) => join(checkout, path),
    build: (path) => join(checkout, posix.relative("/src", path)),
    tools: (path) => join(debianRoot(), path),
  };
  const files: Record<string, string> = {};
  const config = { Entrypoint: [] };
  // The empty folder for the compile cache is left out, since the chart's pods have a read-only root file system.
  for (const line of stage.split("\n").filter((each) => /^(?!#|COPY --chown=)./.test(each))) {
    const [, instruction, rest] = /^(\S+) (.*)$/.exec(line)!;
    const [, from = "context", source, target] = /^(?:--from=(\w+) )?([^- ]\S*) (\S+)$/.exec(rest!) ?? [];
    if (instruction === "COPY" && source && target && sources[from]) {
      files[target.endsWith("/") ? target + posix.basename(source) : target] = sources[from](source);
    } else if (instruction === "USER") Object.assign(config, { User: rest });
    else if (instruction === "ENTRYPOINT") config.Entrypoint = JSON.parse(rest!);
    else if (instruction === "CMD") Object.assign(config, { Cmd: JSON.parse(rest!) });
    else throw new Error(`the harness does not know this line of the Dockerfile: ${line}`);
  }
  const layers = [...nodeLayers().map((each) => ({ ...each, preloaded: true })), layer(files)];
  return writeArchive([{ names: [`${IMAGE}:${tag}`], layers, config }]);
}
