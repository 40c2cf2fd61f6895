{{/* Parts that the custom resources share. */}}

{{- define "kubetrust.crdMetadata" -}}
labels:
  {{- include "kubetrust.labels" . | nindent 2 }}
annotations:
  helm.sh/resource-policy: keep
{{- end }}

{{- define "kubetrust.objectName" -}}
type: string
maxLength: 253
pattern: '^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$'
{{- end }}

{{- define "kubetrust.dataKey" -}}
type: string
maxLength: 253
pattern: '^[-._a-zA-Z0-9]+$'
{{- end }}

{{- define "kubetrust.duration" -}}
type: string
maxLength: 32
pattern: '^(0|([0-9]+(\.[0-9]+)?[ydhms])+)$'
{{- end }}

{{- define "kubetrust.conditions" -}}
observedGeneration: { type: integer, format: int64 }
conditions:
  description: Ready, and Conflict while another writer contests an object.
  type: array
  x-kubernetes-list-type: map
  x-kubernetes-list-map-keys: [type]
  items:
    type: object
    required: [type, status, reason, lastTransitionTime]
    properties:
      type: { type: string }
      status: { type: string, enum: ["True", "False", Unknown] }
      reason: { type: string }
      message: { type: string }
      observedGeneration: { type: integer, format: int64 }
      lastTransitionTime: { type: string, format: date-time }
{{- end }}

{{- define "kubetrust.readyColumns" -}}
- { name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status' }
- { name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason' }
{{- end }}

{{- define "kubetrust.lastColumns" -}}
- { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
- { name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Ready")].message' }
{{- end }}
