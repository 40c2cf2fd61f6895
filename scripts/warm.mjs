// Fills dist/bytecode by running the short commands once. It only saves time: the command runs without it, and V8
// ignores it on any other version of Node. It holds code, and none of the data of those runs.
import { spawnSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";

const POD = `spec:
  containers:
  - command:
    - kube-scheduler
    image: "kube-scheduler:v1.34.0"
`;

export function warm() {
  const root = mkdtempSync(join(tmpdir(), "kubetrust-warm-"));
  const run = (line) =>
    spawnSync(process.execPath, [
      "-r",
      "./scripts/keep-bytecode.cjs",
      "dist/kubetrust.cjs",
      ...line.split(" "),
      "--root",
      root,
    ]);
  run("init --node-name sample --advertise-address 192.0.2.10 --key-type ECDSA-P256");
  mkdirSync(join(root, "etc/kubernetes/manifests"), { recursive: true });
  writeFileSync(join(root, "etc/kubernetes/manifests/kube-scheduler.yaml"), POD);
  for (const line of ["renew --no-restart", "status", "doctor"]) run(line);
  rmSync(root, { recursive: true });
}
