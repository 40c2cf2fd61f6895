// Refusals after the handshake: the server did not accept the credential, or gives its user no right.
import type { Connection } from "../explain/connection.ts";
import { anyOf, DAMAGE, onServer, REFUSALS, type Symptom } from "./symptom.ts";

const FORBIDDEN = anyOf(/User QUOTE(?<user>USER)QUOTE (groups \[[^\]]{0,600}\] )?cannot( \w{1,20})?/);
const KUBELET_FORBIDS = anyOf(/Forbidden \(user=(?<user>USER), verb=\w{1,20}, resource=nodes/);
const UNAUTHORIZED = anyOf(
  /Unauthorized\b(?<=([:(="] ?|401 )Unauthorized)|(status|code|error|http)\W{1,4}401\b|ApiException: \(401\)/,
  / 401\b(?<=bad status from \S{1,300} 401)/,
);

/** How the names of the components' users begin. The controller-manager also acts as its service accounts. */
const USERS: Readonly<Record<string, RegExp>> = {
  kubelet: /^system:(node:.|bootstrap:|serviceaccount:)|bootstrap/,
  "kube-scheduler": /^system:kube-scheduler$/,
  "kube-controller-manager": /^system:(kube-controller-manager$|serviceaccount:)/,
};

function isAnothersName({ client }: Connection, user = ""): boolean {
  return USERS[client ?? ""]?.test(user) === false;
}

export const FRONT_PROXY: readonly Symptom[] = [
  {
    code: "shared-ca",
    pattern: anyOf(/subject with cn=(?<user>system:USER|kubernetes-admin|admin) is not (in the allowed list|allowed)/),
    cause:
      "An ordinary client's certificate passed as the front proxy's, up to its name. " +
      "So --requestheader-client-ca-file holds the CA that signs clients, and only the allowed names keep them apart.",
    fix: "give the front proxy a CA of its own, and never empty --requestheader-allowed-names meanwhile",
  },
  {
    code: "name-mismatch",
    pattern: anyOf(/subject with cn=(?<user>USER) is not (in the allowed list|allowed)/),
    cause:
      "A certificate from the front proxy's CA has a common name that --requestheader-allowed-names lacks. " +
      "If it is not that of --proxy-client-cert-file, the same CA also signs ordinary clients.",
    fix: "if it is the front proxy's, add its name to that flag of the API server; otherwise separate the two CAs",
    findings: ["name-mismatch", "wrong-subject", "shared-ca"],
  },
  {
    code: "wrong-subject",
    pattern: anyOf(/client certificate authentication failed/),
    when: onServer("etcd", "etcd-peer"),
    cause:
      "etcd accepts only certain names, by its --peer-cert-allowed or --client-cert-allowed flags, and this certificate has none of them.",
    fix: "issue the certificate with an allowed name, or allow its name",
    findings: [],
  },
  {
    code: "missing",
    pattern: anyOf(
      /extension-apiserver-authentication.{0,60} (did not|doesn't) contain|Cluster doesn't provide requestheader-client-ca-file/,
    ),
    cause:
      "The API server publishes no front-proxy CA, so an aggregated API server can't tell that a request is from it.",
    fix: "set --requestheader-client-ca-file and the --proxy-client flags of the API server",
    findings: [],
  },
];

export const IDENTITY: readonly Symptom[] = [
  {
    code: "unknown-authority",
    pattern: anyOf(/User QUOTEfront-proxy-clientQUOTE cannot \w{1,20}/),
    cause:
      "The API server's front proxy was taken for an ordinary user. Its certificate is from the client CA, and not " +
      "from the one that the server has as --requestheader-client-ca-file.",
    fix: "issue --proxy-client-cert-file from the front proxy's CA; on a control-plane node, kubetrust doctor prints the command",
  },
  {
    code: "anonymous",
    pattern: anyOf(/Forbidden \(user=system:anonymous, verb=\w{1,20}, resource=nodes/),
    about: "client",
    cause:
      "The kubelet saw no credential. For kubectl logs and exec that is the API server's: it has no " +
      "--kubelet-client-certificate, or the kubelet has no clientCAFile with that certificate's CA.",
    fix: "set --kubelet-client-certificate and --kubelet-client-key, and authentication.x509.clientCAFile of the kubelet",
    findings: REFUSALS,
  },
  {
    code: "forbidden",
    pattern: KUBELET_FORBIDS,
    about: "client",
    cause:
      "The kubelet accepted the credential, but that user may not use the kubelet's API. For kubectl logs and exec, " +
      "the user is the subject of the API server's --kubelet-client-certificate, not yours.",
    fix: "bind that user to the ClusterRole system:kubelet-api-admin, or issue the certificate with its usual subject",
    findings: ["wrong-subject"],
  },
  {
    code: "anonymous",
    pattern: anyOf(/User QUOTEsystem:anonymousQUOTE cannot \w{1,20}/),
    about: "client",
    cause:
      "The request reached the server without a credential. The client has none, or could not load it, or withheld a " +
      "certificate from a CA that the server does not list; or a proxy in between terminates TLS.",
    findings: REFUSALS,
  },
  {
    code: "forbidden",
    pattern: anyOf(/User QUOTE(?<user>USER)QUOTE cannot create (resource QUOTE)?certificatesigningrequests/),
    when: (connection, user) => connection.client === "kubelet" && !isAnothersName(connection, user),
    cause: "The kubelet's credential was accepted, but its user may not ask for a certificate.",
    fix: "bind its group to the ClusterRole system:node-bootstrapper; kubeadm init phase bootstrap-token does so",
    findings: ["wrong-subject"],
  },
  {
    code: "wrong-subject",
    pattern: FORBIDDEN,
    when: isAnothersName,
    about: "client",
    cause:
      "The component's credential was accepted, but is not for the user that Kubernetes gives this component's rights. " +
      "The certificate has a wrong subject, or the kubeconfig is another program's.",
    fix: "on that node, this names the file and how to issue it again: kubetrust doctor",
  },
  {
    code: "forbidden",
    pattern: FORBIDDEN,
    when: (_, user) => user?.startsWith("system:serviceaccount:") === true,
    cause: "The token was accepted, but no role gives its ServiceAccount that right. No certificate is at fault.",
    fix: "see what it may do with kubectl auth can-i --list --as USER, and add the RoleBinding that it lacks",
    findings: [],
    rank: "secondary",
  },
  {
    code: "forbidden",
    pattern: FORBIDDEN,
    about: "client",
    cause:
      "The credential was accepted, but its user lacks that right. A role binding is missing, or the certificate has " +
      "a wrong common name or organization. Components log this for some seconds while an API server starts.",
    fix: "if it persists, compare the user and groups of kubectl auth whoami with the role bindings",
    findings: ["wrong-subject"],
    rank: "secondary",
  },
  {
    code: "forbidden",
    pattern: anyOf(/ 403\b(?<=bad status from \S{1,300} 403)/),
    about: "client",
    cause:
      "The aggregated API server did not take the API server for the front proxy, or could not ask it who may do what.",
    fix: "check the API server's --proxy-client and --requestheader flags, and read the log of that server's pod",
    findings: ["name-mismatch", "wrong-subject", "unknown-authority", ...DAMAGE],
  },
  {
    code: "unauthorized",
    pattern: anyOf(
      UNAUTHORIZED,
      /pull access denied|no basic auth credentials|authentication required/,
      /403\W{1,3}Forbidden|access to the resource is denied|failed to authorize(?!.{0,600}(dial tcp|timeout|EOF))|invalid username\/password/,
    ),
    when: onServer("registry"),
    cause: "TLS worked, but the image registry wants a login, or has no such image. No certificate is at fault.",
    fix: "check the image's name, and the pod's imagePullSecrets",
    findings: [],
  },
  {
    code: "unauthorized",
    pattern: anyOf(/You must be logged in to the server|the server has asked for the client to provide credentials/),
    about: "client",
    cause: "TLS worked, but the server refused the credential: it has expired, or is from another CA or cluster.",
    findings: [...REFUSALS, "name-mismatch"],
  },
  {
    code: "unauthorized",
    pattern: UNAUTHORIZED,
    when: onServer("kube-apiserver", "kubelet", "aggregated-api"),
    about: "client",
    cause: "TLS worked, but the server refused the credential: it has expired, or is from another CA or cluster.",
    findings: [...REFUSALS, "name-mismatch"],
  },
  {
    code: "forbidden",
    pattern: anyOf(/403\W{1,3}Forbidden|(status|code|error|http|Exception)\W{1,4}403\b|(Message|Reason): Forbidden/),
    when: onServer("kube-apiserver", "kubelet"),
    about: "client",
    cause:
      "TLS worked, but the client's user lacks that right, or it sent no credential. " +
      "A kubelet asks for rights on nodes/metrics, nodes/stats or nodes/proxy.",
    fix: "check that the client sends its token or certificate, then: kubectl auth can-i --list --as USER",
    findings: [],
    rank: "secondary",
  },
  {
    code: "unauthorized",
    pattern: anyOf(/etcdserver: (invalid auth token|user name is empty|authentication failed|permission denied)/),
    cause:
      "etcd has its own users turned on, and this client is none of them, or has lost its session or lacks a role.",
    fix: "give the client a user, or a certificate whose common name is one; etcdctl user list shows them",
    findings: [],
  },
];
