import { setFlagsFromString } from "node:v8";

/** For a command on one node's files. It ends before optimised code could pay for its compilation. */
export function expectShortRun(): void {
  setFlagsFromString("--no-opt");
  setFlagsFromString("--no-maglev");
}
