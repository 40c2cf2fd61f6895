// Knows which certificate each kind of server presents, what its clients check it against, and how each is mended.
import { shellQuote } from "../../../../core/base/text.ts";
import { addNameAdvice, adviceFor, RENEW_ADVICE } from "../../../../core/trust/distribution.ts";
import { type Advice, ASK_PEER, type Situation } from "./advice.ts";

const ETCD_FIX = "etcd has a CA of its own, the same on every member; on each of them, run: kubetrust doctor";

/** Where a program that is not given a kubeconfig's CA looks for CAs. */
const TRUST_STORES: Readonly<Record<string, string>> = {
  curl: "give curl the server's CA with --cacert, or add it to the host's trust store",
  openssl: "give openssl the server's CA with -CAfile",
  java: "add the server's CA to Java's own store (keytool -importcert -cacerts), or name one in javax.net.ssl.trustStore",
  python: "give Python the server's CA in SSL_CERT_FILE or, as requests has a bundle of its own, REQUESTS_CA_BUNDLE",
  node: "give Node the server's CA in NODE_EXTRA_CA_CERTS, as by default it does not read the host's trust store",
};
const HOST_STORE =
  "give the client the server's CA, or add it to the trust store of its host or container image (update-ca-certificates)";

/** The fix for a server whose certificate is none of the cluster's, with `trust` for an unknown CA. */
function outsideFix({ symptom, name }: Situation, ...trust: readonly string[]): string[] {
  if (symptom.code === "expired")
    return ["have the server's owner renew it; if it is current, check this machine's clock"];
  if (symptom.code === "name-mismatch")
    return [`dial a name that it lists, or have it issued again with ${name ?? "the dialled name"} as a SAN`];
  return [...trust, "have the server send its intermediate CAs; a proxy that inspects TLS needs its own CA trusted"];
}

function apiServerAdvice(situation: Situation): Advice {
  const { symptom, client, name = "NAME", distribution, kubeconfig, isInbound, isJoin } = situation;
  const context = "The certificate is the API server's, or that of a proxy in front of it.";
  if (symptom.code === "expired") return { context, fix: adviceFor(RENEW_ADVICE, distribution) };
  if (symptom.code === "name-mismatch")
    return { context, fix: adviceFor(addNameAdvice(shellQuote(name)), distribution) };
  if (isInbound) return { context: "A client refuses the API server's certificate.", fix: [ASK_PEER] };
  if (isJoin) {
    return {
      context: `${context} kubeadm join checks it against the CA in the cluster-info ConfigMap, which may be an earlier one.`,
      fix: ["on a control-plane node, compare the two: kubetrust doctor --live"],
    };
  }
  if (client === "cni-plugin") {
    return {
      context: `${context} The network plugin checks it against its own kubeconfig in /etc/cni/net.d, not the kubelet's.`,
      fix: [
        "restart the plugin's pod on that node, which writes the file; remove files that an earlier cluster left there",
      ],
    };
  }
  if (client === "pod") {
    return {
      context: `${context} A pod checks it against the ca.crt of its service account, from the controller-manager's --root-ca-file.`,
      fix: [
        "have the program use that ca.crt; if it does, restart the pod, and run on a control-plane node: kubetrust doctor",
      ],
    };
  }
  const store = TRUST_STORES[client ?? ""];
  if (store) return { context, fix: [`${store}; the CA is the certificate-authority of the cluster's kubeconfig`] };
  return {
    context,
    fix: [
      `name the missing CA: kubetrust doctor --kubeconfig ${kubeconfig}`,
      `add it: kubetrust kubeconfig sync ${kubeconfig} --ca CA_FILE`,
      "the host's trust store does not help: a kubeconfig with CA data trusts nothing else",
    ],
  };
}

export function etcdFix({ symptom, name = "NAME", distribution }: Situation, leaf: string): string[] {
  if (symptom.code === "expired") return adviceFor(RENEW_ADVICE, distribution);
  if (symptom.code !== "name-mismatch") return [ETCD_FIX];
  return [`on that member, run: kubetrust renew ${leaf} --add-san ${shellQuote(name)}`];
}

function webhookFix({ server = "" }: Situation): string[] {
  const [, service = "SERVICE", namespace = "NAMESPACE"] =
    /^([a-z\d][a-z\d-]*)\.([a-z\d][a-z\d-]*)\.svc\b/.exec(server) ?? [];
  return [
    `the webhook's certificate must be current, name ${service}.${namespace}.svc and chain to its caBundle; ` +
      `this ensures all three: kubetrust webhook ensure --namespace ${namespace} --service ${service}`,
    "if cert-manager or the webhook itself issues it, check that issuer, and restart the webhook's pods",
  ];
}

function unknownServerAdvice(situation: Situation): Advice {
  const { symptom, client, server, isInbound, distribution, name = "NAME", kubeconfig } = situation;
  if (isInbound) {
    return {
      context: "This program is the server, and a client refuses its serving certificate.",
      fix: [
        "the client's log has the reason; for a webhook that is the API server's, and its caBundle is what it trusts",
      ],
    };
  }
  const store = TRUST_STORES[client ?? ""];
  if (store || server) return { fix: outsideFix(situation, store ?? HOST_STORE) };
  if (client === "kube-apiserver") {
    return {
      context:
        "The API server was reached, and a call of its own failed. " +
        "For kubectl logs or exec the certificate is a kubelet's; otherwise a webhook's or an aggregated API server's.",
      fix: [
        "for a kubelet, set serverTLSBootstrap: true and approve its request; for the others: kubetrust doctor --cluster",
      ],
    };
  }
  // A bare error: the line does not say what was dialled.
  const context = "The text does not say which server was contacted. The whole log line would.";
  const ifApiServer = (lines: readonly string[]): string[] => lines.map((line) => `for an API server: ${line}`);
  if (symptom.code === "expired") return { context, fix: ifApiServer(adviceFor(RENEW_ADVICE, distribution)) };
  if (symptom.code === "name-mismatch")
    return { context, fix: ifApiServer(adviceFor(addNameAdvice(shellQuote(name)), distribution)) };
  const fix = [...ifApiServer([`kubetrust doctor --kubeconfig ${kubeconfig}`]), `for another server: ${HOST_STORE}`];
  return { context, fix };
}

/** The advice when the server's certificate is at fault. */
export function serverAdvice(situation: Situation): Advice {
  const { serverKind, server = "HOST", client } = situation;
  switch (serverKind) {
    case "kube-apiserver":
      return apiServerAdvice(situation);
    case "etcd":
      return {
        context:
          "The certificate is etcd's serving certificate, which clients check against etcd's CA, not the cluster's.",
        fix: etcdFix(situation, "etcd-server"),
      };
    case "etcd-peer":
      return {
        context:
          "The certificate is an etcd member's peer certificate, which the others check against --peer-trusted-ca-file.",
        fix: etcdFix(situation, "etcd-peer"),
      };
    case "kubelet": {
      const flag =
        client === "kube-apiserver" ? ", which the API server checks against --kubelet-certificate-authority" : "";
      return {
        context: `The certificate is a kubelet's serving certificate${flag}. By default it is self-signed, and lists no address.`,
        fix: ["set serverTLSBootstrap: true for the kubelet, and approve its request: kubectl get csr"],
      };
    }
    case "webhook":
      return {
        context: "The certificate is the webhook's, and is checked against its caBundle.",
        fix: webhookFix(situation),
      };
    case "aggregated-api":
      return {
        context:
          "The certificate is an aggregated API server's, which the API server checks against the APIService's caBundle.",
        fix: [
          "it must be current, name SERVICE.NAMESPACE.svc and chain to that caBundle; see: kubetrust doctor --cluster",
        ],
      };
    case "registry":
      return {
        context:
          "The certificate is an image registry's, or that of a proxy in front of it. A container runtime or image builder checks it " +
          "against its host's trust store and its certs.d folder; the cluster's CA plays no part.",
        fix: outsideFix(
          situation,
          "on every node, add the registry's CA to the host's trust store, and restart the container runtime",
          `or put it in ${server}/ca.crt under /etc/containerd/certs.d (which config_path must name), /etc/containers/certs.d for CRI-O, or /etc/docker/certs.d`,
        ),
      };
    case "oidc-issuer":
      return {
        context:
          "The certificate is the OIDC issuer's, which the API server checks against --oidc-ca-file or the host's CAs.",
        fix: outsideFix(
          situation,
          "give the API server the issuer's CA in --oidc-ca-file, or in its authentication config",
        ),
      };
    case "proxy":
      return {
        context: "The certificate is that of the proxy in HTTPS_PROXY, not the server's.",
        fix: outsideFix(situation, "add the server to NO_PROXY, or trust the proxy's CA"),
      };
    default:
      return unknownServerAdvice(situation);
  }
}
