apiVersion: v2
name: kubetrust
description: Keeps webhook certificates, caBundles and CA bundles current
type: application
version: 0.2.0
appVersion: 0.2.0
# The schemas use validation rules in CEL.
kubeVersion: ">=1.25.0-0"
keywords: [certificates, tls, webhook, cabundle]
