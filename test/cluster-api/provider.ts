// An imitation of Cluster API with its kubeadm provider, after its source. It uses none of kubetrust's own code for
// certificates: openssl signs, and kubeadm, kubectl and etcdctl judge.
import assert from "node:assert/strict";
import { createPrivateKey, createPublicKey, X509Certificate } from "node:crypto";
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { decodeJwt, decodeProtectedHeader, SignJWT } from "jose";
import { parse, stringify } from "yaml";
import * as lab from "../harness/lab.ts";
import { certificatesIn, PKI } from "../node/tree.ts";
import { pinOf } from "../rotation/checks.ts";

const { ok, program, until } = lab;

export const EXPIRY = "machine.cluster.x-k8s.io/certificates-expiry";
export const PAUSED = "cluster.x-k8s.io/paused";
export const MANAGEMENT = ["--management-kubeconfig", "/etc/kubetrust/management.conf"];
const LABELS = { "cluster.x-k8s.io/cluster-name": "demo" };

/** The files that the bootstrap provider makes of each Secret's `tls.crt` and `tls.key`. */
export const FILES = {
  ca: ["ca.crt", "ca.key"],
  etcd: ["etcd/ca.crt", "etcd/ca.key"],
  proxy: ["front-proxy-ca.crt", "front-proxy-ca.key"],
  sa: ["sa.pub", "sa.key"],
};
const GROUPS = {
  Cluster: "cluster.x-k8s.io",
  Machine: "cluster.x-k8s.io",
  MachinePool: "cluster.x-k8s.io",
  KubeadmConfig: "bootstrap.cluster.x-k8s.io",
  KubeadmControlPlane: "controlplane.cluster.x-k8s.io",
};

/** The Role and the control plane's signing file, as the manual gives them. */
const [ROLE, signingFile] = [
  ...readFileSync(join(lab.repository, "docs/reference/cluster-api.md"), "utf8").matchAll(/```yaml\n(.*?)```/gs),
].map(([, text]) => parse(text));
export const SIGNING_FILE = signingFile;

/** A new key with a certificate. Without an issuer, it is a CA as Cluster API makes them. */
export async function issue(subject, issuer?) {
  const cwd = lab.scratch();
  const args = "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -keyout key -out crt";
  const [more, extensions] = issuer
    ? ["-days 365 -CA ca.crt -CAkey ca.key", ["extendedKeyUsage=clientAuth", "keyUsage=digitalSignature"]]
    : ["-days 3650 -set_serial 0", ["basicConstraints=critical,CA:TRUE,pathlen:0", "keyUsage=keyCertSign"]];
  if (issuer) {
    // Cluster API decodes only the first block of each.
    writeFileSync(join(cwd, "ca.crt"), certificatesIn(issuer["tls.crt"])[0].toString());
    writeFileSync(join(cwd, "ca.key"), issuer["tls.key"]);
  }
  const words = [...`${args} ${more} -subj ${subject}`.split(" "), ...extensions.flatMap((each) => ["-addext", each])];
  await ok(lab.run([program("openssl"), ...words], { cwd }));
  return { "tls.crt": readFileSync(join(cwd, "crt"), "utf8"), "tls.key": readFileSync(join(cwd, "key"), "utf8") };
}

function definition(kind, group) {
  const schema = { openAPIV3Schema: { type: "object", "x-kubernetes-preserve-unknown-fields": true } };
  const plural = `${kind.toLowerCase()}s`;
  const versions = ["v1beta2", "v1beta1"].map((name) => ({ name, served: true, storage: name === "v1beta1", schema }));
  return {
    apiVersion: "apiextensions.k8s.io/v1",
    kind: "CustomResourceDefinition",
    metadata: { name: `${plural}.${group}` },
    spec: { group, scope: "Namespaced", names: { kind, plural }, versions },
  };
}

const kubeconfigOf = (name, cluster, user) =>
  stringify({
    apiVersion: "v1",
    kind: "Config",
    clusters: [{ name, cluster }],
    users: [{ name: `${name}-admin`, user }],
    contexts: [{ name: `${name}-admin@${name}`, context: { cluster: name, user: `${name}-admin` } }],
    "current-context": `${name}-admin@${name}`,
  });

/** The cluster `default/demo` of one node, which is its own management cluster. */
export async function startManagedCluster() {
  const seed = new lab.LabNode();
  for (const [purpose, [certificate, key]] of Object.entries(FILES)) {
    const pair = await issue("/CN=kubernetes");
    const publicKey = createPublicKey(pair["tls.key"]).export({ type: "spki", format: "pem" });
    seed.write(`${PKI}/${certificate}`, purpose === "sa" ? publicKey : pair["tls.crt"], 0o640);
    seed.write(`${PKI}/${key}`, pair["tls.key"]);
  }
  const endpoint = `${seed.address}:6443`;
  const server = `https://${endpoint}`;
  const config = { controlPlaneEndpoint: endpoint, controllerManager: { extraArgs: { "leader-elect": "false" } } };
  const node = await lab.createNode({ kubelet: true, sharesCAsWith: seed, config });
  await ok(node.kubeadm(["init", "phase", "kubeconfig", "super-admin", "--config", node.kubeadmConfig]));
  // A static token is what no rotation touches, as none touches the credentials of a separate management cluster.
  const token = crypto.randomUUID();
  node.write(`${PKI}/tokens.csv`, `${token},rotator,rotator\n`);
  node.setFlags("kube-apiserver", { "token-auth-file": `${PKI}/tokens.csv` });
  node.write(
    MANAGEMENT[1],
    kubeconfigOf("management", { server, "certificate-authority": `${PKI}/ca.crt` }, { token }),
  );
  const plane = await lab.startControlPlane(node, {
    fill: true,
    components: [...lab.API_ONLY, "kube-controller-manager"],
  });
  await ok(node.kubeadm(["init", "phase", "upload-config", "kubelet", "--config", node.kubeadmConfig]));
  node.install("kubectl", `exec "${program("kubectl")}" "$@"`);

  const kubectl = (...args) => ok(node.kubectl(args));
  const create = (...items) =>
    ok(node.kubectl(["create", "-f", "-"], { stdin: JSON.stringify({ apiVersion: "v1", kind: "List", items }) }));
  const get = async (kind, name) => JSON.parse(await kubectl("get", kind, name, "-o", "json"));
  const patch = (kind, name, changes) => kubectl("patch", kind, name, "--type=merge", "-p", JSON.stringify(changes));
  const object = (kind, name, body, labels = {}) => ({
    apiVersion: `${GROUPS[kind]}/v1beta1`,
    kind,
    metadata: { name, labels: { ...LABELS, ...labels } },
    ...body,
  });

  await create(...Object.entries(GROUPS).map(([kind, group]) => definition(kind, group)));
  await kubectl("wait", "--for=condition=Established", "crd", "--all");
  const controlPlaneRef = { kind: "KubeadmControlPlane", name: "demo-control-plane" };
  const own = { spec: { bootstrap: { configRef: { kind: "KubeadmConfig", name: "demo-cp1" } } } };
  await create(
    object("Cluster", "demo", { spec: { controlPlaneRef } }),
    object("KubeadmControlPlane", controlPlaneRef.name, {
      spec: { rollout: { before: { certificatesExpiryDays: 21 } } },
    }),
    object("KubeadmConfig", "demo-cp1", { spec: {} }),
    object(
      "Machine",
      "demo-cp1",
      { ...own, status: { nodeRef: { name: "cp1" } } },
      { "cluster.x-k8s.io/control-plane": "" },
    ),
    {
      ...ROLE,
      rules: [{ ...ROLE.rules[0], resourceNames: [...ROLE.rules[0].resourceNames, "pool"] }, ...ROLE.rules.slice(1)],
    },
  );
  await kubectl("create", "rolebinding", "rotator", "--role", ROLE.metadata.name, "--user=rotator");
  await kubectl(
    "annotate",
    "node",
    "cp1",
    "cluster.x-k8s.io/cluster-name=demo",
    "cluster.x-k8s.io/cluster-namespace=default",
  );
  const { apiVersion, metadata } = await get("kubeadmcontrolplane", controlPlaneRef.name);
  const owner = { ...controlPlaneRef, apiVersion, uid: metadata.uid, controller: true };

  /** Creates or replaces one of the cluster's Secrets. */
  async function store(name, stringData) {
    const secret = { apiVersion: "v1", kind: "Secret", type: "cluster.x-k8s.io/secret", stringData };
    const stdin = JSON.stringify({ ...secret, metadata: { name, labels: LABELS, ownerReferences: [owner] } });
    if ((await node.kubectl(["replace", "-f", "-"], { stdin })).status !== 0) await create(JSON.parse(stdin));
  }
  /** The content of the cluster's Secrets, by purpose. */
  async function secrets() {
    const { items } = JSON.parse(
      await kubectl("get", "secrets", "-l", "cluster.x-k8s.io/cluster-name=demo", "-o", "json"),
    );
    const decoded = ({ data }) => Object.fromEntries(Object.entries(data).map(([key, value]) => [key, atob(value)]));
    return Object.fromEntries(items.map((each) => [each.metadata.name.replace("demo-", ""), decoded(each)]));
  }
  /** As the control-plane controller does when the certificate has half a year left. */
  async function regenerateKubeconfig() {
    const { ca } = await secrets();
    const client = await issue("/O=system:masters/CN=kubernetes-admin", ca);
    const cluster = { server, "certificate-authority-data": btoa(certificatesIn(ca["tls.crt"])[0].toString()) };
    const user = { "client-certificate-data": btoa(client["tls.crt"]), "client-key-data": btoa(client["tls.key"]) };
    await store("demo-kubeconfig", { value: kubeconfigOf("demo", cluster, user) });
  }
  /** As the control-plane controller does for a KubeadmConfig without the annotation. Returns the noted date. */
  async function noteExpiry() {
    const noted = (await get("kubeadmconfig", "demo-cp1")).metadata.annotations?.[EXPIRY];
    const date = noted ?? new Date(new X509Certificate(node.read(`${PKI}/apiserver.crt`)).validTo).toISOString();
    if (!noted) await kubectl("annotate", "kubeadmconfig", "demo-cp1", `${EXPIRY}=${date}`);
    return date;
  }
  for (const [purpose, [certificate, key]] of Object.entries(FILES))
    await store(`demo-${purpose}`, {
      "tls.crt": node.read(`${PKI}/${certificate}`),
      "tls.key": node.read(`${PKI}/${key}`),
    });
  await regenerateKubeconfig();

  const machine = new lab.LabNode({ name: "new", address: "192.0.2.11" });
  const useKubeconfig = (text) => {
    machine.write("/root/used.conf", text);
    return machine.kubectl(["--kubeconfig=used.conf", "get", "--raw=/api/v1/namespaces/default"]);
  };
  const etcdHealth = (ca, certificate, key) =>
    machine.run([
      program("etcdctl"),
      `--endpoints=https://${node.address}:2379`,
      `--cacert=${ca}`,
      `--cert=${certificate}`,
      `--key=${key}`,
      "member",
      "list",
    ]);

  /** Wipes the machine, and runs these phases of `kubeadm join` with the pin of each CA in the Secret. */
  async function runJoin(data, phases, prepare?) {
    for (const path of [
      PKI,
      ...["admin", "controller-manager", "scheduler"].map((name) => `/etc/kubernetes/${name}.conf`),
    ])
      rmSync(machine.path(path), { recursive: true, force: true });
    await prepare?.();
    const caCertHashes = certificatesIn(data.ca["tls.crt"]).map(pinOf);
    const document = {
      apiVersion: "kubeadm.k8s.io/v1beta4",
      kind: "JoinConfiguration",
      discovery: { bootstrapToken: { token: lab.bootstrapToken, apiServerEndpoint: endpoint, caCertHashes } },
      nodeRegistration: { name: machine.name, criSocket: "unix:///run/no-runtime.sock" },
      timeouts: { discovery: "6s", kubernetesAPICall: "6s" },
      ...(prepare && { controlPlane: { localAPIEndpoint: { advertiseAddress: machine.address } } }),
    };
    machine.write("/root/join.yaml", stringify(document));
    return await machine.kubeadm(["join", "phase", ...phases, "--config", "join.yaml"]);
  }
  const joinWorker = (data) => runJoin(data, ["kubelet-start"]);

  /** Waits until the controller-manager has signed cluster-info as it now is, which a real join would wait for too. */
  const awaitDiscovery = (data) => until(async () => (await ok(joinWorker(data))) || true, "a worker to join", 40_000);

  async function assertControlPlaneJoins(data) {
    const { spec } = await get("kubeadmcontrolplane", controlPlaneRef.name);
    const prepare = async () => {
      for (const [purpose, [certificate, key]] of Object.entries(FILES)) {
        machine.write(`${PKI}/${certificate}`, data[purpose]["tls.crt"], 0o640);
        machine.write(`${PKI}/${key}`, data[purpose]["tls.key"]);
      }
      for (const command of spec.kubeadmConfigSpec?.preKubeadmCommands ?? [])
        await ok(machine.run(["sh", "-c", command]));
    };
    await ok(runJoin(data, ["control-plane-prepare", "all"], prepare));
    // The cluster accepts what the new machine presents. Its kubeconfigs hold only the first CA, as kubeadm writes them.
    await ok(machine.kubectl(["get", "namespaces", `--server=${server}`]));
    await ok(etcdHealth(`${PKI}/etcd/ca.crt`, `${PKI}/apiserver-etcd-client.crt`, `${PKI}/apiserver-etcd-client.key`));
    const verify = (on, ca, other, leaf) => {
      on.write("/root/leaf.crt", other.read(`${PKI}/${leaf}`));
      return ok(on.run([program("openssl"), "verify", "-CAfile", `${PKI}/${ca}`, "leaf.crt"]));
    };
    for (const [ca, leaf] of [
      ["ca.crt", "apiserver.crt"],
      ["etcd/ca.crt", "etcd/peer.crt"],
      ["front-proxy-ca.crt", "front-proxy-client.crt"],
    ]) {
      await verify(node, ca, machine, leaf);
      await verify(machine, ca, node, leaf);
    }
    const issued = (await kubectl("create", "token", "default")).trim();
    const signed = await new SignJWT(decodeJwt(issued))
      .setProtectedHeader({ alg: decodeProtectedHeader(issued).alg })
      .sign(createPrivateKey(machine.read(`${PKI}/sa.key`)));
    const cluster = { server, "certificate-authority": `${PKI}/ca.crt` };
    machine.write("/root/token.conf", kubeconfigOf("token", cluster, { token: signed }));
    await ok(machine.kubectl(["--kubeconfig=token.conf", "auth", "whoami"]));
    const signing = createPublicKey(node.read(`${PKI}/sa.key`)).export({ type: "spki", format: "pem" });
    assert.ok(machine.read(`${PKI}/sa.pub`).includes(signing));

    // Either the machine's controller-manager has one certificate to sign with, or Cluster API makes no such machine.
    const [, path] = /--cluster-signing-cert-file=(\S+)/.exec(
      machine.read("/etc/kubernetes/manifests/kube-controller-manager.yaml"),
    );
    const signers = machine.exists(path) ? certificatesIn(machine.read(path)) : [];
    const canSign = signers.length === 1 && signers[0].checkPrivateKey(createPrivateKey(machine.read(`${PKI}/ca.key`)));
    assert.ok(canSign || (await paused()).controlPlane, `a new controller-manager can't sign from ${path}`);
  }

  /** The management cluster reaches the API and etcd, and both kinds of machine join. Returns the Secrets' content. */
  async function assertInStep() {
    const data = await secrets();
    await ok(useKubeconfig(data.kubeconfig.value));
    const client = await issue("/CN=cluster-api.x-k8s.io", data.etcd);
    const files = { "etcd-ca": data.etcd["tls.crt"], "client.crt": client["tls.crt"], "client.key": client["tls.key"] };
    for (const [name, text] of Object.entries(files)) machine.write(`/root/${name}`, text);
    await ok(etcdHealth(...Object.keys(files)));
    await awaitDiscovery(data);
    await assertControlPlaneJoins(data);
    return data;
  }

  async function paused() {
    const [cluster, controlPlane] = await Promise.all([
      get("cluster", "demo"),
      get("kubeadmcontrolplane", controlPlaneRef.name),
    ]);
    return { cluster: cluster.spec.paused === true, controlPlane: PAUSED in (controlPlane.metadata.annotations ?? {}) };
  }

  /** Leaves v1beta1 as the only version, as before Cluster API 1.11. */
  async function serveOnlyV1beta1() {
    const change = JSON.stringify([{ op: "replace", path: "/spec/versions/0/served", value: false }]);
    for (const [kind, group] of Object.entries(GROUPS))
      await kubectl("patch", "crd", `${kind.toLowerCase()}s.${group}`, "--type=json", "-p", change);
    for (const group of new Set(Object.values(GROUPS)))
      await until(async () => !(await kubectl("get", "--raw", `/apis/${group}`)).includes("v1beta2"), group);
    const listAll = async () => {
      // This refreshes kubectl's cache of the versions.
      await kubectl("api-resources");
      return await kubectl("get", Object.keys(GROUPS).join());
    };
    await until(listAll, "kubectl to find v1beta1");
  }

  const imitation = { store, secrets, regenerateKubeconfig, noteExpiry, serveOnlyV1beta1 };
  const witnesses = { useKubeconfig, joinWorker, assertInStep, paused };
  return { node, plane, kubectl, create, get, patch, object, ...imitation, ...witnesses };
}
