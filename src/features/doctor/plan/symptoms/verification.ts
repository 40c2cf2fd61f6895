// What a verifier says about the certificate that it was shown.
import { anyOf, DAMAGE, onServer, type Symptom } from "./symptom.ts";

const EXPIRED = "The certificate, or a CA above it, has expired by the verifier's clock.";
const CLOCK_FIX = "compare the clocks of the client and of the machine that issued it (timedatectl), and correct them";
const UNTRUSTED = ["unknown-authority", "stale-cluster-info", ...DAMAGE];

const NOT_A_SIGNER = anyOf(/parent certificate cannot sign this kind of certificate/);

const CHAINS: readonly Symptom[] = [
  {
    code: "invalid-chain",
    pattern: anyOf(
      /insecure algorithm (SHA1|MD5|ECDSA-SHA1)[\w-]{0,8}/,
      /(CA signature digest algorithm|ca[ _]md)[ _]too[ _]weak/,
      /constraints check failed on signature algorithm: (SHA1|MD5)\w{0,12}/,
    ),
    cause: "A certificate of the chain is signed with SHA-1 or MD5, which is no longer accepted.",
    fix: "have that certificate issued again with SHA-256",
  },
  {
    code: "invalid-chain",
    pattern: anyOf(/\b(ee|ca)[ _](certificate )?key[ _]too[ _](small|weak)/, /\d{3}-bit keys are insecure/),
    cause: "A key of the chain is shorter than this program accepts.",
    fix: "have that certificate issued again for an RSA key of at least 2048 bits, or an ECDSA key",
  },
  {
    code: "unknown-authority",
    pattern: NOT_A_SIGNER,
    when: onServer("webhook", "aggregated-api"),
    cause:
      "The verifier trusts a certificate that has the issuer's name but is not a CA. Usually the server's certificate is " +
      "self-signed and was regenerated, so that the two sides hold different ones.",
  },
  {
    code: "invalid-chain",
    pattern: NOT_A_SIGNER,
    cause:
      "The verifier trusts a certificate with the issuer's name that may not sign. Either the issuer is not marked as " +
      "a CA, or the certificate is self-signed and the verifier holds another one of the same name.",
    fix: "have it issued by a CA with basicConstraints CA:TRUE and keyCertSign, or trust the current self-signed one",
    findings: ["invalid-chain", "unknown-authority"],
  },
  {
    code: "invalid-chain",
    pattern: anyOf(
      /certificate is not authorized to sign other certificates/,
      /invalid CA certificate|\bINVALID_CA\b|key usage does not include certificate signing/,
      /basic constraints check failed|is not a CA certificate/,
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
    pattern: anyOf(
      /unhandled critical extension|x509: negative serial number/,
      /failed to parse (client )?certificate( from server)?: (x509|asn1): (?=[a-z])(?!malformed certificate)/,
    ),
    cause: "A certificate of the chain has an extension, a serial number or an encoding that this program refuses.",
    fix: "kubetrust doctor --kubeconfig FILE names the certificate; have it issued again without that",
  },
  {
    code: "missing-key-identifier",
    pattern: anyOf(/Missing (Authority|Subject) Key Identifier/),
    cause:
      "A certificate of the chain lacks a key identifier. Go accepts that, " +
      "but OpenSSL's strict mode does not, and Python turns that on from 3.13.",
    fix: "for a cluster's own CA, run: kubetrust rotate-ca --extend && kubetrust renew; otherwise have it issued again",
  },
  {
    code: "invalid-chain",
    pattern: anyOf(/Basic Constraints of CA cert not marked critical|CA cert does not include key usage extension/),
    cause: "A CA of the chain breaks a rule of OpenSSL's strict mode, which Python turns on from 3.13.",
    fix: "have the CA's certificate issued again with critical basicConstraints and the key usage keyCertSign",
  },
  {
    code: "revoked",
    pattern: anyOf(/certificate (has been |is |was )?revoked|\bCERT_REVOKED/),
    cause: "The certificate's issuer has revoked it.",
    fix: "have a new certificate issued, for a new key",
  },
];

const NAMES: readonly Symptom[] = [
  {
    code: "name-mismatch",
    pattern: anyOf(/tls: QUOTE(?<name>HOST)QUOTE does not match any of DNSNames/),
    cause:
      "etcd requires a peer's certificate to list the address that its connection comes from, " +
      "or a name that resolves to it. NAT or a second interface changes that address.",
  },
  {
    code: "name-mismatch",
    pattern: anyOf(
      /certificate is valid for .{1,8000}?, (?:not|but none matched) (?<name>HOST)/,
      /cannot validate certificate for (?<name>HOST) because it doesn.{1,6}t contain any IP SANs/,
      /certificate is not valid for any names, but wanted to match (?<name>HOST)/,
      /certificate subject name .{0,300}?match(?:es)? target (?:host ?name|ipv[46] address) '(?<name>HOST)'/,
      /does(?: not|n't) match certificate's altnames: "?(?:Host|IP): (?<name>HOST)/,
      /(?:hostname|IP address) mismatch, certificate is not valid for QUOTE(?<name>HOST)/,
      /hostname u?QUOTE(?<name>HOST)QUOTE does(?:n\\?'t| not) match/,
      /No (?:subject alternative (?:DNS )?)?names? matching (?:IP address )?(?<name>HOST) found/,
      /Hostname (?<name>HOST) not verified/,
      /Certificate for <(?<name>HOST)> doesn't match/,
      /certificate not valid for name QUOTE(?<name>HOST)/,
      /No subject alternative names present|does not match the certificate subject provided by the peer/,
      /hostname mismatch|IP address mismatch|ERR_TLS_CERT_ALTNAME_INVALID(?!\])|CertificateNameMismatch|NotValidForName/,
      // The same without a name, for lines that were cut short or had their addresses taken out. The match that
      // begins first wins, so none of these may begin before the wording that has the name.
      /doesn.{1,6}t contain any IP SANs|certificate is not valid for any names|match certificate's altnames/,
      /no (alternative certificate )?subject (alternative )?(DNS )?names? match|match any of the subject alternative/,
      /certificate is valid(?<=x509: certificate is valid)|cannot validate cert(?<=x509: cannot validate cert)|requested domain name does not match the server's certificate/,
    ),
    cause: "The server's certificate does not list the name that the client dialled.",
  },
  {
    code: "name-mismatch",
    pattern: anyOf(/certificate relies on legacy Common Name field/),
    cause: "The server's certificate has its name only in the common name, which Go ignores. It needs a SAN.",
  },
];

const DATES: readonly Symptom[] = [
  {
    code: "expired",
    pattern: anyOf(
      /certificate has expired(?<=(loopback|is forbidden: (\w{1,20} ){0,6}Get \S{1,300}|https:\/\/\[::1\]:\d{1,5}\/api\S{1,300}).{0,80})(?!.{0,90}is before)/,
    ),
    cause:
      "The API server seems to have failed to call itself. It does so with a certificate that it makes in memory " +
      "when it starts, which no file holds and no renewal replaces.",
    fix: "restart the API server: kubetrust restart kube-apiserver; kubetrust doctor --live shows that certificate",
    findings: [],
  },
  {
    code: "not-yet-valid",
    pattern: anyOf(
      /has expired or is not yet valid: current time (?<at>TIME) is before (?<limit>TIME)/,
      /certificate is not yet valid|CERT_NOT_YET_VALID|CertificateNotYetValidException|certificate: NotValidYet/,
    ),
    cause: "The certificate is not valid yet by the verifier's clock, which is behind the issuer's.",
    fix: CLOCK_FIX,
  },
  {
    code: "expired",
    pattern: anyOf(/has expired or is not yet valid: current time (?<at>TIME) is after (?<limit>TIME)/),
    cause: EXPIRED,
  },
  {
    code: "expired",
    pattern: anyOf(/certificate has expired or is not yet valid|x509: certificate has ex(?!pired)|\bNotTimeValid\b/),
    cause: "The certificate, or a CA above it, has expired; or else the verifier's clock is behind.",
    findings: ["expired", "not-yet-valid"],
  },
  {
    code: "expired",
    pattern: anyOf(
      /certificate (has|is) expired|CERT_HAS_EXPIRED|CertificateExpiredException|SEC_ERROR_EXPIRED/,
      /peer certificate: (certificate )?Expired/,
    ),
    cause: EXPIRED,
  },
  {
    code: "expired",
    pattern: anyOf(/(validity|timestamp) check failed/),
    cause: "The certificate, or a CA above it, has expired; or else the verifier's clock is behind.",
    rank: "vague",
  },
];

const AUTHORITIES: readonly Symptom[] = [
  {
    code: "wrong-usage",
    pattern: anyOf(
      /certificate specifies an incompatible key usage|not authorized for an extended key usage/,
      /(unsupported|unsuitable) certificate purpose|INVALID_PURPOSE|key usage does not permit use for TLS/,
    ),
    cause: "A server certificate is used by a client or the reverse, or a CA above it does not allow that use.",
    fix: "have it issued with serverAuth for a server and clientAuth for a client; etcd's own certificates need both",
  },
  {
    code: "unknown-authority",
    pattern: anyOf(
      /certificate signed by unknown authority \(possibly because of .{0,160}(verification (error|failure)|but have public key)/,
      /certificate signature failure|CERT_SIGNATURE_FAILURE|Exception: signature check failed|certificate: BadSignature/,
      /(crypto\/rsa: verification error|x509: ECDSA verification failure)(?<!(token|jwt|jws).{0,300})/,
    ),
    cause:
      "The verifier trusts a CA with the issuer's name but another key: the CA was replaced, " +
      "or the file comes from another cluster or an earlier installation.",
    findings: UNTRUSTED,
  },
  {
    code: "unknown-authority",
    pattern: anyOf(/failed to load system roots|trustAnchors parameter must be non-empty/),
    cause: "The verifier has no CAs at all: its trust store is missing or empty, as in a minimal container image.",
    fix: "install the ca-certificates package, or mount a bundle and name it in SSL_CERT_FILE or javax.net.ssl.trustStore",
  },
  {
    code: "unknown-authority",
    pattern: anyOf(
      /(x509: )?certificate (is )?signed by (an )?unknown( authority)?|x509: certificate signed/,
      /issuer name does not match subject from issuing certificate/,
      /x509: .{1,200} certificate is not trusted/,
      /unable to get (local )?issuer certificate|unable to verify the first certificate/,
      /self[- ]signed certificate in certificate chain/,
      /(problem: |num=18:|Error: |reason: |error 18 at \d depth lookup: ?|\(18:|18 \(|failed:? \(?|result: )self[- ]signed certificate/,
      /UNABLE_TO_VERIFY_LEAF_SIGNATURE|UNABLE_TO_GET_ISSUER_CERT(_LOCALLY)?/,
      /SELF_SIGNED_CERT_IN_CHAIN|DEPTH_ZERO_SELF_SIGNED_CERT/,
      /Peer's Certificate issuer (is not recognized|has been marked as not trusted)/,
      /PKIX path building failed|unable to find valid certification path|does not chain with any of the trust anchors/,
      /certificate (chain )?was issued by an authority that is not trusted|certificate issuer is unknown/,
      /Trust anchor for certification path not found|No trusted certificate found/,
      /\b(UnknownIssuer|UntrustedRoot|PartialChain|SEC_ERROR_UNKNOWN_ISSUER|ERR_CERT_AUTHORITY_INVALID)\b/,
    ),
    cause:
      "The verifier does not trust the CA that signed the certificate, " +
      "or the other side does not send the intermediate CA that leads to it.",
    findings: UNTRUSTED,
  },
  {
    code: "verify-failed",
    pattern: anyOf(
      /certificate[ _]verify[ _]failed|server certificate verification failed|certificate is not standards compliant/,
      /remote certificate (is invalid|was rejected)|PKIX path validation failed|CertPathValidatorException/,
      /failed to verify (client('s)? )?certificate|SSL certificate problem|invalid peer certificate/,
      /certificate (validation|verification) (failed|error)|SSLPeerUnverifiedException|SSL peer certificate or SSH/,
    ),
    cause:
      "The verifier refused the certificate, and does not say why. " +
      "Most often it does not trust the CA; it can also be the certificate's dates or names.",
    fix: "this prints the reason: openssl s_client -connect HOST:PORT -CAfile CA_FILE -verify_hostname HOST",
    findings: ["unknown-authority", "expired", "not-yet-valid", "name-mismatch"],
    rank: "vague",
  },
];

/**
 * An unknown authority comes last. The API server tries a client's certificate against the front proxy's CA and the
 * clients' CA and logs both errors, so that one is there beside the real fault.
 */
export const VERIFICATION: readonly Symptom[] = [...CHAINS, ...NAMES, ...DATES, ...AUTHORITIES].map((symptom) => ({
  about: "peer",
  ...symptom,
}));
