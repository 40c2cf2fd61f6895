import assert from "node:assert/strict";
import { test } from "node:test";
import { KubetrustError } from "../../../core/base/errors.ts";
import { holdFailure } from "./hold.ts";
import { staleTokenHold } from "./stale-tokens.ts";

// A real API server counts a token only an hour after its issue.
const holdWith = (text) => staleTokenHold({ api: (use) => use({ get: async () => undefined, text }) }, "rotation");

test("clients with stale tokens need the user, and an API server that does not answer is waited for", async () => {
  assert.equal(await holdWith(async () => "serviceaccount_stale_tokens_total 0\n"), undefined);
  assert.equal(holdFailure(await holdWith(async () => "serviceaccount_stale_tokens_total 3\n")), "needs-action");
  assert.equal(holdFailure(await holdWith(() => Promise.reject(new KubetrustError("no answer")))), "waiting");
});
