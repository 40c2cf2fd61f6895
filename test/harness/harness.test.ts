// needs: control-plane, haproxy
// takes: 20s
import assert from "node:assert/strict";
import { existsSync, readlinkSync, rmSync } from "node:fs";
import { networkInterfaces } from "node:os";
import { before, describe, test } from "node:test";
import { stringify } from "yaml";
import { confined } from "./kubelet.ts";
import {
  bootstrapKubelet,
  bootstrapToken,
  type ControlPlane,
  createNode,
  createWorker,
  LabNode,
  ok,
  run,
  startControlPlane,
  startHAProxy,
  startRequestLoop,
  until,
} from "./lab.ts";

test("a suite has no network but its own", async () => {
  assert.deepEqual(Object.keys(networkInterfaces()), ["lo"]);
  assert.equal(await ok(run(["ip", "route"])), "");
});

test("a program on a node sees the node's name and folders, and writes only there", async () => {
  const node = new LabNode({ name: "cp7" });
  const result = await node.run(["sh", "-c", "cat >/etc/kubernetes/note; hostname; echo no >&2; exit 3"], {
    stdin: "hi",
  });
  assert.deepEqual(result, { status: 3, stdout: "cp7\n", stderr: "no\n" });
  assert.equal(node.read("/etc/kubernetes/note"), "hi");
  assert.equal(existsSync("/etc/kubernetes/note"), false);
});

test("the kubelet's confinement has no cgroup, no writable sysctl and no capability", async () => {
  const script = "ls /sys; grep CapEff /proc/self/status; findmnt -no OPTIONS /proc/sys | tail -1 | cut -d, -f1";
  assert.equal(await ok(run(confined(["sh", "-c", script]))), "CapEff:\t0000000000000000\nro\n");
});

test("the stand-in for the kubelet follows every manifest that is not hidden", async () => {
  const node = new LabNode();
  const pod = (note: string) => stringify({ metadata: { annotations: { note } }, spec: { containers: [{ command }] } });
  const command = ["sleep", "600"];
  node.write("/etc/kubernetes/manifests/a.yaml", pod("one"));
  node.write("/etc/kubernetes/manifests/.hidden", pod("one"));
  const plane = await startControlPlane(node);
  const kinds = () => plane.events.map(({ kind }) => kind).join(" ");
  const expect = async (events: string) => {
    await plane.ready();
    assert.equal(kinds(), events);
    plane.clearEvents();
  };

  node.write("/etc/kubernetes/manifests/a.yaml", `# only a comment\n${pod("one")}`);
  await expect("");
  node.write("/etc/kubernetes/manifests/a.yaml", pod("two"));
  await expect("restart start");
  process.kill(plane.pid("sleep")!, "SIGKILL");
  await until(() => plane.crashes.length > 0, "the crash to be seen");
  await expect("crash start");
  node.write("/etc/kubernetes/manifests/a.yaml.bak", pod("one"));
  await expect("start");
  rmSync(node.path("/etc/kubernetes/manifests/a.yaml.bak"));
  await expect("remove");
  await plane.stop();
  assert.equal(plane.pid("sleep"), undefined);
});

describe("a real control plane", () => {
  let node: LabNode;
  let plane: ControlPlane;
  before(async () => {
    node = await createNode({ kubelet: true });
    plane = await startControlPlane(node, {
      components: ["etcd", "kube-apiserver", "kube-controller-manager"],
      fill: true,
    });
  });

  test("accepts admin.conf and the kubelet's linked certificate", async () => {
    const whoami = (file: string) => ok(node.kubectl(["auth", "whoami", `--kubeconfig=/etc/kubernetes/${file}`]));
    assert.match(await whoami("admin.conf"), /kubeadm:cluster-admins/);
    assert.match(await whoami("kubelet.conf"), /system:node:cp1/);
    assert.match(readlinkSync(node.path("/var/lib/kubelet/pki/kubelet-client-current.pem")), /^\/var\/lib\/kubelet/);
  });

  test("gives a real kubelet its certificate only if that trusts the server", async () => {
    const worker = await createWorker(node);
    const kubeconfig = (ca: string) =>
      stringify({
        clusters: [
          { name: "c", cluster: { server: `https://${node.address}:6443`, "certificate-authority-data": btoa(ca) } },
        ],
        users: [{ name: "u", user: { token: bootstrapToken } }],
        contexts: [{ name: "x", context: { cluster: "c", user: "u" } }],
        "current-context": "x",
      });
    const refused = await bootstrapKubelet(worker, kubeconfig(node.read("/etc/kubernetes/pki/front-proxy-ca.crt")));
    assert.match(refused.error!, /certificate signed by unknown authority/);
    const joined = await bootstrapKubelet(worker, kubeconfig(node.read("/etc/kubernetes/pki/ca.crt")));
    assert.match(joined.certificate?.subject ?? joined.error!, /CN=system:node:worker1/);
  });

  test("serves a request loop through HAProxy, which notices a lost write and an outage", async () => {
    const { url } = await startHAProxy([node], { listen: `${node.address}:8443` });
    const loop = await startRequestLoop(node, { server: url, writes: true, interval: 5 });
    await loop.more(6);
    assert.deepEqual([loop.failures, await loop.lostWrites()], [[], []]);
    await ok(node.kubectl(["delete", "configmap", loop.written[0]!]));
    assert.deepEqual(await loop.lostWrites(), [loop.written[0]]);
    const direct = await startRequestLoop(node, { retry: true, interval: 5 });
    await loop.stop();
    await plane.stop();
    await direct.stop();
    assert.ok(direct.failed > 0 && direct.rawFailed >= direct.failed);
    assert.match(direct.failures.at(-1)!, /ECONNREFUSED/);
  });
});
