// Asks the API server to reach each kubelet. Only it knows whether it verifies them, and against which CAs.

import { count } from "../../../core/base/text.ts";
import type { ApiClient } from "../../../system/kube/client.ts";
import { unreachedKubelets } from "../../kubelets/serving/survey.ts";
import type { GraphDraft } from "../graph/model.ts";

export async function readRefusedKubelets(
  graph: GraphDraft,
  client: ApiClient,
  names: readonly string[],
  timeout: number,
): Promise<void> {
  const others: string[] = [];
  for (const [node, message] of await unreachedKubelets(client, names, timeout)) {
    if (/\b(x509|tls): /.test(message)) graph.refusedKubelets.set(node, message);
    else others.push(`${node}: ${message}`);
  }
  const [first] = others.sort();
  if (first) graph.skip(`whether the API server accepts ${count(others.length, "kubelet")}`, first);
}
