// A user's project, whose only packages are the packed kubetrust and Node's types.
import { mkdirSync, realpathSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { program, repository, scratch } from "./context.ts";
import { ok, run } from "./process.ts";

/** Compiles one TypeScript module strictly, and gives the path of the result. It needs `packed`. */
export async function compileAgainstPackage(source: string): Promise<string> {
  const project = scratch("consumer");
  mkdirSync(join(project, "node_modules/@types"), { recursive: true });
  symlinkSync(join(realpathSync(program("kubetrust")), "../.."), join(project, "node_modules/kubetrust"));
  symlinkSync(join(repository, "node_modules/@types/node"), join(project, "node_modules/@types/node"));
  writeFileSync(join(project, "main.mts"), source);
  const flags = [
    "--strict",
    "--exactOptionalPropertyTypes",
    "--module",
    "nodenext",
    "--target",
    "es2023",
    "--lib",
    "es2023",
  ];
  await ok(run([join(repository, "node_modules/.bin/tsc"), ...flags, "--types", "node", "main.mts"], { cwd: project }));
  return join(project, "main.mjs");
}
