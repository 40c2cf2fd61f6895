import assert from "node:assert/strict";
import { test } from "node:test";
import { parseRanges } from "../approval/hosts.ts";
import { parseOrder, parseReport, REPORT_ANNOTATION } from "./messages.ts";
import { planMove } from "./move.ts";
import { DEFAULT_ADDRESS_TYPES, dialledAddress, servingNodeOf } from "./nodes.ts";

const server = (verifies, signs = true) => ({ apiServer: { caFile: "/ca.crt", verifies, signs } });

function node(name, report, { ready = "True", hostname = name } = {}) {
  const labels = name.startsWith("cp") ? { "node-role.kubernetes.io/control-plane": "" } : {};
  const annotations = report && { [REPORT_ANNOTATION]: JSON.stringify({ version: 1, ...report }) };
  const addresses = [
    { type: "InternalIP", address: "10.0.0.1" },
    { type: "Hostname", address: hostname },
  ];
  const status = { addresses, conditions: [{ type: "Ready", status: ready }] };
  return servingNodeOf({ metadata: { name, labels, annotations }, status });
}

function plan(goal, nodes, { verifiable = [], ignored = [] } = {}) {
  const survey = { nodes, verifiable: new Set(verifiable), ranges: parseRanges("10.0.0.0/24") };
  const result = planMove(survey, { goal, ignored });
  return Object.fromEntries(Object.entries(result).map(([key, list]) => [key, list.map((x) => x.name ?? x.message)]));
}

const ON = { serverTlsBootstrap: true };

for (const [situation, goal, nodes, obstacle] of [
  ["nothing signs", "enable", [node("cp", server(false, false))], /nothing signs/],
  ["a Node lists another name", "enable", [node("cp", server(false), { hostname: "x" })], /will ask for x of cp/],
  ["a worker reports an API server", "enable", [node("cp", server(false)), node("w", server(false))], /on w, without/],
  ["an agent can't make the change", "enable", [node("cp", { ...server(false), cannotEnable: "no" })], /^cp: no$/],
  ["no Node is of the control plane", "enable", [node("w", {})], /no Node has the label/],
  ["an API server's manifest can't be read", "disable", [node("cp", {}), node("w", ON)], /no manifest .* on cp/],
  ["a verifying API server is down", "disable", [node("cp", server(true), { ready: "Unknown" })], /may still verify/],
  ["an API server has no agent", "disable", [node("cp"), node("w", ON)], /no agent answers on cp/],
]) {
  test(`${goal} changes nothing if ${situation}`, () => {
    const { obstacles } = plan(goal, nodes);
    assert.equal(obstacles.length, 1, obstacles.join());
    assert.match(obstacles[0], obstacle);
  });
}

test("without an approver, enable changes nothing even if no kubelet can change now", () => {
  for (const cp of [node("cp", { ...ON, ...server(false) }), node("cp", server(false), { ready: "False" })]) {
    const survey = { nodes: [cp], verifiable: new Set(), ranges: undefined };
    const { obstacles } = planMove(survey, { goal: "enable", ignored: [] });
    assert.match(obstacles.map(({ message }) => message).join(), /approver .* does not run/);
  }
});

test("a worker that joined with a good certificate needs no agent, and disable names it", () => {
  const nodes = [node("cp", { ...ON, ...server(false) }), node("w")];
  const { kubelets, apiServers, obstacles } = plan("enable", nodes, { verifiable: ["w"] });
  assert.deepEqual([kubelets, apiServers, obstacles], [[], ["cp"], []]);
  assert.match(plan("disable", nodes, { verifiable: ["w"] }).warnings.join(), /no agent answers on w/);
});

test("an ignored node holds nothing back, and is named", () => {
  const nodes = [node("cp", server(false)), node("w", {}, { ready: "False" })];
  assert.equal(plan("enable", nodes).held.length, 1);
  const { held, warnings } = plan("enable", nodes, { ignored: ["w"] });
  assert.deepEqual(held, []);
  assert.match(warnings.join(), /ignoring w/);
});

test("the API server dials the first type of address that a Node has", () => {
  const types = [DEFAULT_ADDRESS_TYPES, ["ExternalIP", "InternalIP"], ["ExternalIP"]];
  assert.deepEqual(
    types.map((each) => dialledAddress(node("w"), each)),
    ["w", "10.0.0.1", undefined],
  );
});

test("a damaged report counts as none, and a newer order is refused", () => {
  for (const text of [undefined, "", "{", "null", "[]", '{"version":2}']) assert.equal(parseReport(text), undefined);
  assert.throws(() => parseOrder('{"version":2,"action":"report"}'), /from a newer kubetrust/);
});
