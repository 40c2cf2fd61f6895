/** Kubernetes' own signers whose certificates chain to the cluster's CA. `legacy-unknown` is left out on purpose. */
export const SIGNER_NAMES = {
  kubeletClient: "kubernetes.io/kube-apiserver-client-kubelet",
  kubeletServing: "kubernetes.io/kubelet-serving",
  client: "kubernetes.io/kube-apiserver-client",
} as const;

export type SignerName = (typeof SIGNER_NAMES)[keyof typeof SIGNER_NAMES];
