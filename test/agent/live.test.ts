// needs: control-plane
// takes: 65s
// The agent beside a running control plane. The tests share it, in order.
import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import {
  type ControlPlane,
  createNode,
  createWorker,
  type LabNode,
  ok,
  servedCertificate,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { CONFS, CURRENT, DAY, json, LEAF_FILES, redate, timeLeft, withFault } from "../node/tree.ts";
import { commandOf, logged, restarted, startAgent } from "./running.ts";
import { requireWorkingControllers } from "./workload.ts";

const LOOPBACK = "apiserver-loopback-client";
let node: LabNode;
let plane: ControlPlane;
after(() => plane.stop());

before(async () => {
  // Without elections, a restarted controller works at once.
  const alone = { extraArgs: { "leader-elect": "false" } };
  node = await createNode({ kubelet: true, config: { controllerManager: alone, scheduler: alone } });
});

test("a node that was off past expiry heals at boot, by the lines of its unit", async () => {
  for (const name of ["ca", "etcd/ca", "front-proxy-ca"]) redate(node, name, -30, 3650);
  for (const name of [...Object.keys(LEAF_FILES), ...CONFS, CURRENT]) redate(node, name, -3, -2);
  const unit = await ok(node.kubetrust(["schedule", "--every", "2h", "--validity", "6h"]));
  node.setKubeletUnit("not started");
  await ok(node.run(commandOf(unit, "ExecStartPre")));
  node.setKubeletUnit("active");
  // systemd would wait for ever on a restart of the kubelet, which is ordered after this line.
  assert.deepEqual(node.systemctlCalls, []);
  assert.ok(timeLeft(node, CURRENT) > 0);

  const agent = node.spawn(commandOf(unit, "ExecStart"));
  plane = await startControlPlane(node, { fill: true });
  await requireWorkingControllers(node, "healed");
  await ok(node.kubectl(["--kubeconfig", "/etc/kubernetes/kubelet.conf", "get", "node", node.name]));
  await agent.stop();
  assert.deepEqual(logged(agent, "failed"), []);
  // All of them started after the write.
  assert.deepEqual([logged(agent, "restarted"), node.systemctlCalls], [[], []]);
  assert.deepEqual((await json(node, "status")).owedRestarts, []);
});

test("an agent that was killed after writing makes the restarts when it is back", async () => {
  plane.clearEvents();
  const killed = await startAgent(node, ["--validity", "5h", "--restart-command", "kill -9 $PPID"]).wait();
  assert.equal(killed.status, 137);
  assert.deepEqual(plane.restarts, []);
  const result = await node.kubetrust(["agent", "--once", "--validity", "5h"]);
  assert.deepEqual([result.status, logged(result, "renewed")], [0, []], result.stderr);
  assert.deepEqual(plane.restarts, ["kube-controller-manager", "kube-scheduler"]);
});

test("the kubelets' lifetime is set with one restart, recorded, and put back when kubeadm drops it", async () => {
  plane.clearEvents();
  const worker = await createWorker(node);
  const settings = ["--validity", "5h", "--kubelet-validity", "15m"];
  const agent = startAgent(node, settings);
  const isSet = () =>
    node.read("/etc/kubernetes/manifests/kube-controller-manager.yaml").includes("--cluster-signing-duration=15m");
  await restarted(agent, "kubelet");
  await restarted(agent, "kube-controller-manager");
  assert.deepEqual([isSet(), plane.restarts], [true, ["kube-controller-manager"]]);
  assert.match(
    await ok(node.kubectl(["-n", "kube-system", "get", "cm", "kubeadm-config", "-o", "yaml"])),
    /cluster-signing-duration/,
  );
  await ok(worker.kubetrust(["agent", "--once", "--no-restart", ...settings]));
  for (const each of [node, worker]) assert.ok(timeLeft(each, CURRENT) <= 900_000, each.name);

  await ok(node.kubeadm(["init", "phase", "control-plane", "controller-manager", "--config", node.kubeadmConfig]));
  await restarted(agent, "kube-controller-manager", 2);
  assert.ok(isSet());
  await agent.stop();
  await plane.ready();
});

test("restarts wait for a kubeadm upgrade that has not reached the manifests yet", async () => {
  plane.clearEvents();
  await ok(node.kubetrust(["renew", "scheduler.conf", "--validity", "5h", "--no-restart"]));
  // The real one, stopped at its first step: it reads its configuration from a pipe that stays empty.
  await ok(node.run(["mkfifo", "/run/upgrade.yaml"]));
  const upgrade = node.spawn(["kubeadm", "upgrade", "apply", "v1.34.3", "--config", "/run/upgrade.yaml"]);
  const agent = startAgent(node, ["--validity", "5h"]);
  await agent.printed(new RegExp(`running as process ${upgrade.pid}.*holding restarts`));
  assert.deepEqual(plane.restarts, []);
  await upgrade.stop();
  await restarted(agent, "kube-scheduler");
  await agent.stop();
});

test("a component that does not come back holds up neither the next one nor the new files, and keeps the turn", async () => {
  plane.clearEvents();
  const command = `[ {component} = kube-controller-manager ] || sed -i "s/^metadata:/&\\n  generation: 1/" /etc/kubernetes/manifests/{component}.yaml`;
  const agent = startAgent(node, ["--validity", "4h", "--restart-timeout", "8s", "--restart-command", command]);
  await agent.printed(/restarting kube-controller-manager/);
  await plane.stop("kube-controller-manager");
  await agent.printed(/kube-controller-manager did not restart/);
  await restarted(agent, "kube-scheduler");
  await agent.printed(/kube-controller-manager has not recovered/);
  const holder = () =>
    ok(node.kubectl(["-n", "kube-system", "get", "lease", "kubetrust-agent", "-o", "jsonpath={.spec.holderIdentity}"]));
  assert.equal(await holder(), "cp1_192.0.2.10");
  assert.ok(timeLeft(node, "controller-manager.conf") < 4 * 3_600_000);
  plane.start("kube-controller-manager");
  await until(async () => (await holder()) === "", "the turn to end");
  await agent.stop();
  await plane.ready();
});

test("the loopback certificate is shown, and the API server restarted before it ends", async () => {
  await ok(
    node.kubetrust([
      "renew",
      "--validity",
      "9y",
      "--no-restart",
      ...Object.keys(LEAF_FILES).map((name) => name.replace("/", "-")),
      ...CONFS,
      "kubelet",
      "kubelet-serving",
    ]),
  );
  await ok(node.kubetrust(["restart"]));
  plane.clearEvents();
  const old = await servedCertificate(node.address, 6443, LOOPBACK);
  const { loopbackCertificate } = await json(node, "status");
  assert.equal(Date.parse(loopbackCertificate.expirationDate), Date.parse(old.validTo));
  assert.match(await ok(node.kubetrust(["status"])), /^apiserver-loopback-client .* restarting kube-apiserver$/m);
  assert.match(
    (await node.kubetrust(["doctor", "--live"])).stderr,
    /apiserver-loopback-client, in the API server's memory, expires at/,
  );

  const daysBeforeEnd = (days) => withFault({ LAB_CLOCK: `${Date.parse(old.validTo) - Date.now() - days * DAY}` });
  const { findings } = JSON.parse((await node.kubetrust(["doctor", "--live", "-o", "json"], daysBeforeEnd(30))).stdout);
  const finding = findings.find(({ message }) => message.includes(LOOPBACK));
  assert.deepEqual([finding.code, finding.fix], ["expires-soon", "kubetrust restart kube-apiserver"]);

  const agent = ["agent", "--once", "--validity", "9y"];
  await ok(node.kubetrust(agent, daysBeforeEnd(200)));
  assert.deepEqual(plane.restarts, []);
  await ok(node.kubetrust(agent, daysBeforeEnd(30)));
  assert.deepEqual(plane.restarts, ["kube-apiserver"]);
  assert.notEqual((await servedCertificate(node.address, 6443, LOOPBACK)).fingerprint, old.fingerprint);
});
