// needs: control-plane, helm
// takes: 60s
import assert from "node:assert/strict";
import { generateKeyPairSync } from "node:crypto";
import * as fs from "node:fs";
import { after, test } from "node:test";
import { parse, stringify } from "yaml";
import { parseCertificates } from "../../src/core/x509/certificate.ts";
import { detailsOf } from "../../src/core/x509/details.ts";
import {
  ISSUED_LABEL,
  ISSUED_OBJECT,
  issuedIn,
  readIssued,
  recordInCluster,
  recordOnNode,
} from "../../src/features/bundles/issued.ts";
import { NodeFiles } from "../../src/system/host/files.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { CONFIG_MAPS } from "../../src/system/kube/resources.ts";
import { PKI, readPair } from "../doctor/fixtures.ts";
import { createNode, LabNode, ok, repository, run, scratch, startControlPlane, until } from "../harness/lab.ts";
import { makeAuthority, makeCredential } from "../harness/pki.ts";
import {
  certificateIn,
  configOf,
  DAY,
  EXPIRED,
  embedded,
  give,
  person,
  refuses,
  renew,
  renewed,
  SERVER,
  textOf,
  userIn,
  whoami,
} from "./people.ts";

const node = await createNode();
node.setFlags("kube-controller-manager", { "cluster-signing-duration": "48h", "leader-elect": "false" });
const COMPONENTS = ["etcd", "kube-apiserver", "kube-controller-manager"];
const stock = node.clone();
const plane = await startControlPlane(node, {
  components: COMPONENTS,
  fill: true,
});
after(() => plane.stop());
const laptop = new LabNode({ name: "laptop" });
laptop.write("/run/admin.conf", node.read("/etc/kubernetes/admin.conf"));
const AS_ADMIN = ["--kubeconfig", "/run/admin.conf"];
const foreign = makeAuthority("kubernetes");
const ALICE = ["alice", "developers"];

function onLaptop(name: string, options = {}): string {
  const path = give(node, name, options);
  laptop.write(path, node.read(path));
  return path;
}

test("an expired kubeconfig is shown, renewed after a yes, recorded, and rolled back", async () => {
  const path = give(node, "alice", { ...EXPIRED, organizations: ["developers", "on call"] });
  const before = node.read(path);
  assert.notEqual((await node.kubectl(["--kubeconfig", path, "auth", "whoami"])).status, 0);
  const ask = (stdin: string) => node.kubetrust(["kubeconfig", "renew", path], { stdin });
  await refuses(ask("n\n"), /alice +developers,"on call".*gives the user access again.*\[y\/N\].*not confirmed/s);
  const dry = await renewed(node, path, "--dry-run");
  assert.deepEqual([dry.dryRun, dry.changed, dry.renewed[0].validity], [true, [], "30d"]);
  assert.deepEqual([node.read(path), node.exists("/var/lib/kubetrust")], [before, false]);

  await ok(ask("y\n"));
  assert.deepEqual(await whoami(node, path), [...ALICE, "on call"]);
  const certificate = certificateIn(node, path);
  assert.ok(Math.abs(certificate.notAfter.getTime() - Date.now() - 30 * DAY) < 600_000);
  const records = readIssued(new NodeFiles(node.root));
  assert.deepEqual(
    records.map((each) => [each.certificate.pem, each.how]),
    [[certificate.pem, "kubeconfig renew"]],
  );
  assert.doesNotMatch(JSON.stringify(node.snapshot("/var/lib/kubetrust/issued")), /PRIVATE/);
  await ok(node.kubetrust(["rollback"]));
  assert.equal(node.read(path), before);
});

test("of a file with several clusters and users, only this cluster's certificates change", async () => {
  const [alice, bob, other] = [person(node, "alice"), person(node, "bob"), person(node, "alice", { issuer: foreign })];
  const users = {
    alice: embedded(alice),
    bob: embedded(bob),
    sso: {
      exec: {
        apiVersion: "client.authentication.k8s.io/v1",
        interactiveMode: "Never",
        command: "touch",
        args: ["/run/ran"],
      },
    },
    bot: { token: "s3cret" },
  };
  const config = configOf(node, users);
  config.clusters.push({
    name: "far",
    cluster: { server: SERVER, "certificate-authority-data": btoa(foreign.certificate.pem) },
  });
  config.users.push({ name: "far", user: embedded(other) });
  config.contexts.push(
    { name: "far", context: { cluster: "far", user: "far" } },
    { name: "mixed", context: { cluster: "far", user: "bob" } },
  );
  const yaml = stringify(config, { lineWidth: 0 });
  const forms = [`\ufeff# Zoë's\n${yaml}# end`.replaceAll("\n", "\r\n"), JSON.stringify(config, null, "\t")];
  for (const before of forms) {
    node.write("/run/many", before, 0o640);
    const { status, stdout, stderr } = await renew(node, "/run/many", "/run/../run/many");
    assert.equal(status, 0, stderr);
    assert.match(stderr, /skipped: user "sso".*skipped: user "bot" of \/run\/many has a token/s);
    assert.doesNotMatch(stdout + stderr, /s3cret|"far"/);
    const [first, second] = [0, 1].map((index) => userIn(node, "/run/many", index)["client-certificate-data"]);
    const expected = before.replace(btoa(alice.certificate), first).replace(btoa(bob.certificate), second);
    assert.notEqual(expected, before);
    assert.equal(fs.readFileSync(node.path("/run/many"), "utf8"), expected);
    assert.equal(fs.statSync(node.path("/run/many")).mode & 0o777, 0o640);
    assert.deepEqual(await whoami(node, "/run/many", "--context", "bob"), ["bob", "developers"]);
  }
  assert.deepEqual(
    (await renewed(node, "/run/many", "--user", "bob")).renewed.map(({ user }) => user),
    ["bob"],
  );
  await refuses(renew(node, "/run/many", "--user", "bot"), /has a token/);
  await refuses(renew(node, "/run/many", "--user", "bbo"), /no user "bbo"/);
  await refuses(renew(node, "/run/many", "--context", "sso"), /no client certificate and key to ask with/);
  assert.equal(node.exists("/run/ran"), false);
});

test("files that a kubeconfig refers to are renewed where they are", async () => {
  const [alice, bob] = [person(node, "alice", EXPIRED), person(node, "bob", EXPIRED)];
  const files = {
    "a.crt": alice.certificate,
    "a.key": alice.key,
    "b.pem": bob.key + bob.certificate,
    "ca.crt": node.read(`${PKI}/ca.crt`),
  };
  for (const [name, content] of Object.entries(files)) node.write(`/run/refs/${name}`, content);
  const refer = (certificate, key) => ({ "client-certificate": certificate, "client-key": key });
  const users = {
    alice: refer("a.crt", "a.key"),
    again: refer("/run/refs/a.crt", "./a.key"),
    bob: refer("b.pem", "b.pem"),
  };
  const [path, text] = ["/run/refs/config", textOf(node, users, { "certificate-authority": "ca.crt" })];
  node.write(path, text);
  for (const args of [[], ["--new-key"]]) {
    await ok(renew(node, path, ...args));
    assert.equal(node.read(path), text);
    assert.equal(node.read("/run/refs/a.key") === alice.key, args.length === 0);
    assert.equal(node.read("/run/refs/b.pem").includes(bob.key), args.length === 0);
    assert.deepEqual(await whoami(node, path, "--context", "again"), ALICE);
    assert.deepEqual(await whoami(node, path, "--context", "bob"), ["bob", "developers"]);
  }
  await refuses(renew(node, path, "--new-key", "--user", "alice"), /would break user "again"/);
});

test("what is not a person's certificate from this cluster is refused, and no file of the run changes", async () => {
  const weak = generateKeyPairSync("rsa", { modulusLength: 1024 }).privateKey;
  const write = (name, user) => {
    node.write(`/run/${name}`, textOf(node, { u: user }));
    return `/run/${name}`;
  };
  const stem = `${PKI}/apiserver-kubelet-client`;
  const cases = [
    [give(node, "forged", { issuer: foreign }), /did not sign.*retired.*create user --name=forged --group=developers/s],
    [write("swapped", embedded({ ...person(node, "alice"), key: person(node, "bob").key })), /is not the key of/],
    [
      write("keyless", {
        "client-certificate-data": btoa(person(node, "alice").certificate),
        "client-key": "gone.key",
      }),
      /does not exist.*--csr FILE/s,
    ],
    [give(node, "server", { usages: ["server"] }), /is not a client certificate/],
    [give(node, "weak", { key: weak }), /RSA-1024 is too weak.*--new-key/s],
    [write("token", { token: "s3cret" }), /has a token/],
    ["/etc/kubernetes/admin.conf", /own admin.conf.*kubetrust renew/s],
    [
      write("borrowed", { "client-certificate": `${stem}.crt`, "client-key": `${stem}.key` }),
      /own apiserver-kubelet-client/,
    ],
    [`${PKI}/ca.crt`, /not a kubeconfig/],
    ["/run/none", /does not exist/],
  ];
  const good = give(node, "alice");
  const before = [node.read(good), node.snapshot("/var/lib/kubetrust")];
  for (const [path, cause] of cases) await refuses(renew(node, good, path), cause);
  assert.deepEqual([node.read(good), node.snapshot("/var/lib/kubetrust")], before);
  await ok(renew(node, "/run/weak.conf", "--new-key"));
  assert.deepEqual(await whoami(node, "/run/weak.conf"), ["weak", "developers"]);
});

test("a file that changes while the question is open is left alone", async () => {
  const path = give(node, "alice");
  const script = `(until [ -e /run/go ]; do sleep 0.1; done; echo y) | kubetrust kubeconfig renew ${path}`;
  const running = node.spawn(["sh", "-c", script]);
  await running.printed(/\[y\/N\]/);
  const edited = `${node.read(path)}# edited\n`;
  node.write(path, edited);
  node.write("/run/go", "");
  await refuses(running.wait(), /another program has changed/, 1);
  assert.equal(node.read(path), edited);
});

test("root renews a user's file with that user's rights", {
  skip: !fs.readFileSync("/proc/self/uid_map", "utf8").includes("4294967295"),
}, async () => {
  const [UID, HOME, CONFIG] = [4321, "/run/home/alice", "/run/home/alice/config"];
  const own = (path, content) => {
    node.write(path, content, 0o600);
    fs.chownSync(node.path(path), UID, 0);
  };
  own(CONFIG, textOf(node, { alice: embedded(person(node, "alice", EXPIRED)) }));
  for (const folder of ["/run", "/run/home"]) fs.chmodSync(node.path(folder), 0o755);
  fs.chownSync(node.path(HOME), UID, UID);
  await ok(renew(node, CONFIG));
  const { uid, gid, mode } = fs.statSync(node.path(CONFIG));
  assert.deepEqual([uid, gid, mode & 0o777], [UID, 0, 0o600]);
  assert.deepEqual(await whoami(node, CONFIG), ALICE);

  // The folder is closed to her, so even a rollback by root does not write there.
  fs.chmodSync(node.path(HOME), 0o500);
  await refuses(node.kubetrust(["rollback"]), /permission denied/, 1);
  fs.chmodSync(node.path(HOME), 0o700);
  await ok(node.kubetrust(["rollback"]));

  const bob = person(node, "bob");
  node.write("/run/home/bob.crt", bob.certificate, 0o644);
  node.write("/run/home/bob.key", bob.key, 0o640);
  fs.symlinkSync("../bob.key", node.path(`${HOME}/link.key`));
  for (const key of ["/run/home/bob.key", "link.key"]) {
    own(CONFIG, textOf(node, { bob: { "client-certificate": "../bob.crt", "client-key": key } }));
    await refuses(renew(node, CONFIG, "--new-key"), /permission denied \(as user 4321/);
  }
  fs.symlinkSync(give(node, "bob"), node.path(`${HOME}/link`));
  await refuses(renew(node, `${HOME}/link`), /belongs to user 0, but user 4321 owns a folder or link/);

  // A certificate file that is not hers is only read.
  own(`${HOME}/own.key`, bob.key);
  own(CONFIG, textOf(node, { bob: { "client-certificate": "../bob.crt", "client-key": "own.key" } }));
  assert.deepEqual((await renewed(node, CONFIG)).changed, [CONFIG]);
  assert.equal(node.read("/run/home/bob.crt"), bob.certificate);
  assert.deepEqual(await whoami(node, CONFIG), ["bob", "developers"]);

  // Her file in a folder of root's, which she can't enter.
  own("/run/closed/config", textOf(node, { alice: embedded(person(node, "alice", EXPIRED)) }));
  fs.chmodSync(node.path("/run/closed"), 0o700);
  await ok(renew(node, "/run/closed/config"));
  assert.equal(fs.statSync(node.path("/run/closed/config")).uid, UID);
  assert.deepEqual(await whoami(node, "/run/closed/config"), ALICE);
});

test("an administrator renews through the CSR API, whose signer caps the lifetime", async () => {
  const path = onLaptop("alice", EXPIRED);
  const requests = () => ok(node.kubectl(["get", "csr", "-o", "name"]));
  await ok(renew(laptop, path, ...AS_ADMIN, "--dry-run"));
  await refuses(renew(laptop, path), /can't ask for its own renewal.*--kubeconfig/s);
  await refuses(renew(laptop, path, ...AS_ADMIN, "--validity", "5m"), /--validity 10m/);
  await refuses(renew(laptop, onLaptop("forged", { issuer: foreign }), ...AS_ADMIN), /did not sign/);
  const master = onLaptop("master", { organizations: ["system:masters"] });
  await refuses(renew(laptop, master, ...AS_ADMIN), /refuses every request for system:masters/);
  assert.equal(await requests(), "");
  await ok(renew(node, master));
  assert.deepEqual(await whoami(node, master), ["master", "system:masters"]);

  const { via, warnings } = await renewed(laptop, path, ...AS_ADMIN, "--new-key");
  assert.equal(via, "csr-api");
  assert.match(warnings.at(-1).message, /and not 30d: the signer's limit is --cluster-signing-duration/);
  assert.deepEqual(await whoami(laptop, path), ALICE);
  const object = JSON.parse(
    await ok(node.kubectl(["-n", "kube-system", "get", "cm", "kubetrust-issued", "-o", "json"])),
  );
  assert.deepEqual(
    issuedIn(object).map(({ certificate }) => certificate.pem),
    [certificateIn(laptop, path).pem],
  );

  const onNode = await renewed(node, path, "--csr-api", "--validity", "12h");
  assert.doesNotMatch(JSON.stringify(onNode.warnings), /signer's limit/);
  assert.deepEqual([onNode.via, await whoami(node, path)], ["csr-api", ALICE]);
});

test("a person asks with their own certificate, and waits for an administrator", async () => {
  const path = onLaptop("carol", { organizations: ["askers"] });
  const before = laptop.read(path);
  await refuses(renew(laptop, path), /may not create and get certificatesigningrequests/, 1);
  await ok(
    node.kubectl(["create", "clusterrole", "ask", "--verb=create,get", "--resource=certificatesigningrequests"]),
  );
  await ok(node.kubectl(["create", "clusterrolebinding", "ask", "--clusterrole=ask", "--group=askers"]));
  await until(async () => (await renew(laptop, path, "--dry-run")).status === 0, "the right to ask");

  const late = await refuses(renew(laptop, path, "--csr-timeout", "1s"), /was not approved within 1s/, 1);
  const [name] = /kubetrust-user-\w+/.exec(late);
  assert.equal(laptop.read(path), before);
  const waiting = laptop.spawn(["kubetrust", "kubeconfig", "renew", "--yes", path]);
  await waiting.printed(new RegExp(`administrator to run: kubectl certificate approve ${name}`));
  await ok(node.kubectl(["certificate", "approve", name]));
  await ok(waiting.wait());
  assert.notEqual(laptop.read(path), before);
  assert.deepEqual(await whoami(laptop, path), ["carol", "askers"]);
  assert.match(waiting.stderr, /the cluster's record will lack/);
  assert.ok(
    readIssued(new NodeFiles(laptop.root)).some(({ certificate }) => certificate.equals(certificateIn(laptop, path))),
  );

  const denied = laptop.spawn(["kubetrust", "kubeconfig", "renew", "--yes", path, ...AS_ADMIN, "--no-approve"]);
  await denied.printed(/certificate approve/);
  await ok(node.kubectl(["certificate", "deny", /kubetrust-user-\w+/.exec(denied.stderr)[0]]));
  await refuses(denied.wait(), /was denied/, 1);
});

test("away from a node, a CARotation for a leaked key stops a renewal", async () => {
  const definitions = await ok(
    run([
      "helm",
      "template",
      `${repository}/deploy/chart`,
      "--set=image.repository=kubetrust,caRotation.enabled=true",
      "--kube-version",
      "1.34.3",
      "--show-only",
      "templates/carotations.yaml",
    ]),
  );
  await ok(node.kubectl(["apply", "-f", "-"], { stdin: definitions }));
  const stdin = JSON.stringify({
    apiVersion: "kubetrust.dev/v1alpha1",
    kind: "CARotation",
    metadata: { name: "leak" },
    spec: { targets: ["ca"], compromised: true },
  });
  await until(() => ok(node.kubectl(["apply", "-f", "-"], { stdin })), "the CARotation");
  const path = onLaptop("alice");
  await refuses(renew(laptop, path, ...AS_ADMIN), /CARotation leak says that the CA's key has leaked/);
  await ok(node.kubectl(["delete", "carotation", "leak"]));
  await ok(renew(laptop, path, ...AS_ADMIN, "--dry-run"));
});

test("the record loses no issuer's entry, drops the first to expire, and leaves a newer format alone", async () => {
  const ending = (days: number) => {
    const dates = { notBefore: new Date(Date.now() - 99 * DAY), notAfter: new Date(Date.now() + days * DAY) };
    return {
      certificate: makeCredential(`day ${days}`, foreign, dates).certificate,
      issuedAt: new Date(),
      how: "test",
    };
  };
  const subjects = (records) => records.map(({ certificate }) => certificate.subject).sort();
  const files = new NodeFiles(scratch());
  assert.deepEqual(
    [-40, 3, 1, 2].map((days) => recordOnNode(files, ending(days), 2)),
    [0, 0, 0, 1],
  );
  assert.deepEqual(subjects(readIssued(files)), ["CN=day 2", "CN=day 3"]);

  const { client } = connect({ kubeconfig: laptop.path("/run/admin.conf") });
  await client.delete(CONFIG_MAPS, ISSUED_OBJECT);
  const all = [1, 2, 3, 4, 5].map(ending);
  await Promise.all(all.map((each) => recordInCluster(client, each)));
  assert.deepEqual(subjects(issuedIn(await client.get(CONFIG_MAPS, ISSUED_OBJECT))), subjects(all));
  await client.mergePatch(CONFIG_MAPS, ISSUED_OBJECT, { metadata: { labels: { [ISSUED_LABEL]: "2" } } });
  await assert.rejects(recordInCluster(client, ending(6)), /format version 2/);
  client.close();
});

test("--signer renews for a cluster whose CA is elsewhere", async () => {
  const path = onLaptop("alice", EXPIRED);
  laptop.write("/run/ca.pem", node.read(`${PKI}/ca.crt`) + node.read(`${PKI}/ca.key`));
  await ok(renew(laptop, path, "--signer", "/run/ca.pem"));
  assert.deepEqual(await whoami(laptop, path), ALICE);
});

const openssl = (...args: string[]) => ok(node.run(["openssl", ...args]));
const request = (name: string, subject: string, ...args: string[]) =>
  openssl(
    "req",
    "-new",
    "-nodes",
    "-keyout",
    `/run/${name}.key`,
    "-out",
    `/run/${name}.csr`,
    "-subj",
    subject,
    ...args,
  );
const create = (name: string, ...args: string[]) =>
  node.kubetrust([
    "kubeconfig",
    "create",
    "user",
    "--name",
    name,
    "--group",
    "developers",
    "--csr",
    `/run/${name}.csr`,
    ...args,
  ]);
const P256 = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"];

test("create user takes only the key from a person's request", async () => {
  const kinds = {
    der: [...P256, "-outform", "DER"],
    pss: ["-newkey", "rsa:2048", "-sigopt", "rsa_padding_mode:pss"],
    ed: ["-newkey", "ed25519"],
    windows: [...P256, "-newhdr", "-sha1"],
  };
  for (const [name, args] of Object.entries(kinds)) {
    await request(name, `/O=developers/CN=${name}`, ...args);
    const { stdout, stderr } = await create(name);
    assert.doesNotMatch(stderr, /asks for|error/);
    node.write(`/run/${name}.conf`, stdout);
    assert.deepEqual(Object.keys(userIn(node, `/run/${name}.conf`)), ["client-certificate-data", "client-key"]);
    assert.deepEqual(await whoami(node, `/run/${name}.conf`), [name, "developers"]);
  }

  await request(
    "dave",
    "/O=system:masters/OU=x/CN=root",
    ...P256,
    "-addext",
    "basicConstraints=CA:TRUE",
    "-addext",
    "subjectAltName=DNS:kubernetes",
  );
  const { stdout, stderr } = await create("dave", "--client-key", "/nowhere/dave.key");
  assert.match(stderr, /asks for the user "root" in "system:masters", but the certificate is for the user "dave"/);
  assert.match(stderr, /left out: OU=x, the rights of a CA, the name kubernetes/);
  node.write("/run/dave.conf", stdout);
  const finish = /runs: (.*)/.exec(stderr)[1].replace("FILE", "/run/dave.conf").replace("KEY", "/run/dave.key");
  await ok(node.run(["sh", "-c", finish]));
  assert.deepEqual(await whoami(node, "/run/dave.conf"), ["dave", "developers"]);
  const certificate = certificateIn(node, "/run/dave.conf");
  assert.deepEqual([certificate.isCA, certificate.sans, detailsOf(certificate).usages], [false, [], ["client"]]);
  const record = readIssued(new NodeFiles(node.root)).find((each) => each.certificate.equals(certificate));
  assert.equal(record.how, "kubeconfig create user");
});

test("a weak, altered or damaged request is refused", async () => {
  await request("small", "/CN=small", "-newkey", "rsa:1024");
  await refuses(create("small"), /RSA-1024 is too weak/);
  await request("curve", "/CN=curve", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:secp256k1");
  await refuses(create("curve"), /does not accept ECDSA-secp256k1/);
  await request("erin", "/CN=erin", ...P256, "-outform", "DER");
  const der = fs.readFileSync(node.path("/run/erin.csr"));
  const cases = [
    [Buffer.from(der.toString("latin1").replace("erin", "eric"), "latin1"), /signature of \/run\/erin.csr is wrong/],
    [der.subarray(0, -9), /is damaged/],
    [readPair(node, "ca").certificate.der, /is not a certificate signing request/],
    [node.read("/run/erin.key"), /only a "PRIVATE KEY" block/],
    ["", /is empty/],
  ];
  for (const [content, cause] of cases) {
    fs.writeFileSync(node.path("/run/erin.csr"), content);
    await refuses(create("erin"), cause);
  }
});

const rotate = (where: LabNode, ...args: string[]) => ok(where.kubetrust(["rotate-ca", "--yes", "--offline", ...args]));
const casIn = (where: LabNode, path: string) =>
  parseCertificates(atob(parse(where.read(path)).clusters[0].cluster["certificate-authority-data"]), path);

test("the old CA counts until it is retired, and a leaked one never", async () => {
  await plane.stop();
  const rotating = stock.clone();
  const [early, late] = [give(rotating, "alice"), give(rotating, "bob")];
  await rotate(rotating, "ca", "--until", "trust");
  assert.match((await renew(rotating, early)).stderr, /gains "CN=kubernetes-\w+".*stops working at retire/s);
  assert.equal(casIn(rotating, early).length, 2);
  await rotate(rotating, "--resume", "--until", "switch");
  assert.deepEqual((await renewed(rotating, early)).warnings, []);
  const switched = await startControlPlane(rotating, { components: COMPONENTS, fill: true });
  laptop.write("/run/admin.conf", rotating.read("/etc/kubernetes/admin.conf"));
  const remote = onLaptop("carol");
  assert.match((await renew(laptop, remote, ...AS_ADMIN)).stderr, /more than one CA.*wrote 1 file/s);
  await switched.stop();
  await rotate(rotating, "--resume");
  await refuses(renew(rotating, late), /or a retired one.*create user --name=bob/s);
  const rotated = await startControlPlane(rotating, { components: ["etcd", "kube-apiserver"] });
  assert.deepEqual(await whoami(rotating, early), ALICE);
  assert.deepEqual(await whoami(laptop, remote), ["carol", "developers"]);
  const retired = onLaptop("bob");
  // The ConfigMaps still hold the old CA, since it was retired offline.
  await refuses(renew(laptop, retired, ...AS_ADMIN, "--csr-timeout", "1s"), /no longer accepts.*is retired/);
  await refuses(renew(laptop, onLaptop("erin", EXPIRED), ...AS_ADMIN, "--csr-timeout", "1s"), /can't be asked whether/);
  await refuses(renew(laptop, retired), /can't ask for its own renewal.*has been replaced/s, 1);
  await rotated.stop();

  const leaked = stock.clone();
  const path = give(leaked, "alice");
  for (const args of [["ca", "--compromised", "--until", "prepare"], ["--resume", "--until", "switch"], ["--resume"]]) {
    await rotate(leaked, ...args);
    await refuses(renew(leaked, path), /has leaked, so anyone could have made.*create user --name=alice/s);
  }
});
