// Knows which credential each client presents, what its server checks it against, and how each is mended.
import { adviceFor, RENEW_ADVICE } from "../../../../core/trust/distribution.ts";
import { type Advice, ASK_PEER, type Situation } from "./advice.ts";
import { etcdFix, serverAdvice } from "./server-advice.ts";

function apiClientAdvice({ client, program, isInbound, isJoin, kubeconfig, symptom, distribution }: Situation): Advice {
  if (isInbound) {
    return {
      context:
        "The certificate is a client's, such as a kubelet's or a kubeconfig's, and is checked against --client-ca-file. " +
        "If an aggregated API server logged this, it is the API server's front-proxy-client certificate.",
      fix: [
        ...(symptom.code === "expired" ? adviceFor(RENEW_ADVICE, distribution) : []),
        "the line does not name the client: run kubetrust doctor on each node, and restart what still holds an earlier certificate",
      ],
    };
  }
  if (isJoin) {
    return {
      context: "kubeadm join reads cluster-info without a credential, and the rest with the bootstrap token.",
      fix: [
        "check that the API server allows anonymous requests, and make a new token: kubeadm token create --print-join-command",
      ],
    };
  }
  if (client === "cni-plugin") {
    return {
      context: "The credential is the token in the network plugin's kubeconfig in /etc/cni/net.d, not the kubelet's.",
      fix: ["restart the plugin's pod on that node, which writes a new one"],
    };
  }
  if (client === "pod") {
    return {
      context: "The credential is the pod's service-account token.",
      fix: ["restart the pod; if that does not help, the API server's log has the reason"],
    };
  }
  if (client === "kubelet" || client === "kube-scheduler" || client === "kube-controller-manager") {
    return {
      context: `The credential is the client certificate of the ${client}'s kubeconfig.`,
      fix: [
        `on that node, run kubetrust doctor; if it finds no fault in the files, restart the ${client}, which may hold earlier ones`,
      ],
    };
  }
  return {
    context:
      program === "kubectl"
        ? "kubectl takes it from --kubeconfig, KUBECONFIG or ~/.kube/config. Renewing admin.conf does not renew a copy of it. " +
          "If only kubectl top or another aggregated API fails, it is the API server's front-proxy-client certificate instead."
        : "The credential is that of the client's kubeconfig or, in a pod, its service-account token.",
    fix: [`kubetrust doctor --kubeconfig ${kubeconfig}`],
  };
}

/** The advice when the client's certificate or token is at fault. */
export function clientAdvice(situation: Situation): Advice {
  const { serverKind, client, isInbound, symptom } = situation;
  switch (serverKind) {
    case "kube-apiserver":
      return apiClientAdvice(situation);
    case "etcd": {
      const whose =
        client === "kube-apiserver"
          ? "the API server's --etcd-certfile"
          : "that of a client, such as the API server or etcdctl";
      return {
        context: `The certificate is ${whose}, and etcd checks it against its own CA in --trusted-ca-file.`,
        fix: etcdFix(situation, "etcd-server"),
      };
    }
    case "etcd-peer":
      return serverAdvice(situation);
    case "kubelet":
      if (client !== "kube-apiserver" && !isInbound)
        return {
          fix: [
            "a kubelet accepts a certificate from its clientCAFile, or a token if authentication.webhook is enabled",
          ],
        };
      return {
        context:
          "It is the kubelet that refuses, and the credential is usually the API server's --kubelet-client-certificate, " +
          "not yours. The kubelet checks it against its clientCAFile.",
        fix: [
          "run kubetrust doctor on the control-plane nodes and on the pod's node; if it has expired: kubetrust renew apiserver-kubelet-client",
        ],
      };
    case "aggregated-api":
      return {
        context:
          "The aggregated API server checks the API server's front-proxy-client certificate against the CA and names " +
          "in the ConfigMap extension-apiserver-authentication.",
        fix: [
          "run kubetrust doctor on each control-plane node, which must all have one front-proxy CA; then restart that server's pods",
        ],
      };
    case "webhook":
      return {
        context:
          "The webhook wants a client certificate, which the API server sends only if its admission config has one.",
        fix: ["give it one through --admission-control-config-file, or have the webhook not ask for one"],
      };
    default:
      if (symptom.about === "own") return { fix: [ASK_PEER] };
      return { fix: ["give the client a current certificate from the CA that the server trusts for clients"] };
  }
}
