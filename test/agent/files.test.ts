// needs: kubernetes, promtool
// takes: 40s
// The agent on a node whose control plane is not running.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { before, describe, test } from "node:test";
import { createNode, createWorker, type LabNode, ok, run, until } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import {
  assertWhole,
  CONFS,
  certificateOf,
  DAY,
  json,
  PKI,
  pairOf,
  timeLeft,
  trustedBy,
  withFault,
} from "../node/tree.ts";
import { logged, renewed, restarted, startAgent } from "./running.ts";

const [MINUTE, HOUR] = [60_000, 3_600_000];
const SCHEDULER = "/etc/kubernetes/manifests/kube-scheduler.yaml";
const CONFIG = "/etc/kubetrust/agent.yaml";

let stock: LabNode;
before(async () => {
  stock = await createNode({ kubelet: true });
});

const once = (node, ...args) => node.kubetrust(["agent", "--once", ...args]);
const minutesLeft = (node, name) => Math.ceil(timeLeft(node, name) / MINUTE);
const kubeadmRenews = (node, name) => ok(node.kubeadm(["certs", "renew", name, "--config", node.kubeadmConfig]));
const owed = async (node) => (await json(node, "status")).owedRestarts.map(({ component }) => component);

describe("the agent", { concurrency: 4 }, () => {
  test("shortens what outlasts its lifetime, keeps etcd's keys, and then writes nothing", async () => {
    const node = stock.clone();
    const result = await once(node, "--validity", "15m");
    assert.equal(result.status, 0, result.stderr);
    for (const name of ["apiserver", "etcd/peer", ...CONFS]) assert.equal(minutesLeft(node, name), 15, name);
    const keyKept = (name) => pairOf(node, name)[1] === pairOf(stock, name)[1];
    const names = ["apiserver", "admin.conf", "etcd/server", "etcd/peer", "apiserver-etcd-client"];
    assert.deepEqual(names.map(keyKept), [false, false, true, true, true]);
    assert.deepEqual(
      logged(result, "restarted").map(({ component }) => component),
      ["kube-controller-manager", "kube-scheduler"],
    );
    assert.doesNotMatch(result.stderr, /PRIVATE KEY|[A-Za-z0-9+/]{64}/);
    assertWhole(node);

    const after = node.snapshot();
    await ok(once(node, "--validity", "15m"));
    assert.deepEqual(node.snapshot(), after);
  });

  test("renews at an interval, except what was given a longer lifetime", async () => {
    const node = stock.clone();
    const agent = startAgent(node, ["--every", "2s", "--validity", "1h", "--lifetime", "apiserver-kubelet-client=30d"]);
    await renewed(agent, "apiserver", 3);
    assert.equal((await agent.stop()).status, 0);
    const reasons = (name) =>
      logged(agent, "renewed").flatMap((each) => (each.certificate === name ? each.reason : []));
    assert.equal(reasons("apiserver")[2], "its renewal interval has passed");
    assert.equal(reasons("apiserver-kubelet-client").length, 1);
  });

  test("takes its settings from a file as an editor saves it, and a flag wins", async () => {
    const node = stock.clone();
    node.write(CONFIG, "\ufeff# lab\r\nvalidity: 6h\r\nevery:\r\nrestart: no\r\nlifetimes:\r\n  admin.conf: 1h\r\n");
    await ok(once(node, "--config", CONFIG, "--validity", "2h", "--lifetime", "etcd-peer=3h"));
    assert.deepEqual(
      ["apiserver", "admin.conf", "etcd/peer"].map((name) => minutesLeft(node, name)),
      [120, 60, 180],
    );
    assert.deepEqual(await owed(node), ["kube-controller-manager", "kube-scheduler"]);
  });

  test("refuses bad settings, and changes nothing in a dry run", async () => {
    const node = stock.clone();
    const before = node.snapshot("/etc/kubernetes");
    const refused = async (pattern, ...args) => {
      const { status, stderr } = await once(node, ...args);
      assert.equal(status, 2, stderr);
      assert.match(stderr, pattern);
    };
    await refused(/every 2h would let certificates expire.*\n.*every 40m/, "--every", "2h", "--validity", "2h");
    await refused(/would let admin.conf expire/, "--every", "2h", "--lifetime", "admin.conf=1h");
    await refused(/did you mean admin.conf/, "--lifetime", "admin.cnf=1h");
    await refused(/no Kubernetes certificates/, "--root", node.path("/run"));
    for (const [text, pattern] of [
      ["validity: 1h\nevry: 5m", /agent.yaml:2: there is no setting "evry"\n.*did you mean every/],
      ["validity: 15", /agent.yaml:1: validity: .*it has no unit/],
      ["alsoUpdate: [~/.kube/config]", /not an absolute path/],
      ["lease: maybe", /true or false/],
      ["logLevel: loud", /debug, info, warn, error/],
      ["version: 2", /unsupported version/],
    ]) {
      node.write(CONFIG, text);
      await refused(pattern, "--config", CONFIG);
    }
    assert.match(await ok(node.kubetrust(["agent", "--validity", "1h", "--dry-run"])), /restart kube-scheduler/);
    assert.deepEqual(node.snapshot("/etc/kubernetes"), before);
  });

  test("repairs the lifetime and the CA data that kubeadm's renewal undid, but does not fight for ever", async () => {
    const node = stock.clone();
    node.write("/etc/kubetrust/outside.crt", makeAuthority("outside").certificate.pem);
    const agent = startAgent(node, ["--validity", "1h", "--ca", "/etc/kubetrust/outside.crt"]);
    const isRight = () => timeLeft(node, "admin.conf") < HOUR && trustedBy(node, "admin.conf").length === 2;
    await restarted(agent, "kubelet");
    assert.ok(isRight());
    for (let round = 2; round <= 5; round++) {
      await kubeadmRenews(node, "admin.conf");
      await renewed(agent, "admin.conf", round);
      await until(isRight, "the repair");
    }
    await kubeadmRenews(node, "admin.conf");
    await agent.printed(/another program keeps changing admin.conf/);
    await agent.stop();
    assert.ok(timeLeft(node, "admin.conf") > 300 * DAY);
    assert.equal(logged(agent, "restarted").filter(({ component }) => component === "kube-scheduler").length, 1);
  });

  test("leaves kubeadm's certificates and holds restarts during an upgrade, and catches up after it", async () => {
    const node = stock.clone();
    const folder = node.path("/etc/kubernetes/tmp/kubeadm-upgraded-manifests1234");
    fs.mkdirSync(folder, { recursive: true });
    await ok(node.kubetrust(["renew", "scheduler.conf", "--no-restart"]));
    const agent = startAgent(node, ["--validity", "1h"]);
    await agent.printed(/kubeadm is upgrading.*holding restarts/);
    assert.equal(node.read(SCHEDULER), stock.read(SCHEDULER));
    assert.ok(timeLeft(node, "apiserver") > 300 * DAY);
    fs.rmdirSync(folder);
    await restarted(agent, "kube-scheduler");
    await renewed(agent, "apiserver");
    await agent.stop();
  });

  test("restarts in spite of an upgrade when the running process's certificate is about to end", async () => {
    const node = stock.clone();
    await ok(once(node, "--validity", "1h"));
    const folder = node.path("/etc/kubernetes/tmp/kubeadm-upgraded-manifests1234");
    const at = (minutes) => {
      fs.mkdirSync(folder, { recursive: true });
      fs.utimesSync(folder, new Date(), new Date(Date.now() + minutes * MINUTE));
      return node.kubetrust(["agent", "--once", "--validity", "1h"], withFault({ LAB_CLOCK: `${minutes * MINUTE}` }));
    };
    const due = await at(41);
    assert.ok(logged(due, "renewed").length > 0);
    assert.deepEqual(logged(due, "restarted"), []);
    const late = await at(52);
    assert.match(late.stderr, /expiry is near/);
    assert.equal(logged(late, "restarted").length, 2);
  });

  test("renews at once when the clock jumps past the end, and again when it jumps back", async () => {
    const node = stock.clone();
    node.write("/run/clock", "0");
    const agent = startAgent(node, ["--validity", "6h"], withFault({ LAB_CLOCK: "/run/clock" }).env);
    await restarted(agent, "kube-scheduler");
    node.write("/run/clock", `${3 * DAY}`);
    await restarted(agent, "kube-scheduler", 2);
    assert.ok(timeLeft(node, "apiserver") > 3 * DAY);
    node.write("/run/clock", "0");
    await restarted(agent, "kube-scheduler", 3);
    assert.equal(minutesLeft(node, "apiserver"), 360);

    // Before the CA began, nothing that it signed would help.
    const before = node.snapshot(PKI);
    node.write("/run/clock", `${-400 * DAY}`);
    await agent.printed(/check this machine's clock/);
    assert.deepEqual(node.snapshot(PKI), before);
    node.write("/run/clock", "0");
    await agent.printed(/"recovered"/);
    await agent.stop();
  });

  test("finishes a renewal that it was killed in, between a key and its certificate", async () => {
    const node = stock.clone();
    const kill = `const fs = require("fs"), { renameSync } = fs;
      fs.renameSync = (from, to) => to.endsWith("/apiserver.crt") ? process.kill(process.pid, 9) : renameSync(from, to);`;
    node.write("/run/kill.cjs", kill);
    const killed = await startAgent(node, ["--validity", "1h"], { NODE_OPTIONS: "--require /run/kill.cjs" }).wait();
    assert.equal(killed.status, 137);
    assert.throws(() => assertWhole(node), /apiserver matches its key/);

    const agent = startAgent(node, ["--validity", "1h"]);
    await restarted(agent, "kube-scheduler");
    await agent.stop();
    assert.match(agent.stderr, /finished the interrupted agent/);
    assertWhole(node);
    for (const name of ["apiserver", ...CONFS]) assert.ok(timeLeft(node, name) < HOUR, name);
  });

  async function onSmallDisk() {
    const node = stock.clone();
    const move = `mkdir /run/disk && mount -n -t tmpfs -o size=3m tmpfs /run/disk && cd /run/disk && mkdir state &&
      cp -a /etc/kubernetes . && mount -n --bind kubernetes /etc/kubernetes &&
      mkdir -p /var/lib/kubetrust && mount -n --bind state /var/lib/kubetrust`;
    await ok(node.run(["sh", "-c", move]));
    const fill = async () =>
      assert.match((await node.run(["sh", "-c", "cat /dev/zero >>/run/disk/logs"])).stderr, /No space/);
    const left = async () =>
      (await json(node, "status")).certificates.find(({ name }) => name === "apiserver").residualTime;
    return { node, fill, left };
  }

  test("renews on a full disk, with the space that it had set aside", async () => {
    const { node, fill, left } = await onSmallDisk();
    await ok(once(node, "--validity", "3h"));
    for (const hours of [2, 1]) {
      await fill();
      const result = await once(node, "--validity", `${hours}h`);
      assert.equal(result.status, 0, result.stderr);
      assert.match(result.stderr, /the disk is full, so the space/);
      assert.ok((await left()) <= hours * 3600);
      assert.deepEqual(await owed(node), []);
    }
  });

  test("backs off while a disk that was full from the start stays so, and renews once there is room", async () => {
    const { node, fill, left } = await onSmallDisk();
    await fill();
    const agent = startAgent(node, ["--validity", "1h"]);
    await agent.printed(/"duty":"renewal".*the disk is full.*"retryIn":"2s"/);
    assert.ok((await left()) > 3600);
    await ok(node.run(["rm", "/run/disk/logs"]));
    await restarted(agent, "kube-scheduler");
    await agent.stop();
    assert.ok((await left()) <= 3600);
  });

  test("keeps a user's kubeconfig current, and goes on when that is deleted", async () => {
    const node = stock.clone();
    const copy = "/etc/kubetrust/user/config";
    node.write(copy, node.read("/etc/kubernetes/admin.conf"));
    await ok(once(node, "--validity", "2h", "--also-update", copy));
    assert.equal(certificateOf(node, copy).serialNumber, certificateOf(node, "admin.conf").serialNumber);
    fs.rmSync(node.path(copy));
    const result = await once(node, "--validity", "1h", "--also-update", copy);
    assert.equal(result.status, 1);
    assert.match(logged(result, "failed")[0].error.message, /user\/config does not exist/);
    assert.equal(minutesLeft(node, "apiserver"), 60);
    assert.deepEqual(await owed(node), []);
  });

  test("has nothing to do on a healthy worker", async () => {
    const worker = await createWorker(stock);
    const result = await once(worker, "--validity", "1h");
    assert.deepEqual([result.status, logged(result).map(({ msg }) => msg)], [0, ["started"]]);
  });

  test("serves its metrics, and writes them for node-exporter", async () => {
    const node = stock.clone();
    const agent = startAgent(node, [
      "--validity",
      "1h",
      "--listen",
      "127.0.0.1:0",
      "--textfile",
      "/run/kubetrust.prom",
    ]);
    const url = `http://127.0.0.1:${(await agent.printed(/"port":(\d+)/))[1]}`;
    await until(async () => (await fetch(`${url}/readyz`)).ok, "the first round");
    await until(() => node.exists("/run/kubetrust.prom"), "the file");
    const { serialNumber, validTo } = certificateOf(node, "apiserver");
    const labels = `filename="apiserver.crt",filepath="${PKI}/apiserver.crt",subject_CN="kube-apiserver",issuer_CN="kubernetes",serial_number="${BigInt(`0x${serialNumber}`)}",certificate="apiserver",renewed_by="kubetrust"`;
    for (const text of [await (await fetch(`${url}/metrics`)).text(), node.read("/run/kubetrust.prom")]) {
      const lines = text.split("\n");
      assert.deepEqual(
        lines.filter((line) => line.includes('"apiserver.crt"') && !line.includes("not_before")),
        [
          `x509_cert_not_after{${labels}} ${Date.parse(validTo) / 1000}`,
          `x509_cert_expired{${labels}} 0`,
          `kubetrust_certificate_lifetime_seconds{${labels}} 3600`,
        ],
      );
      assert.ok(lines.includes('kubetrust_agent_renewals_total{certificate="apiserver"} 1'));
      assert.ok(lines.includes('kubetrust_agent_failures_total{duty="renewal"} 0'));
      assert.match(text, /^kubetrust_agent_last_success_timestamp_seconds \d{10}$/m);
      // Its only complaints are about names that are x509-certificate-exporter's.
      const { stdout, stderr } = await run(["promtool", "check", "metrics"], { stdin: text });
      assert.deepEqual(
        (stdout + stderr)
          .split("\n")
          .filter((line) => line && !/label names should be written in 'snake_case'/.test(line)),
        [],
      );
    }
    assert.equal(fs.statSync(node.path("/run/kubetrust.prom")).mode & 0o777, 0o644);
    await agent.stop();
  });
});
