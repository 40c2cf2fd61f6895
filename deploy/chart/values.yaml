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

rbac:
  # Let the built-in roles admin and edit write, and view read, WebhookCertificates and TrustBundles.
  aggregate: true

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
  logLevel: info
  extraArgs: []
  resources:
    requests: { cpu: 20m, memory: 128Mi }
    limits: { memory: 384Mi }
  podAnnotations: {}
  podLabels: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Needs the Prometheus operator.
  serviceMonitor: false
