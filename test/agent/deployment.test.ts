// needs: control-plane, packed, helm
// takes: 25s
// The two ways to keep the agent running: the guide's systemd service, and the chart's DaemonSet.
import assert from "node:assert/strict";
import * as fs from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { parse, parseAllDocuments } from "yaml";
import { CHART, helm, installChart } from "../harness/chart.ts";
import { freshClone } from "../harness/clone.ts";
import {
  API_ONLY,
  type ControlPlane,
  cli,
  createNode,
  type LabNode,
  ok,
  repository,
  runGuide,
  scratch,
  spawn,
  startControlPlane,
  until,
} from "../harness/lab.ts";
import { certificateOf, DAY, timeLeft } from "../node/tree.ts";
import { logged, restarted } from "./running.ts";

const GUIDE = "docs/guides/air-gapped-kubeadm.md";
const UNIT = "/etc/systemd/system/kubetrust-agent.service";
const SYSTEMCTL = `
  line() { sed -n "s/^$1=-*//p" ${UNIT}; }
  case $1 in
    restart) $(line ExecStartPre) 2>>/run/journal; $(line ExecStart) >>/run/journal 2>&1 & echo $! >/run/agent.pid ;;
    disable) kill $(cat /run/agent.pid) ;;
  esac`;

let node: LabNode;
let plane: ControlPlane;
before(async () => {
  node = await createNode({ kubelet: true });
  plane = await startControlPlane(node, { components: API_ONLY, fill: true });
});
after(() => plane.stop());

test("the guide leads from the air-gap file to a service that renews", async () => {
  const clone = await freshClone();
  fs.symlinkSync(join(repository, "node_modules"), join(clone, "node_modules"));
  const isBuild = ({ heading }) => heading === "Build the file";
  await runGuide(GUIDE, { cwd: clone, only: isBuild });

  await ok(node.run(["mount", "-n", "-t", "tmpfs", "tmpfs", "/usr/local/bin"]));
  node.install("systemctl", SYSTEMCTL);
  node.install("journalctl", "cat /run/journal");
  let renewed;
  const blocks = await runGuide(GUIDE, {
    node,
    cwd: join(clone, "out"),
    env: { PATH: `/usr/local/bin:${(await ok(node.run(["printenv", "PATH"]))).trim()}` },
    only: (block) => !isBuild(block),
    async before({ heading }) {
      if (heading !== "See it") return;
      await until(() => /"kube-scheduler".*"restarted"/.test(node.read("/run/journal")), "the first round");
      assert.match(node.read(UNIT), /^ExecStart=\/usr\/local\/bin\/kubetrust agent --every 2h --validity 6h/m);
      renewed = certificateOf(node, "apiserver");
    },
  });
  const [status, journal, client] = blocks.filter(({ heading }) => heading === "See it").map(({ stdout }) => stdout);
  assert.match(status, /^apiserver .* UTC +5h /m);
  assert.match(journal, /"certificate":"apiserver".*"renewed"/);
  assert.doesNotMatch(journal, /"level":"(error|warn)"/);
  assert.match(client, new RegExp(`^serial=${renewed.serialNumber}\n.*^cp1 `, "ms"));
  assert.ok(timeLeft(node, "apiserver") > 364 * DAY);
  assert.deepEqual([node.exists(UNIT), plane.restarts], [false, []]);
});

test("the chart's DaemonSet renews with only its own mounts and capabilities", async () => {
  await installChart(node, [
    "agent.enabled=true",
    "agent.config.validity=3h",
    "agent.config.lifetimes.admin\\.conf=1h",
  ]);
  const get = async (kind) =>
    JSON.parse(await ok(node.kubectl(["-n", "kubetrust", "get", kind, "kubetrust-agent", "-o", "json"])));
  const { containers, volumes } = (await get("daemonset")).spec.template.spec;
  const [{ args, volumeMounts, securityContext, ports, livenessProbe }] = containers;
  const kubelets = volumeMounts.find(({ mountPath }) => mountPath === "/host/var/lib/kubelet");
  assert.equal(kubelets.mountPropagation, "HostToContainer");
  const root = scratch("pod");
  fs.writeFileSync(join(root, "agent.yaml"), (await get("configmap")).data["agent.yaml"]);

  const mounts = volumeMounts.flatMap(({ name, mountPath }) => {
    const path = volumes.find((volume) => volume.name === name).hostPath?.path;
    return path ? `mkdir -p ${root}${mountPath} && mount -n --bind ${node.path(path)} ${root}${mountPath} &&` : [];
  });
  const rights = ["-all", ...securityContext.capabilities.add.map((each) => `+${each.toLowerCase()}`)].join();
  const inside = args.map((arg) => arg.replace("=/host", `=${root}/host`).replace("=/etc/kubetrust", `=${root}`));
  const command = ["setpriv", "--no-new-privs", `--bounding-set=${rights}`, process.execPath, cli, ...inside];
  const agent = spawn(["unshare", "--mount", "sh", "-c", `${mounts.join(" ")} exec "$@"`, "pod", ...command]);
  await restarted(agent, "kube-scheduler");
  assert.ok((await fetch(`http://${node.address}:${ports[0].containerPort}${livenessProbe.httpGet.path}`)).ok);
  await agent.stop();
  assert.deepEqual(
    ["apiserver", "admin.conf"].map((name) => Math.ceil(timeLeft(node, name) / 3_600_000)),
    [3, 1],
  );
  assert.deepEqual(logged(agent, "failed"), []);
});

test("the chart carries the alert rules, and refuses a setting that the agent does not have", async () => {
  const template = (value) =>
    helm(node, ["template", CHART, "--set", `image.repository=x,agent.enabled=true,${value}`]);
  const objects = parseAllDocuments(await ok(template("agent.monitoring=true"))).map((each) => each.toJS());
  const rules = parse(fs.readFileSync(join(CHART, "rules/agent.yaml"), "utf8"));
  assert.deepEqual(objects.find((each) => each?.kind === "PrometheusRule").spec, rules);
  assert.match((await template("agent.config.evry=2h")).stderr, /evry/);
});
