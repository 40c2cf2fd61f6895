import assert from "node:assert/strict";
import { test } from "node:test";
import { servingRequest } from "../../../../../test/kubelets/serving-requests.ts";
import { readNodeRequest } from "./request.ts";

const read = (hosts, { subject = "w1", ...spec } = {}) =>
  readNodeRequest(
    servingRequest("csr", subject, hosts, { username: "system:node:w1", groups: ["system:nodes"], ...spec }),
  );

test("names and addresses are read in one spelling, once each", () => {
  const { nodeName, names, addresses } = read(["w1", "W1.", "10.0.0.1", "::ffff:a00:1", "FD00:0::1"]);
  assert.deepEqual([nodeName, names, addresses], ["w1", ["w1"], ["10.0.0.1", "fd00::1"]]);
});

for (const [situation, hosts, spec, expected] of [
  ["a user with a node's name but not its group", ["w1"], { groups: ["system:authenticated"] }, "pending NotFromNode"],
  ["a bootstrap token in the nodes' group", ["w1"], { username: "system:bootstrap:abcdef" }, "pending NotFromNode"],
  ["another node's subject, which older API servers admit", ["w1"], { subject: "w2" }, "denied WrongSubject"],
  ["no name at all", [], {}, "denied InvalidRequest"],
  ["a damaged request", ["w1"], { request: btoa("text") }, "denied InvalidRequest"],
  ["a partial wildcard", ["w*"], {}, "denied ForbiddenName"],
  ["a Service's full name", ["db.shop.svc.cluster.local"], {}, "denied ForbiddenName"],
]) {
  test(`${expected}: ${situation}`, () => {
    const { verdict, reason } = read(hosts, spec);
    assert.equal(`${verdict} ${reason}`, expected);
  });
}
