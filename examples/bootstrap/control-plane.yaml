# The parts of a CK8sControlPlane that bear on the bootstrap config.
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: CK8sControlPlane
metadata:
  name: demo-control-plane
  namespace: default
spec:
  spec:
    controlPlane:
      cloudProvider: external
      datastoreType: k8s-dqlite
    extraKubeletArgs:
      --provider-id: "openstack:///{{ instance_id }}"
    bootstrapConfig:
      content: |
        cluster-config:
          dns:
            upstream-nameservers: [8.8.8.8]
          local-storage:
            reclaim-policy: Retain
          load-balancer:
            l2-mode: true
          ingress:
            enabled: false
