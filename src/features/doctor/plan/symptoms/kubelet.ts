// What the kubelet says about its own client certificate, and about the requests for one.
import { anyOf, REFUSALS, type Symptom } from "./symptom.ts";

const NEW_CERTIFICATE =
  "on that node, run: kubetrust renew kubelet # on a worker, add --token with one from kubeadm token create";

export const KUBELET: readonly Symptom[] = [
  {
    code: "expired",
    pattern: anyOf(
      /part of the existing bootstrap client certificate (in \S{1,200} )?is expired/,
      /currently active client certificate has expired|Current certificate is expired/,
    ),
    about: "client",
    cause: "The kubelet's client certificate expired before the kubelet could rotate it.",
    fix: `${NEW_CERTIFICATE}; agents that had --worker-recovery before the expiry need none`,
  },
  {
    code: "bootstrap-needed",
    pattern: anyOf(
      /unable to load bootstrap kubeconfig(?!: (invalid|error loading|\S{1,9} \S{1,300} permission))|bootstrap-kubelet\.conf: no such file/,
    ),
    about: "client",
    cause:
      "The kubelet has no usable client certificate, and can't ask for one. It needs bootstrap-kubelet.conf, which " +
      "kubeadm removes after a join, only when the certificate of kubelet.conf has expired or is missing, " +
      "or when the node has not joined yet.",
    fix: `if the node has joined before, ${NEW_CERTIFICATE}`,
    findings: REFUSALS,
  },
  {
    code: "bootstrap-needed",
    pattern: anyOf(/No valid client certificate is found/),
    about: "client",
    cause:
      "The kubelet has no valid client certificate, and has not got a new one: the API server is down or refuses " +
      "its bootstrap credential, or its request is not approved.",
    fix: "its other errors tell which; look for its request with: kubectl get csr",
    findings: REFUSALS,
    rank: "secondary",
  },
  {
    code: "unauthorized",
    pattern: anyOf(/cannot create certificate signing request: (Unauthorized|the server has asked for the client)/),
    about: "client",
    cause:
      "The API server refused the credential with which the kubelet asks for a certificate: " +
      "its bootstrap token or its last certificate has expired, or is another cluster's.",
    fix: NEW_CERTIFICATE,
    findings: REFUSALS,
  },
  {
    code: "csr-not-issued",
    pattern: anyOf(/certificate signing request (is denied|failed, reason)/),
    cause: "The request for a certificate was denied by an approver, or its signer refused it.",
    fix: "the request's conditions have the reason: kubectl describe csr",
  },
  {
    code: "csr-not-issued",
    pattern: anyOf(/certificate request was not signed|timed out waiting for (the )?(CSR|certificate signing request)/),
    cause:
      "The request for a certificate got no answer. If it is Pending, nothing approves it, as is usual for a kubelet's " +
      "serving certificate. If it is Approved but not Issued, the controller-manager is down or has no CA key.",
    fix: "see which with kubectl get csr, then: kubectl certificate approve NAME",
  },
  {
    code: "wrong-subject",
    pattern: anyOf(
      /node QUOTE[\w.-]{1,253}QUOTE (is not allowed to|cannot) modify node|only its own Node object/,
      /can only access (node lease|CSINode) with the same name as the requesting node/,
      /can only create a node CSR with CN=|unknown node for user|can only create pods with spec\.nodeName set to itself/,
    ),
    about: "client",
    cause:
      "The kubelet's client certificate names a different node from the one that it registers as. " +
      "The host name or --hostname-override has changed, or the certificate was copied from another node.",
    fix: "give the node its earlier name back, or have it join again under the new one; do not copy another node's files",
  },
];
