{{- if and .Values.controller.enabled .Values.rbac.aggregate }}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# Neither may write the status. The built-in admin includes edit, which includes view.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ printf "%s-%s" (include "kubetrust.clusterName" $) $role | quote }}
  labels:
    {{- include "kubetrust.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [kubetrust.dev]
    resources: [webhookcertificates, trustbundles]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
