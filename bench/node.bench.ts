// needs: kubernetes, time
import { cli, createNode } from "../test/harness/lab.ts";
import { medians, peakMemory, report } from "./measure.ts";

const node = await createNode({ config: { encryptionAlgorithm: "RSA-2048" } });
const ours = (...args: string[]) => node.command([process.execPath, cli, ...args]);
const kubeadm = (...args: string[]) => node.command(["kubeadm", "certs", ...args, "--config", node.kubeadmConfig]);

// The time to find RSA primes varies widely from run to run.
const renew = ours("renew", "--no-restart");
const ELEVEN_KEYS = 'for (let i = 0; i < 11; i++) crypto.generateKeyPair("rsa", { modulusLength: 2048 }, () => {})';
const keys = node.command([process.execPath, "-e", ELEVEN_KEYS]);
const renewal = await medians(
  { renew, keys, keepKey: [...renew, "--keep-key"], kubeadm: kubeadm("renew", "all") },
  { runs: 21 },
);
const baseline = { name: "kubeadm certs renew all", value: renewal.kubeadm };
const hasQuickKeys = Number.parseInt(process.versions.node, 10) >= 24;
report({ what: "renew --no-restart", ours: renewal.renew, baseline, maxRatio: hasQuickKeys ? 0.6 : 1.5 });
report({ what: "Node making eleven RSA-2048 keys, and no more", ours: renewal.keys, baseline });
report({ what: "renew --no-restart --keep-key", ours: renewal.keepKey, baseline, maxRatio: 0.3 });

const listing = await medians(
  { status: ours("status"), start: node.command([process.execPath, "-e", ""]), kubeadm: kubeadm("check-expiration") },
  { runs: 21 },
);
report({
  what: "status",
  ours: listing.status,
  baseline: { name: "kubeadm certs check-expiration", value: listing.kubeadm },
  maxRatio: 2.5,
});
report({ what: "Node starting, and no more", ours: listing.start });
report({ what: "renew, peak memory", ours: await peakMemory(renew), unit: "MB", max: 100 });
report({ what: "status, peak memory", ours: await peakMemory(ours("status")), unit: "MB", max: 100 });
