// needs: kubernetes, time, node-24
import { join } from "node:path";
import { cli, createNode, ok, program, repository, run, scratch } from "../test/harness/lab.ts";
import { medians, peakMemory, report } from "./measure.ts";

/** The most that each command may take, as a multiple of kubeadm's time. Node 20 makes RSA keys far more slowly. */
const NODE_24 = { renew: 0.7, keepKey: 0.4, status: 3.5 };
const NODE_20 = { renew: 1.5, keepKey: 0.3, status: 2.5 };
const targets = Number.parseInt(process.versions.node, 10) >= 24 ? NODE_24 : NODE_20;

// The file always carries Node 24. It unpacks itself in the first round, which is not counted.
const file = join(scratch(), "kubetrust");
await ok(
  run([process.execPath, "scripts/air-gap.mjs", "--node", program("node-24"), "--out", file], { cwd: repository }),
);

const node = await createNode({ config: { encryptionAlgorithm: "RSA-2048" } });
const ours = (...args: string[]) => node.command([process.execPath, cli, ...args]);
const airGap = (...args: string[]) => node.command([file, ...args]);
const kubeadm = (...args: string[]) => node.command(["kubeadm", "certs", ...args, "--config", node.kubeadmConfig]);

const RENEW = ["renew", "--no-restart"];
const KEEP_KEY = [...RENEW, "--keep-key"];
const ELEVEN_KEYS =
  'for (let i = 0; i < 11; i++) require("node:crypto").generateKeyPair("rsa", { modulusLength: 2048 }, () => {})';
// The time to find RSA primes varies widely from run to run.
const renewal = await medians(
  {
    renew: ours(...RENEW),
    airGapRenew: airGap(...RENEW),
    keys: node.command([process.execPath, "-e", ELEVEN_KEYS]),
    keepKey: ours(...KEEP_KEY),
    airGapKeepKey: airGap(...KEEP_KEY),
    kubeadm: kubeadm("renew", "all"),
  },
  { runs: 21 },
);
const listing = await medians(
  {
    status: ours("status"),
    airGapStatus: airGap("status"),
    start: node.command([process.execPath, "-e", ""]),
    kubeadm: kubeadm("check-expiration"),
  },
  { runs: 21 },
);

const renewAll = { name: "kubeadm certs renew all", value: renewal.kubeadm };
const checkExpiration = { name: "kubeadm certs check-expiration", value: listing.kubeadm };
for (const [what, ours, baseline, maxRatio] of [
  ["renew --no-restart", renewal.renew, renewAll, targets.renew],
  ["renew --no-restart --keep-key", renewal.keepKey, renewAll, targets.keepKey],
  ["status", listing.status, checkExpiration, targets.status],
  ["air-gap file: renew --no-restart", renewal.airGapRenew, renewAll, NODE_24.renew],
  ["air-gap file: renew --no-restart --keep-key", renewal.airGapKeepKey, renewAll, NODE_24.keepKey],
  ["air-gap file: status", listing.airGapStatus, checkExpiration, NODE_24.status],
] as const) {
  report({ what, ours, baseline, maxRatio });
}
report({ what: "Node making eleven RSA-2048 keys, and no more", ours: renewal.keys, baseline: renewAll });
report({ what: "Node starting, and no more", ours: listing.start, baseline: checkExpiration });
report({ what: "renew, peak memory", ours: await peakMemory(ours(...RENEW)), unit: "MB", max: 100 });
report({ what: "status, peak memory", ours: await peakMemory(ours("status")), unit: "MB", max: 100 });
