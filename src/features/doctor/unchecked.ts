// Lists what an examination of one node or kubeconfig could not see.

import { count } from "../../core/base/text.ts";
import type { Unchecked } from "../../core/trust/findings.ts";
import { STATE_DIR, statePath } from "../../system/host/state-folder.ts";
import { LAYOUTS } from "../../system/layouts/discover.ts";
import { ownNodeName } from "../../system/layouts/kubelet-identity.ts";
import type { NodeGraph } from "../../system/layouts/layout.ts";
import { podOf, tokenSignerOf } from "../../system/layouts/machine.ts";
import { flagOf, httpsUrls } from "../../system/layouts/static-pod.ts";
import { remoteAuthorities } from "../../system/signers/probe.ts";
import { withoutManifest } from "./checks/processes.ts";
import type { Examination } from "./examination.ts";

/** The API server's flags whose files hold CAs or credentials for servers outside the cluster. */
const UNREAD_FLAGS = [
  "admission-control-config-file",
  "audit-webhook-config-file",
  "authentication-config",
  "authentication-token-webhook-config-file",
  "authorization-config",
  "authorization-webhook-config-file",
  "egress-selector-config-file",
  "oidc-ca-file",
];

export function uncheckedOf(exam: Examination): Unchecked[] {
  const { node } = exam;
  const withoutCredential = node.clients
    .filter(({ credential, token, consumer }) => !credential && !token && consumer !== "kubelet")
    .map(({ path }) => ({
      subject: path,
      reason: "its user has no client certificate here, so only its trust in the server was checked",
    }));
  if (exam.lone) return withoutCredential;
  const signers = (exam.isLive ? [] : remoteAuthorities(node)).map(({ name, signer }) => ({
    subject: `the key of ${name} at ${signer.uri}`,
    reason: "the signer was not asked; add --live",
  }));
  if (node.isDetached)
    return [
      ...signers,
      { subject: "this node's kubeconfigs and processes", reason: "--cert-dir names a folder that they do not use" },
    ];
  const api = podOf(node, "kube-apiserver");
  const when = (condition: unknown, subject: string, reason: string): Unchecked[] =>
    condition ? [{ subject, reason }] : [];
  return [
    ...(exam.isLive ? [] : offline(node)),
    ...signers,
    ...withoutCredential,
    ...LAYOUTS.filter((each) => each !== node.layout && each.keepsFolder && each.detect(node.files)).map(
      ({ name }) => ({
        subject: `the files of ${name}`,
        reason: "this machine has those too; name their certificate folder with --cert-dir",
      }),
    ),
    ...when(
      node.foreignEtcd,
      node.foreignEtcd ?? "",
      "nothing shows that this etcd is the cluster's, so it was skipped",
    ),
    ...UNREAD_FLAGS.flatMap((flag) =>
      when(flagOf(api, flag), flagOf(api, flag) ?? "", `the certificates that --${flag} leads to are not read`),
    ),
    ...when(
      (api?.flags.get("service-account-key-file")?.length ?? 0) > 1,
      "the service-account keys",
      "--service-account-key-file is repeated, so the signing key was not compared with the public ones",
    ),
    ...when(
      tokenSignerOf(node),
      "the service-account keys",
      `the signer at ${tokenSignerOf(node)} holds them, and was not contacted`,
    ),
    ...when(
      flagOf(api, "kubelet-certificate-authority"),
      "the other kubelets' serving certificates",
      "the API server verifies them; run: kubetrust doctor --cluster --live",
    ),
    ...when(
      node.kubelet.configPath && !ownNodeName(node),
      "the kubelet's node name",
      "the node's hostname can't be seen from here",
    ),
    ...(node.etcdUnit?.others ?? []).map((subject) => ({
      subject,
      reason: "it is a second etcd member on this host, so only its certificates were read",
    })),
    ...when(statePath(node.files) !== STATE_DIR, "the state of a CA rotation", "only root can read it"),
    {
      subject: "other nodes, and the cluster's Secrets and webhooks",
      reason: "run doctor on each node, and: kubetrust doctor --cluster",
    },
  ];
}

function offline(node: NodeGraph): Unchecked[] {
  const { clients, links } = node;
  const [api, etcd] = [podOf(node, "kube-apiserver"), podOf(node, "etcd") ?? node.etcdUnit];
  const local = links.flatMap(({ presenter, verifier, name }) =>
    presenter === "etcd" && verifier === "kube-apiserver" ? name : [],
  );
  const external = httpsUrls(flagOf(api, "etcd-servers")).filter(
    ({ hostname }) => !local.includes(hostname.replace(/^\[|\]$/g, "")),
  );
  const own = httpsUrls(flagOf(etcd, "initial-advertise-peer-urls")).map(({ host }) => host);
  const peers = httpsUrls(flagOf(etcd, "initial-cluster")?.replace(/(^|,)[^,=]*=/g, "$1")).filter(
    ({ host }) => !own.includes(host),
  );
  const members = (urls: readonly URL[], what: string): Unchecked[] =>
    urls.length > 0
      ? [
          {
            subject: urls.map(({ host }) => host).join(", "),
            reason: `${count(urls.length, what)} with no certificate on this node; add --live`,
          },
        ]
      : [];
  return [
    {
      subject: node.apiServer ? "running processes, and cluster-info" : "running processes",
      reason: "only files were read; add --live",
    },
    ...withoutManifest(node).map((subject) => ({
      subject,
      reason: "it has no manifest here, so its flags are unknown",
    })),
    ...members(external, "etcd server"),
    ...members(peers, "etcd peer"),
    ...clients
      .filter(({ bundle }) => !links.some((link) => link.usage === "server" && link.bundle === bundle))
      .map(({ path }) => ({
        subject: path,
        reason: "it was not checked against its server's certificate; add --live or --named-cert",
      })),
  ];
}
