// needs: control-plane, softhsm
// takes: 70s
// run by: test:long
// Worker recovery with real agents, judged by a real API server with the Node authorizer and NodeRestriction.
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import { once } from "node:events";
import { closeSync, openSync, renameSync, rmSync } from "node:fs";
import { connect, createServer } from "node:net";
import { after, describe, test } from "node:test";
import { createServer as createTlsServer } from "node:tls";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { detailsOf } from "../../src/core/x509/details.ts";
import { leafIdentity } from "../../src/core/x509/identity.ts";
import { createCsr } from "../../src/core/x509/issue.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { parseSan } from "../../src/core/x509/names.ts";
import { exchange } from "../../src/features/kubelets/recovery/connection.ts";
import { encodeRequest, MAX_MESSAGE_BYTES } from "../../src/features/kubelets/recovery/messages.ts";
import { flock } from "../../src/system/host/flock.ts";
import { LEASES } from "../../src/system/kube/lease.ts";
import { CONFIG_MAPS, NODES } from "../../src/system/kube/resources.ts";
import { logged, restarted, startAgent } from "../agent/running.ts";
import { createWorker, kubeletsView, LabNode, ok, rotateKubelet, until } from "../harness/lab.ts";
import { makeAuthority, newKey } from "../harness/pki.ts";
import { createToken } from "../harness/signers.ts";
import {
  admin,
  ask,
  backdateRecord,
  CA_KEY,
  CURRENT,
  ca,
  counts,
  cp,
  createNodeObject,
  csrFor,
  DAY,
  eventsOf,
  pairFor,
  plane,
  recordOf,
  send,
  serve,
  setReady,
} from "./recovery-fixture.ts";

const MINUTE = 60_000;
const HELD = "/var/lib/kubetrust/recovery.key";

// A second control-plane node's agent, whose CA key is only in a token.
const token = await createToken();
const keyless = cp.clone();
const uri = await token.importKey("ca", keyless.path(CA_KEY));
rmSync(keyless.path(CA_KEY));
let [agent, second] = await Promise.all([serve(cp, 9796), serve(keyless, 9797, [`--ca-key=ca=${uri}`], token.env)]);
after(async () => {
  admin.close();
  await Promise.all([agent.stop(), second.stop(), plane.stop()]);
});

const worker = await createWorker(cp);
await createNodeObject(worker.name);

let nodes = 0;
/** A Node whose recorded certificate ended `ago`. */
async function expiredNode(ago = DAY) {
  const name = `node${++nodes}`;
  const pair = pairFor(name, -ago);
  await createNodeObject(name);
  await backdateRecord(name, pair.certificate);
  return { name, ...pair };
}
const recover = (node, options = {}) => ask(node, { csr: csrFor(node.name), ...options });

describe("a worker's agent", () => {
  const current = () => parseCertificates(worker.read(CURRENT), CURRENT)[0];
  const isRecorded = async () => (await recordOf(worker.name))?.certificate.equals(current());
  const start = (...args) => startAgent(worker, ["--worker-recovery=500d", ...args]);
  const runOnce = (...args) => worker.kubetrust(["agent", "--once", "--worker-recovery=500d", ...args]);
  const said = (process, text) => until(() => text.test(process.stderr), `${text} in the agent's log`);
  const kubectl = (args, options) => worker.kubectl(["--kubeconfig=/etc/kubernetes/kubelet.conf", ...args], options);

  async function assertRecovered() {
    const whoami = JSON.parse(await ok(kubectl(["auth", "whoami", "-o", "json"])));
    assert.equal(whoami.status.userInfo.username, "system:node:worker1");
    assert.ok(await isRecorded());
  }

  /** Leaves the worker and its record as they would be `ago` after the end of its certificate. */
  async function expire(ago) {
    const pair = pairFor(worker.name, -ago);
    worker.write(CURRENT, pair.pem);
    worker.write(HELD, `kubetrust recovery keys, version 1\n${pair.pem}`);
    await backdateRecord(worker.name, pair.certificate);
  }

  test("does nothing without the setting", async () => {
    await ok(worker.kubetrust(["agent", "--once"]));
    assert.equal(await recordOf(worker.name), undefined);
    assert.ok(!worker.exists(HELD));
  });

  test("has each key recorded as the real kubelet rotates", async () => {
    worker.write(CURRENT, pairFor(worker.name, 10 * MINUTE).pem);
    const running = start();
    try {
      await until(isRecorded, "the first record");
      await rotateKubelet(worker);
      await until(isRecorded, "the record to follow");
    } finally {
      await running.stop();
    }
    assert.equal((await eventsOf(worker.name)).filter((each) => each.startsWith("RecoveryKeyRecorded")).length, 1);
    assert.match(worker.snapshot("/var/lib/kubetrust")[HELD], /^100600 /);
  });

  test("the kubelet's credential can't write, delete or forge a record", async () => {
    const { object } = await recordOf(worker.name);
    const { name } = object.metadata;
    const forged = { ...object, metadata: { name: `${name}0`, namespace: "kube-system" } };
    for (const [args, body] of [
      [["replace", "--raw", `/api/v1/namespaces/kube-system/configmaps/${name}`, "-f", "-"], object],
      [["create", "--raw", "/api/v1/namespaces/kube-system/configmaps", "-f", "-"], forged],
      [["delete", "--raw", `/api/v1/namespaces/kube-system/configmaps/${name}`]],
    ]) {
      assert.match((await kubectl(args, { stdin: JSON.stringify(body ?? {}) })).stderr, /Forbidden/, args[0]);
    }
    assert.equal((await kubectl(["auth", "can-i", "patch", `configmap/${name}`, "-n", "kube-system"])).status, 1);
    assert.deepEqual((await recordOf(worker.name)).object, object);
  });

  test("puts back a certificate file that a power cut left empty", async () => {
    const before = current();
    worker.write(CURRENT, "");
    await ok(runOnce());
    assert.ok(current().equals(before));
    await assertRecovered();
  });

  test("recovers after a rotation that the record missed", async () => {
    await expire(DAY);
    worker.write(CURRENT, pairFor(worker.name, -DAY + 12 * MINUTE).pem);
    await ok(runOnce());
    await assertRecovered();
  });

  test("after 400 days, waits for a late control plane and a stale Ready, and restarts the kubelet", async () => {
    await expire(400 * DAY);
    await setReady(worker.name, "True");
    await agent.stop();
    assert.notEqual((await kubectl(["auth", "whoami"])).status, 0);
    assert.match((await worker.kubetrust(["doctor"])).stdout, /--worker-recovery/);
    const calls = worker.systemctlCalls.length;
    const running = start();
    try {
      await said(running, /cannot recover the kubelet's certificate.*ECONNREFUSED/);
      agent = await serve(cp, 9796);
      await said(running, /the Node is Ready/);
      await setReady(worker.name, "Unknown");
      await restarted(running, "kubelet");
    } finally {
      await running.stop();
    }
    await assertRecovered();
    assert.ok(worker.systemctlCalls.slice(calls).some((call) => /restart kubelet/.test(call)));
    assert.deepEqual(await kubeletsView(worker), current().notAfter);
    const left = current().notAfter.getTime() - Date.now();
    assert.ok(left > 13 * MINUTE && left <= 15 * MINUTE, "it has the cluster's signing duration");
    const events = (await eventsOf(worker.name)).join("\n");
    assert.match(events, /RecoveryRefused: .*\(ready\)/);
    assert.match(events, new RegExp(`Recovered: .*${current().serialNumber}`));
    assert.doesNotMatch(agent.stderr + running.stderr, /PRIVATE KEY/);
  });

  test("after a lost answer, gets the same certificate from another control-plane node", async () => {
    await expire(DAY);
    // The handshake's last flight is far shorter than a request, whose answer is then dropped.
    const lossy = createServer((client) => {
      const server = connect(9796, cp.address).on("error", () => {});
      let sent: number | undefined;
      client
        .on("error", () => {})
        .on("data", (data) => {
          if (sent !== undefined) sent += data.length;
          server.write(data);
        });
      server
        .on("close", () => client.destroy())
        .on("data", (data) => {
          sent ??= 0;
          if (sent < 1000) client.write(data);
        });
    }).listen(9700, "127.0.0.1");
    const lost = await runOnce("--recovery-server=127.0.0.1:9700").finally(() => lossy.close());
    assert.equal(lost.status, 1);
    const { certificate } = await recordOf(worker.name);
    assert.ok(certificate.notAfter > new Date() && current().notAfter < new Date());

    const held = worker.read(HELD);
    const settings = `workerRecovery: 500d\nrecoveryServer: ["127.0.0.1:9700", "${cp.address}:9797"]\n`;
    worker.write("/etc/kubetrust/agent.yaml", settings);
    await ok(worker.kubetrust(["agent", "--once", "--config=/etc/kubetrust/agent.yaml"]));
    assert.ok(current().equals(certificate));
    await assertRecovered();

    // A power cut just after the installation leaves the earlier keys held.
    worker.write(HELD, held);
    assert.match((await runOnce()).stderr, /the kubelet's key is recorded/);
    assert.equal(worker.read(HELD).match(/BEGIN [A-Z ]*PRIVATE KEY/g).length, 1);
  });

  test("recovers from a CA key in a token, once the signer works", async () => {
    await expire(DAY);
    const before = await recordOf(worker.name);
    renameSync(token.pinFile, `${token.pinFile}.away`);
    const failed = await runOnce(`--recovery-server=${cp.address}:9797`);
    renameSync(`${token.pinFile}.away`, token.pinFile);
    assert.match(failed.stderr, /the control plane's agent failed/);
    assert.ok(!failed.stderr.includes(token.pinFile));
    assert.equal((await counts(9797)).failed, 1);
    assert.deepEqual((await recordOf(worker.name)).object, before.object);
    await ok(runOnce(`--recovery-server=${cp.address}:9797`));
    await assertRecovered();
  });

  test("its unit carries the settings", async () => {
    const units = await ok(worker.kubetrust(["schedule", "--worker-recovery=2y", "--recovery-server=cp1,cp2:9797"]));
    assert.match(units, /^ExecStart=.* --worker-recovery[= ]2y --recovery-server[= ]"?cp1,cp2:9797/m);
  });
});

describe("the service", () => {
  async function assertRefused(node, reason, options?) {
    const before = await recordOf(node.name);
    const answer = await recover(node, options);
    assert.deepEqual([answer.result, answer.counted], ["refused", reason]);
    assert.deepEqual((await recordOf(node.name))?.object, before?.object);
    return answer;
  }

  test("takes only the key from a request", async () => {
    const node = await expiredNode();
    const key = newKey();
    const identity = leafIdentity({
      commonName: `system:node:${node.name}`,
      organizations: ["system:masters"],
      sans: [parseSan("kubernetes")],
      usages: ["server", "client"],
    });
    const { certificates, counted } = await ask(node, { csr: createCsr(identity, key) });
    assert.equal(counted, "recovered");
    const issued = new X509Certificate(certificates);
    assert.deepEqual(issued.subject.split("\n").sort(), [`CN=system:node:${node.name}`, "O=system:nodes"]);
    assert.deepEqual([issued.subjectAltName, issued.ca, issued.checkPrivateKey(key)], [undefined, false, true]);
    assert.deepEqual(detailsOf(parseCertificates(certificates, "")[0]).usages, ["client"]);
    await assertRefused(node, "wrong-key");
  });

  test("refuses another name, the old key, and a request that is no request", async () => {
    const node = await expiredNode();
    for (const csr of [csrFor("cp1"), csrFor(node.name, node.key), "nonsense"])
      await assertRefused(node, "bad-request", { csr });
  });

  test("refuses a key that is not the recorded one, and tells it nothing", async () => {
    const [{ name }, other] = [await expiredNode(), await expiredNode()];
    const earlier = { name, ...pairFor(name, -2 * DAY) };
    assert.equal((await assertRefused(earlier, "wrong-key", { keys: [earlier.key, other.key] })).message, undefined);
    assert.match((await eventsOf(name)).join(), /RecoveryRefused: .*\(wrong-key\)/);
    // A worker that was restored from an old image and then given a token needs this Event's command.
    await ask(pairFor(name, DAY));
    assert.match((await eventsOf(name)).join(), /RecoveryKeyRefused: .*delete configmap/);
  });

  test("lets only the recorded key name its successor, and records nothing that has expired", async () => {
    const node = await expiredNode();
    const valid = pairFor(node.name, DAY);
    assert.equal((await ask(valid)).counted, "wrong-key");
    const old = pairFor(node.name, -MINUTE);
    assert.equal((await ask(old, { keys: [node.key, old.key] })).counted, "bad-request");
    assert.ok((await recordOf(node.name)).certificate.equals(node.certificate));
    assert.equal((await ask(valid, { keys: [node.key, valid.key] })).counted, "recorded");
    await assertRefused({ name: node.name, ...valid }, "not-expired");
  });

  test("refuses a sender without the key, from another CA, or that is no kubelet", async () => {
    const node = await expiredNode();
    const { name } = node;
    await assertRefused(node, "bad-signature", { keys: [newKey()] });
    const issuer = makeAuthority("kubernetes");
    await assertRefused({ name, ...pairFor(name, -DAY, { issuer }) }, "unknown-ca");
    const identity = leafIdentity({ commonName: `system:node:${name}`, usages: ["client"] });
    await assertRefused({ name, ...pairFor(name, -DAY, { identity }) }, "not-a-kubelet");
    assert.ok(logged(agent).some(({ reason }) => reason === "not-a-kubelet"));
  });

  test("refuses a request that was made for another connection", async () => {
    const { name, certificate, key } = await expiredNode();
    let line: string;
    await send(async ({ challenge }) => {
      line = await encodeRequest({ challenge, certificate, csr: csrFor(name) }, [key]);
      return "{}\n";
    });
    for (const port of [9796, 9797]) assert.equal((await send(async () => line, { port })).counted, "wrong-challenge");
  });

  test("refuses after the time limit", async () => {
    assert.match((await assertRefused(await expiredNode(501 * DAY), "too-late")).message, /the limit is/);
    assert.equal((await recover(await expiredNode(499 * DAY))).counted, "recovered");
  });

  test("refuses a key that the kubelet outlived, by the API server's clock", async () => {
    const node = await expiredNode();
    const spec = { renewTime: new Date(Date.now() - 2 * DAY).toISOString().replace("Z", "000Z") };
    const metadata = { name: node.name, namespace: "kube-node-lease" };
    await admin.create(LEASES, { metadata, spec });
    await assertRefused(node, "superseded");
  });

  test("deleting the Node ends the right, and a new Node of that name does not bring it back", async () => {
    const node = await expiredNode();
    const { object } = await recordOf(node.name);
    await admin.delete(NODES, { name: node.name });
    assert.equal((await recover(node)).counted, "no-node");
    await createNodeObject(node.name);
    await assertRefused(node, "no-record");
    await until(async () => !(await admin.get(CONFIG_MAPS, object.metadata)), "the record to be collected");
  });

  test("a finalizer, which a kubelet can put on its Node, does not keep the right after the deletion", async () => {
    const node = await expiredNode();
    await ok(cp.kubectl(["patch", "node", node.name, "-p", '{"metadata":{"finalizers":["example.com/stay"]}}']));
    await admin.delete(NODES, { name: node.name });
    assert.ok(await recordOf(node.name));
    await assertRefused(node, "no-node");
  });

  test("gives nothing to a Node that was deleted or became Ready while the signer worked", async () => {
    for (const [change, expected] of [
      [(name) => admin.delete(NODES, { name }), /the Node was deleted/],
      [(name) => setReady(name, "True"), /the Node is Ready/],
    ]) {
      const node = await expiredNode();
      const earlier = { name: node.name, ...pairFor(node.name, -2 * DAY) };
      // The signer waits for this lock. Of two requests, one is told that the other has reached the signer.
      const lock = openSync(token.pinFile, "r");
      assert.ok(await flock(lock, "-w", "30"));
      const answers = [node, earlier].map((each) => recover(each, { port: 9797, keys: [node.key, earlier.key] }));
      try {
        assert.match((await Promise.race(answers)).message, /is being signed/);
        await change(node.name);
      } finally {
        closeSync(lock);
      }
      assert.match((await Promise.all(answers)).map(({ message }) => message).join(), expected);
    }
  });

  test("two control-plane nodes that are asked at once give out one certificate", async () => {
    const node = await expiredNode();
    const answers = await Promise.all([9796, 9797].map((port) => recover(node, { port })));
    const given = answers.filter(({ result }) => result === "recovered");
    assert.equal(given.length, 1);
    assert.ok((await recordOf(node.name)).certificate.equals(parseCertificates(given[0].certificates, "")[0]));
  });

  test("ends a connection that is too long or silent, and answers others meanwhile", async () => {
    const silent = connect(9796, cp.address).resume();
    const closed = once(silent, "close");
    const { dropped } = await counts();
    await assert.rejects(send(async () => "x".repeat(MAX_MESSAGE_BYTES + 1)));
    assert.equal((await send(async () => "[[[\n")).counted, "malformed");
    assert.equal((await recover(await expiredNode())).result, "recovered");
    await closed;
    await until(async () => (await counts()).dropped === dropped + 2, "both to be counted");
  });

  test("a worker sends nothing to a server of another CA or name, or to a kubelet", async () => {
    const respond = async () => assert.fail("it sent a request");
    const dial = (port, name, root) => exchange({ host: cp.address, port }, { name, roots: [root] }, respond);
    await assert.rejects(dial(9796, cp.address, makeAuthority().certificate), /unable to/);
    await assert.rejects(dial(9796, "elsewhere.example", ca.certificate), /altnames/);
    const subject = { commonName: "system:node:node1", organizations: ["system:nodes"] };
    const identity = leafIdentity({ ...subject, sans: [parseSan(cp.address)], usages: ["server"] });
    const { certificate, key } = pairFor("node1", DAY, { identity });
    const kubelet = createTlsServer({ cert: certificate.pem, key: formatPrivateKey(key) }).listen(9701, cp.address);
    await assert
      .rejects(dial(9701, cp.address, ca.certificate), /a kubelet's certificate/)
      .finally(() => kubelet.close());
  });

  /** Runs `use` beside the agent of a copy of the control-plane node, on which a rotation has ended. */
  async function afterRotation(args, use) {
    const node = cp.clone();
    // In a network of its own, the rotation does not take the running components for this copy's.
    const apart = new LabNode({ root: node.root, ownNetwork: true });
    await ok(apart.kubetrust(["rotate-ca", ...args, "--offline", "--yes"]));
    const rotated = await serve(node, 9798);
    await use(node).finally(() => rotated.stop());
  }

  test("refuses a certificate from a CA that a rotation has retired", async () => {
    const node = await expiredNode();
    await afterRotation(["ca"], async (rotated) => {
      const roots = parseCertificates(rotated.read("/etc/kubernetes/pki/ca.crt"), "");
      await assertRefused(node, "unknown-ca", { port: 9798, roots });
    });
  });

  test("a rotation with --compromised ends every right, also at a node that took no part in it", async () => {
    const node = await expiredNode();
    await afterRotation(["front-proxy-ca", "--compromised"], async () => {
      const list = { namespace: "kube-system", name: "kubetrust-recovery-leaked-keys" };
      await until(() => admin.get(CONFIG_MAPS, list), "the leak to be published");
      await assertRefused(node, "compromised");
      // A restored backup of etcd has the record and lacks the list.
      await admin.delete(CONFIG_MAPS, list);
      await assertRefused(node, "compromised", { port: 9798 });
      await assertRefused(node, "compromised");

      // What either node records from now on is honoured by both.
      assert.equal((await ask(pairFor(node.name, DAY))).counted, "recorded");
      // This keeps the list of leaks that the agent wrote into the record.
      const fresh = { name: node.name, ...pairFor(node.name, -MINUTE) };
      await backdateRecord(node.name, fresh.certificate);
      assert.equal((await recover(fresh, { port: 9798 })).counted, "recovered");
    });
  });
});

// This comes last, since it leaves the API server stopped.
test("while the API server is down, a worker's agent says so, and that recovery needs no token", async () => {
  await plane.stop("kube-apiserver");
  worker.write(CURRENT, pairFor(worker.name, -DAY).pem);
  const { stderr } = await worker.kubetrust(["agent", "--once", "--worker-recovery=500d"]);
  assert.match(stderr, /agent can't use its API server.*wait if the control plane is starting/s);
  assert.match(stderr, /wait for worker recovery.*--token TOKEN/);
  const without = await worker.kubetrust(["agent", "--once"]);
  assert.match(without.stderr, /--token TOKEN/);
  assert.doesNotMatch(without.stderr, /wait for worker recovery/);
  const stranger = await recover({ name: worker.name, ...pairFor(worker.name, -DAY, { issuer: makeAuthority() }) });
  assert.deepEqual([stranger.message, stranger.counted], [undefined, "unknown-ca"]);
});
