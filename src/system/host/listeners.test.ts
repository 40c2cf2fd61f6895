import assert from "node:assert/strict";
import { once } from "node:events";
import { connect, createServer } from "node:net";
import { test } from "node:test";
import { listenerOn } from "./listeners.ts";

async function listen(port = 0) {
  const server = createServer((socket) => socket.unref())
    .listen(port, "127.0.0.1")
    .unref();
  await once(server, "listening");
  return server;
}

test("each of many listeners is found, a connection is not, and a new listener on a port has a new name", async () => {
  const servers = await Promise.all(Array.from({ length: 60 }, () => listen()));
  const ports = servers.map((server) => server.address().port);
  const client = connect(ports[0], "127.0.0.1").unref();
  await once(client, "connect");
  const names = ports.map(listenerOn);
  assert.equal(new Set(names.filter(Boolean)).size, 60);
  assert.equal(listenerOn(client.localPort), undefined);

  await once(servers[1].close(), "close");
  assert.equal(listenerOn(ports[1]), undefined);
  await listen(ports[1]);
  assert.ok(![undefined, names[1]].includes(listenerOn(ports[1])));
});
