// The suite's private network. All addresses are from the ranges reserved for documentation, and there is no route out.
import { execFileSync } from "node:child_process";
import { appendFileSync } from "node:fs";
import { join } from "node:path";
import { assertIsolated, context } from "./context.ts";

/** The suite's own address on the bridge that joins nodes with a network of their own. */
export const BRIDGE_ADDRESS = "198.51.100.1";

function ip(commands: string[], namespaceOf = process.pid): void {
  assertIsolated();
  execFileSync("nsenter", ["--target", `${namespaceOf}`, "--net", "ip", "-batch", "-"], { input: commands.join("\n") });
}

/** Makes `address` one of the suite's own, on its loopback. */
export function addAddress(address: string): void {
  ip([`address replace ${address} dev lo`]);
}

/** Makes `name` resolve to `address`, in the suite and on every node. */
export function addHost(name: string, address: string): void {
  assertIsolated();
  appendFileSync(join(context().folder, "hosts"), `${address} ${name}\n`);
}

let bridged = false;

function addBridge(): void {
  if (bridged) return;
  // A bridge without a fixed hardware address takes that of a port, and changes it as ports come.
  const create = "link add name lab0 address 02:00:00:00:00:01 type bridge";
  ip([create, `address add ${BRIDGE_ADDRESS}/24 dev lab0`, "link set lab0 up"]);
  bridged = true;
}

/** Joins the network namespace of process `pid` to the bridge. */
export function plugIn(pid: number, address: string): void {
  addBridge();
  ip([`link add name port${pid} type veth peer name eth0 netns ${pid}`, `link set port${pid} master lab0 up`]);
  ip(["link set lo up", `address add ${address}/24 dev eth0`, "link set eth0 up"], pid);
}

const taps = new Set<string>();

/** Adds a port named `name` to the bridge for a machine's kernel to open, and routes `pods` to its address. */
export function plugInTap(name: string, address: string, pods: string): void {
  if (taps.has(name)) return;
  addBridge();
  ip([`tuntap add ${name} mode tap vnet_hdr`, `link set ${name} master lab0 up`, `route add ${pods} via ${address}`]);
  taps.add(name);
}
