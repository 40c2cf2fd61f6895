// Why the API server refused a bearer token.
import { anyOf, type Symptom } from "./symptom.ts";

export const TOKENS: readonly Symptom[] = [
  {
    code: "key-mismatch",
    pattern: anyOf(/go-jose: error in cryptographic primitive|invalid signature, no keys found/),
    about: "token-key",
    cause: "A service-account token was signed with a key whose public half this API server does not have.",
    fix: "give every control-plane node the same sa.key and sa.pub; restart pods that hold tokens of a lost key",
  },
  {
    code: "token-expired",
    pattern: anyOf(/oidc: token is expired/),
    cause: "A user's OIDC token has expired, and the client did not refresh it.",
    fix: "log in again; if a new token fails too, compare the clocks of the API server and of the issuer",
  },
  {
    code: "token-expired",
    pattern: anyOf(
      /service account token has expired|bearer token, (\[?[\w/-]{1,30}: ){0,2}(validation failed, )?token (has|is) expired/,
    ),
    cause:
      "A client sent a service-account token that has expired. It does not reread the file that the kubelet renews, " +
      "or holds a copy of the token, or a clock has jumped.",
    fix: "restart that client's pod, and update its Kubernetes library; the API server's audit log has its address",
  },
  {
    code: "not-yet-valid",
    pattern: anyOf(/token (is not valid yet|is issued in the future|not valid yet \(nbf\)|used before issued)/),
    cause: "A token is not valid yet by the verifier's clock, so the two machines disagree on the time.",
    fix: "compare the clocks of the control-plane nodes and of the verifier (timedatectl), and correct them",
    findings: [],
  },
  {
    code: "token-invalid",
    pattern: anyOf(
      /token has been invalidated|UID \([\w-]{1,40}\) does not match (service account \w{1,10} ref )?claim/,
      /bearer token, (pods|serviceaccounts?|secrets|nodes) QUOTE[\w.:-]{1,253}QUOTE not found/,
    ),
    cause:
      "The token's pod, Secret or ServiceAccount has been deleted or recreated. " +
      "A few such lines are normal while pods terminate.",
    fix: "if it persists, restart the client that holds the token, or give it a new one",
  },
  {
    code: "token-invalid",
    pattern: anyOf(/is invalid for the target audiences|oidc: expected audience/),
    cause: "The token was issued for a different audience from the one that this server accepts.",
    fix: "ask for the token with this server's audience, or compare --api-audiences on all control-plane nodes",
  },
  {
    code: "token-invalid",
    pattern: anyOf(/failed to verify id token signature|oidc: (id token issued by a different|authenticator not init)/),
    cause:
      "The API server can't verify an OIDC token: it is from another issuer or key, or the issuer was not reached.",
    fix: "compare the token's iss with the API server's issuer URL, and look for oidc in the API server's log",
  },
  {
    code: "token-invalid",
    pattern: anyOf(
      /token is not valid(?=: https:)|encrypted with different token|failed to (validate|normalize) (server )?token(?!.{0,300}(x509|tls|dial tcp))/,
    ),
    cause: "The join token of K3s or RKE2 is not the one that this cluster's servers have.",
    fix: "take the token from server/token in the data folder of the first server",
  },
  {
    code: "token-invalid",
    pattern: anyOf(/JWS format must have three parts|token contains an invalid number of segments|malformed jwt/),
    cause: "What should be a signed token is not one. It is empty, cut short, still base64-encoded, or another text.",
    fix: "check how the token was copied; one taken from a Secret's data must be decoded with base64 -d",
  },
  {
    code: "credential-plugin",
    pattern: anyOf(
      /getting credentials: (exec|decoding stdout)|exec plugin: invalid apiVersion|no Auth Provider found/,
    ),
    cause: "The kubeconfig gets its credential from another program, which is missing, failed or is out of date.",
    fix: "run the command of the kubeconfig's exec entry by hand, and log in again or update it",
  },
  {
    code: "token-invalid",
    pattern: anyOf(/invalid bearer token/),
    about: "token-key",
    cause:
      "The API server does not know a client's token. It is a bootstrap token that has expired, " +
      "or a token of another cluster or issuer, or it was copied with a mistake.",
    fix: "for a joining node, check kubeadm token list; for a pod, restart it; otherwise get a new token",
    findings: ["key-mismatch"],
  },
];
