// needs: machines, helm, releases
// takes: 900s
import assert from "node:assert/strict";
import { stringify } from "yaml";
import { assertNoErrors, logged } from "../agent/running.ts";
import { cli } from "../harness/context.ts";
import { deployChart } from "../harness/machines/chart.ts";
import type { MachineCluster } from "../harness/machines/cluster.ts";
import { IMAGE, releasedCheckout } from "../harness/machines/product.ts";
import { scenario } from "../harness/machines/scenario.ts";
import { startWitnesses } from "../harness/machines/witnesses.ts";
import { webhookServer } from "../harness/machines/workloads.ts";
import { ok } from "../harness/process.ts";
import { servedCertificate } from "../harness/request.ts";
import { startRequestLoop } from "../harness/request-loop.ts";
import { configuration, convertingCrd } from "../harness/webhook-objects.ts";

/** Half of the default, and still more than the 100 seconds that a kubelet may take to update a mounted Secret. */
const GRACE = "150s";

/** An operator in its own namespace, whose webhook admits ConfigMaps and converts `things.NAMESPACE.example.com`. */
class Operator {
  readonly namespace: string;
  readonly #cluster: MachineCluster;
  readonly #group: string;

  constructor(cluster: MachineCluster, namespace: string) {
    this.#cluster = cluster;
    this.namespace = namespace;
    this.#group = `${namespace}.example.com`;
  }

  get manifests(): object[] {
    const { namespace } = this;
    const client = { service: { namespace, name: "webhook" } };
    const admission = configuration("Validating", namespace, namespace, [client]);
    // The ConfigMap with the cluster's CA must be created before the webhook's pod can start.
    admission.webhooks[0].objectSelector = { matchLabels: { checked: "always" } };
    return [
      { apiVersion: "v1", kind: "Namespace", metadata: { name: namespace } },
      ...webhookServer(namespace, "webhook", "manager-serving-cert"),
      admission,
      convertingCrd(this.#group, client),
    ];
  }

  /** Calls that the webhook must admit, in turn with calls that it must convert. */
  async startCalls() {
    const metadata = { name: "probe", labels: { checked: "always" } };
    const calls = [
      { path: `/api/v1/namespaces/${this.namespace}/configmaps?dryRun=All`, json: { metadata } },
      {
        path: `/apis/${this.#group}/v2/things?dryRun=All`,
        json: { apiVersion: `${this.#group}/v2`, kind: "Thing", metadata },
      },
    ];
    const call = (index: number) => ({ method: "POST", ...calls[index % 2] });
    return this.#cluster.until(
      () => startRequestLoop(this.#cluster, { call, interval: 2000 }),
      "the webhook to answer",
    );
  }

  async bundles(): Promise<string[]> {
    const admission = await this.#cluster.get(
      `/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/${this.namespace}`,
    );
    const crd = await this.#cluster.get(
      `/apis/apiextensions.k8s.io/v1/customresourcedefinitions/things.${this.#group}`,
    );
    return [admission.webhooks[0], crd.spec.conversion.webhook].map(({ clientConfig }) => atob(clientConfig.caBundle));
  }

  async servedIssuer(): Promise<string> {
    const { items } = await this.#cluster.get(`/api/v1/namespaces/${this.namespace}/pods?labelSelector=app=webhook`);
    return (await servedCertificate(items[0].status.podIP, 9443, `webhook.${this.namespace}.svc`)).issuer;
  }

  async rotate(): Promise<void> {
    const [[old], issuer] = [await this.bundles(), await this.servedIssuer()];
    await ok(this.#cluster.kubectl(["delete", "secret", "-n", this.namespace, "webhook-serving-ca"]));
    const dropped = async () => (await this.bundles()).every((bundle) => !bundle.includes(old));
    await this.#cluster.until(dropped, `the old CA to leave the bundles of ${this.namespace}`);
    assert.notEqual(await this.servedIssuer(), issuer);
  }
}

scenario("the chart is upgraded, and webhooks in pods go through a CA rotation", {}, async (cluster, step) => {
  const [managed, renewed] = ["managed", "renewed"].map((namespace) => new Operator(cluster, namespace));
  const logOf = async (namespace: string, workload: string) => ({
    stderr: await ok(cluster.kubectl(["logs", "-n", namespace, workload])),
  });
  const agentLog = () => logOf("kubetrust", "daemonset/kubetrust-agent");
  const agentRenewsTo = async (days: number) => {
    await cluster.until(async () => logged(await agentLog(), "restarted").length >= 2, "the DaemonSet's restarts");
    const { validTo } = await servedCertificate(cluster.first.address, 6443);
    assert.equal(Math.round((Date.parse(validTo) - Date.now()) / 86_400_000), days);
    await cluster.ready();
  };
  const witnesses = await step("the pods start", () => startWitnesses(cluster));

  await step("helm install of the release, until its DaemonSet has renewed the node", async () => {
    await deployChart(cluster, "install", ["agent.enabled=true", "agent.config.validity=90d"], releasedCheckout());
    await agentRenewsTo(90);
  });
  const metadata = { namespace: managed.namespace, name: "webhook" };
  const spec = { service: "webhook", grace: GRACE };
  await cluster.apply(...managed.manifests, {
    apiVersion: "kubetrust.dev/v1alpha1",
    kind: "WebhookCertificate",
    metadata,
    spec,
  });
  const loops = [await step("a WebhookCertificate serves", () => managed.startCalls())];

  const bundles = await managed.bundles();
  await step("helm upgrade, until the new DaemonSet has renewed the node", async () => {
    await deployChart(cluster, "upgrade", ["agent.enabled=true", "agent.config.validity=60d"]);
    await agentRenewsTo(60);
  });
  assert.deepEqual(await managed.bundles(), bundles);

  await step("webhook install --with-renewer serves", async () => {
    const flags = ["-n", renewed.namespace, "--service", "webhook", "--grace", GRACE];
    const install = [
      process.execPath,
      cli,
      "webhook",
      "install",
      ...flags,
      "--with-renewer",
      "--image",
      `${IMAGE}:current`,
    ];
    const stdin = renewed.manifests.map((each) => stringify(each)).join("---\n");
    const output = await ok(cluster.run(install, { stdin }));
    await ok(cluster.kubectl(["apply", "--server-side", "--validate=false", "-f", "-"], { stdin: output }));
    await cluster.ready();
    loops.push(await renewed.startCalls());
  });

  await step("both CAs are replaced", async () => {
    await Promise.all([managed.rotate(), renewed.rotate()]);
    for (const loop of loops) await loop.more(4);
    assert.deepEqual(
      loops.flatMap(({ failures }) => failures),
      [],
    );
    return `none of ${loops.map(({ requests }) => requests).join(" and ")} admissions and conversions failed`;
  });
  assertNoErrors(await agentLog(), await logOf("kubetrust", "deployment/kubetrust-controller"));
  assertNoErrors(await logOf(renewed.namespace, "deployment/webhook-cert-renewer"));
  await step("the witnesses", () => witnesses.assertUnharmed());

  // Without the servers, both kinds of call must fail. Otherwise the webhooks were never asked.
  for (const { namespace } of [managed, renewed])
    await ok(cluster.kubectl(["delete", "service", "-n", namespace, "webhook"]));
  for (const loop of loops) {
    const failedAs = (pattern: RegExp) => loop.failures.some((each) => pattern.test(each));
    await cluster.until(
      () => failedAs(/failed calling webhook/) && failedAs(/conversion webhook/),
      "calls to fail",
      60_000,
    );
    await loop.stop();
  }
});
