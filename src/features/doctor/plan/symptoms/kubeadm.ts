// What kubeadm says when a node can't join, and when it checks the files that it finds.
import { NO_CONNECTION } from "./handshake.ts";
import { anyOf, DAMAGE, type Symptom } from "./symptom.ts";

const NEW_JOIN_COMMAND = "on a control-plane node, run: kubeadm token create --print-join-command";
const SHOW_CLUSTER_INFO = "kubectl -n kube-public get configmap cluster-info -o yaml";

const JOINING: readonly Symptom[] = [
  {
    code: "pin-mismatch",
    pattern: anyOf(/none of the public keys .{1,600}? are pinned|public key sha256:\w{64} not pinned/),
    cause:
      "The --discovery-token-ca-cert-hash of kubeadm join is not that of the CA in cluster-info. " +
      "The hash is from another cluster or an earlier CA, or cluster-info was not updated when the CA was replaced.",
    fix: `${NEW_JOIN_COMMAND}; if that hash fails too, compare ca.crt with: ${SHOW_CLUSTER_INFO}`,
    findings: ["stale-cluster-info"],
  },
  {
    code: "pin-mismatch",
    pattern: anyOf(/token CA hash does not match the Cluster CA|token does not match the server/),
    cause: "The join token of K3s or RKE2 holds the hash of another cluster's CA, or of an earlier one.",
    fix: "take the token from server/token in the data folder of the server that this node joins",
  },
  {
    code: "pin-mismatch",
    pattern: anyOf(
      /invalid discovery token CA certificate hash|token-based discovery without (caCertHashes|discovery-token)/,
    ),
    cause: "The --discovery-token-ca-cert-hash of kubeadm join is missing, or is not sha256: and 64 hex digits.",
    fix: NEW_JOIN_COMMAND,
    findings: [],
  },
  {
    code: "token-expired",
    pattern: anyOf(
      /could not find a JWS signature in the cluster-info|no JWS signed token in the cluster-info/,
      /is invalid for this cluster or it has expired|does not yet contain a JWS signature/,
    ),
    cause:
      "cluster-info is not signed for this bootstrap token. The token has expired, by default after 24 hours, " +
      "or is another cluster's. If kubeadm token list shows it, the controller-manager, which signs, is not working.",
    fix: NEW_JOIN_COMMAND,
  },
  {
    code: "token-invalid",
    pattern: anyOf(/failed to verify JWS signature of received cluster info/),
    cause: "The cluster has a bootstrap token with this id, but the part after the dot differs.",
    fix: NEW_JOIN_COMMAND,
  },
  {
    code: "token-invalid",
    pattern: anyOf(/bootstrap token (?=.{0,200}was not of the form)|the bootstrap token is invalid/),
    cause: "The bootstrap token is not six characters, a dot, and sixteen more. It was cut short or is empty.",
    fix: NEW_JOIN_COMMAND,
  },
  {
    code: "anonymous",
    pattern: anyOf(/cluster-infoQUOTE is forbidden: User QUOTEsystem:anonymous/),
    cause:
      "kubeadm join reads cluster-info without a credential, and the cluster lacks the Role that allows that. " +
      "kubeadm init did not get as far as making it, or it was removed.",
    fix: "on a control-plane node, run: kubeadm init phase bootstrap-token",
  },
  {
    code: "certificate-key",
    pattern: anyOf(/kubeadm-certsQUOTE (was )?not found|error decoding secret data with provided key/),
    cause:
      "The uploaded certificates are gone, as they are after two hours, " +
      "or a later upload has replaced the --certificate-key that opens them.",
    fix: "on a control-plane node, run kubeadm init phase upload-certs --upload-certs, and join with the key that it prints",
  },
  {
    code: "leftover-files",
    pattern: anyOf(/ERROR FileAvailable--etc-kubernetes-(pki-[\w.-]{1,40}|[\w-]{1,30}\.conf)/),
    cause: "The node still has a CA or kubeconfig from an earlier kubeadm init or join.",
    fix: "only if this node should leave that cluster, back up /etc/kubernetes and run: kubeadm reset",
  },
  {
    code: "leftover-files",
    pattern: anyOf(/exists already but has got the wrong (CA cert|API Server URL)/),
    about: "file",
    cause: "A kubeconfig that kubeadm would keep is from another CA or address than the one that it now sets up.",
    fix: "move that kubeconfig aside, and run the same kubeadm command again",
    findings: ["unknown-authority"],
  },
];

const OWN_FILES: readonly Symptom[] = [
  {
    code: "name-mismatch",
    pattern: anyOf(
      /certificate (?<certificate>[\w/-]{1,40}) is invalid: x509: certificate is valid for .{1,8000}?, not (?<name>HOST)/,
    ),
    cause: "kubeadm keeps the certificate that it finds, and this one lacks a name or address that the node now needs.",
    fix: "add the name with kubetrust renew NAME --add-san, or move the pair aside so that kubeadm makes a new one",
  },
  {
    code: "not-yet-valid",
    pattern: anyOf(
      /for certificate (?<certificate>[\w/-]{1,40}): the certificate is not valid yet/,
      /the certificate is not valid yet/,
    ),
    cause: "A certificate that kubeadm found on the node is not valid yet by this machine's clock.",
    fix: "compare the clocks of this machine and of the one that issued it (timedatectl), and correct them",
  },
  {
    code: "expired",
    pattern: anyOf(
      /(?:for certificate|loading) (?<certificate>[\w/-]{1,40})(?: certificate)?:(?: [\w ]{1,40}:)? the certificate has expired/,
      /certificate (?<certificate>[\w/-]{1,40}) not signed by CA certificate \S{1,40} x509: certificate has expired(?!.{0,90}is before)/,
    ),
    cause: "A certificate that kubeadm found on the node has expired, or its CA has.",
    fix: "kubetrust renew; for a CA: kubetrust rotate-ca --extend",
  },
  {
    code: "unknown-authority",
    pattern: anyOf(
      /certificate (?<certificate>[\w/-]{1,40}) not signed by CA certificate \S{1,40} (crypto|x509: (certificate signed|ECDSA))/,
      /certificate (?<certificate>[\w/-]{1,40}) is not signed by corresponding CA/,
    ),
    cause:
      "A certificate that kubeadm found on the node is not from the CA beside it. One of the two is another cluster's.",
    fix: "this tells which of them to replace: kubetrust doctor",
  },
  {
    code: "invalid-chain",
    pattern: anyOf(/certificate is not a certificate authority|certificate \S{1,40} is not a CA\b/),
    cause: "The file where kubeadm expects a CA holds a certificate that is not marked as one.",
    fix: "put the CA's own certificate first in that file",
    findings: ["invalid-chain", "unknown-authority", ...DAMAGE],
  },
];

export const KUBEADM: readonly Symptom[] = [
  {
    code: "stale-cluster-info",
    pattern: anyOf(
      /(?<=phase (preflight|kubelet-start): )unable to fetch the kubeadm-config ConfigMap(?=.{0,600}dial tcp)/,
    ),
    cause:
      "Discovery worked, and kubeadm join then could not reach the address in cluster-info. That is an earlier " +
      "address of the cluster, or one that this machine has no route to.",
    fix: "on a control-plane node, kubetrust doctor --live checks that address, and kubetrust repair cluster-info replaces it",
  },
  ...JOINING,
  ...OWN_FILES.map((symptom): Symptom => ({ about: "file", ...symptom })),
];

/** This comes after the errors of TLS, which a failed discovery may quote before its timeout. */
export const JOIN_UNREACHABLE: Symptom = {
  code: "unreachable",
  pattern: NO_CONNECTION,
  when: ({ isJoin }) => isJoin,
  cause:
    "kubeadm join got no answer from the API server, so no certificate was checked. It dials the address that it was " +
    "given, and then the one in cluster-info, which may be out of date.",
  fix: `check the address, firewalls and NO_PROXY from this node; if the address is not the one you gave, see: ${SHOW_CLUSTER_INFO}`,
  findings: ["stale-cluster-info"],
};
