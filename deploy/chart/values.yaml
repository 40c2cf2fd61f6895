# Objects are named RELEASE-kubetrust-…, or RELEASE-… if the release's name holds "kubetrust". This replaces that word.
nameOverride: ""
# This replaces the whole prefix.
fullnameOverride: ""
# For every object of the chart, and its pods.
commonLabels: {}

image:
  # Build it with deploy/Dockerfile and push it to a registry of your own. No image is published.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  # Such as sha256:…; it wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

crds:
  # False for every release but one, where a cluster has several. Uninstalling never removes them.
  install: true

# The controller's. The agent uses the node's own credentials.
serviceAccount:
  # False to use the existing account of this name. The chart still binds its roles to it.
  create: true
  name: ""
  annotations: {}

rbac:
  # Let the built-in roles admin and edit write, and view read, WebhookCertificates and TrustBundles.
  aggregate: true

sharedTrustBundles:
  # The SharedTrustBundle resource. The controller may then write and delete ConfigMaps in every namespace, whatever
  # controller.watchNamespace says. Enable it in one release only.
  enabled: false
  # The only namespaces that its sources may be in. If this is empty, the release's own.
  sourceNamespaces: []
  # Allow Secrets as targets. The controller may then read, write and delete Secrets in every namespace.
  secretTargets: false
  # The signers, such as example.com/corp, for which it may publish a ClusterTrustBundle.
  signerNames: []

caRotation:
  # The CARotation resource, for nodes that run `kubetrust agent --ca-rotation`. Needs Kubernetes 1.30.
  enabled: false

kubeletApprover:
  # Approve kubelets' requests for serving certificates. Enable it in one release only. The machine that runs the
  # controller can use its right to approve, so keep it on the control plane with controller.nodeSelector.
  enabled: false
  # The networks that hold the nodes' addresses, such as [10.0.0.0/24, "fd00:1::/64"]. At least one is required.
  ranges: []
  # Names, addresses and ranges that no node gets, such as a virtual address that kubeadm's ConfigMaps do not name.
  reserved: []
  # Services, as namespace/name, whose short names and external addresses may also be a node's.
  sharedServices: []

bootstrapMerge:
  # Merge the bootstrapConfig of each CK8sControlPlane that has the label kubetrust.dev/merge-bootstrap-config: "true".
  # The API server must be able to reach the controller's pods on port 9443.
  enabled: false

inventory:
  # The NodeInventory resource, for nodes that run `kubetrust agent --publish-inventory`. The chart's own agent then
  # does. Needs Kubernetes 1.30.
  publish: false
  # The controller exports the cluster's inventory and findings as metrics.
  metrics: false
  # The alert rules for those metrics. Needs the Prometheus operator.
  alerts: false

controller:
  enabled: true
  # One leads, and the others stand by.
  replicas: 2
  # Serve only this namespace. The rights on Secrets and ConfigMaps then end there too.
  watchNamespace: ""
  # Honour the two annotations of OpenShift's service-ca. Never on OpenShift itself.
  serviceCA: false
  # The right to patch Services, which a WebhookCertificate with takeOver needs.
  takeOver: false
  # The right to list and delete cert-manager's Certificates, which one with fromCertManager needs.
  fromCertManager: false
  logLevel: info
  extraArgs: []
  resources:
    requests: { cpu: 20m, memory: 128Mi }
    limits: { memory: 384Mi }
  podAnnotations: {}
  podLabels: {}
  # Merged over runAsNonRoot and the runtime's seccomp profile. A field that is null is removed.
  podSecurityContext: {}
  # Merged over no privilege escalation, a read-only root, and no capabilities.
  securityContext: {}
  # As in a container, such as [{ name: NODE_OPTIONS, value: --max-old-space-size=256 }].
  env: []
  envFrom: []
  podDisruptionBudget:
    # With maxUnavailable: 1, unless that or minAvailable is given here. unhealthyPodEvictionPolicy may be too.
    enabled: false
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # If this is empty, the replicas prefer different nodes. A constraint with no labelSelector gets the controller's.
  topologySpreadConstraints: []
  # Needs the Prometheus operator.
  serviceMonitor: false

# Renews the control-plane nodes' certificates. A DaemonSet can't revive a cluster whose certificates have expired;
# the units of `kubetrust schedule` can. Its namespace must allow privileged pods.
agent:
  enabled: false
  # The agent's config file, such as { every: 2h, validity: 6h }.
  config: {}
  # On the node's own network.
  port: 9794
  # The node's folders that it reads and writes.
  hostPaths: [/etc/kubernetes, /var/lib/kubelet]
  resources:
    requests: { cpu: 10m, memory: 96Mi }
    limits: { memory: 256Mi }
  # Merged over root, the SELinux type spc_t and the runtime's seccomp profile. A field that is null is removed.
  podSecurityContext: {}
  # Merged over no privilege escalation, a read-only root, and only CHOWN, DAC_OVERRIDE and FOWNER.
  securityContext: {}
  env: []
  envFrom: []
  priorityClassName: system-node-critical
  nodeSelector: { node-role.kubernetes.io/control-plane: "" }
  tolerations: [{ operator: Exists }]
  # A PodMonitor and the alert rules. Needs the Prometheus operator.
  monitoring: false
