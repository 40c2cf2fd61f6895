// needs: control-plane, packed
// takes: 60s
// run by: test:long
// The webhook's share of the damage matrix. In each cell the real API server, by calling a webhook that serves from the
// Secret, says whether it is broken. `doctor --cluster` must agree and name the object, its printed fix must mend it,
// and `explain` must know the API server's error.
import assert from "node:assert/strict";
import { once } from "node:events";
import { readdirSync, readFileSync, statSync } from "node:fs";
import { createServer as createHttpsServer } from "node:https";
import { createServer } from "node:net";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { after, describe, test } from "node:test";
import { authorityIdentity } from "../../src/core/x509/identity.ts";
import { formatPrivateKey } from "../../src/core/x509/key.ts";
import { connect } from "../../src/system/kube/connect.ts";
import { CONFIG_MAPS } from "../../src/system/kube/resources.ts";
import { inNamespace, pem, tlsData } from "../controller/fixture.ts";
import { API_ONLY, createNode, kubetrust, ok, run, scratch, startControlPlane, until } from "../harness/lab.ts";
import { makeAuthority, makeCredential, newKey, signCertificate } from "../harness/pki.ts";
import { routeService } from "../harness/webhook.ts";
import { configuration, serviceObject } from "../harness/webhook-objects.ts";
import { createPod, inDays } from "../inventory/fixture.ts";

const node = await createNode();
const plane = await startControlPlane(node, { components: API_ONLY });
after(() => plane.stop());
const kubeconfig = node.path(node.adminKubeconfig);
const { client } = connect({ kubeconfig });

/** The alert with which a Go server refuses a handshake while it has no certificate that it can load. */
const INTERNAL_ERROR = Buffer.from("15030300020250", "hex");

/** Reads the Secret for each connection, and admits anything. */
async function startServer(lab, [certificateField, keyField]) {
  const server = createServer({ pauseOnConnect: true }, async (socket) => {
    socket.on("error", () => {});
    try {
      const [cert, key] = [
        await lab.secretText("serving", certificateField),
        await lab.secretText("serving", keyField),
      ];
      assert.ok(cert && key);
      createHttpsServer({ cert, key }, async (incoming, outgoing) => {
        const { apiVersion, kind, request } = await json(incoming);
        outgoing.writeHead(200, { "content-type": "application/json", connection: "close" });
        outgoing.end(JSON.stringify({ apiVersion, kind, response: { uid: request.uid, allowed: true } }));
      }).emit("connection", socket);
      server.handshakes++;
    } catch {
      socket.once("data", () => socket.end(INTERNAL_ERROR)).resume();
    }
  });
  server.handshakes = 0;
  await once(server.listen(443, await routeService(client, lab.namespace, "hook")).unref(), "listening");
  return server;
}

const ENDED = { notBefore: inDays(-90), notAfter: inDays(-1) };
const [SECRET, BUNDLE] = ["Secret", "ValidatingWebhookConfiguration"];
const UNLOADED = "no-serving-certificate";
const certgen = (leaf, ca) => ({ ca: pem(ca), cert: pem(leaf), key: formatPrivateKey(leaf.key) });

/** kube-webhook-certgen's CA has the subject `O=nil1` and nothing else. */
function certgenCa() {
  const key = newKey();
  const rawSubject = Buffer.from("300f310d300b060355040a13046e696c31", "hex");
  const request = {
    identity: { ...authorityIdentity("ca"), rawSubject },
    key,
    notBefore: inDays(-1),
    notAfter: inDays(36_500),
  };
  return { key, chain: [], certificate: signCertificate(request, { key }) };
}

/**
 * Each cell changes the Secret's `data` or the `caBundle` of a sound webhook. A broken one has doctor's code, the kind
 * that doctor names, and explain's code where that differs. `leaf(options, issuer)` issues another certificate.
 */
const CELLS = [
  ["nothing", () => ({})],
  ["Secret missing", () => ({ data: null }), "missing", SECRET, UNLOADED],
  [
    "certificate missing",
    ({ data }) => ({ data: { "tls.key": data["tls.key"] }, type: "Opaque" }),
    "missing",
    SECRET,
    UNLOADED,
  ],
  ["certificate empty", ({ data }) => ({ data: { ...data, "tls.crt": "" } }), "unreadable", SECRET, UNLOADED],
  ["certificate expired", ({ leaf }) => ({ data: tlsData(leaf(ENDED)) }), "expired", SECRET],
  [
    "certificate from another CA",
    ({ leaf }) => ({ data: tlsData(leaf({}, makeAuthority("other"))) }),
    "unknown-authority",
    BUNDLE,
  ],
  [
    "certificate for another key",
    ({ data, leaf }) => ({ data: { ...data, "tls.crt": pem(leaf()) } }),
    "key-mismatch",
    SECRET,
    UNLOADED,
  ],
  [
    "certificate with a wrong SAN",
    ({ leaf }) => ({ data: tlsData(leaf({ sans: ["hook.elsewhere.svc"] })) }),
    "name-mismatch",
    BUNDLE,
  ],
  ["certificate with no SAN", ({ leaf }) => ({ data: tlsData(leaf({ sans: [] })) }), "name-mismatch", BUNDLE],
  [
    "certificate with a wrong usage",
    ({ leaf }) => ({ data: tlsData(leaf({ usages: ["client"] })) }),
    "wrong-usage",
    BUNDLE,
  ],
  [
    "certificate a stale copy, from the earlier CA",
    ({ leaf }) => ({ data: tlsData(leaf({}, makeAuthority("ca"))) }),
    "unknown-authority",
    BUNDLE,
  ],
  [
    "certificate a stale copy that is still valid",
    ({ leaf }) => ({ data: tlsData(leaf({ notBefore: inDays(-100) })) }),
  ],
  [
    "key missing",
    ({ data }) => ({ data: { "tls.crt": data["tls.crt"] }, type: "Opaque" }),
    "key-mismatch",
    SECRET,
    UNLOADED,
  ],
  ["key empty", ({ data }) => ({ data: { ...data, "tls.key": "" } }), "key-mismatch", SECRET, UNLOADED],
  [
    "key another key, or a stale one",
    ({ data }) => ({ data: { ...data, "tls.key": formatPrivateKey(newKey()) } }),
    "key-mismatch",
    SECRET,
    UNLOADED,
  ],
  ["caBundle missing", () => ({ caBundle: "" }), "missing", BUNDLE, "unknown-authority"],
  [
    "caBundle after a byte order mark",
    ({ ca }) => ({ caBundle: `\xef\xbb\xbf${pem(ca)}` }),
    "malformed-pem",
    BUNDLE,
    "unreadable",
  ],
  ["caBundle empty", () => ({ caBundle: "\n" }), "unreadable", BUNDLE],
  [
    "caBundle expired",
    ({ ca }) => ({ caBundle: pem(makeAuthority("ca", { ...ENDED, key: ca.key })) }),
    "expired",
    BUNDLE,
  ],
  ["caBundle another CA", () => ({ caBundle: pem(makeAuthority("other")) }), "unknown-authority", BUNDLE],
  [
    "caBundle another key, or a stale copy",
    () => ({ caBundle: pem(makeAuthority("ca")) }),
    "unknown-authority",
    BUNDLE,
  ],
  [
    "caBundle a stale copy with the same key",
    ({ ca }) => ({ caBundle: pem(makeAuthority("ca", { notBefore: inDays(-100), key: ca.key })) }),
  ],
  ["caBundle with an expired CA beside the right one", ({ ca }) => ({ caBundle: pem(makeAuthority("ca", ENDED), ca) })],
  [
    "caBundle a sibling of the certificate, and no CA",
    ({ leaf }) => ({ caBundle: pem(leaf()) }),
    "unknown-authority",
    BUNDLE,
  ],
  [
    "certgen's Secret does not fit certgen's earlier caBundle",
    ({ leaf }) => {
      const [earlier, current] = [certgenCa(), certgenCa()];
      return { data: certgen(leaf({}, current), current), type: "Opaque", caBundle: pem(earlier) };
    },
    "unknown-authority",
    BUNDLE,
  ],
  [
    "certgen's Secret does not fit another program's caBundle",
    ({ leaf }) => {
      const current = certgenCa();
      return { data: certgen(leaf({}, current), current), type: "Opaque" };
    },
    "unknown-authority",
    BUNDLE,
  ],
];

describe("the damage matrix of a webhook", { concurrency: 4 }, () => {
  for (const [index, [title, damage, code, kind, explained = code]] of CELLS.entries()) {
    test(title, async () => {
      const namespace = `cell-${index}`;
      const lab = await inNamespace(client, namespace);
      const ca = makeAuthority("ca");
      const leaf = (options = {}, issuer = ca) =>
        makeCredential("hook", issuer, { sans: [`hook.${namespace}.svc`], ...options });
      const sound = { data: tlsData(leaf()), caBundle: pem(ca), type: "kubernetes.io/tls" };
      const { data, caBundle, type } = { ...sound, ...damage({ ...sound, ca, leaf }) };
      const labels = { app: "hook" };
      await lab.create({ ...serviceObject(namespace, "hook"), spec: { ports: [{ port: 443 }], selector: labels } });
      await createPod(client, namespace, "hook", {
        labels,
        volumes: [{ name: "tls", secret: { secretName: "serving" } }],
      });
      if (data) await lab.putSecret("serving", data, undefined, type);
      const server = await startServer(lab, data?.cert ? ["cert", "key"] : ["tls.crt", "tls.key"]);
      await lab.create(
        configuration("Validating", namespace, namespace, [
          { service: { namespace, name: "hook" }, caBundle: btoa(caBundle) },
        ]),
      );

      /** The API server's error, or "" once it has called the webhook and been answered. */
      async function call() {
        const before = server.handshakes;
        const probe = client.create(CONFIG_MAPS, { metadata: { namespace, name: "probe" } }, { dryRun: true });
        return await probe.then(
          () => (server.handshakes > before ? "" : undefined),
          (error) => error.message,
        );
      }
      async function doctor() {
        const { status, stdout } = await kubetrust([
          "doctor",
          "--cluster",
          "-n",
          namespace,
          "--kubeconfig",
          kubeconfig,
          "-o",
          "json",
        ]);
        return { status, findings: JSON.parse(stdout).findings };
      }
      const { error } = await until(async () => {
        const error = await call();
        // On a busy machine a call can time out, which says nothing about the certificates.
        return error !== undefined && !/deadline exceeded|handshake timeout|no answer within/.test(error) && { error };
      }, "a call");
      const { status, findings } = await doctor();
      assert.equal(error !== "", code !== undefined, error);
      if (error === "") return assert.deepEqual([status, findings], [0, []]);

      const named = kind === SECRET ? `Secret ${namespace}/serving` : `${BUNDLE} ${namespace} (hook0.example.com)`;
      assert.equal(status, 1);
      assert.ok(
        findings.some((each) => each.code === code && each.subject === named),
        JSON.stringify(findings),
      );
      assert.equal(new Set(findings.map(({ fix }) => fix)).size, 1);
      const { stdout: explanation } = await kubetrust(["explain", "-o", "json", error]);
      assert.deepEqual(
        JSON.parse(explanation).explanations.map((each) => each.code),
        [explained],
        error,
      );

      const cwd = scratch();
      await ok(run(["sh", "-ec", findings[0].fix], { cwd }));
      await until(async () => (await call()) === "", "the webhook to work");
      assert.deepEqual(await doctor(), { status: 0, findings: [] });
      // A key that is not known to be this webhook's is saved before it is replaced.
      const saved = readdirSync(cwd).map((name) => join(cwd, name));
      assert.equal(saved.length, /certificate (missing|empty|with .* SAN)/.test(title) ? 1 : 0);
      for (const path of saved)
        assert.deepEqual(
          [statSync(path).mode & 0o777, readFileSync(path, "utf8").includes(btoa(data["tls.key"]))],
          [0o600, true],
        );
      server.close();
    });
  }
});
