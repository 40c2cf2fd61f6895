{{/* The prefix of every object's name. */}}
{{- define "kubetrust.name" -}}
{{- ternary .Release.Name (printf "%s-kubetrust" .Release.Name) (contains "kubetrust" .Release.Name) | trunc 48 | trimSuffix "-" -}}
{{- end }}

{{/* The same for cluster-scoped objects, which two releases of one name must not share. */}}
{{- define "kubetrust.clusterName" -}}
{{ .Release.Namespace }}:{{ include "kubetrust.name" . }}
{{- end }}

{{- define "kubetrust.selector" -}}
app.kubernetes.io/name: kubetrust
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kubetrust.labels" -}}
{{ include "kubetrust.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "kubetrust.image" -}}
{{- $repository := required "set image.repository to where you pushed the image of deploy/Dockerfile" .Values.image.repository -}}
{{- if .Values.image.digest -}}
{{ $repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end }}
