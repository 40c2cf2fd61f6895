// The agent shares a small machine with a control plane, for months, and sleeps nearly all of that time.
import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";

/** V8's compilers would add 20 MB of machine code and working space, a little with each renewal. */
const FLAGS = ["--no-opt", "--no-maglev", "--no-sparkplug", "--optimize-for-size", "--semi-space-growth-factor=1"];

/**
 * Makes V8 favour memory over speed, and returns a function that collects garbage. Certificates, keys and TLS contexts
 * live outside the JavaScript heap, where V8 does not see them accumulate.
 */
export function limitMemory(): () => void {
  for (const flag of [...FLAGS, "--expose-gc"]) setFlagsFromString(flag);
  return runInNewContext("gc");
}
