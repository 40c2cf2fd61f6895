// needs: control-plane, helm
// takes: 40s
// The approver under the chart's own rights, with the real API server's admission and the real controller-manager.
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { createServer, connect as dial } from "node:net";
import { join } from "node:path";
import { after, test } from "node:test";
import { WatchedCluster } from "../../src/features/kubelets/approval/cluster.ts";
import { approverRanges } from "../../src/features/kubelets/approval/presence.ts";
import { stateOf } from "../../src/features/kubelets/plan/requests.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { Informer } from "../../src/system/kube/informer.ts";
import { REQUESTS } from "../../src/system/kube/kubelet-csr.ts";
import { CONFIG_MAPS, NODES, resource, SERVICES } from "../../src/system/kube/resources.ts";
import { installChart } from "../harness/chart.ts";
import {
  API_ONLY,
  createNode,
  kubetrust,
  ok,
  scratch,
  spawnKubetrust,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { asKubelet, listing, servingRequest } from "./serving-requests.ts";

const cp1 = await createNode({ config: { apiServer: { certSANs: ["api.example.com", "192.0.2.100"] } } });
const plane = await startControlPlane(cp1, { components: [...API_ONLY, "kube-controller-manager"], fill: true });
after(() => plane.stop());
const { client, connection } = connect({ kubeconfig: cp1.path(cp1.adminKubeconfig) });
// With one watched namespace, the controller's other roles lend the approver nothing.
const chart = await installChart(cp1, [
  "controller.watchNamespace=kubetrust",
  "kubeletApprover.enabled=true",
  "kubeletApprover.ranges={192.0.2.0/24,10.0.0.0/8,2001:db8::/64}",
  "kubeletApprover.reserved={192.0.2.200}",
  "kubeletApprover.sharedServices={default/ingress}",
]);
const beforeStart = await approverRanges(client);
let controller = await chart.start();
after(() => controller.stop());

let requests = 0;
async function ask(node: string, hosts: string[], { name = `csr-${++requests}`, by = node, spec = {} } = {}) {
  await (by ? asKubelet(connection, by) : client).create(REQUESTS, servingRequest(name, node, hosts, spec));
  return name;
}
const register = (name: string, ...addresses: string[]) =>
  asKubelet(connection, name).create(NODES, { metadata: { name }, status: listing(...addresses) });
const list = (name: string, ...addresses: string[]) =>
  asKubelet(connection, name).mergePatch(NODES, { name }, { status: listing(...addresses) }, { subresource: "status" });
const eventsOf = async (name: string) =>
  (await client.list(resource("v1", "Event"), { fieldSelector: `involvedObject.name=${name}` })).items;

/** Waits for the Event with this reason, and checks the request's state. */
async function told(name: string, reason: string, state = "pending", message = /./) {
  const event = await until(async () => {
    const events = await eventsOf(name);
    const found = events.find((each) => each.reason === reason && message.test(each.message));
    return found ?? assert.fail(JSON.stringify(events.map((each) => [each.reason, each.message])));
  }, `${name} to be ${reason}`);
  const now = stateOf(await client.get(REQUESTS, { name }));
  assert.equal(now === "issued" ? "approved" : now, state);
  assert.equal(event.type, reason === "Approved" ? "Normal" : "Warning");
}
const approved = (name: string) => told(name, "Approved", "approved");

test("a worker and a control-plane node get certificates from the controller-manager", async () => {
  await register("w1", "192.0.2.21", "2001:db8::21");
  const ca = new X509Certificate(cp1.read("/etc/kubernetes/pki/ca.crt"));
  for (const [node, ...addresses] of [
    ["w1", "192.0.2.21", "2001:db8::21"],
    ["cp1", cp1.address],
  ]) {
    const name = await ask(node, [node, ...addresses]);
    await approved(name);
    const issued = await until(async () => (await client.get(REQUESTS, { name })).status.certificate, "a certificate");
    const certificate = new X509Certificate(atob(issued));
    assert.ok(certificate.verify(ca.publicKey));
    assert.equal(certificate.checkHost(node), node);
    for (const address of addresses) assert.ok(certificate.checkIP(address), address);
    const described = await ok(cp1.kubectl(["describe", "csr", name]));
    assert.match(described, new RegExp(`Normal +Approved .* Node ${node} may serve as ${node}, ${addresses[0]}`));
  }
});

test("other spellings of its own name are approved, under any name of a request", async () => {
  await approved(await ask("w1", ["W1.", "::ffff:c000:215"], { name: "Odd_Name:1" }));
});

test("what no kubelet asks for is denied", async () => {
  await told(await ask("w1", ["*.example.com"]), "ForbiddenName", "denied");
  await told(await ask("w1", ["w1", "Kubernetes.Default.SVC."]), "ForbiddenName", "denied");
  const spec = { usages: ["digital signature", "server auth", "client auth"] };
  await told(await ask("w1", ["w1"], { spec }), "InvalidRequest", "denied", /client auth/);
});

test("what is not the node's own is left pending, with its reason", async () => {
  await client.create(SERVICES, {
    metadata: { namespace: "default", name: "db" },
    spec: { ports: [{ port: 1 }], externalIPs: ["192.0.2.150"] },
  });
  const cases = [
    ["OutsideRanges", "a1", "198.51.100.1"],
    ["Reserved", "a2", "192.0.2.200"],
    ["ApiEndpoint", "a3", "192.0.2.100"],
    ["ApiEndpoint", "api.example.com"],
    ["ServiceConflict", "a4", "10.96.3.3"],
    ["ServiceConflict", "a5", "192.0.2.150"],
    ["ServiceConflict", "db.default"],
  ];
  for (const [reason, node, ...addresses] of cases) {
    await register(node, ...addresses);
    await told(await ask(node, [node, ...addresses]), reason);
  }
  await told(await ask("w1", ["w1", "cp1"]), "NotNodeName");
  await told(await ask("w1", ["DNS:192.0.2.10"]), "NotNodeName");
  await told(await ask("w1", ["w1"], { by: "" }), "NotFromNode");
  assert.equal(await controller.metric('kubetrust_kubelet_requests_pending{reason="ServiceConflict"'), 3);
  assert.equal(await controller.metric('kubetrust_kubelet_decisions_total{decision="pending",reason="ApiEndpoint"'), 2);
  assert.equal(await controller.metric('kubetrust_kubelet_decisions_total{decision="denied"'), 3);
});

test("a Service that the administrator names may have a node's address", async () => {
  const spec = { ports: [{ port: 443 }], externalIPs: ["192.0.2.21"] };
  await client.create(SERVICES, { metadata: { namespace: "default", name: "ingress" }, spec });
  await approved(await ask("w1", ["w1", "192.0.2.21"]));
});

test("a request waits for its Node and its addresses, and each reason is told once", async () => {
  const name = await ask("late", ["late", "192.0.2.22"]);
  await told(name, "NodeNotFound");
  await register("late");
  await told(name, "AddressNotListed");
  await list("late", "192.0.2.22");
  await approved(name);
  assert.equal((await eventsOf(name)).length, 3);
});

test("an address that two Nodes list goes to neither, until one is deleted", async () => {
  await register("owner", "192.0.2.23");
  await register("squatter", "::ffff:192.0.2.23");
  const [theirs, ours] = [await ask("squatter", ["192.0.2.23"]), await ask("owner", ["192.0.2.23"])];
  await told(theirs, "AddressClaimed", "pending", /Node owner claims/);
  await told(ours, "AddressClaimed", "pending", /Node squatter claims/);
  await client.delete(NODES, { name: "squatter" });
  await approved(ours);
  await told(theirs, "NodeNotFound");
});

test("an API server's address needs the control-plane label, which a kubelet can't give itself", async () => {
  const labelled = (value) => ({ metadata: { labels: { "node-role.kubernetes.io/control-plane": value } } });
  await client.mergePatch(NODES, { name: "cp1" }, labelled(null));
  const name = await ask("cp1", ["cp1", cp1.address]);
  await told(name, "NotControlPlane");
  const kubelet = asKubelet(connection, "cp1");
  for (const options of [{}, { subresource: "status" }]) {
    await assert.rejects(kubelet.mergePatch(NODES, { name: "cp1" }, labelled(""), options), /not allowed to modify/);
  }
  for (const role of ["control-plane", "master"]) {
    const metadata = { name: "new", labels: { [`node-role.kubernetes.io/${role}`]: "" } };
    await assert.rejects(asKubelet(connection, "new").create(NODES, { metadata }), /not allowed to set/);
  }
  await client.mergePatch(NODES, { name: "cp1" }, labelled(""));
  await approved(name);
});

test("kubeadm's configuration is read afresh, and nothing is approved while it is damaged", async () => {
  const ref = { namespace: "kube-system", name: "kubeadm-config" };
  const { data } = await client.get(CONFIG_MAPS, ref);
  const write = (text) => client.mergePatch(CONFIG_MAPS, ref, { data: { ClusterConfiguration: text } });
  await write("controlPlaneEndpoint: 192.0.2.21:6443\r\n");
  const name = await ask("w1", ["w1", "192.0.2.21"]);
  await told(name, "ApiEndpoint");
  await write("controlPlaneEndpoint: [");
  await told(name, "Unchecked", "pending", /kubeadm-config/);
  await write(data.ClusterConfiguration);
  await approved(name);
});

test("the account can approve nothing else, and can't sign or change a Node", async () => {
  const account = connect(chart).client;
  const spec = { signerName: "kubernetes.io/kube-apiserver-client", usages: ["client auth"] };
  const other = await client.get(REQUESTS, { name: await ask("w1", [], { by: "", spec }) });
  const status = { conditions: [{ type: "Approved", status: "True" }] };
  for (const act of [
    () => account.replace(REQUESTS, { ...other, status }, { subresource: "approval" }),
    () => account.replace(REQUESTS, other, { subresource: "status" }),
    () => account.create(REQUESTS, servingRequest("own", "w1", ["w1"])),
    () => account.mergePatch(NODES, { name: "w1" }, { metadata: { labels: { a: "b" } } }),
    () => account.get(CONFIG_MAPS, { namespace: "kube-system", name: "extension-apiserver-authentication" }),
  ]) {
    await assert.rejects(act, { status: 403 });
  }
  assert.deepEqual(await eventsOf(other.metadata.name), []);
  assert.doesNotMatch(controller.stderr, /"level":"error"|cannot follow|cannot record/);
});

test("the Lease tells whether the leader approves", async () => {
  assert.equal(beforeStart, undefined);
  const ranges = (await approverRanges(client)).map(({ text }) => text);
  assert.deepEqual(ranges, ["192.0.2.0/24", "10.0.0.0/8", "2001:db8::/64"]);
  await controller.stop();
  assert.equal(await approverRanges(client), undefined);
  const args = ["controller", "-n", "kubetrust", "--watch-namespace=kubetrust", "--listen=127.0.0.1:0"];
  const plain = spawnKubetrust(args, { env: { KUBECONFIG: chart.kubeconfig } });
  await plain.printed(/"leading"/);
  assert.equal(await approverRanges(client), undefined);
  await plain.stop();
});

test("a deleted Node gets nothing from a controller whose watch lags", async (t) => {
  // A relay to the API server that can hold back the watch of Nodes, which it knows by a large event.
  const links = new Set();
  const relay = createServer((near) => {
    const far = dial(6443, cp1.address);
    const link = { near, far, received: 0 };
    links.add(link);
    near.pipe(far).pipe(near);
    far.on("data", (chunk) => {
      link.received += chunk.length;
    });
    for (const socket of [near, far]) socket.on("error", () => {});
  });
  await new Promise((resolve) => relay.listen(0, cp1.address, resolve));
  t.after(async () => {
    await controller.stop();
    for (const { near, far } of links) for (const socket of [near, far]) socket.destroy();
    relay.close();
  });
  const kubeconfig = join(scratch(), "kubeconfig");
  writeFileSync(kubeconfig, readFileSync(chart.kubeconfig, "utf8").replace(":6443", `:${relay.address().port}`));
  await register("gone", "192.0.2.24");
  controller = await chart.start("--kubeconfig", kubeconfig);
  await approved(await ask("gone", ["gone", "192.0.2.24"]));

  for (const link of links) link.received = 0;
  await client.mergePatch(NODES, { name: "gone" }, { metadata: { annotations: { large: "x".repeat(200_000) } } });
  const watch = await until(() => [...links].find(({ received }) => received > 200_000), "the watch of Nodes");
  watch.far.unpipe(watch.near);
  await client.delete(NODES, { name: "gone" });
  const name = await ask("gone", ["gone", "192.0.2.24"]);
  await told(name, "Unchecked", "pending", /list of nodes is out of date/);
  watch.far.pipe(watch.near);
  await told(name, "NodeNotFound");
});

test("a burst shares one list of the Nodes, which shows a lagging watch too", async (t) => {
  const account = connect(chart).client;
  const watching = new AbortController();
  const informers = [];
  const inform = (kind, options) => informers[informers.push(new Informer(client, kind, options)) - 1];
  const cluster = new WatchedCluster({ client: account, inform }, () => {});
  const running = informers.map((each) => each.run(watching.signal));
  await Promise.all(informers.map(({ synced }) => synced));
  watching.abort();
  await Promise.all(running);
  const [gets, lists] = [t.mock.method(account, "get"), t.mock.method(account, "pages")];
  const caughtUp = (...names) => {
    const arrival = { seenAt: performance.now(), backlog: 100 };
    return Promise.all(names.map((name) => cluster.hasCaughtUpWith(name, arrival)));
  };
  assert.deepEqual(await caughtUp("w1", "late", "owner"), [true, true, true]);
  assert.deepEqual([gets.mock.callCount(), lists.mock.callCount()], [0, 1]);
  await list("late", "192.0.2.25");
  await client.delete(NODES, { name: "owner" });
  assert.deepEqual(await caughtUp("w1", "late", "owner"), [true, false, false]);
});

test("flags that can't work are refused", async () => {
  for (const [flags, message] of [
    [["--approve-kubelets"], /needs --kubelet-range/],
    [["--kubelet-range=10.0.0.0/24"], /need --approve-kubelets/],
    [["--approve-kubelets", "--kubelet-range=10.0.0.0/33"], /not a range of addresses/],
    [["--approve-kubelets", "--kubelet-reserved=https://api:6443"], /give the host alone/],
  ]) {
    const { status, stderr } = await kubetrust(["controller", ...flags]);
    assert.equal(status, 2);
    assert.match(stderr, message);
  }
});
