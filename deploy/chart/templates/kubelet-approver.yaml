{{- if (.Values.kubeletApprover).enabled }}
{{- if not .Values.controller.enabled }}
{{- fail "kubeletApprover.enabled needs controller.enabled" }}
{{- end }}
{{- $name := printf "%s-kubelet-approver" (include "kubetrust.clusterName" .) }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name | quote }}
  labels:
    {{- include "kubetrust.labels" . | nindent 4 }}
rules:
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests]
    verbs: [list, watch]
  - apiGroups: [certificates.k8s.io]
    resources: [certificatesigningrequests/approval]
    verbs: [update]
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [kubernetes.io/kubelet-serving]
    verbs: [approve]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
---
{{ include "kubetrust.controllerBinding" (list . (dict "name" $name)) }}
{{- /* Kubernetes keeps the Events of cluster-scoped objects in the namespace default. */}}
{{- range $namespace, $rules := fromYaml `
default:
  - { apiGroups: [""], resources: [events], verbs: [create] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], resourceNames: [kubernetes], verbs: [get] }
kube-public:
  - { apiGroups: [""], resources: [configmaps], resourceNames: [cluster-info], verbs: [get] }
kube-system:
  - { apiGroups: [""], resources: [configmaps], resourceNames: [kubeadm-config], verbs: [get] }
` }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name | quote }}
  namespace: {{ $namespace }}
  labels:
    {{- include "kubetrust.labels" $ | nindent 4 }}
rules:
  {{- toYaml $rules | nindent 2 }}
---
{{ include "kubetrust.controllerBinding" (list $ (dict "name" $name "role" "Role" "namespace" $namespace)) }}
{{- end }}
{{- end }}
