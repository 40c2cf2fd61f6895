import assert from "node:assert/strict";
import { test } from "node:test";
import { CONFIG_MAPS, SECRETS } from "../../kube/resources.ts";
import { Dependencies } from "./dependencies.ts";

const ref = { namespace: "a", name: "b" };
const at = (version) => ({ metadata: { ...ref, resourceVersion: String(version) } });

/** A key whose pass reads version 5 and writes version 7, while the watch says `during`. */
async function afterPass(t, during = []) {
  const dependencies = new Dependencies({ get: async () => at(5), replace: async () => at(7) });
  const wake = t.mock.fn();
  await dependencies.track("key", wake, async (objects) => {
    const read = await objects.get(SECRETS, ref);
    for (const version of during) dependencies.changed(SECRETS, at(version), false);
    await objects.replace(SECRETS, read);
  });
  return { dependencies, wake, wakes: () => wake.mock.callCount() };
}

test("the echo of a pass's own write wakes nobody, whether it comes early or late", async (t) => {
  const { dependencies, wakes } = await afterPass(t, [5, 7]);
  dependencies.changed(SECRETS, at(7), false);
  dependencies.changed(CONFIG_MAPS, at(9), false);
  assert.equal(wakes(), 0);
});

test("another's write wakes the key, even one that is heard before the pass ends", async (t) => {
  const { dependencies, wakes } = await afterPass(t, [7, 8]);
  assert.equal(wakes(), 1);
  dependencies.changed(SECRETS, at(9), true);
  assert.equal(wakes(), 2);
});

test("a key that no longer reads an object is not woken for it", async (t) => {
  const { dependencies, wake, wakes } = await afterPass(t);
  await dependencies.track("key", wake, async () => {});
  dependencies.changed(SECRETS, at(9), false);
  assert.equal(wakes(), 0);
});
