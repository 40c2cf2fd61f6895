{{- if .Values.controller.enabled }}
{{- $name := printf "%s-controller" (include "kubetrust.name" .) }}
{{- $selector := printf "%s\napp.kubernetes.io/component: controller" (include "kubetrust.selector" .) }}
{{- $labels := printf "%s\napp.kubernetes.io/component: controller" (include "kubetrust.labels" .) }}
{{- $values := .Values.controller }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (fromYaml $labels) (default (dict) $values.podLabels) | toYaml | nindent 8 }}
      annotations:
        {{- merge (dict) (default (dict) $values.podAnnotations) (dict "kubetrust.dev/reloads-ca" "true") | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "kubetrust.serviceAccountName" . }}
      # An existing account may have turned this off.
      automountServiceAccountToken: true
      enableServiceLinks: false
      # The image's user is numeric and not root. None is set here, so that OpenShift can choose one.
      {{- $pod := "{ runAsNonRoot: true, seccompProfile: { type: RuntimeDefault } }" }}
      securityContext: {{ include "kubetrust.securityContext" (list $pod $values.podSecurityContext) }}
      containers:
        - name: controller
          image: {{ include "kubetrust.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - controller
            - --namespace={{ .Release.Namespace }}
            - --lease-name={{ $name }}
            - --log-level={{ $values.logLevel }}
            {{- with $values.watchNamespace }}
            - --watch-namespace={{ . }}
            {{- end }}
            {{- if $values.serviceCA }}
            - --service-ca
            {{- end }}
            {{- if .Values.caRotation.enabled }}
            - --ca-rotation
            {{- end }}
            {{- if (.Values.inventory).metrics }}
            - --inventory
            {{- end }}
            {{- if (.Values.bootstrapMerge).enabled }}
            - --bootstrap-merge={{ include "kubetrust.name" . }}-bootstrap
            {{- end }}
            {{- if (.Values.sharedTrustBundles).enabled }}
            - --shared-bundles
            {{- range .Values.sharedTrustBundles.sourceNamespaces | default (list .Release.Namespace) | uniq }}
            - --source-namespace={{ . }}
            {{- end }}
            {{- if .Values.sharedTrustBundles.secretTargets }}
            - --secret-targets
            {{- end }}
            {{- end }}
            {{- if (.Values.kubeletApprover).enabled }}
            - --approve-kubelets
            {{- range .Values.kubeletApprover.ranges | default (list) }}
            - {{ printf "--kubelet-range=%s" . | quote }}
            {{- else }}
            {{- fail "kubeletApprover.enabled needs kubeletApprover.ranges, the networks of your nodes, such as {10.0.0.0/24}: a Node can list any address as its own" }}
            {{- end }}
            {{- range .Values.kubeletApprover.reserved }}
            - {{ printf "--kubelet-reserved=%s" . | quote }}
            {{- end }}
            {{- range .Values.kubeletApprover.sharedServices }}
            - {{ printf "--kubelet-shared-service=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- range $values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8080 }
            {{- if (.Values.bootstrapMerge).enabled }}
            - { name: webhook, containerPort: 9443 }
            {{- end }}
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            {{- toYaml $values.resources | nindent 12 }}
          {{- $container := "{ allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }" }}
          securityContext: {{ include "kubetrust.securityContext" (list $container $values.securityContext) }}
          {{- include "kubetrust.environment" $values | indent 10 }}
      {{- $byNode := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" }}
      topologySpreadConstraints:
        {{- range $values.topologySpreadConstraints | default (list $byNode) }}
        - {{ dict "labelSelector" (.labelSelector | default (dict "matchLabels" (fromYaml $selector))) | merge (omit . "labelSelector") | toJson }}
        {{- end }}
      {{- range $field, $value := merge (pick $values "priorityClassName" "nodeSelector" "tolerations" "affinity") (pick .Values "imagePullSecrets") }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  # A replica that is not ready has the metrics that say why.
  publishNotReadyAddresses: true
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - { name: metrics, port: 8080, targetPort: http }
{{- if ($values.podDisruptionBudget).enabled }}
{{- $budget := dict }}
{{- range $field, $value := omit $values.podDisruptionBudget "enabled" }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $budget $field $value }}
{{- end }}
{{- end }}
{{- if not (hasKey $budget "minAvailable") }}
{{- $_ := set $budget "maxUnavailable" (dig "maxUnavailable" 1 $budget) }}
{{- else if hasKey $budget "maxUnavailable" }}
{{- fail "controller.podDisruptionBudget takes minAvailable or maxUnavailable, and not both" }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  {{- toYaml $budget | nindent 2 }}
{{- end }}
{{- if $values.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  endpoints:
    # The label "namespace" is that of a resource, not of this pod.
    - { port: metrics, honorLabels: true }
{{- end }}
{{- end }}
