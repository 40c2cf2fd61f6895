// needs: etcd-3.5, openssl
// takes: 90s
// run by: test:long
// Three hosts of etcd alone, of which only the first has the CA's key. The tests share them, in order.
import assert from "node:assert/strict";
import { appendFileSync, chownSync, writeFileSync } from "node:fs";
import { before, test } from "node:test";
import { kubesprayPki, SSL, Writer } from "../harness/etcd.ts";
import { type LabNode, ok, scratch } from "../harness/lab.ts";
import {
  certificateOf,
  createHost,
  etcdctl,
  exported,
  findings,
  healthy,
  held,
  ownership,
  rotate,
  startMembers,
  takeEvents,
  UID,
  without,
} from "./hosts.ts";

const members = [1, 2, 3].map((n) => ({ name: `e${n}`, address: `198.51.100.1${n}` }));
const pki = kubesprayPki(members);
const nodes: LabNode[] = [];
let first: LabNode;
let others: LabNode[];
const UNHARMED = { lost: [], failures: [], refusals: [] };

const clientFiles = () => {
  const [ca, cert, key] = ["ca", "admin-e1", "admin-e1-key"].map((stem) => first.read(`${SSL}/${stem}.pem`));
  return { ca: ca!, cert: cert!, key: key! };
};

/** No member stops while another is down. */
function assertOneAtATime(events: string[], restarts: number): void {
  const stopped = events.filter((event) => event.startsWith("stop")).map((event) => event.split(" ")[1]);
  assert.deepEqual(
    events,
    stopped.flatMap((name) => [`stop ${name}`, `ready ${name}`]),
  );
  assert.equal(stopped.length, restarts);
}

before(async () => {
  for (const [index, host] of members.entries())
    nodes.push(await createHost(host, { members, files: index === 0 ? pki : without(pki, /^ca-key/) }));
  [first, ...others] = nodes as [LabNode, ...LabNode[]];
  await startMembers(nodes);
});

test("status, doctor, inventory and the agent's metrics need no flag", async () => {
  const names = async (node) =>
    JSON.parse(await ok(node.kubetrust(["status", "-o", "json"]))).certificates.map(({ name }) => name);
  assert.deepEqual(await names(others[0]), ["etcd-admin", "etcd-server"]);
  const copies = ["etcd-admin-e2", "etcd-admin-e3", "etcd-member-e2", "etcd-member-e3"];
  assert.deepEqual(await names(first), ["etcd-admin", "etcd-server", ...copies]);
  for (const node of nodes) assert.deepEqual(await findings(node, "--live"), []);
  assert.match(await ok(first.kubetrust(["inventory", "-o", "csv"])), /member-e1\.pem/);
  await ok(others[0]!.kubetrust(["agent", "--once", "--textfile", "/run/etcd.prom"]));
  assert.match(others[0]!.read("/run/etcd.prom"), /^x509_cert_not_after\{filename="member-e2\.pem".*"external"\} \d+/m);
});

test("renew and the agent keep owners and modes, and restart nothing", async () => {
  const [owners, copy] = [ownership(first), first.read(`${SSL}/member-e2.pem`)];
  const writer = new Writer(members, clientFiles());
  const { served } = JSON.parse(await ok(first.kubetrust(["renew", "--keep-key", "-o", "json"])));
  assert.deepEqual(served, [{ component: "etcd", certificate: "etcd-server" }]);
  await ok(first.kubetrust(["agent", "--once", "--validity", "30d"]));
  assert.ok(Date.parse(certificateOf(first, "member-e1").validTo) < Date.now() + 31 * 86_400_000);
  assert.deepEqual(await writer.stop(), UNHARMED);
  assert.deepEqual([ownership(first), takeEvents(), await findings(first, "--live")], [owners, [], []]);
  assert.equal(first.read(`${SSL}/member-e2.pem`), copy, "another host's certificate keeps its hundred years");
});

test("a host without the CA's key is renewed by a request", async () => {
  const [node, folder] = [others[0]!, scratch("request")];
  const old = certificateOf(node, "member-e2").serialNumber;
  await ok(node.kubetrust(["csr", "etcd-server", "--out-dir", folder]));
  const sign = `openssl x509 -req -in etcd-server.csr -copy_extensions copy -days 365 -out etcd-server.crt`;
  await ok(first.run(["sh", "-c", `${sign} -CA ${SSL}/ca.pem -CAkey ${SSL}/ca-key.pem`], { cwd: folder }));
  await ok(node.kubetrust(["import", `${folder}/etcd-server.crt`]));
  assert.notEqual(certificateOf(node, "member-e2").serialNumber, old);
  assert.deepEqual([await findings(node, "--live"), takeEvents()], [[], []]);
});

test("a member that could not start again is not restarted, and doctor's fix cures it", async () => {
  const [node, key] = [others[1]!, `${SSL}/member-e3-key.pem`];
  chownSync(node.path(key), 0, 0);
  assert.match(
    (await node.kubetrust(["restart", "etcd"])).stderr,
    /refusing to restart etcd.*as etcd, who may not read/,
  );
  const [{ code, fix }] = await findings(node);
  assert.equal(code, "cannot-start");
  await ok(node.run(["sh", "-c", fix]));
  assert.equal(ownership(node)["member-e3-key.pem"], `${UID}:0 100640`);

  const settings = node.read("/etc/etcd.env");
  appendFileSync(node.path("/etc/etcd.env"), "ETCD_PEER_KEY_FILE=/etc/gone.pem\n");
  assert.match(
    (await node.kubetrust(["restart", "etcd"])).stderr,
    /gone\.pem does not exist \(see ETCD_PEER_CERT_FILE/,
  );
  writeFileSync(node.path("/etc/etcd.env"), settings);
  assert.deepEqual([await findings(node, "--live"), takeEvents()], [[], []]);
});

test("an abort after switch puts back the certificates of a host that can't sign them", async () => {
  const before = others.map((node) => node.snapshot(SSL));
  const writer = new Writer(members, clientFiles());
  await ok(rotate(first, "etcd-ca", "--until", "trust"));
  const file = await exported(first);
  for (const node of others) await ok(rotate(node, "--from", file, "--until", "trust"));
  writer.files = clientFiles();
  await ok(rotate(others[0]!, "--resume", "--until", "switch", "--clients-ready"));
  assert.match((await held(first, "--abort")).message, /^cannot withdraw yet: the etcd member e2 presents .* new CA$/);
  for (const node of others) await ok(rotate(node, "--abort"));
  assert.match(await ok(rotate(first, "--resume")), /^Aborted/);
  assert.deepEqual(await writer.stop(), UNHARMED);
  assert.deepEqual(
    others.map((node) => node.snapshot(SSL)),
    before,
  );
  assertOneAtATime(takeEvents(), 6);
});

test("etcd-ca is rotated under writes, each phase only once every member is ready for it", async () => {
  const [owners, oldClient] = [nodes.map(ownership), clientFiles()];
  const writer = new Writer(members, oldClient);
  assert.match((await rotate(others[0]!, "etcd-ca")).stderr, /start on the host that has that key/);
  assert.match((await rotate(first)).stderr, /only a rotation of etcd-ca can start here/);
  const early = await held(first, "etcd-ca");
  assert.deepEqual(early.nodes, ["e2", "e3"]);
  assert.match(early.message, /^cannot switch yet: the etcd member e2 does not accept the new CA/);

  // The hosts run at once, as under Ansible.
  const file = await exported(first);
  await Promise.all(others.map((node) => ok(rotate(node, "--from", file, "--until", "trust"))));
  writer.files = clientFiles();
  assert.match((await held(first, "--resume")).fix, /--until switch --clients-ready$/);
  assert.deepEqual((await held(first, "--resume", "--clients-ready")).nodes, ["e2", "e3"]);
  writer.files = clientFiles();
  await Promise.all(others.map((node) => ok(rotate(node, "--resume", "--until", "switch", "--clients-ready"))));
  await Promise.all(nodes.slice(0, 2).map((node) => ok(rotate(node, "--resume", "--clients-ready"))));
  assert.match((await held(nodes[2]!, "--abort")).message, /can't be aborted: the etcd member e1 has retired/);
  assert.match(await ok(rotate(nodes[2]!, "--resume", "--clients-ready")), /^Rotated etcd-ca/);

  assert.deepEqual(await writer.stop(), UNHARMED);
  assertOneAtATime(takeEvents(), 6);
  assert.deepEqual(nodes.map(ownership), owners, "no host gains or loses a file, the CA's key included");
  const ca = certificateOf(first, "ca");
  for (const stem of ["member-e1", "member-e3", "admin-e2"]) assert.ok(certificateOf(first, stem).verify(ca.publicKey));
  assert.equal(certificateOf(others[1]!, "member-e3").validTo, ca.validTo, "a long-lived certificate stays so");
  for (const node of nodes) {
    assert.deepEqual(await findings(node, "--live"), []);
    node.write("/run/old.pem", oldClient.cert + oldClient.key);
    const old = ["--cert=/run/old.pem", "--key=/run/old.pem", "--command-timeout=300ms", "--dial-timeout=300ms"];
    assert.notEqual((await etcdctl(node, ...old, "get", "x")).status, 0);
  }
  assert.equal(await ok(etcdctl(first, "get", "--prefix", "--keys-only", "/kubetrust/")), "");
});

test("a member that the quorum needs keeps running, and one that was stopped is not started", async () => {
  const stopped = others[1]!;
  await ok(stopped.run(["systemctl", "stop", "etcd"]));
  await healthy(nodes.slice(0, 2));
  takeEvents();
  const { owed } = JSON.parse(await ok(rotate(first, "etcd-ca", "--extend", "--validity", "20y", "-o", "json")));
  assert.match(owed[0].obstacle, /no quorum without this node.*not healthy: e3;/);
  const { stderr } = await rotate(stopped, "etcd-ca", "--extend", "--new-cert", first.path(`${SSL}/ca.pem`));
  assert.match(stderr, /etcd is stopped, and kubetrust does not start it/);
  assert.deepEqual(takeEvents(), []);

  const [{ fix }] = await findings(stopped, "--live");
  await ok(stopped.run(["sh", "-c", fix]));
  await healthy(nodes);
  await ok(first.kubetrust(["agent", "--once"]));
  assertOneAtATime(takeEvents(), 1);
});
