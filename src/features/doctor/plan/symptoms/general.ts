// Words that many programs share, and that tell less than any other symptom. They are tried last.
import { FILE, WHAT_IS_WRONG } from "./files.ts";
import { anyOf, DAMAGE, type Symptom } from "./symptom.ts";

export const GENERAL: readonly Symptom[] = [
  {
    code: "unreadable",
    pattern: anyOf(
      /x509: (cannot parse|malformed|invalid(?! signature)|unsupported|failed to (parse|unmarshal)|unknown (elliptic|public))( \w{1,20}){0,2}/,
      /x509: (certificate contains duplicate|SAN \w{1,30} is malformed|inner and outer signature|[\w ]{1,40} incorrectly marked)/,
    ),
    about: "file",
    cause: "A certificate or key has a field that Go can't parse. It is damaged, or its issuer encoded it wrongly.",
    fix: "have it issued again; this shows its fields: openssl x509 -noout -text -in FILE",
    findings: DAMAGE,
  },
  {
    code: "token-expired",
    pattern: anyOf(/\b(token|jwt) (has |is )?expired|\bExpiredToken|token included in the request is expired/),
    cause: "A client's token has expired. The line does not say who issued it.",
    fix: "log in again, or restart the program that holds it; if a new token fails too, compare the clocks",
    findings: [],
    rank: "secondary",
  },
  {
    code: "token-invalid",
    pattern: anyOf(/\b(token|jwt)( signature)? is (invalid|malformed)|\binvalid[ _](auth |JWT )?token\b(?! ['"`])/),
    cause: "A server does not accept a client's token. It is from another issuer or key, or is cut short or too old.",
    fix: "get a new token; that server's log has the reason",
    findings: [],
    rank: "secondary",
  },
  {
    code: "unauthorized",
    pattern: anyOf(
      /\b401\b(?=\W{1,4}([a-z]{1,12} ){0,3}(unauthori[sz]ed|authenticat))|Unauthorized\W{1,4}401\b/,
      /Unauthorized\b(?<=(: |err(or)?=\\?"?|^|\()Unauthorized)/,
      /\b401\b(?<=(status|status.?code|response.?code|HTTP(\/[\d.]{1,3})?( error)?)\W{1,4}401)(?<!\b(GET|POST|PUT) .{0,300})/,
    ),
    cause: "The server refused the client's token, password or certificate, or got none. This is not an error of TLS.",
    fix: "that server's log has the reason; for a cluster's API server, run: kubetrust doctor --kubeconfig FILE",
    findings: [],
    rank: "secondary",
  },
  {
    code: "unreadable",
    pattern: anyOf(
      /(failed to|unable to|could not|couldn't|cannot|can't|error) (load|read|pars|decod|append)(e|ing)? (the |any )?((client|server|serving|root|CA|TLS|SSL|x509|PEM) ){0,3}(certificates?|certs?|private key|key ?pair|CA (file|bundle)|kubeconfig)\b(?!.{0,600}(dial tcp|timeout|https?:\/\/))/,
      new RegExp(`\\b(open|read|l?stat) ${FILE}: (?=[a-z])`),
    ),
    about: "file",
    cause:
      "The program can't load a certificate, key or kubeconfig. It is missing, may not be read, or is not what it should be.",
    fix: WHAT_IS_WRONG,
    findings: DAMAGE,
    rank: "secondary",
  },
  {
    code: "no-kubeconfig",
    pattern: anyOf(
      /(failed to|unable to|could not|couldn't|cannot|can't) (load|find|locate) (an? |the )?((kubernetes|k8s|kube|rest)[ -]?(client )?config)\w{0,7}(?=\W{0,9}$)/,
    ),
    about: "file",
    cause: "The client has no usable settings for a cluster, and does not say why. Most often it was given none.",
    fix: "check its kubeconfig, or its equivalent settings: kubetrust doctor --kubeconfig FILE",
    findings: DAMAGE,
    rank: "secondary",
  },
  {
    code: "discovery-failed",
    pattern: anyOf(/couldn't validate the identity of the API Server/),
    cause:
      "kubeadm join gave up on reading cluster-info. Either the API server was not reached, " +
      "or the token has expired, or the CA is not the expected one.",
    fix: "run the same command with --v=5, which logs the reason of each attempt, and give that to kubetrust explain",
    findings: ["stale-cluster-info"],
    rank: "secondary",
  },
  {
    code: "handshake-failed",
    pattern: anyOf(
      /\b(SSL|TLS) (handshake|connect|connection|negotiation) (failed|failure|error)(?=\W{0,9}$)/,
      /General (SSLEngine|OpenSslEngine) problem|SSL connection could not be established|Could not create SSL\/TLS secure/,
    ),
    cause:
      "A TLS handshake failed, and this line does not say why. " +
      "It can be either side's certificate, the TLS version, or a port that does not speak TLS.",
    fix: "look for a nested cause in the next lines and in the other side's log, or run: openssl s_client -connect HOST:PORT",
    findings: [],
    rank: "vague",
  },
];
