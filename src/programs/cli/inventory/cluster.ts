import { formatTime } from "../../../core/base/duration.ts";
import { count } from "../../../core/base/text.ts";
import { authorityExpiry } from "../../../core/issuance/lifetime.ts";
import { issuersOf } from "../../../core/trust/bundle.ts";
import type { Unchecked } from "../../../core/trust/findings.ts";
import { certificatesAt } from "../../../features/inventory/graph/anchors.ts";
import type { ClusterGraph, KeyPairSecret } from "../../../features/inventory/graph/model.ts";
import { servingSecrets } from "../../../features/inventory/graph/serving.ts";
import { type CertificateFacts, factsOf } from "../../../features/inventory/node.ts";
import { readCluster } from "../../../features/inventory/read/cluster.ts";
import { someOf } from "../../../features/inventory/read/lists.ts";
import { describeTarget } from "../../../features/webhook/plan/targets.ts";
import { CONFIG_MAPS } from "../../../system/kube/resources.ts";
import { type ClusterOptions, openCluster } from "../options/cluster.ts";
import { failOnErrors, printResult } from "../output/result.ts";
import { type Cell, formatTable, note, type OutputFormat, printNotice } from "../output/terminal.ts";
import { formatDate, residualCell } from "../output/times.ts";
import { formatUnchecked } from "../output/unchecked.ts";

/** Runs `status --cluster`. */
export async function runClusterStatus(options: ClusterOptions & { readonly output: OutputFormat }): Promise<void> {
  const cluster = await openCluster(options);
  const reading = { namespace: options.namespace, objectsOnly: true, checksPairs: true };
  const graph = await readCluster({ ...cluster, name: cluster.context ?? "" }, reading).finally(() =>
    cluster.client.close(),
  );
  const secretsOf = servingSecrets(graph);
  const now = new Date();

  const pairs = listedPairs(graph);
  const secrets = pairs.map(({ holder: { namespace, name }, managedBy, certificates, authorities, fault }) => {
    const [certificate, ...sent] = certificates;
    const end =
      certificate && authorityExpiry({ certificate, chain: issuersOf(certificate, [...sent, ...authorities]) });
    return {
      namespace,
      name,
      managedBy: managedBy ?? null,
      certificate: certificate ? factsOf(certificate, now) : null,
      effectiveExpirationDate: end ? formatTime(end) : null,
      error: certificate ? null : (fault?.message ?? null),
    };
  });
  const caBundles = graph.caBundles.map((bundle) => {
    const { target, certificates, damage } = bundle;
    return {
      kind: target.kind,
      name: target.name,
      webhook: target.entry ?? null,
      host: target.host,
      managedBy: target.injector ?? graph.pairs.get(secretsOf(bundle)[0]?.holder.title ?? "")?.managedBy ?? null,
      certificateAuthorities: certificates.map((each) => factsOf(each, now)),
      error: damage ?? null,
    };
  });
  // ConfigMaps are read only to say which were skipped, so the right to list them is not required.
  const errors = graph.refused.flatMap(({ resource, error: { message, fix } }) =>
    resource === CONFIG_MAPS ? [] : [{ message, fix }],
  );
  const unchecked = [...graph.unchecked, ...skippedIn(graph)];

  const life = (facts: CertificateFacts | null | undefined, error: string | null): Cell[] =>
    facts
      ? [
          facts.subject || "-",
          formatDate(facts.expirationDate),
          residualCell(facts.notBefore, facts.expirationDate, now, "green"),
        ]
      : [error ? { text: "(unreadable)", colour: "red" } : "(none)", "-", "-"];
  const secretRows = secrets.map(({ namespace, name, certificate, effectiveExpirationDate: end, managedBy, error }) => [
    `${namespace}/${name}`,
    ...life(certificate, error),
    end === null ? "-" : end === certificate?.expirationDate ? "same" : formatDate(end),
    managedBy ?? "-",
  ]);
  const bundleRows = caBundles.flatMap(({ kind, name, webhook, certificateAuthorities: all, managedBy, error }) =>
    (all.length > 0 ? all : [undefined]).map((facts) => [
      describeTarget({ kind, name, entry: webhook ?? undefined }),
      ...life(facts, error),
      managedBy ?? "-",
    ]),
  );
  const times = ["EXPIRES", "RESIDUAL TIME"];
  const tables = [
    secretRows.length > 0 && formatTable(["SECRET", "SUBJECT", ...times, "EFFECTIVE END", "MANAGED BY"], secretRows),
    bundleRows.length > 0 && formatTable(["CABUNDLE OF", "TRUSTS THE CA", ...times, "MANAGED BY"], bundleRows),
  ].filter(Boolean);
  const status = { apiVersion: "kubetrust.dev/v1alpha1", kind: "ClusterStatus", secrets, caBundles, errors, unchecked };
  printResult(options.output, status, () => tables.join("\n") + formatUnchecked(unchecked));
  if (tables.length + errors.length === 0)
    note(`no TLS Secret and no caBundle in ${options.namespace ?? "the cluster"}`);
  for (const error of errors) printNotice(error);
  failOnErrors("findings", errors);
}

type Listed = Pick<KeyPairSecret, "holder" | "managedBy" | "certificates" | "authorities" | "fault">;

/** The TLS Secrets, and Cluster API's CAs and the client certificates of its kubeconfigs. */
function listedPairs(graph: ClusterGraph): Listed[] {
  const contexts = new Map(graph.contexts.map((context) => [context.holder.title, context]));
  const clusterApi = graph.clusterApi.flatMap(({ holder, purpose }): Listed[] => {
    const [pair, context] = [graph.pairs.get(holder.title), contexts.get(holder.title)];
    if (pair) return purpose === "sa" || pair.isTlsType ? [] : [{ ...pair, managedBy: "cluster-api" }];
    const certificates = certificatesAt(graph, context?.credential);
    const authorities = certificatesAt(graph, context?.bundle);
    return certificates.length > 0
      ? [{ holder, managedBy: "cluster-api", certificates, authorities, fault: undefined }]
      : [];
  });
  return [...[...graph.pairs.values()].filter(({ isTlsType }) => isTlsType), ...clusterApi];
}

/** What `status --cluster` does not list. */
function skippedIn(graph: ClusterGraph): Unchecked[] {
  const holders = [...graph.origins.values(), ...graph.keys.map(({ origin }) => origin)].map(({ holder }) => holder);
  const listed = new Set(listedPairs(graph).map(({ holder }) => holder.title));
  const kinds = [
    ["secret", "other Secret"],
    ["configmap", "ConfigMap"],
  ] as const;
  const objects = kinds.flatMap(([source, noun]) => {
    const skipped = holders.filter((each) => each.source === source && !listed.has(each.title));
    const names = [...new Set(skipped.map(({ namespace, name }) => `${namespace}/${name}`))];
    const reason = `kubetrust inventory lists the certificates and keys in ${someOf(names)}`;
    return names.length > 0 ? [{ subject: count(names.length, noun), reason }] : [];
  });
  return [
    ...objects,
    { subject: "the nodes' files, and what servers present", reason: "kubetrust inventory --live lists them" },
  ];
}
