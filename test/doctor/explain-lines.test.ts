// Lines composed in the formats of programs that the lab can't make fail in that way.
import assert from "node:assert/strict";
import { test } from "node:test";
import { explain } from "../../src/features/doctor/plan/explain/explanation.ts";
import { scanLog } from "../../src/features/doctor/plan/explain/log-scan.ts";

const UNKNOWN = "tls: failed to verify certificate: x509: certificate signed by unknown authority";
const EXPIRED =
  "x509: certificate has expired or is not yet valid: current time 2031-03-04T05:06:07Z is after 2031-03-01T05:06:07Z";
const klog = (file: string, text: string) => `E0304 05:06:07.000008       1 ${file}.go:99] ${text}`;
const kubelet = (file: string, text: string) => `Mar 04 05:06:07 w1 kubelet[81]: ${klog(file, text)}`;
const refusal = (error: string) => klog("authentication", `"Unable to authenticate the request" err="${error}"`);
const hook = (error: string) =>
  `Error from server (InternalError): failed calling webhook "v.example.com": failed to call webhook: Post "https://hook.shop.svc:443/v?timeout=10s": ${error}`;
const join = (error: string) =>
  `error execution phase preflight: couldn't validate the identity of the API Server: ${error}`;
const grpc = (error: string) =>
  klog(
    "logging",
    `grpc: addrConn.createTransport failed to connect to {Addr: "10.0.0.5:2379", }. Err: desc = "${error}"`,
  );
const zap = (message: string, error: string) =>
  JSON.stringify({
    level: "warn",
    caller: "embed/config_logging.go:9",
    msg: message,
    "remote-addr": "10.0.0.6:4",
    error,
  });
const pull = (error: string) =>
  kubelet(
    "log",
    `"PullImage from image service failed" err="failed to do request: Head \\"https://images.example:5000/v2/a/manifests/1\\": ${error}"`,
  );
const cannot = (user: string, what = "list resource") => `is forbidden: User \\"${user}\\" cannot ${what} \\"nodes\\"`;

/** Each is a line, its code, `client>server side` as far as the line tells them, and words of its cause or fix. */
const CASES: Record<string, [string, string, string, RegExp][]> = {
  kubeadm: [
    [
      join('could not find a JWS signature in the cluster-info ConfigMap for token ID "abcdef"'),
      "token-expired",
      "kubeadm>kube-apiserver",
      /token create/,
    ],
    [
      join('cluster CA found in cluster-info ConfigMap is invalid: none of the public keys ["sha256:00"] are pinned'),
      "pin-mismatch",
      "kubeadm>kube-apiserver",
      /cluster-info/,
    ],
    [
      join(`Get "https://cp:6443/api/v1/namespaces/kube-public/configmaps/cluster-info": ${UNKNOWN}`),
      "unknown-authority",
      "kubeadm>kube-apiserver server",
      /CA in the cluster-info/,
    ],
    [
      join('Get "https://cp:6443/api/v1/namespaces/kube-public/configmaps/cluster-info": context deadline exceeded'),
      "unreachable",
      "kubeadm>kube-apiserver",
      /no certificate was checked/,
    ],
    [
      join('configmaps "cluster-info" is forbidden: User "system:anonymous" cannot get resource'),
      "anonymous",
      "kubeadm>kube-apiserver",
      /phase bootstrap-token/,
    ],
    [
      'error execution phase control-plane-prepare/download-certs: Secret "kubeadm-certs" was not found',
      "certificate-key",
      "kubeadm>kube-apiserver",
      /upload-certs/,
    ],
    [
      "[ERROR FileAvailable--etc-kubernetes-pki-ca.crt]: /etc/kubernetes/pki/ca.crt already exists",
      "leftover-files",
      "kubeadm>kube-apiserver",
      /earlier kubeadm/,
    ],
    [
      "error execution phase certs/apiserver: certificate apiserver is invalid: x509: certificate is valid for a, b, not c",
      "name-mismatch",
      ">",
      /keeps the certificate/,
    ],
    [
      `error execution phase preflight: [ERROR ImagePull]: failed to pull image r.example/pause:3: ${UNKNOWN}`,
      "unknown-authority",
      "container-runtime>registry server",
      /trust store/,
    ],
    [
      `[upgrade/config] FATAL: Get "https://cp:6443/api/v1/namespaces/kube-system/configmaps/kubeadm-config": ${EXPIRED}`,
      "expired",
      "kubeadm>kube-apiserver server",
      /gap was 3d/,
    ],
  ],
  "the kubelet": [
    [
      kubelet(
        "run",
        'err="failed to run Kubelet: unable to load bootstrap kubeconfig: stat /etc/kubernetes/bootstrap-kubelet.conf: no such file or directory"',
      ),
      "bootstrap-needed",
      "kubelet>kube-apiserver client",
      /has expired or is missing/,
    ],
    [
      kubelet("certificate_manager", 'err="cannot create certificate signing request: Unauthorized"'),
      "unauthorized",
      "kubelet>kube-apiserver client",
      /bootstrap token/,
    ],
    [
      kubelet("certificate_manager", '"Certificate request was not signed" err="timed out waiting for the condition"'),
      "csr-not-issued",
      "kubelet>kube-apiserver",
      /Pending.*Approved/,
    ],
    [
      kubelet(
        "kubelet_node_status",
        'err="nodes \\"w2\\" is forbidden: node \\"w1\\" is not allowed to modify node \\"w2\\""',
      ),
      "wrong-subject",
      "kubelet>kube-apiserver client",
      /a different node/,
    ],
    [
      kubelet("reflector", `nodes ${cannot("kubernetes-admin")}`),
      "wrong-subject",
      "kubelet>kube-apiserver client",
      /wrong subject/,
    ],
    [
      kubelet("reflector", `nodes ${cannot("system:node:w1")}`),
      "forbidden",
      "kubelet>kube-apiserver client",
      /role binding is missing, or/,
    ],
    [
      kubelet("reflector", `nodes ${cannot("system:anonymous")}`),
      "anonymous",
      "kubelet>kube-apiserver client",
      /kubelet's kubeconfig/,
    ],
    [
      kubelet("log", "http: TLS handshake error from 10.0.0.1:4: no serving certificate available for the kubelet"),
      "no-serving-certificate",
      ">kubelet",
      /certificate approve/,
    ],
    [
      kubelet(
        "log",
        `err="plugin type=\\"calico\\" failed (add): Get \\"https://10.96.0.1:443/apis/a.org/v1/b\\": ${UNKNOWN}"`,
      ),
      "unknown-authority",
      "cni-plugin>kube-apiserver server",
      /\/etc\/cni\/net\.d/,
    ],
  ],
  etcd: [
    [
      grpc(`transport: authentication handshake failed: ${UNKNOWN}`),
      "unknown-authority",
      "kube-apiserver>etcd server",
      /etcd's CA/,
    ],
    [
      grpc("error reading server preface: remote error: tls: bad certificate"),
      "refused-by-peer",
      "kube-apiserver>etcd client",
      /--etcd-certfile/,
    ],
    [
      `${klog("logging", "grpc: addrConn.createTransport failed to connect to {")}\n  "Addr": "10.0.0.5:2379",\n  "Type": 0\n}. Err: desc = "${EXPIRED}"\n${klog("a", "b")}`,
      "expired",
      "kube-apiserver>etcd server",
      /etcd's serving/,
    ],
    [zap("rejected connection on client endpoint", EXPIRED), "expired", ">etcd client", /--trusted-ca-file/],
    [
      zap("rejected connection on peer endpoint", "remote error: tls: bad certificate"),
      "refused-by-peer",
      "etcd>etcd-peer server",
      /peer certificate/,
    ],
    [
      zap("rejected connection", 'tls: "10.0.0.6" does not match any of DNSNames ["a"]'),
      "name-mismatch",
      "etcd>etcd-peer client",
      /renew etcd-peer --add-san 10\.0\.0\.6/,
    ],
    [zap("rejected connection", "EOF"), "closed-early", ">etcd", /health check/],
  ],
  registries: [
    [
      pull(UNKNOWN),
      "unknown-authority",
      "container-runtime>registry server",
      /cluster's CA plays no part.*images\.example:5000\/ca\.crt/s,
    ],
    [pull(EXPIRED), "expired", "container-runtime>registry server", /server's owner/],
    [pull("http: server gave HTTP response to HTTPS client"), "not-tls", "container-runtime>registry", /hosts\.toml/],
    [pull("401 Unauthorized"), "unauthorized", "container-runtime>registry", /imagePullSecrets/],
    [
      pull("proxyconnect tcp: tls: first record does not look like a TLS handshake"),
      "not-tls",
      "kubelet>proxy",
      /HTTPS_PROXY/,
    ],
  ],
  "webhooks and aggregated APIs": [
    [hook(UNKNOWN), "unknown-authority", "kube-apiserver>webhook server", /--namespace shop --service hook/],
    [
      hook("remote error: tls: internal error"),
      "no-serving-certificate",
      "kube-apiserver>webhook",
      /^(?!.*kubelet).*Secret/s,
    ],
    [hook("context deadline exceeded"), "unreachable", "kube-apiserver>webhook", /No certificate was refused/],
    [
      `conversion webhook for a.io/v1, Kind=B failed: Post "https://c.d.svc:443/convert": ${EXPIRED}`,
      "expired",
      "kube-apiserver>webhook server",
      /caBundle/,
    ],
    [
      "2031/03/04 05:06:07 http: TLS handshake error from 10.0.0.1:4: remote error: tls: bad certificate",
      "refused-by-peer",
      "> server",
      /a client refuses its serving/,
    ],
    [
      klog(
        "scraper",
        `"Failed to scrape node" err="Get \\"https://10.0.0.7:10250/metrics/resource\\": x509: cannot validate certificate for 10.0.0.7 because it doesn't contain any IP SANs"`,
      ),
      "name-mismatch",
      "metrics-server>kubelet server",
      /serverTLSBootstrap/,
    ],
    [
      "failing or missing response from https://10.0.0.8:443/apis/m.io/v1: bad status from https://10.0.0.8:443/apis/m.io/v1: 401",
      "unauthorized",
      "kube-apiserver>aggregated-api client",
      /front-proxy-client/,
    ],
    [
      refusal("x509: subject with cn=system:kube-proxy is not in the allowed list"),
      "shared-ca",
      ">kube-apiserver",
      /CA of its own/,
    ],
    [
      refusal("x509: subject with cn=aggregator is not in the allowed list"),
      "name-mismatch",
      ">kube-apiserver",
      /allowed-names/,
    ],
    [
      refusal(
        "[x509: certificate signed by unknown authority, verifying certificate SN=1 failed: x509: certificate specifies an incompatible key usage]",
      ),
      "wrong-usage",
      ">kube-apiserver client",
      /clientAuth/,
    ],
  ],
  tokens: [
    [
      refusal("[invalid bearer token, service account token has expired]"),
      "token-expired",
      ">kube-apiserver",
      /reread/,
    ],
    [refusal("[invalid bearer token, invalid signature, no keys found]"), "key-mismatch", ">kube-apiserver", /sa\.pub/],
    [refusal('[invalid bearer token, pods \\"a\\" not found]'), "token-invalid", ">kube-apiserver", /deleted/],
    [
      refusal("[invalid bearer token, service account token is not valid yet]"),
      "not-yet-valid",
      ">kube-apiserver",
      /clock/,
    ],
    [refusal("invalid bearer token"), "token-invalid", ">kube-apiserver", /bootstrap token/],
    [
      klog("reflector", `pods ${cannot("system:serviceaccount:a:b")}`),
      "forbidden",
      ">kube-apiserver",
      /No certificate is at fault/,
    ],
  ],
  "kubectl logs and exec": [
    [
      "error: You must be logged in to the server (the server has asked for the client to provide credentials ( pods/log a))",
      "unauthorized",
      "kube-apiserver>kubelet client",
      /--kubelet-client-certificate/,
    ],
    [
      "error: unable to upgrade connection: Unauthorized",
      "unauthorized",
      "kube-apiserver>kubelet client",
      /--kubelet-client-certificate/,
    ],
    [
      "Error from server (Forbidden): Forbidden (user=api, verb=get, resource=nodes, subresource=proxy)",
      "forbidden",
      "kube-apiserver>kubelet client",
      /kubelet-api-admin/,
    ],
    [
      "Error from server: error dialing backend: remote error: tls: internal error",
      "no-serving-certificate",
      "kube-apiserver>kubelet",
      /get csr/,
    ],
    [
      "error: You must be logged in to the server (Unauthorized)",
      "unauthorized",
      "kubectl>kube-apiserver client",
      /\.kube\/config/,
    ],
  ],
  "other clients": [
    [
      "tls: failed to parse certificate from server: x509: negative serial number",
      "invalid-chain",
      "> server",
      /serial number/,
    ],
    [
      klog("rbac", 'RBAC DENY: user "api" groups ["a" "b"] cannot "get" resource "nodes/proxy"'),
      "forbidden",
      "> client",
      /role binding/,
    ],
    ["java.io.IOException: Invalid DER: object is not integer", "unreadable", ">", /format that the program lacks/],
    ["SSLError: [Errno 2] No such file or directory", "missing", ">", /SSL_CERT_FILE/],
    ["SSL_connect SYSCALL returned=5 errno=0", "unreachable", ">", /without a TLS alert/],
    [
      refusal(`[invalid bearer token, oidc: Get \\"https://id.example/keys\\": ${UNKNOWN}]`),
      "unknown-authority",
      "kube-apiserver>oidc-issuer server",
      /--oidc-ca-file/,
    ],
    [`Error from server: ${UNKNOWN}`, "unknown-authority", "kube-apiserver> server", /a call of its own/],
    [
      `Error updating APIService "v1.m.io": error trying to reach service: ${UNKNOWN}`,
      "unknown-authority",
      "kube-apiserver>aggregated-api server",
      /APIService's caBundle/,
    ],
    [
      "target=https://10.0.0.7:10250/metrics server returned HTTP status 403 Forbidden",
      "forbidden",
      ">kubelet client",
      /nodes\/metrics/,
    ],
    ['Get "https://shop.example/cart": 401 Unauthorized', "unauthorized", ">", /that server's log/],
    [
      `Error creating: pods "a-" is forbidden: Get "https://10.0.0.5:6443/api/v1/namespaces/b/limitranges": ${EXPIRED}`,
      "expired",
      ">kube-apiserver server",
      /restart kube-apiserver/,
    ],
    [
      hook(
        `${UNKNOWN} (possibly because of "x509: invalid signature: parent certificate cannot sign this kind of certificate")`,
      ),
      "unknown-authority",
      "kube-apiserver>webhook server",
      /was regenerated/,
    ],
    [
      "x509: cannot validate certificate for <redacted> because it doesn't contain any IP SANs",
      "name-mismatch",
      "> server",
      /does not list the name/,
    ],
    ["error creating self-signed certificates: mkdir /certs: read-only file system", "unwritable", ">", /--cert-dir/],
    ['MountVolume.SetUp failed for volume "a" : secret "hook-tls" not found', "missing", ">", /Its issuer/],
    ["fatal: could not load TLS key pair: something new", "unreadable", ">", /missing, may not be read, or/],
    [
      "Unable to connect to the server: getting credentials: exec: executable login not found",
      "credential-plugin",
      "kubectl>kube-apiserver",
      /exec entry/,
    ],
    [
      `Get "https://10.96.0.1:443/api/v1/pods": ${UNKNOWN}`,
      "unknown-authority",
      "pod>kube-apiserver server",
      /--root-ca-file/,
    ],
    [
      `Get "https://charts.example/index.yaml": ${UNKNOWN}`,
      "unknown-authority",
      "> server",
      /^(?!.*kubeconfig).*trust store/s,
    ],
    [UNKNOWN, "unknown-authority", "> server", /does not say which server was contacted/],
    [
      "HTTPSConnectionPool(host='cp', port=6443): SSLError(1, 'certificate verify failed (_ssl.c:1)')",
      "verify-failed",
      "python>kube-apiserver server",
      /does not say why/,
    ],
    [
      "SSLCertVerificationError: certificate verify failed: Missing Authority Key Identifier (_ssl.c:1)",
      "missing-key-identifier",
      "python> server",
      /3\.13/,
    ],
    [
      "javax.net.ssl.SSLPeerUnverifiedException: Hostname cp not verified:",
      "name-mismatch",
      "java> server",
      /with cp as a SAN/,
    ],
    ["Error: ENOENT: no such file or directory, open '/etc/app/tls.key'", "missing", ">", /does not exist/],
    ["[ERROR ExternalEtcdClientCertificates]: /srv/etcd/client.crt doesn't exist", "missing", ">", /does not exist/],
    [
      "couldn't load the certificate file: open /etc/app\n/ca.crt: no such file or directory",
      "missing",
      ">",
      /not exist/,
    ],
    ["javax.net.ssl.SSLHandshakeException: General SSLEngine problem", "handshake-failed", "java>", /does not say why/],
    [join("gave up"), "discovery-failed", "kubeadm>kube-apiserver", /--v=5/],
    [pull("403 Forbidden"), "unauthorized", "container-runtime>registry", /imagePullSecrets/],
    ["java.nio.file.NoSuchFileException: /etc/app/ca.crt", "missing", ">", /does not exist/],
    ["reload failed: x509: cannot parse URI", "unreadable", ">", /encoded it wrongly/],
    ["bad kubeconfig: yaml: line 4: could not find expected ':'", "unreadable", ">", /can't be parsed/],
    ["open /home/a/.kube/config.lock: permission denied", "unwritable", ">", /lock file/],
    ["tls: failed to verify certificate: x509: certificate signed by unk", "unknown-authority", "> server", /trust/],
    ["login failed (401): not authenticated", "unauthorized", ">", /that server's log/],
    [
      "\x1b[31mError from server\x1b[0m: User “system:anonymous” cannot get",
      "anonymous",
      "kubectl>kube-apiserver client",
      /without a/,
    ],
    ["open /etc/app/ca.pem: permission denied", "unreadable", ">", /may not read/],
    [
      `failed calling webhook "v.example.com": Post\n"https://hook.shop.svc:443/v":\n${UNKNOWN}`,
      "unknown-authority",
      "kube-apiserver>webhook server",
      /caBundle/,
    ],
  ],
};

for (const [topic, cases] of Object.entries(CASES)) {
  test(`the cause and the connection are read from lines about ${topic}`, async () => {
    for (const [line, code, connection, words] of cases) {
      const found = (await scanLog([line])).sightings.map((each) => explain(each, { distribution: "kubeadm" }));
      const read = found.map((each) => [
        each.code,
        `${each.client ?? ""}>${each.serverKind ?? ""} ${each.side ?? ""}`.trim(),
      ]);
      assert.deepEqual(read, [[code, connection]], `${line}\n${read}`);
      assert.match([found[0].cause, ...found[0].fix].join("\n"), words, line);
    }
  });
}

test("lines that only share words with a failure get no cause", async () => {
  for (const line of [
    "open /etc/resolv.conf: no such file or directory",
    "open /var/lib/kubelet/config.yaml: no such file or directory",
    "dial tcp 10.0.0.9:5432: connect: connection refused",
    'Get "https://shop.example/cart": 403 Forbidden',
    klog("serving", "Generated self-signed cert in-memory"),
    klog("certificate_manager", "Certificate rotation is enabled"),
    "[certs] Using existing apiserver certificate and key on disk",
    "kubeadm join --ignore-preflight-errors=FileAvailable--etc-kubernetes-pki-ca.crt",
    '[discovery] Waiting for the cluster-info ConfigMap to receive a JWS signature for token ID "abcdef"',
    'secret "cert-manager-token-abcde" not found',
    "illegal base64 data at input byte 4",
    "loaded the certificate; dial unix /run/a.sock: no such file or directory",
    "parse error: invalid token '<' at 401",
  ]) {
    assert.deepEqual((await scanLog([line])).sightings, [], line);
  }
});

test("a cause is listed before the more frequent errors that follow from it, which can't crowd it out", async () => {
  const refused = (host: number) =>
    kubelet("reflector", `Get "https://cp${host}:6443/api": connect: connection refused\n`);
  const log = [...Array.from({ length: 600 }, (_, index) => refused(index % 300)), grpc(EXPIRED)];
  assert.equal((await scanLog(log)).sightings[0]?.symptom.code, "expired");
});

test("the dialled name is taken from each of Go's wordings, although their beginnings alone are known too", async () => {
  for (const words of [
    "certificate is valid for a.example, b.example, not 192.0.2.7",
    "cannot validate certificate for 192.0.2.7 because it doesn't contain any IP SANs",
    "certificate is not valid for any names, but wanted to match 192.0.2.7",
  ]) {
    assert.equal((await scanLog([`x509: ${words}`])).sightings[0]?.name, "192.0.2.7", words);
  }
});
