/** An error message of Go, OpenSSL, curl or Node, and what it means. */
export interface Symptom {
  /** A finding code of `doctor`, where one fits. */
  readonly code: string;
  /** The group `name` captures the dialled host, `at` the client's clock, and `limit` the validity date that failed. */
  readonly pattern: RegExp;
  readonly cause: string;
  /** The fix is left out where it depends on the connection or the distribution. */
  readonly fix?: string;
  /** The peer refused the certificate, and the program that printed this only reports that. */
  readonly remote?: true;
}

/** Joins alternatives into a pattern, and expands the HOST and TIME placeholders. Every repeat in them is bounded. */
function anyOf(...alternatives: readonly RegExp[]): RegExp {
  const source = alternatives.map((each) => each.source).join("|");
  return new RegExp(source.replaceAll("HOST", "[\\w.:*-]{0,252}\\w").replaceAll("TIME", "\\d[\\dT:.+-]{18,34}Z?"), "i");
}

const NAME_CAUSE = "The server's certificate does not list the name that the client dialled.";
const CLOCK_FIX = "compare the clocks of the client and of the machine that issued it (timedatectl), and correct them";
const SEE_PEER = "the other side's log has the reason; or run on its node: kubetrust doctor";

/** The first match wins, so a message is listed before any shorter one that it contains. */
export const SYMPTOMS: readonly Symptom[] = [
  {
    code: "invalid-chain",
    pattern: anyOf(
      /insecure algorithm (SHA1|MD5|ECDSA-SHA1)[\w-]{0,8}/,
      /(CA signature digest algorithm|ca md) too weak/,
    ),
    cause: "A certificate of the chain is signed with SHA-1 or MD5, which is no longer accepted.",
    fix: "have that certificate issued again with SHA-256",
  },
  {
    code: "invalid-chain",
    pattern: anyOf(
      /parent certificate cannot sign this kind of certificate/,
      /certificate is not authorized to sign other certificates/,
      /invalid CA certificate|\bINVALID_CA\b|key usage does not include certificate signing/,
    ),
    cause: "The issuer of a certificate in the chain is not marked as a CA, or its key usage forbids signing.",
    fix: "have the certificate issued by a CA with basicConstraints CA:TRUE and the key usage keyCertSign",
  },
  {
    code: "invalid-chain",
    pattern: anyOf(/is not authorized to sign for this name/, /(permitted|excluded) subtree violation/),
    cause: "A CA of the chain has name constraints that forbid one of the certificate's names, dialled or not.",
    fix: "have the certificate issued without that name, or by a CA that may sign for it",
  },
  {
    code: "invalid-chain",
    pattern: anyOf(/too many intermediates for path length/, /path length constraint exceeded|PATH_LENGTH_EXCEEDED/),
    cause: "The chain has more intermediate CAs than one of its CAs allows below it.",
    fix: "have the certificate issued by a CA higher in the chain, or trust the issuing CA directly",
  },
  {
    code: "invalid-chain",
    pattern: anyOf(/unhandled critical extension/, /x509: negative serial number/),
    cause: "A certificate of the chain has a critical extension or a serial number that the client refuses.",
    fix: "kubetrust doctor --kubeconfig FILE names the certificate; have it issued again without that",
  },
  {
    code: "unknown-authority",
    pattern: anyOf(
      /certificate signed by unknown authority \(possibly because of .{0,160}verification (error|failure)/,
      /certificate signature failure|CERT_SIGNATURE_FAILURE/,
    ),
    cause:
      "The verifier trusts a CA with the issuer's name but another key: the CA was replaced, " +
      "or the file comes from another cluster or an earlier installation.",
  },
  {
    code: "unknown-authority",
    pattern: anyOf(
      /(x509: )?certificate signed by unknown authority/,
      /x509: .{1,200} certificate is not trusted/,
      /unable to get (local )?issuer certificate|unable to verify the first certificate/,
      /self[- ]signed certificate in certificate chain/,
      /(problem: |num=18:|Error: |error 18 at \d depth lookup: ?|code: 18 \(|failed: )self[- ]signed certificate/,
      /UNABLE_TO_VERIFY_LEAF_SIGNATURE|UNABLE_TO_GET_ISSUER_CERT(_LOCALLY)?/,
      /SELF_SIGNED_CERT_IN_CHAIN|DEPTH_ZERO_SELF_SIGNED_CERT/,
      /Peer's Certificate issuer (is not recognized|has been marked as not trusted)/,
    ),
    cause:
      "The verifier does not trust the CA that signed the certificate, " +
      "or the other side does not send the intermediate CA that leads to it.",
  },
  ...[
    /certificate is valid for .{1,8000}?, (?:not|but none matched) (?<name>HOST)/,
    /cannot validate certificate for (?<name>HOST) because it doesn't contain any IP SANs/,
    /certificate is not valid for any names, but wanted to match (?<name>HOST)/,
    /certificate subject name .{0,300}?match(?:es)? target (?:host ?name|ipv[46] address) '(?<name>HOST)'/,
    /does not match certificate's altnames: (?:Host|IP): (?<name>HOST)/,
    /tls: \\*"(?<name>HOST)\\*" does not match any of DNSNames/,
    /hostname mismatch|IP address mismatch|ERR_TLS_CERT_ALTNAME_INVALID/,
  ].map((pattern) => ({ code: "name-mismatch", pattern: anyOf(pattern), cause: NAME_CAUSE })),
  {
    code: "name-mismatch",
    pattern: anyOf(/certificate relies on legacy Common Name field/),
    cause: "The server's certificate has its name only in the common name, which Go ignores. It needs a SAN.",
  },
  {
    code: "not-yet-valid",
    pattern: anyOf(/has expired or is not yet valid: current time (?<at>TIME) is before (?<limit>TIME)/),
    cause: "The certificate is not valid yet by the verifier's clock, which is behind the issuer's.",
    fix: CLOCK_FIX,
  },
  {
    code: "expired",
    pattern: anyOf(/has expired or is not yet valid: current time (?<at>TIME) is after (?<limit>TIME)/),
    cause: "The certificate, or a CA above it, has expired by the verifier's clock.",
  },
  {
    code: "expired",
    pattern: anyOf(/certificate has expired or is not yet valid/),
    cause: "The certificate, or a CA above it, has expired; or else the verifier's clock is behind.",
  },
  {
    code: "expired",
    pattern: anyOf(/part of the existing bootstrap client certificate (in \S{1,200} )?is expired/),
    cause: "The kubelet's client certificate expired before the kubelet could rotate it.",
  },
  {
    code: "expired",
    pattern: anyOf(/remote error: tls: expired certificate|alert certificate expired/),
    cause: "The other side refused this program's certificate as expired or not yet valid.",
    remote: true,
  },
  {
    code: "expired",
    pattern: anyOf(/certificate has expired|CERT_HAS_EXPIRED/),
    cause: "The certificate, or a CA above it, has expired by the verifier's clock.",
  },
  {
    code: "not-yet-valid",
    pattern: anyOf(/certificate is not yet valid|CERT_NOT_YET_VALID/),
    cause: "The certificate is not valid yet by the verifier's clock, which is behind the issuer's.",
    fix: CLOCK_FIX,
  },
  {
    code: "wrong-usage",
    pattern: anyOf(
      /certificate specifies an incompatible key usage|not authorized for an extended key usage/,
      /(unsupported|unsuitable) certificate purpose|INVALID_PURPOSE/,
    ),
    cause: "A server certificate is used by a client or the reverse, or a CA above it does not allow that use.",
    fix: "have it issued with serverAuth for a server and clientAuth for a client; etcd's own certificates need both",
  },
  {
    code: "key-mismatch",
    pattern: anyOf(/private key (type )?does not match public key/, /key[ _]values[ _]mismatch/),
    cause: "The key file is not the key of the first certificate in the certificate file.",
    fix: "restore the matching key, and put the leaf before its chain; kubetrust doctor names the pair",
  },
  {
    code: "key-mismatch",
    pattern: anyOf(/go-jose: error in cryptographic primitive/),
    cause: "A service-account token was signed with a key whose public half this API server does not have.",
    fix: "give every control-plane node the same sa.key and sa.pub; restart pods that hold tokens of a lost key",
  },
  {
    code: "signer-is-bundle",
    pattern: anyOf(/expected 1 certificate, found \d{1,6}/),
    cause: "A --cluster-signing-cert-file of the controller-manager holds several certificates. It must hold one.",
    fix: "on that control-plane node, this prints the command that repairs it: kubetrust doctor",
  },
  {
    code: "unreadable",
    pattern: anyOf(
      /unable to parse bytes as PEM block|failed to find (any|certificate) PEM data/,
      /data does not contain any valid RSA or ECDSA certificates/,
      /PEM routines:[\w ]{0,40}:no start line|error setting certificate (file|verify locations)/,
    ),
    cause: "A certificate, key or CA is not PEM: it is empty, binary DER, or base64-encoded once too often.",
    fix: "this names what is wrong with a file: kubetrust bundle FILE, or kubetrust doctor --kubeconfig FILE",
  },
  {
    code: "refused-by-peer",
    pattern: anyOf(/remote error: tls: unknown certificate authority|alert unknown ca/),
    cause: "The other side does not trust the CA that signed this program's certificate.",
    fix: SEE_PEER,
    remote: true,
  },
  {
    code: "refused-by-peer",
    pattern: anyOf(/remote error: tls: (bad|unknown) certificate|alert (bad certificate|certificate unknown)/),
    cause: "The other side refused this program's certificate, for its CA, its names or its dates.",
    fix: SEE_PEER,
    remote: true,
  },
  {
    code: "no-client-certificate",
    pattern: anyOf(/tls: certificate required|alert certificate required|client didn't provide a certificate/),
    cause:
      "The server demands a client certificate and got none. " +
      "A Go client also withholds one whose CA the server does not list.",
    fix: "give the client a certificate from the CA that the server trusts for clients; etcd has its own CA",
  },
  {
    code: "no-serving-certificate",
    pattern: anyOf(/no serving certificate available for the kubelet/, /remote error: tls: internal error/),
    cause: "The server has no certificate to present. A kubelet with serverTLSBootstrap waits for an approval.",
    fix: "check the pending requests with kubectl get csr, then: kubectl certificate approve NAME",
  },
  {
    code: "unauthorized",
    pattern: anyOf(/You must be logged in to the server|the server has asked for the client to provide credentials/),
    cause: "TLS worked, but the API server refused the credential: it has expired, or is from another CA or cluster.",
    fix: "kubetrust doctor --kubeconfig FILE",
  },
  {
    code: "pin-mismatch",
    pattern: anyOf(/none of the public keys .{1,600}? are pinned|public key sha256:\w{64} not pinned/),
    cause: "The --discovery-token-ca-cert-hash of kubeadm join is not that of the cluster's CA.",
    fix: "on a control-plane node, run: kubeadm token create --print-join-command",
  },
  {
    code: "not-tls",
    pattern: anyOf(
      /first record does not look like a TLS handshake|server gave HTTP response to HTTPS client/,
      /sent an HTTP request to an HTTPS server|wrong[ _]version[ _]number|packet[ _]length[ _]too[ _]long/,
    ),
    cause: "One side speaks plain HTTP, or a proxy's own protocol, where the other expects TLS.",
    fix: "check the scheme and the port, HTTPS_PROXY and NO_PROXY, and that the load balancer has no send-proxy",
  },
  {
    code: "no-common-protocol",
    pattern: anyOf(
      /tls: (protocol version not supported|client offered only unsupported versions|handshake failure)/,
      /no cipher suite supported by both|alert (protocol version|handshake failure)|no shared cipher/,
    ),
    cause: "The two sides share no TLS version or cipher suite.",
    fix: "compare the server's --tls-min-version and --tls-cipher-suites with what the client offers",
  },
  {
    code: "unreachable",
    pattern: anyOf(/TLS handshake timeout|SSL connection timeout/),
    cause: "The connection opened but no handshake followed. This is not a fault of any certificate.",
    fix: "check the load balancer's backends, the server's load, any proxy, and the path's MTU",
  },
  {
    code: "closed-early",
    pattern: anyOf(/TLS handshake error from \S{1,80} (EOF|read tcp .{1,120}?connection reset by peer)/),
    cause: "A client connected and left before the handshake, as a load balancer's TCP health check does.",
    fix: "nothing is broken; to quieten it, make the health check an HTTPS request for /readyz",
  },
];
