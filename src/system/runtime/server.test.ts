import assert from "node:assert/strict";
import { test } from "node:test";
import { Gauge, Registry } from "prom-client";
import { KubetrustError } from "../../core/base/errors.ts";
import { createLog } from "./log.ts";
import { parseListenAddress, startServer } from "./server.ts";

test("addresses are read as Go programs take them", () => {
  assert.deepEqual([":80", " 80 ", "127.0.0.1:0", "[::1]:80"].map(parseListenAddress), [
    { host: undefined, port: 80 },
    { host: undefined, port: 80 },
    { host: "127.0.0.1", port: 0 },
    { host: "::1", port: 80 },
  ]);
  for (const bad of ["", "localhost", ":70000", "http://a:80"]) assert.throws(() => parseListenAddress(bad), /not an/);
});

test("the server answers probes and scrapes, and survives a collector that throws", async (t) => {
  const registry = new Registry();
  let fault = "not listed yet";
  new Gauge({ name: "up", help: "Up.", registers: [registry], collect: () => assert.ok(!fault) });
  const server = await startServer({ listen: parseListenAddress("127.0.0.1:0"), registry, unready: () => fault });
  t.after(() => server.close());
  const get = async (path) => {
    const response = await fetch(`http://127.0.0.1:${server.port}${path}`);
    return `${response.status} ${await response.text()}`;
  };
  assert.equal(await get("/healthz"), "200 ok\n");
  assert.equal(await get("/readyz"), "503 not listed yet\n");
  assert.match(await get("/metrics"), /^500/);
  fault = undefined;
  assert.equal(await get("/readyz?verbose"), "200 ok\n");
  assert.match(await get("/metrics"), /^200 .*^up 0$/ms);
  assert.match(await get("/other"), /^404/);
  const listen = { host: "127.0.0.1", port: server.port };
  await assert.rejects(startServer({ listen, registry }), /another program listens there/);
});

test("a logged error is one line, without its cause", () => {
  const lines = [];
  const error = new KubetrustError("refused\nfake line", { fix: "retry", cause: new Error("Bearer secret") });
  createLog("info", { write: (line) => lines.push(line) }).error({ error }, "failed");
  assert.match(lines.join(""), /^[^\n]*\n$/);
  const { time: _, ...rest } = JSON.parse(lines[0]);
  assert.deepEqual(rest, { level: "error", msg: "failed", error: { message: "refused\nfake line", fix: "retry" } });
});
