// The flags that name certificates and keys in kubeadm's manifests, and the files that kubeadm gives them.

import { join } from "node:path";
import type { NodeGraph, TrustFlag } from "../layout.ts";
import { isAtLeast } from "../reload.ts";
import { type Component, flagOf, httpsUrls, type StaticPod } from "../static-pod.ts";

/** What goes wrong without a flag, or undefined if this pod does not need it. */
type Need = (pod: StaticPod, pods: NodeGraph["pods"]) => string | undefined;

const optional: Need = () => undefined;
const always =
  (effect: string): Need =>
  (): string =>
    effect;
const withEtcdTls =
  (effect: string): Need =>
  (pod): string | undefined =>
    httpsUrls(flagOf(pod, "etcd-servers")).length > 0 ? effect : undefined;
const withSetting =
  (setting: string, effect: string): Need =>
  (pod): string | undefined =>
    flagOf(pod, setting) === "true" ? effect : undefined;
const listensWithTls =
  (prefix: string, urls: string): Need =>
  (pod): string | undefined =>
    httpsUrls(flagOf(pod, urls)).length > 0 && flagOf(pod, `${prefix}auto-tls`) !== "true"
      ? "it does not start"
      : undefined;
/** Both flags are required since 1.20, unless an external signer holds the keys. */
const signsTokens: Need = (pod) =>
  (pod.version === undefined || isAtLeast(pod.version, 1, 20)) && !flagOf(pod, "service-account-signing-endpoint")
    ? "it does not start"
    : undefined;

const fillsTokens: Need = (_, pods) =>
  flagOf(pods.get("kube-apiserver"), "service-account-signing-endpoint")
    ? undefined
    : "it writes no token to service-account token Secrets";

/** A flag, its file in the certificate folder, when it is needed, and the flag of the key beside that file. */
type Row = readonly [flag: string, file: string, need: Need, keyFlag?: string];

const ROWS: Readonly<Record<Component, readonly Row[]>> = {
  etcd: [
    ["cert-file", "etcd/server.crt", listensWithTls("", "listen-client-urls"), "key-file"],
    ["peer-cert-file", "etcd/peer.crt", listensWithTls("peer-", "listen-peer-urls"), "peer-key-file"],
    [
      "trusted-ca-file",
      "etcd/ca.crt",
      withSetting("client-cert-auth", "it checks its clients against the host's trust store"),
    ],
    [
      "peer-trusted-ca-file",
      "etcd/ca.crt",
      withSetting("peer-client-cert-auth", "it checks its peers against the host's trust store"),
    ],
  ],
  "kube-apiserver": [
    ["client-ca-file", "ca.crt", always("it accepts no client certificate")],
    ["tls-cert-file", "apiserver.crt", always("it serves a certificate that no client trusts"), "tls-private-key-file"],
    ["etcd-cafile", "etcd/ca.crt", withEtcdTls("it checks etcd against the host's trust store")],
    ["etcd-certfile", "apiserver-etcd-client.crt", withEtcdTls("etcd refuses it"), "etcd-keyfile"],
    ["kubelet-client-certificate", "apiserver-kubelet-client.crt", always("kubelets refuse it"), "kubelet-client-key"],
    ["kubelet-certificate-authority", "ca.crt", optional],
    ["requestheader-client-ca-file", "front-proxy-ca.crt", always("aggregated API servers can't verify it")],
    [
      "proxy-client-cert-file",
      "front-proxy-client.crt",
      always("aggregated API servers refuse it"),
      "proxy-client-key-file",
    ],
    ["service-account-key-file", "sa.pub", signsTokens],
    ["service-account-signing-key-file", "sa.key", signsTokens],
  ],
  "kube-controller-manager": [
    ["cluster-signing-cert-file", "ca.crt", optional, "cluster-signing-key-file"],
    ["root-ca-file", "ca.crt", optional],
    ["client-ca-file", "ca.crt", optional],
    ["requestheader-client-ca-file", "front-proxy-ca.crt", optional],
    ["service-account-private-key-file", "sa.key", fillsTokens],
  ],
  "kube-scheduler": [],
};

export function trustFlags({ pods, certDir }: NodeGraph): TrustFlag[] {
  return [...pods.values()].flatMap((pod) =>
    ROWS[pod.component].flatMap(([flag, file, need, keyFlag]): TrustFlag[] => {
      const usual = join(certDir, file);
      if (!keyFlag) return [{ pod, flag, usual, whenUnset: need(pod, pods) }];
      const without = (other: string): string | undefined =>
        flagOf(pod, other) ? `it can't use --${other}` : need(pod, pods);
      return [
        { pod, flag, usual, keyFlag, whenUnset: without(keyFlag) },
        { pod, flag: keyFlag, usual: usual.replace(/crt$/, "key"), whenUnset: without(flag) },
      ];
    }),
  );
}
