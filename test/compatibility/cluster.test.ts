// needs: control-plane, haproxy, helm, releases
// takes: 100s
// run by: test:long
// A release begins its work in a cluster of two nodes, and today's build takes over.
import assert from "node:assert/strict";
import { createPrivateKey } from "node:crypto";
import { test } from "node:test";
import { connect } from "../../src/system/kube/connect.ts";
import { assertNoErrors } from "../agent/running.ts";
import { inNamespace, pem } from "../controller/fixture.ts";
import { helm, installedController } from "../harness/chart.ts";
import { API_ONLY, ok, spawn, startCluster, until } from "../harness/lab.ts";
import { makeAuthority } from "../harness/pki.ts";
import { configuration, serviceObject } from "../harness/webhook-objects.ts";
import { CURRENT, certificateOf, certificatesIn, DAY, withFault } from "../node/tree.ts";
import { assertStock, casIn, prints } from "../rotation/checks.ts";
import { declareRotation, filesOf } from "../rotation/driven.ts";
import { releases, today } from "./builds.ts";
import { jsonFacts, lost, metricFacts } from "./facts.ts";
import { resultFacts } from "./surface.ts";

const [CA, TLS] = ["webhook-serving-ca", "manager-serving-cert"];
const open = (node) => connect({ kubeconfig: node.path(node.adminKubeconfig) }).client;

/** A namespace with a Service and a webhook that points at it. */
async function webhookIn(node, namespace, { create = true } = {}) {
  const lab = await inNamespace(open(node), namespace);
  const hook = configuration("Validating", namespace, "elsewhere", [{ service: { namespace, name: "hook" } }]);
  const objects = [serviceObject(namespace, "hook"), hook];
  for (const object of create ? objects : []) await lab.create(object);
  const trusted = async () => certificatesIn(atob((await lab.read(hook)).webhooks[0].clientConfig.caBundle));
  return {
    ...lab,
    objects,
    flags: ["-n", namespace, "--service", "hook"],
    trusted: async () => prints(await trusted()),
    signer: async () => certificatesIn(await lab.secretText(CA, "ca.crt"))[0],
    leaf: async () => certificatesIn(await lab.secretText(TLS, "tls.crt"))[0],
    /** Every certificate and key. Labels, annotations and state may be brought up to date. */
    async material() {
      const [ca, tls] = [(await lab.secret(CA)).data, (await lab.secret(TLS)).data];
      return [ca["ca.crt"], ca["ca.key"], tls["ca.crt"], tls["tls.crt"], tls["tls.key"], prints(await trusted())];
    },
  };
}

/** The webhook trusts one CA, which is in the Secret with its key and has signed the serving certificate. */
async function assertSettled(lab) {
  const signer = await lab.signer();
  assert.deepEqual(await lab.trusted(), prints([signer]));
  assert.ok(signer.checkPrivateKey(createPrivateKey(await lab.secretText(CA, "ca.key"))));
  assert.ok((await lab.leaf()).verify(signer.publicKey));
  return signer.fingerprint256;
}

async function metricsOf(daemon) {
  const [, port] = await daemon.printed(/"port":(\d+)/);
  const get = (path) => fetch(`http://127.0.0.1:${port}${path}`);
  await until(async () => (await get("/readyz")).ok, `port ${port} to be ready`);
  return metricFacts(await (await get("/metrics")).text());
}

for (const release of releases) {
  test(`what ${release.name} left in a cluster`, async (t) => {
    // With one controller-manager, an election would only lengthen each restart.
    const config = { controllerManager: { extraArgs: { "leader-elect": "false" } } };
    const components = [...API_ONLY, "kube-controller-manager"];
    const cluster = await startCluster({ controlPlanes: 1, workers: 1, config, components });
    t.after(() => cluster.stop());
    const [[node], [worker]] = [cluster.nodes, cluster.workers];
    const stock = filesOf(node);
    const env = { KUBECONFIG: node.adminKubeconfig };
    const outside = (build, args, KUBECONFIG = node.path(node.adminKubeconfig)) =>
      spawn(build.command([...args, "--listen", "127.0.0.1:0"]), {
        env: { KUBECONFIG },
        log: `${build.name}-${args[0]}`,
      });
    const ensure = (build, lab, flags = [], more = {}) =>
      ok(build.run(node, ["webhook", "ensure", ...lab.flags, ...flags], { env: { ...env, ...more } }));

    async function assertRotatedTo(next) {
      assertStock(node, stock);
      assert.deepEqual([casIn(node), casIn(worker)], [[next], [next]]);
      assert.ok(certificateOf(worker, CURRENT).verify(certificateOf(node, "ca").publicKey));
      assert.ok(!worker.exists("/var/lib/kubetrust/rotation.json"));
      await ok(worker.kubectl(["get", "node", worker.name, "--kubeconfig=/etc/kubernetes/kubelet.conf"]));
    }

    await t.test("a webhook's current Secrets stay as they are, with the same output and metrics", async () => {
      const lab = await webhookIn(node, "current");
      await ensure(release, lab);
      const material = await lab.material();
      const lines = [
        `webhook ensure ${lab.flags.join(" ")}`,
        "status --cluster",
        "doctor --cluster",
        "doctor --live",
        "status",
      ];
      const factsOf = async (build) => {
        const renewer = outside(build, ["webhook", "ensure", ...lab.flags, "--watch"]);
        const facts = await metricsOf(renewer);
        await renewer.stop();
        for (const line of lines) facts.push(...(await resultFacts(build, node, `${line} -o json`, env)));
        return facts;
      };
      const facts = await factsOf(release);
      assert.ok(facts.some((fact) => fact.endsWith("is a gauge")));
      assert.deepEqual(lost(facts, await factsOf(today)), []);
      assert.deepEqual(await lab.material(), material);
    });

    // A CA that was made 25 days ago to last 30 is due.
    const SHORT = ["--ca-validity", "30d", "--validity", "30d"];
    const EARLIER = withFault({ LAB_CLOCK: `${-25 * DAY}` }).env;

    await t.test("a CA that its webhook install made is kubetrust's own, and is rotated when due", async () => {
      const lab = await webhookIn(node, "installed", { create: false });
      const stdin = lab.objects.map((each) => JSON.stringify(each)).join("\n---\n");
      const install = ["webhook", "install", ...lab.flags, ...SHORT, "--offline"];
      await ok(
        node.kubectl(["apply", "-f", "-"], { stdin: await ok(release.run(node, install, { stdin, env: EARLIER })) }),
      );
      const old = await assertSettled(lab);
      await ensure(today, lab, SHORT);
      assert.notEqual((await lab.signer()).fingerprint256, old);
      assert.ok((await lab.trusted()).includes(old));
    });

    for (const phase of ["published", "switched"]) {
      await t.test(`a webhook's rotation goes on from ${phase}, to the CA that the release made`, async () => {
        const lab = await webhookIn(node, phase);
        await ensure(release, lab, SHORT, EARLIER);
        const rotating = release.spawn(node, ["webhook", "ensure", ...lab.flags, ...SHORT], { env });
        await rotating.printed(/waiting until every API server/);
        await (phase === "published" ? rotating.stop(0) : ok(rotating.wait()));
        assert.equal(JSON.parse(await lab.secretText(CA, "state.json")).phase, phase);
        const [next, both] = [(await lab.signer()).fingerprint256, await lab.trusted()];
        await ensure(today, lab, SHORT);
        assert.deepEqual([await lab.trusted(), both.length], [both, 2]);
        const leaf = await lab.leaf();
        await until(async () => {
          await ensure(today, lab, [...SHORT, "--grace", "1s"]);
          return (await lab.trusted()).length === 1;
        }, "the old CA to go");
        assert.equal(await assertSettled(lab), next);
        assert.equal((await lab.leaf()).fingerprint256, leaf.fingerprint256);
      });
    }

    await t.test("a rotation by hand goes on, first beside a worker that still has the release", async () => {
      const rotate = (build, on, ...args) => build.run(on, ["rotate-ca", "--yes", ...args]);
      await ok(rotate(release, node, "--until", "trust"));
      worker.write("/root/public.json", await ok(rotate(release, node, "--export-public", "-")));
      await ok(rotate(release, worker, "--from", "public.json", "--until", "trust"));
      const [, next] = casIn(node);
      await ok(rotate(today, node, "--until", "switch"));
      assert.match((await rotate(today, node, "--settle", "1s")).stderr, /worker1/);
      assert.equal(casIn(node).length, 2);
      await ok(rotate(release, worker, "--until", "switch"));
      await ok(rotate(today, node, "--settle", "1s"));
      await ok(rotate(today, worker));
      await assertRotatedTo(next);
    });

    await t.test("after a Helm upgrade, its resources stay current and its CARotation finishes", async () => {
      const startController = async (build) => {
        const { pod, kubeconfig } = await installedController(node);
        return outside(build, pod.containers[0].args, kubeconfig);
      };
      const startAgents = (build) => [node, worker].map((each) => build.spawn(each, ["agent", "--ca-rotation"]));
      const chart = (build) => ["kubetrust", build.path("deploy/chart"), "-n", "kubetrust"];
      const values = "image.repository=registry.example.com/kubetrust,caRotation.enabled=true";
      await ok(helm(node, ["install", ...chart(release), "--create-namespace", "--set", values]));
      const before = [await startController(release), ...startAgents(release)];

      const lab = await webhookIn(node, "declared");
      const [a, b] = [makeAuthority("a"), makeAuthority("b")];
      const certificate = await lab.declare("WebhookCertificate", "hook", { service: "hook" });
      const target = { configMap: { name: "trust" } };
      const bundle = await lab.declare("TrustBundle", "trust", { sources: [{ inline: pem(a) }], targets: [target] });
      const statuses = () => Promise.all([certificate, bundle].map(async (each) => (await lab.reaches(each)).status));
      const facts = jsonFacts(await statuses(), "status");
      const material = await lab.material();
      const rotation = await declareRotation(node, "begun", { until: "trust", settle: "1s" });
      await rotation.reaches("Paused", /completed trust/);
      const [, next] = casIn(node);
      facts.push(...(await metricsOf(before[0])));
      for (const each of before) await each.stop();

      // The stored values alone, as they are for a user who gives --reuse-values.
      await ok(helm(node, ["upgrade", ...chart(today), "--reuse-values"]));
      const [controller, agents] = [await startController(today), startAgents(today)];
      // A new generation shows that today's controller has passed over each resource, and may write its targets.
      await lab.patch(certificate, { spec: { grace: "6m" } });
      await lab.patch(bundle, { spec: { sources: [{ inline: pem(a, b) }] } });
      const current = jsonFacts(await statuses(), "status");
      assert.deepEqual(await lab.material(), material);
      assert.deepEqual(Object.values((await lab.configMap("trust")).data), [pem(a, b)]);
      const labelled = ["get", "-A", "-l", "kubetrust.dev/part", "-o", "name", "crd,lease,configmap,secret"];
      const names = await ok(node.kubectl(labelled));
      for (const name of ["/trustbundles.kubetrust.dev", "/kubetrust-controller", "configmap/trust"])
        assert.ok(names.includes(`${name}\n`), `${name} is not among ${names}`);
      for (const name of [CA, TLS])
        assert.equal((await lab.secret(name)).metadata.labels["kubetrust.dev/part"], "webhook");
      assert.deepEqual(lost(facts, [...current, ...(await metricsOf(controller))]), []);

      await rotation.patch({ until: null });
      assert.equal((await rotation.reaches("Rotated")).completed, "2/2");
      for (const each of [controller, ...agents]) await each.stop();
      await assertRotatedTo(next);
      assertNoErrors(...agents);
    });
  });
}
