// Judges the Secrets of each of Cluster API's workload clusters against each other.
import { groupBy } from "../../../core/base/group.ts";
import type { Finding } from "../../../core/trust/findings.ts";
import { faultsBetween } from "../../../core/trust/links.ts";
import type { Link } from "../../../core/trust/model.ts";
import type { Certificate } from "../../../core/x509/certificate.ts";
import {
  CERTIFICATE_FIELD,
  KEY_FIELD,
  type Purpose,
  referenceTo,
  secretOf,
} from "../../../system/kube/cluster-api/secrets.ts";
import { describeObject, SECRETS } from "../../../system/kube/resources.ts";
import { certificatesAt } from "../graph/anchors.ts";
import type { ClusterApiSecret, ClusterGraph, KubeconfigContext } from "../graph/model.ts";
import type { Fixes } from "./fixes.ts";
import { findingsOf, guarded, type Judging, type Problem } from "./problems.ts";

const REQUIRED: readonly Purpose[] = ["ca", "etcd", "proxy", "sa"];
const RESTORE = "store it again from /etc/kubernetes/pki of one of that cluster's control-plane nodes";

export function judgeClusterApi(graph: ClusterGraph, fixes: Fixes, { now }: Judging): Finding[] {
  const keysOf = groupBy(graph.keys, ({ origin }) => origin.holder.title);
  const contextsOf = groupBy(graph.contexts, ({ holder }) => holder.title);
  const clusters = groupBy(graph.clusterApi, ({ cluster }) => `${cluster.namespace}/${cluster.name}`);

  function judgeTokenKeys({ holder }: ClusterApiSecret): Finding[] {
    const keys = keysOf.get(holder.title) ?? [];
    const signing = keys.find(({ origin, isPrivate }) => isPrivate && origin.field === KEY_FIELD)?.keyId;
    const accepted = keys.filter(({ origin }) => origin.field === CERTIFICATE_FIELD);
    if (signing !== undefined && accepted.some(({ keyId }) => keyId === signing)) return [];
    const message = `${CERTIFICATE_FIELD} lacks the public half of a key in ${KEY_FIELD}, so a new control-plane machine would refuse the tokens that it signs`;
    return findingsOf(holder.title, [{ code: "key-mismatch", message }], () => RESTORE);
  }

  function judgeKubeconfig(kubeconfig: ClusterApiSecret, ca: ClusterApiSecret): Finding[] {
    const cas = graph.pairs.get(ca.holder.title)?.certificates ?? [];
    const { title, namespace = "", name } = kubeconfig.holder;
    const sync = (): string => fixes.command("kubetrust", "kubeconfig", "sync", referenceTo({ namespace, name }));
    const replace = (): string =>
      kubeconfig.isGenerated
        ? `${fixes.command("kubectl", "delete", "secret", "-n", namespace, name)} # Cluster API recreates it`
        : `store a kubeconfig whose certificate is from the CA in ${ca.holder.title}`;
    return (cas.length > 0 ? (contextsOf.get(title) ?? []) : []).flatMap((context) => [
      ...findingsOf(
        title,
        guarded(() => refusedClient(graph, context, ca, cas, now)),
        replace,
      ),
      // A kubeconfig that a person has stored may lead to a server with a certificate from another CA.
      ...findingsOf(title, kubeconfig.isGenerated ? lackingCas(graph, context, ca, cas) : [], sync),
    ]);
  }

  return [...clusters.values()].flatMap((secrets) => {
    const [ca, proxy, sa, kubeconfig] = ["ca", "proxy", "sa", "kubeconfig"].map((each) =>
      secrets.find(({ purpose }) => purpose === each),
    );
    const owned = secrets.find(({ isKubeadms }) => isKubeadms);
    // Other providers use some of the same names, and have a second CA for clients.
    const hasClientCa = ca && graph.pairs.has(ca.holder.title.replace(/-ca$/, "-cca"));
    if (!owned && !(proxy && sa && !hasClientCa)) return [];
    return [
      ...(owned ? missingSecrets(owned, secrets) : []),
      ...(sa ? judgeTokenKeys(sa) : []),
      ...(kubeconfig && ca ? judgeKubeconfig(kubeconfig, ca) : []),
    ];
  });
}

function missingSecrets({ cluster }: ClusterApiSecret, secrets: readonly ClusterApiSecret[]): Finding[] {
  const message =
    "it does not exist, so Cluster API can make no control-plane machine, and Cluster API does not recreate it";
  return REQUIRED.filter((each) => !secrets.some(({ purpose }) => purpose === each)).flatMap((purpose) =>
    findingsOf(describeObject(SECRETS, secretOf(cluster, purpose)), [{ code: "missing", message }], () => RESTORE),
  );
}

function refusedClient(
  graph: ClusterGraph,
  { holder, credential = "" }: KubeconfigContext,
  ca: ClusterApiSecret,
  certificates: readonly Certificate[],
  now: Date,
): Problem[] {
  const presented = graph.materials.get(credential);
  if (!presented) return [];
  const { title } = ca.holder;
  const link: Link = { presenter: holder.title, credential, verifier: title, bundle: title, usage: "client" };
  const trusted = { kind: "bundle", name: title, location: { path: title }, certificates } as const;
  // Each certificate's dates are judged where it is stored.
  return faultsBetween(link, presented, trusted, now)
    .filter(({ code }) => code !== "expired" && code !== "not-yet-valid")
    .map(({ code, message }) => ({ code, message: `a machine made from ${title} refuses its client: ${message}` }));
}

function lackingCas(
  graph: ClusterGraph,
  { bundle }: KubeconfigContext,
  { holder }: ClusterApiSecret,
  cas: readonly Certificate[],
): Problem[] {
  const trusted = new Set(certificatesAt(graph, bundle).map(({ keyId }) => keyId));
  const [signer] = cas;
  return cas
    .filter((each) => !trusted.has(each.keyId) && (each === signer || !signer?.isSignedBy(each)))
    .map((each): Problem => {
      const lacks = `it lacks "${each.subject}" of ${holder.title}`;
      return each === signer
        ? { code: "unknown-authority", message: `${lacks}, which signs for each new API server` }
        : {
            code: "bundle-drift",
            severity: "warning",
            message: `${lacks}, and fails if a rotation makes that CA sign`,
          };
    });
}
