// Reports the kubelets with which the API server's TLS handshake fails.

import type { Finding } from "../../../core/trust/findings.ts";
import type { ClusterGraph } from "../graph/model.ts";
import { findingsOf } from "./problems.ts";

/** By Go's words for each fault. A kubelet that has no certificate ends the handshake with an alert instead. */
const CODES: readonly (readonly [RegExp, string])[] = [
  [/unknown authority/, "unknown-authority"],
  [/is after/, "expired"],
  [/is before/, "not-yet-valid"],
  [/any IP SANs|is (not )?valid for/, "name-mismatch"],
  [/x509: /, "invalid-chain"],
];

export function judgeKubelets({ refusedKubelets }: ClusterGraph): Finding[] {
  return [...refusedKubelets].flatMap(([node, words]) => {
    const code: string = CODES.find(([pattern]) => pattern.test(words))?.[1] ?? "unreachable";
    const message: string = `kubectl logs and exec fail for this node: ${words}`;
    const fix: string =
      code === "unreachable"
        ? "approve the kubelet's request: kubectl get csr"
        : "with kubetrust agent --kubelet-serving on that node, run: kubetrust kubelet-serving enable";
    return findingsOf(`Kubelet ${node}`, [{ code, message }], () => fix);
  });
}
