// The chart, installed by real Helm, and its controller, run as a process with the chart's arguments and rights.
import { join } from "node:path";
import { connect } from "../../src/system/kube/connect.ts";
import { resource } from "../../src/system/kube/resources.ts";
import { program, repository } from "./context.ts";
import type { LabNode } from "./node.ts";
import { ok, run, spawnKubetrust } from "./process.ts";
import { until } from "./until.ts";
import { serviceAccountKubeconfig } from "./webhook.ts";

export const CHART = join(repository, "deploy/chart");
export const WEBHOOK_CERTIFICATES = resource("kubetrust.dev/v1alpha1", "WebhookCertificate");
const TRUST_BUNDLES = resource("kubetrust.dev/v1alpha1", "TrustBundle");

export function helm(node: LabNode, args: string[]) {
  return run([program("helm"), ...args], {
    env: { KUBECONFIG: node.path(node.adminKubeconfig), HOME: node.path("/root") },
  });
}

/** Installs the release `kubetrust` in `namespace`. Each of `values` is as for `--set`. */
export async function installChart(node: LabNode, values: string[] = [], namespace = "kubetrust") {
  const sets = ["image.repository=registry.example.com/kubetrust", ...values].flatMap((each) => ["--set", each]);
  await ok(helm(node, ["install", "kubetrust", CHART, "-n", namespace, "--create-namespace", ...sets]));
  return await installedController(node, namespace);
}

/** For a release that is there already. */
export async function installedController(node: LabNode, namespace = "kubetrust") {
  const { client } = connect({ kubeconfig: node.path(node.adminKubeconfig) });
  for (const kind of [WEBHOOK_CERTIFICATES, TRUST_BUNDLES]) await until(() => client.list(kind), kind.plural);
  const deployment = await client.get(resource("apps/v1", "Deployment"), { namespace, name: "kubetrust-controller" });
  const pod = deployment.spec.template.spec;
  const kubeconfig = await serviceAccountKubeconfig(node, namespace, pod.serviceAccountName);
  let replicas = 0;

  /** One replica, once it is ready: leading, or standing by. */
  async function start(...flags: string[]) {
    const args = [...pod.containers[0].args, "--listen", "127.0.0.1:0", ...flags];
    const log = `controller-${namespace}-${++replicas}`;
    const process = spawnKubetrust(args, { env: { KUBECONFIG: kubeconfig }, log });
    const [, port] = await process.printed(/"port":(\d+)/);
    const get = (path: string) => fetch(`http://127.0.0.1:${port}${path}`);
    const metrics = async () => (await get("/metrics")).text();
    /** The sum of the samples that start with `prefix`. */
    const metric = async (prefix: string) =>
      (await metrics())
        .split("\n")
        .filter((line) => line.startsWith(prefix))
        .reduce((sum, line) => sum + Number(line.split(" ").at(-1)), 0);
    await until(async () => (await get("/readyz")).ok, "the controller to be ready");
    return Object.assign(process, { get, metrics, metric });
  }
  return { pod, kubeconfig, start };
}
