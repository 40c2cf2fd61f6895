// needs: control-plane, helm, packed
// takes: 60s
// run by: test:long
import assert from "node:assert/strict";
import { once } from "node:events";
import { request } from "node:https";
import { createServer, connect as dial } from "node:net";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { parse, stringify } from "yaml";
import { connect } from "../../src/system/kube/connect.ts";
import { MUTATING_WEBHOOKS, resource, SECRETS } from "../../src/system/kube/resources.ts";
import { CHART, helm, installChart } from "../harness/chart.ts";
import { API_ONLY, createNode, ok, program, runGuide, startControlPlane, until } from "../harness/lab.ts";
import { routeService } from "../harness/webhook.ts";
import { client as clientCa, example, keyPem, pem, root } from "./fixture.ts";
import { CLUSTERS, CONFIGS, CONTROL_PLANES, installProvider, ownerOf, providerOf } from "./provider.ts";

const LABEL = "kubetrust.dev/merge-bootstrap-config";
const RECORD = "kubetrust.dev/bootstrap-config";
const CONTENT = example("user.yaml");

const node = await createNode();
await startControlPlane(node, { components: API_ONLY });
node.install("kubectl", `exec "${program("kubectl")}" "$@"`);
const env = { KUBECONFIG: node.adminKubeconfig };
const { client } = connect({ kubeconfig: node.path(node.adminKubeconfig) });

// One watched namespace gives the controller the fewest rights. It starts before Cluster API is installed.
const chart = await installChart(node, ["bootstrapMerge.enabled=true", "controller.watchNamespace=default"]);
const replicas = [];
for (const _ of [1, 2]) {
  const replica = await chart.start("--webhook-listen", "127.0.0.1:0", "--log-level", "debug");
  replicas.push(Object.assign(replica, { webhookPort: Number((await replica.printed(/"webhookPort":(\d+)/))[1]) }));
}
await installProvider(client);

// In place of kube-proxy. Calls go to the replica that stands by, until a test says otherwise.
let backend = replicas[1];
const proxy = createServer((socket) => {
  const upstream = dial(backend.webhookPort, "127.0.0.1");
  for (const each of [socket, upstream]) each.unref().on("error", () => [socket, upstream].map((one) => one.destroy()));
  socket.pipe(upstream).pipe(socket);
});
await once(proxy.listen(443, await routeService(client, "kubetrust", "kubetrust-bootstrap")).unref(), "listening");
after(() => client.close());

function controlPlane(name, bootstrapConfig = { content: CONTENT }, metadata = {}) {
  const object = parse(example("control-plane.yaml"));
  object.metadata = { name: `${name}-control-plane`, labels: { [LABEL]: "true" }, ...metadata };
  object.spec.spec.bootstrapConfig = bootstrapConfig ?? undefined;
  return object;
}
const send = (object, ...verb) =>
  node.kubectl([...(verb.length > 0 ? verb : ["apply"]), "-f", "-"], { stdin: stringify(object) });
const SERVER_SIDE = ["apply", "--server-side", "--field-manager=kustomize-controller"];
const swapped = (name) => ({
  contentFrom: { secret: { name: `${name}-control-plane-merged-config`, key: "config.yaml" } },
});

async function refused(sending, message) {
  const { status, stderr } = await sending;
  assert.equal(status, 1, stderr);
  assert.match(stderr, message);
  return stderr;
}

const allEvents = async () => (await client.list(resource("v1", "Event"), { namespace: "default" })).items;

async function addCluster(name, spec = {}) {
  const provider = providerOf(client, name);
  const controlPlaneRef = { kind: "CK8sControlPlane", name: provider.ref.name };
  await client.create(CLUSTERS, { metadata: provider.clusterRef, spec: { controlPlaneRef, ...spec } });
  const secretRef = { namespace: "default", name: swapped(name).contentFrom.secret.name };
  return {
    ...provider,
    secretRef,
    stored: () => client.get(CONTROL_PLANES, provider.ref),
    secret: () => client.get(SECRETS, secretRef),
    event: (reason, message = /./) =>
      until(
        async () =>
          (await allEvents()).find(
            (each) =>
              each.involvedObject.name === provider.ref.name && each.reason === reason && message.test(each.message),
          ),
        `${reason} ${message} for ${name}`,
      ),
  };
}

async function bootedCluster(name, manifest = controlPlane(name), ...verb) {
  const cluster = await addCluster(name);
  await ok(send(manifest, ...verb));
  await cluster.makeFirstMachine();
  return { ...cluster, config: await cluster.boot() };
}

async function swapsOnCreation() {
  const trial = await ok(send(controlPlane("trial"), "create", "--dry-run=server", "-o", "json"));
  return "contentFrom" in JSON.parse(trial).spec.spec.bootstrapConfig;
}
await until(swapsOnCreation, "the webhook");

test("one apply gives the first machine the merged config, whatever the provider has yet to do", async () => {
  const cluster = await addCluster("first");
  assert.deepEqual(await send(controlPlane("first")), {
    status: 0,
    stdout: "ck8scontrolplane.controlplane.cluster.x-k8s.io/first-control-plane created\n",
    stderr: "",
  });
  const { spec, metadata } = await cluster.stored();
  assert.deepEqual(spec.spec.bootstrapConfig, swapped("first"));
  assert.deepEqual(JSON.parse(metadata.annotations[RECORD]), { version: 1, content: CONTENT });
  await cluster.event("MergeWaiting", /no Cluster owns/);
  await cluster.adopt();
  await cluster.event("MergeWaiting", /no control-plane endpoint/);
  await cluster.provision();
  await cluster.event("MergeWaiting", /Secret default\/first-ca does not exist/);
  assert.equal(await cluster.secret(), undefined);
  assert.deepEqual([await cluster.reconcile(), await cluster.reconcile()], ["finalizer", "first machine"]);

  const config = await cluster.boot();
  const merge = ["bootstrap", "merge", "--generated", "-", "--user", "user.yaml"];
  node.write("/root/user.yaml", CONTENT);
  assert.deepEqual(parse(config), {
    ...parse(await ok(node.kubetrust(merge, { stdin: example("generated.yaml") }))),
    "ca-crt": pem(root),
    "ca-key": keyPem(root),
    "client-ca-crt": pem(clientCa),
    "client-ca-key": keyPem(clientCa),
  });
  const render = ["bootstrap", "render", "--from-cluster", "first", "--format", "k8s-snap"];
  assert.equal(await ok(node.kubetrust(render, { env })), config);
  const secret = await cluster.secret();
  assert.deepEqual(secret.metadata.ownerReferences, [ownerOf(await cluster.stored())]);
  assert.deepEqual(
    [secret.type, secret.metadata.labels["cluster.x-k8s.io/cluster-name"]],
    ["cluster.x-k8s.io/secret", "first"],
  );
  assert.equal(secret.metadata.labels["kubetrust.dev/part"], "bootstrap");
  const own = await client.list(SECRETS, { namespace: "kubetrust", labelSelector: "kubetrust.dev/part=webhook" });
  assert.deepEqual(
    own.items.map((each) => each.metadata.name),
    ["kubetrust-bootstrap-ca", "kubetrust-bootstrap-tls"],
  );
  await cluster.event("Merged");
  assert.equal((await cluster.stored()).metadata.generation, 1);
});

for (const [name, verb] of Object.entries({ client: ["apply"], server: SERVER_SIDE })) {
  test(`a ${name}-side apply changes nothing the second time, and can't change a booted cluster's config`, async () => {
    const manifest = controlPlane(name);
    const cluster = await bootedCluster(name, manifest, ...verb);
    // Field managers are dated to the second.
    await sleep(1000);
    const [before, secret] = [await cluster.stored(), await cluster.secret()];
    assert.equal((await send(manifest, ...verb)).stderr, "");
    assert.deepEqual(await cluster.stored(), before);
    // Flux finds drift by this dry run.
    const dry = JSON.parse(await ok(send(manifest, ...verb, "--dry-run=server", "-o", "json")));
    assert.deepEqual([dry.spec, dry.metadata.annotations], [before.spec, before.metadata.annotations]);

    await ok(send(controlPlane(name, { content: `# Reformatted.\n${JSON.stringify(parse(CONTENT))}` }), ...verb));
    await refused(
      send(controlPlane(name, { content: CONTENT.replace("Retain", "Delete") }), ...verb),
      /bootstrapConfig.content, line 6: cluster-config.local-storage.reclaim-policy is changed, but the cluster has booted/,
    );
    await refused(send(controlPlane(name, null), ...verb), /is removed, but the cluster has booted/);
    await refused(
      send(controlPlane(name, undefined, { labels: {} }), ...verb),
      /would replace every control-plane machine/,
    );
    assert.equal((await cluster.stored()).metadata.generation, 1);

    await ok(send({ ...manifest, spec: { ...manifest.spec, replicas: 3 } }, ...verb));
    assert.equal((await cluster.stored()).spec.replicas, 3);
    assert.equal(await cluster.reconcile(), "up to date");
    assert.deepEqual(await cluster.secret(), secret);
  });
}

test("the manual's way to do without the webhook keeps the spec", async () => {
  for (const [name, verb] of Object.entries({ "leave-a": ["apply"], "leave-b": SERVER_SIDE })) {
    const cluster = await bootedCluster(name, undefined, ...verb);
    const manifest = controlPlane(name, swapped(name), { labels: {} });
    assert.match((await send(manifest, ...verb)).stderr, /^Warning: without the label/);
    await ok(send(manifest, ...verb));
    const { metadata } = await cluster.stored();
    assert.deepEqual([metadata.generation, metadata.labels], [1, undefined]);
  }
});

test("a replace, which drops the record and the finalizer, changes no spec", async () => {
  const cluster = await bootedCluster("replace", undefined, "create");
  for (const _ of [1, 2]) await ok(send(controlPlane("replace"), "replace"));
  const { metadata } = await cluster.stored();
  assert.deepEqual([metadata.generation, metadata.finalizers], [1, undefined]);
  assert.equal(JSON.parse(metadata.annotations[RECORD]).content, CONTENT);
  await refused(send(controlPlane("replace", { content: "pod-cidr: 10.9.0.0/16" }), "replace"), /has booted/);
  await cluster.adopt();
  assert.deepEqual([await cluster.reconcile(), await cluster.reconcile()], ["finalizer", "up to date"]);
});

test("a bad config is refused with its line, and nothing is stored", async () => {
  const bad = (content, metadata?) => send(controlPlane("bad", { content }, metadata));
  await refused(
    bad("cluster-config:\n  dns:\n    enabled: maybe\n"),
    /denied the request: bootstrapConfig.content, line 3: cluster-config.dns.enabled must be true or false/,
  );
  const typo = "pod-cidr: 10.9.0.0/16\nextra-san: [a]\n";
  await refused(bad(typo), /line 2: unknown key extra-san; did you mean extra-sans\?/);
  const withKey = await refused(bad(stringify({ "service-account-key": keyPem(root) })), /line 2: a private key/);
  // kubectl quotes a refused patch, but not a refused creation.
  assert.doesNotMatch(withKey, /BEGIN/);
  assert.equal(await client.get(CONTROL_PLANES, { namespace: "default", name: "bad-control-plane" }), undefined);
  const allowed = await bad(typo, { annotations: { "kubetrust.dev/allow-unknown-keys": "true" } });
  assert.deepEqual(
    [allowed.status, /^Warning: .*line 2: unknown key extra-san is kept/.test(allowed.stderr)],
    [0, true],
  );
});

test("until the cluster has booted, the Secret follows the config and the endpoint, and the spec stays", async () => {
  const cluster = await addCluster("early");
  await ok(send(controlPlane("early")));
  await cluster.makeFirstMachine();
  const has = (pattern) => until(async () => pattern.test(await cluster.nodeConfig()), String(pattern));
  await has(/Retain/);
  const { stderr } = await send(controlPlane("early", { content: "pod-cidr: 10.9.0.0/16" }));
  assert.match(stderr, /^Warning: if the first machine has its bootstrap data already/);
  await has(/10\.9\.0\.0/);
  await cluster.provision("api.example.com");
  await has(/api\.example\.com/);
  await ok(node.kubectl(["delete", "secret", cluster.secretRef.name]));
  await has(/api\.example\.com/);
  assert.equal(await cluster.reconcile(), "up to date");
});

test("a label that comes after the provider has started changes no spec, and says so", async () => {
  const cluster = await bootedCluster("late", controlPlane("late", undefined, { labels: {} }));
  assert.equal(cluster.config, CONTENT);
  assert.match((await send(controlPlane("late"))).stderr, /^Warning: .*is not merged/);
  await cluster.event("NotMerged");
  await refused(send(controlPlane("late", { content: "{}" })), /would replace every control-plane machine/);
  assert.deepEqual([(await cluster.stored()).metadata.generation, await cluster.reconcile()], [1, "up to date"]);
  assert.equal(await cluster.secret(), undefined);
});

test("a control plane that was created before the webhook is merged, or held back, when Cluster API adopts it", async () => {
  const setOperations = async (...value) => {
    const patch = JSON.stringify([{ op: "replace", path: "/webhooks/0/rules/0/operations", value }]);
    const name = "mutatingwebhookconfiguration/kubetrust-bootstrap.kubetrust";
    await ok(node.kubectl(["patch", name, "--type=json", "-p", patch]));
    await until(async () => (await swapsOnCreation()) === value.includes("CREATE"), "the changed webhook");
  };
  const [good, bad] = [await addCluster("unseen"), await addCluster("unseen-bad")];
  await setOperations("UPDATE");
  await ok(send(controlPlane("unseen")));
  await ok(send(controlPlane("unseen-bad", { content: "\nsecure-port: high\n" })));
  await setOperations("CREATE", "UPDATE");
  await good.makeFirstMachine();
  assert.equal(parse(await good.boot())["ca-crt"], pem(root));
  await assert.rejects(bad.adopt(), /line 2: secure-port must be a whole number/);
  await bad.event("MergeFailed", /line 2: secure-port/);
});

test("a damaged record is replaced by the next apply", async () => {
  const cluster = await bootedCluster("damaged");
  const change = (metadata) => client.mergePatch(CONTROL_PLANES, cluster.ref, { metadata });
  await assert.rejects(change({ annotations: { [RECORD]: "{" } }), /is damaged/);
  await change({ labels: { [LABEL]: null } });
  await change({ annotations: { [RECORD]: "{" } });
  await ok(send(controlPlane("damaged")));
  const { metadata } = await cluster.stored();
  assert.deepEqual([metadata.generation, JSON.parse(metadata.annotations[RECORD]).content], [1, CONTENT]);
});

test("before the provider starts, the label can be added and removed", async () => {
  const cluster = await addCluster("undo");
  const config = async () => (await cluster.stored()).spec.spec.bootstrapConfig;
  const label = (change) => ok(node.kubectl(["label", "ck8scontrolplane", cluster.ref.name, change]));
  await ok(send(controlPlane("undo", undefined, { labels: {} })));
  await label(`${LABEL}=true`);
  assert.deepEqual(await config(), swapped("undo"));
  await label(`${LABEL}-`);
  assert.deepEqual(await config(), { content: CONTENT });
  assert.equal((await cluster.stored()).metadata.annotations[RECORD], undefined);
});

test("a config in a Secret is merged once that Secret names the control plane", async () => {
  const cluster = await addCluster("private");
  const metadata = { namespace: "default", name: "private-settings" };
  const own = { "service-account-key": keyPem(clientCa) };
  await client.create(SECRETS, { metadata, stringData: { mine: stringify(own) } });
  const manifest = controlPlane("private", { contentFrom: { secret: { name: metadata.name, key: "mine" } } });
  await ok(send(manifest, ...SERVER_SIDE));
  await cluster.makeFirstMachine();
  const { message } = await cluster.event("NotPermitted");
  await assert.rejects(cluster.nodeConfig(), /secret not found/);
  await ok(node.kubectl(/fix: kubectl (.*)\)$/.exec(message)[1].split(" ")));
  const config = parse(await cluster.boot());
  assert.deepEqual([config["service-account-key"], config["ca-crt"]], [keyPem(clientCa), pem(root)]);
  await ok(send(manifest, ...SERVER_SIDE));
  assert.equal((await cluster.stored()).metadata.generation, 1);
});

test("a control plane gets no CAs from a Cluster that does not name it, nor from a Secret of no cluster", async () => {
  const stray = await addCluster("stray");
  const ownerReferences = [ownerOf(await client.get(CLUSTERS, { namespace: "default", name: "first" }))];
  await ok(send(controlPlane("stray", undefined, { ownerReferences })));
  await stray.event("MergeWaiting", /no Cluster owns/);
  const stringData = { "tls.crt": pem(root), "tls.key": keyPem(root) };
  await client.create(SECRETS, { metadata: { namespace: "default", name: "stray-ca" }, stringData });
  await stray.makeFirstMachine();
  await stray.event("NotPermitted", /Secret default\/stray-ca has no kubetrust.dev\/render-for/);
  assert.equal(await stray.secret(), undefined);
});

test("a Secret that kubetrust did not make is never written", async () => {
  const cluster = await addCluster("taken");
  const foreign = { metadata: cluster.secretRef, stringData: { "config.yaml": "theirs" } };
  await client.create(SECRETS, foreign);
  await refused(send(controlPlane("taken")), /taken-control-plane-merged-config was not made by kubetrust/);
  await client.delete(SECRETS, cluster.secretRef);
  await ok(send(controlPlane("taken")));
  const made = await client.create(SECRETS, foreign);
  await cluster.makeFirstMachine();
  await cluster.event("ForeignSecret");
  assert.deepEqual(await cluster.secret(), made);
});

test("a paused cluster gets no Secret until it goes on", async () => {
  const cluster = await addCluster("paused");
  const pause = (paused) => client.mergePatch(CLUSTERS, cluster.clusterRef, { spec: { paused } });
  await pause(true);
  await ok(send(controlPlane("paused")));
  for (const [suffix, ca] of Object.entries({ ca: root, cca: clientCa })) {
    const metadata = {
      namespace: "default",
      name: `paused-${suffix}`,
      labels: { "cluster.x-k8s.io/cluster-name": "paused" },
    };
    await client.create(SECRETS, { metadata, stringData: { "tls.crt": pem(ca), "tls.key": keyPem(ca) } });
  }
  await cluster.provision();
  await cluster.adopt();
  await cluster.event("MergeWaiting", /paused/);
  assert.equal(await cluster.secret(), undefined);
  await pause(false);
  await until(cluster.secret, "the Secret");
});

test("a control plane that is created as clusterctl moves it keeps its spec, merged or not", async () => {
  for (const name of ["client", "late"]) {
    const provider = providerOf(client, name);
    const original = await client.get(CONTROL_PLANES, provider.ref);
    await client.mergePatch(CLUSTERS, provider.clusterRef, { spec: { paused: true } });
    await client.delete(CONTROL_PLANES, provider.ref);
    await client.mergePatch(CONTROL_PLANES, provider.ref, { metadata: { finalizers: null } });
    const moved = await client.create(CONTROL_PLANES, {
      ...original,
      metadata: { ...original.metadata, resourceVersion: undefined },
    });
    assert.deepEqual([moved.spec, moved.status], [original.spec, undefined]);
    const machine = { namespace: "default", name: `${provider.ref.name}-0` };
    await client.mergePatch(CONFIGS, machine, { metadata: { ownerReferences: [ownerOf(moved)] } });
    // The first replace leaves nothing but the machine to show that the provider has started.
    const manifest = { ...controlPlane(name), spec: { ...controlPlane(name).spec, replicas: original.spec.replicas } };
    for (const _ of [1, 2]) await ok(send(manifest, "replace"));
    await provider.adopt();
    assert.equal(await provider.reconcile(), "paused");
    await client.mergePatch(CLUSTERS, provider.clusterRef, { spec: { paused: null } });
    assert.equal(await provider.reconcile(), "finalizer");
    assert.deepEqual(
      [(await client.get(CONTROL_PLANES, provider.ref)).metadata.generation, await provider.reconcile()],
      [1, "up to date"],
    );
    if (name === "late") continue;
    // As after a restore, the Secret's owner is gone.
    const ref = { namespace: "default", name: swapped(name).contentFrom.secret.name };
    await until(
      async () => (await client.get(SECRETS, ref)).metadata.ownerReferences[0].uid === moved.metadata.uid,
      "an owner",
    );
  }
});

test("the guide's first path works word for word", async () => {
  const cluster = await addCluster("demo");
  const results = await runGuide("docs/guides/cluster-api.md", {
    node,
    env,
    only: ({ heading }) => ["Apply the control plane", "Check the result"].includes(heading),
    before: ({ heading }) =>
      heading === "Check the result" && cluster.makeFirstMachine().then(() => cluster.event("Merged")),
  });
  assert.match(results.at(-1).stdout, /Merged/);
  assert.equal(parse(await cluster.boot())["cluster-config"].ingress.enabled, false);
});

test("what is not a review, or is too large for one, gets a quick refusal", async () => {
  const { data } = await client.get(SECRETS, { namespace: "kubetrust", name: "kubetrust-bootstrap-tls" });
  const server = { host: "127.0.0.1", port: backend.webhookPort, servername: "kubetrust-bootstrap.kubetrust.svc" };
  const post = async (body, length = body.length) => {
    const headers = { "content-length": length };
    const call = request({ ...server, ca: atob(data["ca.crt"]), method: "POST", headers }).end(body);
    return (await once(call, "response"))[0].resume().statusCode;
  };
  assert.deepEqual([await post("{"), await post('{"request":{"uid":"a"}}'), await post("", 8 << 20)], [400, 400, 413]);
});

test("no key is in a control plane, an Event or a log, and the controller may not write Cluster API's objects", async () => {
  const said = JSON.stringify([
    await client.list(CONTROL_PLANES),
    await allEvents(),
    replicas.map((each) => each.stderr),
  ]);
  assert.match(said, /refused a write/);
  for (const ca of [root, clientCa]) assert.ok(!said.includes(keyPem(ca).split("\n")[2]));
  assert.doesNotMatch(said, /PRIVATE KEY|"level\\":\\"error/);
  const account = `--as=system:serviceaccount:kubetrust:${chart.pod.serviceAccountName}`;
  const rights = await ok(node.kubectl(["auth", "can-i", "--list", account]));
  assert.deepEqual(
    rights
      .match(/^\S+x-k8s\.io .*/gm)
      .map((line) => line.replace(/ +/g, " "))
      .sort(),
    [
      "ck8sconfigs.bootstrap.cluster.x-k8s.io [] [] [list]",
      "ck8scontrolplanes.controlplane.cluster.x-k8s.io [] [] [list watch]",
      "clusters.cluster.x-k8s.io [] [] [list watch]",
    ],
  );
});

test("either replica serves, and with none only a change to a labelled config waits", async () => {
  const configuration = async () => (await client.list(MUTATING_WEBHOOKS)).items[0].webhooks;
  const before = await configuration();
  await ok(helm(node, ["upgrade", "kubetrust", CHART, "-n", "kubetrust", "--reuse-values"]));
  assert.deepEqual(await configuration(), before);

  backend = replicas[0];
  replicas[1].kill("SIGTERM");
  assert.equal((await replicas[1].wait()).status, 0);
  const cluster = await bootedCluster("leader");
  replicas[0].kill("SIGKILL");
  await replicas[0].wait();
  await refused(send(controlPlane("leader")), /failed calling webhook/);
  await ok(send(controlPlane("other", undefined, { labels: {} })));
  await client.mergePatch(CONTROL_PLANES, cluster.ref, { spec: { replicas: 3, spec: { channel: "1.33/stable" } } });
  for (const name of ["leader", "late", "unseen-bad"]) {
    const { ref } = providerOf(client, name);
    await ok(node.kubectl(["delete", "ck8scontrolplane", ref.name, "--cascade=foreground", "--wait=false"]));
    await client.mergePatch(CONTROL_PLANES, ref, { metadata: { finalizers: null } });
    assert.equal(await client.get(CONTROL_PLANES, ref), undefined);
  }
});

test("after an uninstall, the manifest that would replace every machine is refused, and nothing else is", async () => {
  await ok(helm(node, ["uninstall", "kubetrust", "-n", "kubetrust"]));
  await until(async () => !(await swapsOnCreation()), "the webhook to go");
  for (const [name, verb] of Object.entries({ first: ["apply"], server: SERVER_SIDE })) {
    const provider = providerOf(client, name);
    for (const metadata of [{}, { labels: {} }]) {
      const stderr = await refused(
        send(controlPlane(name, undefined, metadata), ...verb),
        /would replace every control-plane machine/,
      );
      assert.ok(stderr.includes(`{ name: ${name}-control-plane-merged-config, key: config.yaml }`), stderr);
    }
    await client.mergePatch(CONTROL_PLANES, provider.ref, { spec: { replicas: 5 } });
    await ok(send(controlPlane(name, swapped(name), { labels: {} }), ...verb));
    assert.equal(await provider.reconcile(), "up to date");
    await ok(send(controlPlane(name, undefined, { labels: {} }), ...verb));
    assert.equal(await provider.reconcile(), "rollout");
  }
});
