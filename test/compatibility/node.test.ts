// needs: kubernetes, releases
// takes: 35s
// A release writes a node's state, and today's build takes it over.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { describe, test } from "node:test";
import { commandOf, logged } from "../agent/running.ts";
import { createNode, createWorker, LabNode, ok, scratch } from "../harness/lab.ts";
import { assertWhole, certificateOf, certificatesIn, json, PKI, timeLeft, withFault } from "../node/tree.ts";
import { assertStock, casIn, prints } from "../rotation/checks.ts";
import { releases, today } from "./builds.ts";

const STATE = "/var/lib/kubetrust/rotation.json";
const AUTHORITIES = ["ca", "etcd/ca", "front-proxy-ca"];
const HOUR = 3_600_000;
const stock = await createNode({ kubelet: true });
const rotate = (build, node, ...args) => ok(build.run(node, ["rotate-ca", "--yes", ...args]));
const keysOf = (node) => [...AUTHORITIES, "sa"].map((name) => node.read(`${PKI}/${name}.key`));
const stateOf = (node) => JSON.parse(node.read(STATE));

/** The trees that a kill would leave before each rename of a command. */
async function interruptions(build, node, args) {
  const copies = scratch();
  await ok(build.run(node, args, withFault({ LAB_COPIES: `${node.root}:${copies}` })));
  return fs.readdirSync(copies).map((_, step) => `${copies}/${step}`);
}

/** Today's build ends with the very CAs and key that the release made. */
async function assertFinishes(node) {
  const { authorities, tokens } = stateOf(node).rotation;
  await rotate(today, node, "--resume");
  assertStock(node, stock);
  assert.deepEqual(keysOf(node).toSorted(), [...authorities.map(({ next }) => next.key), tokens.next].toSorted());
  assert.deepEqual(
    AUTHORITIES.flatMap((name) => casIn(node, name)).toSorted(),
    authorities.flatMap(({ next }) => prints(certificatesIn(next.certificates))).toSorted(),
  );
}

function assertAborted(node) {
  assertStock(node, stock);
  assert.deepEqual(keysOf(node), keysOf(stock));
  for (const name of AUTHORITIES) assert.deepEqual(casIn(node, name), casIn(stock, name));
  assert.equal(node.read(`${PKI}/sa.pub`), stock.read(`${PKI}/sa.pub`));
}

for (const release of releases) {
  describe(`what ${release.name} left on a node`, () => {
    const rotating = stock.clone();

    for (const phase of ["prepare", "trust", "switch"]) {
      test(`a rotation paused at ${phase} is shown, finished and aborted`, async () => {
        await rotate(release, rotating, "all", "--until", phase);
        const [forward, back] = [rotating.clone(), rotating.clone()];
        assert.equal((await json(forward, "rotate-ca", "--status")).rotation.phase, phase);
        await assertFinishes(forward);
        await rotate(today, back, "--abort");
        assertAborted(back);
      });
    }

    test("an abort that was killed in either of its steps goes on backwards", async () => {
      const trees = await interruptions(release, rotating, ["rotate-ca", "--yes", "--abort"]);
      const stageIn = (root) => fs.existsSync(root + STATE) && JSON.parse(fs.readFileSync(root + STATE, "utf8")).stage;
      for (const [stage, ...flags] of [["revert"], ["withdraw", "--abort"]]) {
        const during = trees.filter((root) => stageIn(root) === stage);
        const node = new LabNode({ root: during[Math.floor(during.length / 2)] });
        assert.equal(stateOf(node).completedAt, undefined);
        await rotate(today, node, ...flags);
        assertAborted(node);
      }
    });

    test("a rotation with --compromised stays one: no cross-signing, and no backup keeps the leaked keys", async () => {
      const node = stock.clone();
      await rotate(release, node, "all", "--compromised", "--until", "trust");
      await assertFinishes(node);
      assert.ok(!node.exists(`${PKI}/ca-cross-signed.crt`));
      const disk = JSON.stringify(node.snapshot());
      for (const key of keysOf(stock)) assert.ok(!disk.includes(key.split("\n")[1]));
    });

    test("its exported files bring another control-plane node and a worker into the rotation", async () => {
      const [first, worker] = [stock.clone(), await createWorker(stock)];
      const second = await createNode({ name: "cp2", address: "192.0.2.11", sharesCAsWith: stock });
      const [secret, open] = [first.path("/root/secret.json"), first.path("/root/public.json")];
      await rotate(release, first, "--until", "trust");
      await rotate(release, first, "--export", secret);
      await rotate(release, first, "--export-public", open);
      await rotate(today, worker, "--from", open, "--until", "trust", "--offline");
      assert.deepEqual(casIn(worker), casIn(first));
      await rotate(today, second, "--from", secret);
      assert.deepEqual(casIn(second), casIn(first).slice(1));
      assertWhole(second);
    });

    test("a change that was killed at any rename is finished or undone", async () => {
      const serials = (node) => ["apiserver", "scheduler.conf"].map((name) => certificateOf(node, name).serialNumber);
      const outcomes = new Set();
      const trees = await interruptions(release, stock.clone(), [
        "renew",
        "apiserver",
        "scheduler.conf",
        "--no-restart",
      ]);
      for (const root of trees) {
        const node = new LabNode({ root });
        await ok(node.kubetrust(["renew", "--if-due"]));
        assertWhole(node, root);
        outcomes.add(`${serials(node).map((serial, index) => serial !== serials(stock)[index])}`);
      }
      assert.deepEqual([...outcomes], ["false,false", "true,true"]);
    });

    test("its pending restarts are made, and its backups are rolled back in order", async () => {
      const node = stock.clone();
      const credentials = (each) =>
        Object.entries(each.snapshot("/etc")).filter(([path]) => !path.includes("manifests"));
      await ok(release.run(node, ["renew", "scheduler.conf", "--no-restart"]));
      const between = credentials(node);
      await ok(release.run(node, ["renew", "--no-restart"]));
      await ok(node.kubetrust(["restart"]));
      const restarted = Object.entries(node.snapshot("/etc/kubernetes/manifests"))
        .filter(([path]) => node.read(path) !== stock.read(path))
        .map(([path]) => /([\w-]+)\.yaml/.exec(path)[1]);
      assert.deepEqual(restarted, ["kube-controller-manager", "kube-scheduler"]);
      assert.ok(!node.exists("/var/lib/kubetrust/owed.json"));
      for (const expected of [between, credentials(stock)]) {
        await ok(node.kubetrust(["rollback"]));
        assert.deepEqual(credentials(node), expected);
      }
    });

    test("the key of a certificate request that is out still meets its certificate", async () => {
      const node = stock.clone();
      node.write("/root/request.csr", await ok(release.run(node, ["csr", "front-proxy-client"])));
      const ca = ["-CA", `${PKI}/front-proxy-ca.crt`, "-CAkey", `${PKI}/front-proxy-ca.key`];
      const sign = "openssl x509 -req -in request.csr -out signed.crt -days 90 -copy_extensions copy".split(" ");
      await ok(node.run([...sign, ...ca]));
      await ok(node.kubetrust(["import", "signed.crt"]));
      assert.equal(node.read(`${PKI}/front-proxy-client.crt`), node.read("/root/signed.crt"));
      assertWhole(node);
    });

    test("its units run today's agent with its config file, renew nothing early, and are removed", async () => {
      const node = stock.clone();
      // The example of the release's own manual.
      const config = /```yaml\n(.*?)```/s.exec(fs.readFileSync(release.path("docs/agent.md"), "utf8"))[1];
      const copy = "/etc/kubetrust/admin.conf";
      node.write("/etc/kubetrust/agent.yaml", config.replace("/root/.kube/config", copy));
      node.write(copy, node.read("/etc/kubernetes/admin.conf"));
      fs.mkdirSync(node.path("/var/lib/node_exporter"));
      const installed = node.path("/root/kubetrust");
      const install = (build) => ok(node.run(["ln", "-sf", build.path("dist/kubetrust.cjs"), installed]));
      await install(release);
      const schedule = ["schedule", "--config", "/etc/kubetrust/agent.yaml", "--timer", "--install"];
      await ok(node.run([process.execPath, installed, ...schedule]));
      const line = commandOf(node.read("/etc/systemd/system/kubetrust-agent.service"), "ExecStart");
      assert.ok(line.includes(installed));
      const renewals = async (options?) => {
        const result = await node.run(line, options);
        await ok(result);
        return logged(result, "renewed").map(({ certificate }) => certificate);
      };
      assert.ok((await renewals()).includes("apiserver"));

      await install(today);
      assert.deepEqual(await renewals(), []);
      const later = await renewals(withFault({ LAB_CLOCK: `${2.1 * HOUR}` }));
      assert.ok(later.includes("apiserver") && !later.includes("apiserver-kubelet-client"), `${later}`);
      const hours = ["apiserver", "admin.conf", copy].map((name) => Math.round(timeLeft(node, name) / HOUR - 2.1));
      assert.deepEqual(hours, [6, 3, 3]);
      await ok(node.kubetrust(["schedule", "--uninstall"]));
      assert.deepEqual(node.snapshot("/etc/systemd"), {});
    });
  });
}
