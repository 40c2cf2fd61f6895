// needs: kubernetes, time
import { appendFileSync } from "node:fs";
import { join } from "node:path";
import { cli, createNode, scratch } from "../test/harness/lab.ts";
import { medians, peakMemory, report } from "./measure.ts";

const node = await createNode({ kubelet: true, config: { encryptionAlgorithm: "RSA-2048" } });
const time = await medians({
  doctor: node.command([process.execPath, cli, "doctor"]),
  kubeadm: node.command(["kubeadm", "certs", "check-expiration", "--config", node.kubeadmConfig]),
});
report({ what: "doctor", ours: time.doctor, baseline: { name: "kubeadm", value: time.kubeadm }, maxRatio: 5 });

/** A kubelet's journal, of which every tenth line is a TLS error, each with its own time and path. */
function writeLog(megabytes: number): string {
  const path = join(scratch(), "kubelet.log");
  for (let index = 0, size = 0; size < megabytes * 1e6; ) {
    const lines = Array.from({ length: 5000 }, () => {
      const start = `Dec 25 10:00:00.${++index} w1 kubelet[81]: E1225 reflector.go:158] Get "https://api.example.com:6443/${index}"`;
      return `${start}: ${index % 10 ? "context canceled" : "x509: certificate signed by unknown authority"}\n`;
    }).join("");
    appendFileSync(path, lines);
    size += lines.length;
  }
  return path;
}

// The smaller log is long enough for V8's young generation to reach its full size.
const log = writeLog(50);
const explain = (copies: number) =>
  peakMemory([
    "sh",
    "-c",
    'node=$0 cli=$1; shift; cat "$@" | "$node" "$cli" explain',
    process.execPath,
    cli,
    ...Array(copies).fill(log),
  ]);
const [small, large] = [await explain(6), await explain(24)];
report({
  what: "explain, memory for a 1.2 GB log",
  ours: large,
  unit: "MB",
  baseline: { name: "a 300 MB log", value: small },
  maxRatio: 1.1,
});
