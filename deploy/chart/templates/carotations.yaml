{{- if and .Values.crds.install .Values.caRotation.enabled }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: carotations.kubetrust.dev
  {{- include "kubetrust.crdMetadata" . | nindent 2 }}
spec:
  group: kubetrust.dev
  scope: Cluster
  names: { kind: CARotation, plural: carotations, singular: carotation, categories: [kubetrust] }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: { status: {} }
      additionalPrinterColumns:
        - { name: Targets, type: string, jsonPath: .spec.targets }
        - { name: State, type: string, jsonPath: .status.state }
        - { name: Stage, type: string, jsonPath: .status.stage }
        - { name: Nodes, type: string, jsonPath: .status.completed }
        - { name: Turn, type: string, jsonPath: .status.turn }
        - { name: Age, type: date, jsonPath: .metadata.creationTimestamp }
        - { name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Complete")].message' }
      schema:
        openAPIV3Schema:
          description: One replacement of a cluster's CAs or service-account key, carried out by the agent on each node.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              x-kubernetes-validations:
                - rule: self.targets == oldSelf.targets && self.validity == oldSelf.validity && self.compromised == oldSelf.compromised
                  message: targets, validity and compromised cannot change; abort this rotation and make another
                - rule: has(self.keyType) == has(oldSelf.keyType) && (!has(self.keyType) || self.keyType == oldSelf.keyType)
                  message: keyType cannot change; abort this rotation and make another
                - rule: has(self.newCAs) == has(oldSelf.newCAs) && (!has(self.newCAs) || self.newCAs == oldSelf.newCAs)
                  message: newCAs cannot change; abort this rotation and make another
                - rule: "!has(self.newCAs) || self.newCAs.all(each, each.name in self.targets)"
                  message: each of newCAs must be among the targets
                - rule: self.abort || !oldSelf.abort
                  message: an abort cannot be taken back; make another rotation
              properties:
                targets:
                  description: What to replace.
                  type: array
                  default: [ca]
                  minItems: 1
                  maxItems: 4
                  x-kubernetes-list-type: set
                  items: { type: string, maxLength: 16, enum: [ca, etcd-ca, front-proxy-ca, sa] }
                validity:
                  description: The new CAs' lifetime.
                  default: 10y
                  {{- include "kubetrust.duration" . | nindent 18 }}
                keyType:
                  description: By default that of each old key.
                  type: string
                  maxLength: 16
                  enum: [RSA-2048, RSA-3072, RSA-4096, ECDSA-P256, ECDSA-P384]
                newCAs:
                  description: The new CAs whose keys are in a signer, or that another CA has signed.
                  type: array
                  maxItems: 3
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [name]
                  items:
                    type: object
                    required: [name]
                    x-kubernetes-validations:
                      - rule: has(self.keyURI) || has(self.certificate)
                        message: give keyURI, certificate or both
                    properties:
                      name: { type: string, maxLength: 16, enum: [ca, etcd-ca, front-proxy-ca] }
                      keyURI:
                        description: "The key's pkcs11: or vault:// URI, or file to leave a signer. Each control-plane agent must allow it with --allow-signer."
                        type: string
                        maxLength: 4096
                        x-kubernetes-validations:
                          - rule: self == 'file' || self.startsWith('pkcs11:') || self.startsWith('vault://')
                            message: "keyURI must begin with pkcs11: or vault://, or be file"
                          - rule: "!self.lowerAscii().contains('pin-value')"
                            message: keyURI must not hold a PIN; use pin-source
                      certificate:
                        description: The CA's certificate, in PEM. Without keyURI, its key is the one that rotate-ca --request has left on the node.
                        type: string
                        maxLength: 16384
                        x-kubernetes-validations:
                          - rule: "!self.contains('PRIVATE KEY')"
                            message: certificate must not hold a private key
                compromised:
                  description: The old keys have leaked. Nothing is cross-signed, and the new CAs are carried to each node by hand.
                  type: boolean
                  default: false
                until:
                  description: Pause once every node has completed this phase.
                  type: string
                  enum: [prepare, trust, switch, retire]
                abort:
                  description: Return to the old keys. It has no effect once a node has begun retire.
                  type: boolean
                  default: false
                settle:
                  description: The time between the control plane's switch and retire. By default 24h10m with sa (1h if compromised), and 5m with ca.
                  {{- include "kubetrust.duration" . | nindent 18 }}
                clientsReady:
                  description: Go past trust though the old CA can't cross-sign the new.
                  type: boolean
                ignore:
                  description: Nodes, credentials, token Secrets (NAMESPACE/NAME), pod/NAMESPACE/NAME and service/NAMESPACE/NAME to give up; also legacy-tokens, stale-tokens, request-signing and etcd-quorum.
                  type: array
                  maxItems: 1000
                  items: { type: string, maxLength: 320 }
                keepCAs:
                  description: With compromised, the key ids of other CAs in the trust stores that stay there.
                  type: array
                  maxItems: 100
                  items: { type: string, maxLength: 128 }
                dropCAs:
                  description: The key ids of other CAs that leave the trust stores at retire.
                  type: array
                  maxItems: 100
                  items: { type: string, maxLength: 128 }
                maxUnavailable:
                  description: How many workers restart their kubelets at once, as a number or a percentage. By default 10%, and at least one.
                  x-kubernetes-int-or-string: true
                  minimum: 1
                  pattern: ^([1-9][0-9]?|100)%$
                progressDeadline:
                  description: How long a node may be waited for without progress before the rotation is Held. By default 15m.
                  {{- include "kubetrust.duration" . | nindent 18 }}
            status:
              type: object
              properties:
                {{- include "kubetrust.conditions" . | replace "Ready, and Conflict while another writer contests an object." "Complete, Held, Paused and Waiting." | nindent 16 }}
                state: { type: string, enum: [Queued, Progressing, Held, Paused, Rotated, Aborted] }
                stage: &stage { type: string, enum: [prepare, trust, switch, retire, revert, withdraw] }
                workers: *stage
                batch:
                  description: The workers that may restart their kubelets.
                  type: object
                  required: [nodes]
                  properties:
                    stage: *stage
                    nodes: { type: array, items: { type: string } }
                    startTime: { type: string, format: date-time }
                    restartTime: { type: string, format: date-time, description: Since when only their pods are waited for. }
                    unreadyPods: { type: array, items: { type: string }, description: Pods that were not Ready when the batch began. }
                    passedOver: { type: array, items: { type: string }, description: Workers that did nothing in their batch. }
                turn: { type: string, description: The control-plane node that may enter the stage. }
                completed: { type: string, description: How many nodes have completed the stage. }
                waitingFor: { type: array, items: { type: string }, description: The first 20 nodes that are waited for. }
                controlPlanes: { type: array, items: { type: string } }
                joinPin: { type: string, description: "For kubeadm join, once the new cluster CA signs." }
                offer: { type: string, description: "The new cluster CA, signed by the old one's key." }
                request: { type: string, description: "A control-plane node's signed request for the new keys." }
                sealedBy: { type: string, description: The node whose report answers the request. }
                offeredBy: { type: string, description: The node that made the new keys. }
                signedProgress: { type: boolean, description: Only signed progress of a control-plane node counts. }
                lastProgressTime: { type: string, format: date-time, description: When the rotation last moved. }
                progressDigest: { type: string, description: Where it has stood since then. }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: carotationreports.kubetrust.dev
  {{- include "kubetrust.crdMetadata" . | nindent 2 }}
spec:
  group: kubetrust.dev
  scope: Cluster
  names: { kind: CARotationReport, plural: carotationreports, singular: carotationreport }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      additionalPrinterColumns:
        - { name: Rotation, type: string, jsonPath: ".metadata.ownerReferences[0].name" }
        - { name: Stage, type: string, jsonPath: .report.stage }
        - { name: Complete, type: boolean, jsonPath: .report.complete }
        - { name: Problem, type: string, jsonPath: .report.problem }
      schema:
        openAPIV3Schema:
          description: How far the node of this name has come in a CARotation. Only that node writes it.
          type: object
          required: [report]
          properties:
            report:
              type: object
              required: [rotation]
              properties:
                rotation: { type: string, maxLength: 63, description: The uid of the CARotation. }
                stage: { type: string, enum: [prepare, trust, switch, retire, revert, withdraw] }
                complete: { type: boolean }
                ended: { type: boolean, description: The node has tidied up after its last stage. }
                problem: { type: string, maxLength: 1024, description: What keeps the node from going on. }
                waiting: { type: boolean, description: "The problem ends with time, or as other nodes go on." }
                progress: { type: string, maxLength: 16384, description: "The stage, and the key ids that the node trusts and presents, as a JWT." }
                heartbeatTime: { type: string, format: date-time }
                offer: { type: string, maxLength: 65536 }
                request: { type: string, maxLength: 4096 }
                sealed: { type: string, maxLength: 262144, description: "The new keys, as a JWE to one control-plane agent." }
                sealedFor: { type: string, maxLength: 64 }
{{- end }}
