// Lab nodes as kubespray lays them out, with a stand-in for systemctl that really starts and stops etcd.
import assert from "node:assert/strict";
import { X509Certificate } from "node:crypto";
import * as fs from "node:fs";
import { join } from "node:path";
import { logFile } from "../harness/context.ts";
import { environmentFile, type Host, SSL, settingsOf, UNIT } from "../harness/etcd.ts";
import { createNode, LabNode, ok, program, scratch, until } from "../harness/lab.ts";

export const UID = 4242;
fs.appendFileSync("/etc/passwd", `etcd:x:${UID}:${UID}::/var/lib/etcd:/bin/false\n`);
fs.writeFileSync("/etc/etcd.env", "");

/** Each stop and start of a member, in order, as `stop NAME` and `ready NAME`. */
const EVENTS = join(scratch("systemd"), "events");

export function takeEvents(): string[] {
  const events = fs.existsSync(EVENTS) ? fs.readFileSync(EVENTS, "utf8").split("\n").slice(0, -1) : [];
  fs.rmSync(EVENTS, { force: true });
  return events;
}

// Like systemd with Type=notify, it returns once etcd says that it is ready, unless it is given --no-block.
const systemctl = (name: string) => `
  case "$*" in *etcd*) ;; *) exit 0 ;; esac
  runs() { [ -f /run/etcd.pid ] && kill -0 "$(cat /run/etcd.pid)" 2>/dev/null; }
  if [ "$1" = show ]; then
    state=inactive; [ ! -f /run/etcd.pid ] || state=failed; ! runs || state=active
    printf 'LoadState=loaded\\nActiveState=%s\\n' $state; exit
  fi
  if runs; then echo "stop ${name}" >>${EVENTS}; kill "$(cat /run/etcd.pid)"; fi
  while runs; do sleep 0.05; done
  rm -f /run/etcd.pid
  [ "$1" != stop ] || exit 0
  log=${logFile(`${name}-etcd`)}
  starts() { grep -c "ready to serve client requests" $log; }
  touch $log; before=$(starts)
  cd /
  env -i $(cat /etc/etcd.env) "$(command -v setpriv)" --reuid ${UID} --regid ${UID} --clear-groups /var/lib/etcd-program >>$log 2>&1 &
  echo $! >/run/etcd.pid
  [ "$2" != --no-block ] || exit 0
  while [ "$(starts)" = "$before" ]; do runs || exit 1; sleep 0.05; done
  echo "ready ${name}" >>${EVENTS}`;

export interface HostOptions {
  members: Host[];
  /** The files of its `/etc/ssl/etcd/ssl`. */
  files: Record<string, string>;
  /** Also make it a control-plane node, with the CAs of `sharesCAsWith`. */
  controlPlane?: boolean;
  sharesCAsWith?: LabNode;
}

export function without(files: Record<string, string>, pattern: RegExp): Record<string, string> {
  return Object.fromEntries(Object.entries(files).filter(([name]) => !pattern.test(name)));
}

/** A host with nothing running. It has a member's unit if it is one of `members`. */
export async function createHost(host: Host, { members, files, controlPlane, sharesCAsWith }: HostOptions) {
  const root = scratch(host.name);
  for (const folder of [SSL, "/var/lib/etcd", "/etc/kubernetes"]) fs.mkdirSync(root + folder, { recursive: true });
  for (const [name, content] of Object.entries(files))
    fs.writeFileSync(`${root}${SSL}/${name}`, content, { mode: 0o640 });
  for (const path of [SSL, "/var/lib/etcd", ...Object.keys(files).map((name) => `${SSL}/${name}`)])
    fs.chownSync(root + path, UID, 0);
  for (const folder of [SSL, "/var/lib/etcd"]) fs.chmodSync(root + folder, 0o700);

  const machine = { ...host, root, ownNetwork: true };
  const external = {
    endpoints: members.map(({ address }) => `https://${address}:2379`),
    caFile: `${SSL}/ca.pem`,
    certFile: `${SSL}/node-${host.name}.pem`,
    keyFile: `${SSL}/node-${host.name}-key.pem`,
  };
  if (controlPlane) {
    fs.mkdirSync(`${root}/etc/kubernetes/ssl`);
    fs.symlinkSync("ssl", `${root}/etc/kubernetes/pki`);
  }
  const config = { certificatesDir: "/etc/kubernetes/ssl", etcd: { external } };
  const node = controlPlane ? await createNode({ ...machine, config, sharesCAsWith }) : new LabNode(machine);
  if (!members.includes(host)) return node;

  node.write("/etc/systemd/system/etcd.service", UNIT, 0o644);
  node.write("/etc/etcd.env", environmentFile(settingsOf(host, members)), 0o640);
  await ok(node.run(["mount", "-n", "--bind", node.path("/etc/etcd.env"), "/etc/etcd.env"]));
  node.install("systemctl", systemctl(host.name));
  return node;
}

export function etcdctl(node: LabNode, ...args: string[]) {
  const pair = `${SSL}/admin-${node.name}`;
  const tls = [`--cacert=${SSL}/ca.pem`, `--cert=${pair}.pem`, `--key=${pair}-key.pem`];
  return node.run([program("etcdctl-3.5.16"), "--endpoints=https://127.0.0.1:2379", ...tls, ...args]);
}

export async function healthy(nodes: LabNode[]): Promise<void> {
  for (const node of nodes)
    await until(async () => (await etcdctl(node, "endpoint", "health")).status === 0, `the etcd of ${node.name}`);
}

export async function startMembers(nodes: LabNode[]): Promise<void> {
  for (const node of nodes) {
    // The cache may be closed to etcd's user.
    fs.copyFileSync(program("etcd-3.5.16"), node.path("/var/lib/etcd-program"));
    await ok(node.run(["systemctl", "restart", "--no-block", "etcd"]));
  }
  await healthy(nodes);
  takeEvents();
}

export const certificateOf = (node: LabNode, stem: string) => new X509Certificate(node.read(`${SSL}/${stem}.pem`));

/** The owner, group and mode of each file in etcd's folder. */
export function ownership(node: LabNode): Record<string, string> {
  const describe = ({ uid, gid, mode }: fs.Stats) => `${uid}:${gid} ${mode.toString(8)}`;
  const names = fs.readdirSync(node.path(SSL));
  return Object.fromEntries(names.map((name) => [name, describe(fs.statSync(node.path(`${SSL}/${name}`)))]));
}

export async function findings(node: LabNode, ...flags: string[]) {
  const { stdout, stderr } = await node.kubetrust(["doctor", "-o", "json", ...flags]);
  assert.match(stdout, /"findings": \[/, stderr);
  return JSON.parse(stdout).findings.filter(({ severity }) => severity !== "info");
}

export const rotate = (node: LabNode, ...args: string[]) => node.kubetrust(["rotate-ca", "--yes", ...args]);

/** Runs a part of a rotation that must be held, and gives the hold. */
export async function held(node: LabNode, ...args: string[]) {
  const { status, stdout, stderr } = await rotate(node, "-o", "json", ...args);
  assert.ok(status === 1 && JSON.parse(stdout).held, stderr);
  return JSON.parse(stdout).held;
}

export async function exported(node: LabNode): Promise<string> {
  const path = join(scratch("export"), "rotation.json");
  await ok(node.kubetrust(["rotate-ca", "--export", path]));
  return path;
}
