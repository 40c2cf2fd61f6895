// What this process has read and changed, noted where it happens, so that even a failure's report can state it.

let changed = false;
let mayHaveChanged = false;
let nodeName: (() => string) | undefined;
let beforeSignal: ((signal: NodeJS.Signals) => Promise<void>) | undefined;

/** Call this once a file, a process, a key in a signer or an object in the API has changed. */
export function noteChange(): void {
  changed = true;
}

/** Call this when a change was asked for, and it is not known whether it was made. */
export function notePossibleChange(): void {
  mayHaveChanged = true;
}

/** Runs `use`, whose writes only carry messages and so are no change. Nothing else may write meanwhile. */
export async function withoutNotingChanges<T>(use: () => Promise<T>): Promise<T> {
  const before = [changed, mayHaveChanged] as const;
  try {
    return await use();
  } finally {
    [changed, mayHaveChanged] = before;
  }
}

/** Whether this process has changed anything, or undefined if that is not known. */
export function hasChanged(): boolean | undefined {
  return changed || (mayHaveChanged ? undefined : false);
}

/** The name is worked out only if a report asks for it. */
export function noteNode(name: () => string): void {
  nodeName = name;
}

/** The name of the node that was last read, if its kubelet has a certificate. */
export function notedNodeName(): string | undefined {
  return nodeName?.();
}

export function reportSignalsWith(report: (signal: NodeJS.Signals) => Promise<void>): void {
  beforeSignal = report;
}

/** Ends the process by a signal that it has caught and no longer listens for. */
export async function endBySignal(signal: NodeJS.Signals): Promise<void> {
  await beforeSignal?.(signal);
  process.kill(process.pid, signal);
}
