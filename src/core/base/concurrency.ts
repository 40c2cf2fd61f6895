/** Runs `work` on each value, with at most `limit` at once. */
export async function forEachLimited<T>(
  values: Iterable<T>,
  limit: number,
  work: (value: T) => Promise<void>,
): Promise<void> {
  const pending = [...values].values();
  const worker = async (): Promise<void> => {
    for (const value of pending) await work(value);
  };
  await Promise.all(Array.from({ length: limit }, worker));
}
