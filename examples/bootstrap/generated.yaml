# What the provider generates for a cluster at 172.16.2.235. A real one also has both CAs and their keys:
# ca-crt, ca-key, client-ca-crt and client-ca-key.
cluster-config:
  annotations:
    k8sd/v1alpha/lifecycle/skip-cleanup-kubernetes-node-on-remove: "true"
    k8sd/v1alpha/lifecycle/skip-stop-services-on-remove: "true"
  cloud-provider: external
  dns:
    cluster-domain: cluster.local
    enabled: true
  gateway:
    enabled: true
  ingress:
    enabled: true
  load-balancer:
    enabled: true
  local-storage:
    enabled: true
  metrics-server:
    enabled: true
  network:
    enabled: true
datastore-type: k8s-dqlite
extra-node-kubelet-args:
  --provider-id: openstack:///{{ instance_id }}
extra-sans:
  - 172.16.2.235
k8s-dqlite-port: 2379
pod-cidr: 10.1.0.0/16
service-cidr: 10.152.183.0/24
