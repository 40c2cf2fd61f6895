// needs: nft
import assert from "node:assert/strict";
import { once } from "node:events";
import { type AddressInfo, connect, createServer } from "node:net";
import { test } from "node:test";
import { refuseNewConnections } from "../../src/system/host/firewall.ts";
import { LabNode, ok, run, until } from "../harness/lab.ts";
import { BRIDGE_ADDRESS } from "../harness/network.ts";

const client = new LabNode({ name: "client", address: "198.51.100.20", ownNetwork: true });
const server = createServer((socket) => socket.on("error", () => {}).pipe(socket)).unref();
await once(server.listen(0, "0.0.0.0"), "listening");
const { port } = server.address() as AddressInfo;

const dial = (host: string) => ["bash", "-c", `: </dev/tcp/${host}/${port}`];
/** Whether a connection is accepted: from another machine, from this one at its address, and on loopback. */
const accepted = async () =>
  [await client.run(dial(BRIDGE_ADDRESS)), await run(dial(BRIDGE_ADDRESS)), await run(dial("127.0.0.1"))].map(
    ({ status }) => status === 0,
  );

for (const [situation, host, expected] of [
  ["on every address is closed but for loopback", "127.0.0.1", [false, false, true]],
  ["on one address is closed to other machines", BRIDGE_ADDRESS, [false, true, true]],
  ["on another IPv4 address does not close this one", "198.51.100.2", [true, true, true]],
  ["on an IPv6 address does not close this one", "2001:db8::1", [true, true, true]],
] as const) {
  test(`the port of a server ${situation}`, async () => {
    const open = connect(port, BRIDGE_ADDRESS);
    await once(open, "connect");
    const closed = await refuseNewConnections({ host, port }, 60_000);
    assert.deepEqual(await accepted(), expected);
    open.end("still there");
    assert.equal(String(await once(open, "data")), "still there");
    await closed.reopen();
    assert.deepEqual([await accepted(), await ok(run(["nft", "list", "ruleset"]))], [[true, true, true], ""]);
  });
}

test("a port opens again at its time limit, though nobody asks for that", async () => {
  await refuseNewConnections({ host: "127.0.0.1", port }, 1);
  await until(async () => (await ok(run(["nft", "list", "ruleset"]))) === "", "the table to go");
});

test("an address that is not one never reaches nft", async () => {
  await assert.rejects(refuseNewConnections({ host: "1; accept", port }, 1), /not an IP address/);
});
