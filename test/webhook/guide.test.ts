// needs: control-plane, packed
// takes: 35s
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { after, test } from "node:test";
import { certificatesIn } from "../../src/features/webhook/plan/secrets.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { SECRETS } from "../../src/system/kube/resources.ts";
import { compileAgainstPackage } from "../harness/consumer.ts";
import {
  API_ONLY,
  createNode,
  ok,
  repository,
  runGuide,
  servedCertificate,
  spawn,
  startControlPlane,
  startRequestLoop,
  until,
} from "../harness/lab.ts";
import { deleteSecret } from "../harness/secrets.ts";
import { routeService, serviceAccountKubeconfig, startWebhookPod } from "../harness/webhook.ts";

const node = await createNode();
const plane = await startControlPlane(node, { components: API_ONLY });
after(() => plane.stop());
const KUBECONFIG = node.path(node.adminKubeconfig);
const { client } = connect({ kubeconfig: KUBECONFIG });

test("the guide works word for word", async (t) => {
  let pod: Awaited<ReturnType<typeof startWebhookPod>> | undefined;
  t.after(() => pod?.stop());
  const blocks = await runGuide("docs/guides/operator-webhooks.md", {
    env: { KUBECONFIG, IMAGE: "kubetrust:test" },
    async before({ heading }) {
      if (heading === "Check it")
        pod ??= await startWebhookPod(client, { namespace: "policy", service: "policy-webhook" });
    },
  });
  const output = (heading) => blocks.findLast((block) => block.heading === heading);
  assert.ok(pod.calls.AdmissionReview >= 2);
  assert.match(output("Check it").stdout, /is valid until .* for 1 target/);
  const { items } = await client.list(SECRETS, { namespace: "policy" });
  assert.deepEqual(
    items.map(({ metadata }) => metadata.annotations),
    [undefined, undefined],
    "no copy of a key",
  );
  assert.match(output("Upgrade").stderr, /are reused/);
  assert.match(output("Replace the CA").stdout, /to drop the old CA/);
});

test("the example operator starts from nothing under its own ServiceAccount, and serves each new certificate", async (t) => {
  const example = join(repository, "examples/operator");
  const program = await compileAgainstPackage(readFileSync(join(example, "operator.ts"), "utf8"));
  await ok(node.kubectl(["apply", "-f", join(example, "manifests.yaml")]));
  const address = await routeService(client, "widgets", "widget-webhook");
  const env = { KUBECONFIG: await serviceAccountKubeconfig(node, "widgets", "widget-operator") };
  const operator = spawn([process.execPath, program], { env, log: "operator" });
  t.after(() => operator.stop());
  await operator.printed(/serving on/);

  const widget = (count) => ({
    method: "POST",
    path: "/apis/example.com/v1alpha1/namespaces/widgets/widgets?dryRun=All",
    json: { apiVersion: "example.com/v1alpha1", kind: "Widget", metadata: { name: "w" }, spec: { count } },
  });
  const post = (count) => client.json({ ...widget(count), body: widget(count).json });
  assert.deepEqual((await until(() => post(3), "a Widget")).spec, { count: 3 });
  await assert.rejects(post(11), /at most 10 replicas/);

  const loop = await startRequestLoop(node, { call: () => widget(3) });
  const served = () => servedCertificate(address, 9443, "widget-webhook.widgets.svc");
  const ref = { namespace: "widgets", name: "manager-serving-cert" };
  const before = await served();
  await deleteSecret(client, ref);
  const renewed = await until(
    async () => certificatesIn((await client.get(SECRETS, ref)).data["tls.crt"])[0],
    "a new Secret",
  );
  assert.ok(!renewed.der.equals(before.raw));
  await until(async () => renewed.der.equals((await served()).raw), "the new certificate to be served");
  assert.deepEqual((await loop.stop()).failures, []);
  assert.deepEqual(await operator.stop(), { status: 0, stdout: "serving on :9443\n", stderr: "" });
});
