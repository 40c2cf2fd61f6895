# yaml-language-server: $schema=../../schemas/cluster-bootstrap.schema.json
# A Canonical Kubernetes cluster. Its CAs are at the default paths, under tls/:
#   kubetrust bootstrap render -f cluster.yaml --format k8s-snap --create-cas
apiVersion: kubetrust.dev/v1alpha1
kind: ClusterBootstrap
name: demo
namespace: default
endpoint: 172.16.2.235:6443
networks:
  pods: [10.1.0.0/16]
  services: [10.152.183.0/24]
cas:
  kube: false
controlPlane: control-plane.yaml
