import assert from "node:assert/strict";
import { test } from "node:test";
import { makeAuthority, makeBundle, makeCredential } from "../../../test/harness/pki.ts";
import { graphOf } from "./model.ts";
import { brokenLinks } from "./plan.ts";
import { planPublished, withPublished } from "./published.ts";

const [current, other] = [makeAuthority("current"), makeAuthority("other")];
const roles = { apiServer: "serving", admin: "admin", frontProxyClient: "proxy" };
const credentials = Object.values(roles).map((name) => makeCredential(name, current));

for (const [use, verifier] of [
  ["joining", "joining nodes"],
  ["client", "aggregated API servers"],
  ["front-proxy", "aggregated API servers"],
]) {
  test(`a published bundle for ${use} may lose another CA, and not the one that is in use`, () => {
    const bundles = [{ ...makeBundle("published", current, other), use }];
    const graph = withPublished(graphOf(credentials, [], [], roles), bundles);
    const brokenWith = ({ certificate }) => {
      const clusterSteps = planPublished(bundles, () => [certificate], "a test");
      return brokenLinks(graph, { steps: [], clusterSteps }, new Date()).map(({ link }) => link.verifier);
    };
    assert.deepEqual([brokenWith(current), brokenWith(other)], [[], [verifier]]);
  });
}
