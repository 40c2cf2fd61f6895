# No Secret and no caBundle: the operator makes them when it starts.
apiVersion: v1
kind: Namespace
metadata:
  name: widgets
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: widget-operator, namespace: widgets }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: widget-operator, namespace: widgets }
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [webhook-serving-ca, manager-serving-cert]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # To find its own server, and see whether a former CA is still in use.
  - apiGroups: [""]
    resources: [services]
    resourceNames: [widget-webhook]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: widget-operator, namespace: widgets }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: widget-operator }
subjects: [{ kind: ServiceAccount, name: widget-operator, namespace: widgets }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: widget-operator }
rules:
  # To find what points at the Service.
  - apiGroups: [admissionregistration.k8s.io, apiextensions.k8s.io, apiregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations, customresourcedefinitions, apiservices]
    verbs: [list, watch]
  # To set the caBundle of its own two objects.
  - apiGroups: [admissionregistration.k8s.io, apiextensions.k8s.io]
    resources: [validatingwebhookconfigurations, customresourcedefinitions]
    resourceNames: [widgets.example.com]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: widget-operator }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: widget-operator }
subjects: [{ kind: ServiceAccount, name: widget-operator, namespace: widgets }]
---
apiVersion: v1
kind: Service
metadata: { name: widget-webhook, namespace: widgets }
spec:
  selector: { app: widget-operator }
  ports: [{ port: 9443 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: widget-operator, namespace: widgets }
spec:
  replicas: 2
  selector:
    matchLabels: { app: widget-operator }
  template:
    metadata:
      labels: { app: widget-operator }
    spec:
      serviceAccountName: widget-operator
      containers:
        - name: operator
          image: widget-operator # your build of operator.ts
          readinessProbe:
            tcpSocket: { port: 9443 }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: widgets.example.com }
spec:
  group: example.com
  scope: Namespaced
  names: { kind: Widget, plural: widgets }
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: { type: object, properties: { replicas: { type: integer } } }
    - name: v1alpha1
      served: true
      storage: false
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec: { type: object, properties: { count: { type: integer } } }
  conversion:
    strategy: Webhook
    webhook:
      conversionReviewVersions: [v1]
      clientConfig:
        service: { name: widget-webhook, namespace: widgets, port: 9443 }
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: { name: widgets.example.com }
webhooks:
  - name: widgets.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    clientConfig:
      service: { name: widget-webhook, namespace: widgets, port: 9443 }
    rules:
      - apiGroups: [example.com]
        apiVersions: [v1]
        resources: [widgets]
        operations: [CREATE, UPDATE]
