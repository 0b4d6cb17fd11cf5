# One name for all pools, so that a new model restarts no router.
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . (include "baton.name" (list . "nodes"))) | nindent 2 }}
spec:
  clusterIP: None
  # Routers judge ranks by polling them. This way the address has passed DNS caches by the time that the model is warm.
  publishNotReadyAddresses: true
  selector:
    {{- include "baton.selector" (list . "node") | nindent 4 }}
  ports:
    - {name: control, port: 8200}
{{- range $pool := include "baton.pools" . | fromJsonArray }}
{{- if eq (int $pool.hosts) 1 }}
{{- $selector := include "baton.selector" (list $ "node" $pool) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" (list $ $pool.name) | nindent 2 }}
spec:
  {{- if not $pool.autoscaling.maxReplicas }}
  replicas: {{ int $pool.replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: {{ int $pool.maxSurge }}
      maxUnavailable: {{ if $pool.maxSurge }}0{{ else }}1{{ end }}
  # Routers have found all of a new pod's ranks before the next pod stops.
  minReadySeconds: 3
  progressDeadlineSeconds: {{ add $pool.startupSeconds $.Values.graceSeconds 600 }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "baton.podMetadata" (list $pool $selector $.Values.secrets.clusterSecret) | nindent 6 }}
    spec:
      {{- include "baton.nodeSpec" (list $ $pool) | nindent 6 }}
      containers:
        - name: node
          command: [baton, node]
          args: {{ include "baton.args" $pool.flags }}
          env:
            {{- include "baton.nodeEnv" (list $ $pool) | nindent 12 }}
          {{- include "baton.nodeContainer" (list $ $pool) | nindent 10 }}
          {{- include "baton.nodeProbes" (list $ $pool) | nindent 10 }}
---
{{ include "baton.budget" (list $ $pool.name "maxUnavailable: 1" $selector) }}
{{- end }}
{{- end }}
