// Alerts from the other side, and connections that fail before any certificate is judged.
import { anyOf, onServer, REFUSALS, type Symptom } from "./symptom.ts";

const NOT_TLS = anyOf(
  /first record does not look like a TLS handshake|server gave HTTP response to HTTPS client/,
  /sent an HTTP request to an HTTPS server|plain HTTP request was sent to HTTPS port/,
  /wrong[ _]version[ _]number|packet[ _]length[ _]too[ _]long|oversized record received|record layer failure/,
  /malformed HTTP response QUOTE\\{1,8}x15\\{1,8}x03|unrecognized SSL message|not an SSL\/TLS record/,
  /SSL routines:\w{0,40}:(http request|unknown protocol)|\[SSL: UNKNOWN_PROTOCOL|maximum permissible length/,
);
const INTERNAL_ERROR = anyOf(/ALERTinternal[ _]?error/);

/** Words of the network, which count only where the line shows what was dialled. */
export const NO_CONNECTION: RegExp = anyOf(
  /connect(ion)?: (connection refused|no route to host|network is unreachable|connection timed out)/,
  /i\/o timeout|no such host|context deadline exceeded|Client\.Timeout exceeded|no endpoints available for service/,
);

export const ALERTS: readonly Symptom[] = [
  {
    code: "expired",
    pattern: anyOf(/ALERT(expired certificate|certificate[ _]?expired)/),
    about: "own",
    cause: "The other side refused this program's certificate as expired or not yet valid.",
    findings: ["expired", "not-yet-valid"],
  },
  {
    code: "refused-by-peer",
    pattern: anyOf(/ALERTunknown[ _]?(certificate authority|ca(?![a-z]))/),
    about: "own",
    cause: "The other side does not trust the CA that signed this program's certificate.",
    findings: REFUSALS,
  },
  {
    code: "refused-by-peer",
    pattern: anyOf(/ALERT((bad|unknown|unsupported)[ _]?certificate|certificate[ _]?unknown)|SSL alert number 4[26]\b/),
    about: "own",
    cause:
      "The other side refused this program's certificate, for its CA, its names or its dates, " +
      "or it wanted one and got none. Its own log has the reason.",
    findings: [...REFUSALS, "name-mismatch"],
  },
  {
    code: "refused-by-peer",
    pattern: anyOf(/ALERT(error decrypting message|decrypt[ _]error)/),
    about: "own",
    cause:
      "The other side could not verify a signature: it trusts a CA with the name of this certificate's issuer " +
      "but another key, or this program's key is not its certificate's.",
    findings: REFUSALS,
  },
  {
    code: "no-client-certificate",
    pattern: anyOf(
      /(ALERT|tls: )certificate[ _]?required|client didn't provide a certificate/,
      /\(58\) NSS: client certificate not found|client offered no certificate|no client certificate (was )?(presented|provided)/,
      /peer did not return a certificate|No required SSL certificate was sent|(Empty client|null) cert(ificate)? chain/,
    ),
    about: "client",
    cause:
      "The server demands a client certificate and got none. " +
      "A Go client also withholds one whose CA the server does not list.",
    findings: REFUSALS,
  },
];

export const HANDSHAKES: readonly Symptom[] = [
  {
    code: "no-serving-certificate",
    pattern: anyOf(/no (serving )?certificate available( for the kubelet)?/, INTERNAL_ERROR),
    when: ({ serverKind }) => serverKind === "kubelet",
    cause: "The kubelet has no certificate to present. With serverTLSBootstrap it waits until its request is approved.",
    fix: "check the pending requests with kubectl get csr, then: kubectl certificate approve NAME",
  },
  {
    code: "no-serving-certificate",
    pattern: anyOf(INTERNAL_ERROR, /ALERTunrecognized[ _]?name/),
    when: onServer("webhook"),
    cause:
      "The webhook's server gave up the handshake, most often because it has not loaded a certificate: " +
      "its Secret is missing or empty, or was filled after it started.",
    fix: "read the log of the webhook's pod and check its Secret; restart the pod once the Secret holds a certificate",
  },
  {
    code: "no-serving-certificate",
    pattern: anyOf(/ALERTunrecognized[ _]?name|tls: no certificates configured|no (serving )?certificate available/),
    cause: "The server has no certificate for the name that the client asked for (SNI), or none at all.",
    fix: "dial a name that the server is set up for, or give it a certificate for this one",
  },
  {
    code: "no-serving-certificate",
    pattern: INTERNAL_ERROR,
    when: ({ isInbound }) => !isInbound,
    cause:
      "The server gave up the handshake for a reason of its own, which its log has. " +
      "A Go server does so when it has no certificate for the name that was dialled.",
    fix: "read the server's log; if it is a kubelet, look for its pending request with: kubectl get csr",
  },
  {
    code: "not-tls",
    pattern: NOT_TLS,
    when: onServer("registry"),
    cause: "The container runtime and the image registry disagree on whether it speaks HTTPS or plain HTTP.",
    fix:
      "give the registry's real scheme in /etc/containerd/certs.d/HOST/hosts.toml; for plain HTTP, " +
      "CRI-O needs insecure = true in registries.conf, and Docker needs insecure-registries",
  },
  {
    code: "not-tls",
    pattern: NOT_TLS,
    when: onServer("proxy"),
    cause: "The client spoke TLS to a proxy that expects plain HTTP.",
    fix: "begin HTTPS_PROXY with http://, or add the server to NO_PROXY",
  },
  {
    code: "not-tls",
    pattern: NOT_TLS,
    when: onServer("probed-container"),
    cause: "The probe's scheme is not the one that the container's port speaks.",
    fix: "set httpGet.scheme of the probe to HTTP or HTTPS, as that port needs",
  },
  {
    code: "not-tls",
    pattern: NOT_TLS,
    cause: "One side speaks plain HTTP, or a proxy's own protocol, where the other expects TLS.",
    fix: "check the scheme and the port, HTTPS_PROXY and NO_PROXY, and that the load balancer has no send-proxy",
  },
  {
    code: "not-tls",
    pattern: anyOf(/error reading server preface: (EOF|http2: frame too large)|closed before server preface received/),
    cause:
      "A gRPC server closed the connection before it spoke. Most often the client used plain HTTP on a TLS port; " +
      "the server may also have refused the client's certificate, or be stopping.",
    fix: "the server's log tells which; check that the endpoint begins with https:// and that the client has a CA",
    rank: "secondary",
  },
  {
    code: "no-common-protocol",
    pattern: anyOf(
      /tls: (protocol version not supported|client offered only unsupported versions|unsupported SSLv2 handshake)/,
      /no cipher suite supported by both|ALERT(protocol[ _]?version|insufficient[ _]security)|no[ _]shared[ _]cipher/,
      /server selected unsupported protocol version|SSL(: | routines:\w{0,40}:)unsupported[ _]protocol/,
      /No appropriate protocol|no cipher suites in common|dh[ _]key[ _]too[ _]small|unsafe legacy renegotiation disabled/,
    ),
    cause: "The two sides share no TLS version or cipher suite.",
    fix: "compare the server's --tls-min-version and --tls-cipher-suites with what the client offers",
  },
  {
    code: "no-common-protocol",
    pattern: anyOf(/(ALERT|tls: )handshake[ _]?failure/),
    cause:
      "The other side ended the handshake without a reason. The two share no TLS version or cipher suite, " +
      "or it wanted a client certificate, or it serves no such name.",
    fix: "its log tells which; openssl s_client -connect HOST:PORT shows its version and whether it asks for a certificate",
  },
  {
    code: "no-common-protocol",
    pattern: anyOf(/extension \(5\) should not be presented in certificate_request/),
    cause: "This Java release has a bug in TLS 1.3 that Go servers bring out. No certificate is at fault.",
    fix: "update the JDK, or run it with -Djdk.tls.client.protocols=TLSv1.2",
  },
  {
    code: "no-common-protocol",
    pattern: anyOf(/excessive[ _]message[ _]size|handshake message.{0,40} exceeds (the )?maximum/),
    cause:
      "A handshake message is larger than this program accepts: a long chain, a certificate with very many names, " +
      "or a server's long list of the CAs that it accepts from clients.",
    fix: "shorten that chain or the server's client CA file; openssl s_client -connect HOST:PORT shows both",
  },
  {
    code: "unreachable",
    pattern: anyOf(/bad[ _]record[ _]mac/),
    cause: "Encrypted data arrived changed. This is not a fault of any certificate.",
    fix: "check proxies on the way, the path's MTU, and the network cards' offloading",
  },
  {
    code: "closed-early",
    pattern: anyOf(
      /TLS handshake error from \S{1,80} (EOF|(read|write) tcp .{1,120}?(connection reset by peer|i\/o timeout|broken pipe))/,
      /(\bEOF\b|connection reset by peer|i\/o timeout)(?<=rejected connection.{1,300})/,
    ),
    cause: "A client connected and left before the handshake ended, as a load balancer's TCP health check does.",
    fix: "nothing is broken unless a client fails too; to quieten it, make the health check an HTTPS request",
    rank: "secondary",
  },
  {
    code: "unreachable",
    pattern: anyOf(
      /TLS handshake timeout|SSL connection timeout|handshake operation timed out/,
      /authentication handshake failed: context deadline exceeded/,
    ),
    cause: "The connection opened but no handshake followed. This is not a fault of any certificate.",
    fix: "check the load balancer's backends, the server's load, any proxy, and the path's MTU",
  },
  {
    code: "unreachable",
    pattern: anyOf(
      /SSL_ERROR_SYSCALL|unexpected[ _]eof[ _]while[ _]reading|EOF occurred in violation of protocol/,
      /SSL_connect SYSCALL|SSL(EOF|ZeroReturn|Syscall)Error|SSL peer shut down incorrectly|non-properly terminated/,
      /Connection reset by peer (- SSL_connect|in connection to)|SSL: UNEXPECTED_EOF|tls handshake eof/,
      /socket disconnected before secure TLS connection|Remote host (terminated the|closed connection during) handshake/,
      /authentication handshake failed: (EOF|read tcp)|Unable to connect to the server: EOF/,
    ),
    cause:
      "The connection was closed without a TLS alert, so no certificate was refused. " +
      "A load balancer without a healthy backend does that, as do firewalls and a server that is stopping.",
    fix: "check that the server runs, then the load balancer's backends and any proxy on the way",
  },
];

/** These come after all others, since a line that gives a reason often ends with a timeout too. */
export const NETWORK: readonly Symptom[] = [
  {
    code: "unreachable",
    pattern: NO_CONNECTION,
    when: onServer("webhook", "aggregated-api"),
    cause: "The API server got no answer from the Service behind it. No certificate was refused.",
    fix: "check that the Service has a ready pod, and that the control plane can reach that pod's port",
    rank: "secondary",
  },
  {
    code: "unreachable",
    pattern: anyOf(/The connection to the server \S{1,260} was refused|connect: connection refused/),
    when: onServer("kube-apiserver", "etcd"),
    cause:
      "Nothing listens at that address, so no certificate was checked. " +
      "The address is wrong or the server is down, as it is when its own certificates have expired or can't be read.",
    fix: "on that server's node, run kubetrust doctor, and give the server's own log to kubetrust explain",
    findings: ["not-running"],
    rank: "secondary",
  },
];
