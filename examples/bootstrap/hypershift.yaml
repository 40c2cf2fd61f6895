# yaml-language-server: $schema=../../schemas/cluster-bootstrap.schema.json
# A hosted cluster whose API server presents a certificate from a corporate CA:
#   kubetrust bootstrap render -f hypershift.yaml --format nodepool | kubectl apply -f -
apiVersion: kubetrust.dev/v1alpha1
kind: ClusterBootstrap
name: demo
namespace: clusters
endpoint: api.demo.example.com:6443
namedCertificates:
  - secret:clusters/demo-api-certificate
