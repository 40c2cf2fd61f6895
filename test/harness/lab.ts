// All that a suite imports from the harness. docs/design/testing.md describes it.
export { type Cluster, startCluster } from "./cluster.ts";
export { cli, program, repository, scratch } from "./context.ts";
export { API_ONLY, type ControlPlane, startControlPlane } from "./control-plane.ts";
export { runGuide } from "./guide.ts";
export { startHAProxy } from "./haproxy.ts";
export { bootstrapToken, createNode, createWorker, registerNode } from "./kubeadm.ts";
export { bootstrapKubelet, kubeletsRefusal, kubeletsView, rotateKubelet } from "./kubelet.ts";
export { addAddress, addHost } from "./network.ts";
export { LabNode } from "./node.ts";
export { kubetrust, ok, type Process, type Result, run, spawn, spawnKubetrust } from "./process.ts";
export { readClient, request, servedCertificate } from "./request.ts";
export { startRequestLoop } from "./request-loop.ts";
export { openRunbook } from "./runbook.ts";
export { until } from "./until.ts";
