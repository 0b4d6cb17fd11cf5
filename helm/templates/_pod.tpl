{{/* What routers' and nodes' pods have in common. */}}

{{/* (list $ "node"|"router" SETTINGS), where SETTINGS is `router` or a pool. */}}
{{- define "baton.image" -}}
{{- $ := first . -}}
{{- $shared := $.Values.image -}}
{{- $own := (last .).image | default dict -}}
{{- $repository := $own.repository | default (list (trimSuffix "/" $shared.registry) (print "baton-" (index . 1)) | compact | join "/") -}}
{{- $version := empty $own.digest | ternary (print ":" (coalesce $own.tag $shared.tag $.Chart.AppVersion)) (print "@" $own.digest) -}}
image: {{ print $repository $version | quote }}
imagePullPolicy: {{ $own.pullPolicy | default $shared.pullPolicy }}
{{- end }}

{{/* Takes the same. One with no image gets the pod's, and one with no securityContext gets a restricted one. */}}
{{- define "baton.initContainers" -}}
{{- $image := include "baton.image" . | fromYaml -}}
{{- $security := include "baton.containerSecurity" false | fromYaml -}}
{{- with (last .).initContainers -}}
initContainers:
  {{- range . }}
  {{- $container := deepCopy . }}
  {{- range $field, $value := merge (hasKey . "image" | ternary dict (deepCopy $image)) $security }}
    {{- if not (hasKey $container $field) }}{{ $_ := set $container $field $value }}{{ end }}
  {{- end }}
  - {{ toJson $container }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Kubernetes expands $(NAME) in arguments and variables. */}}
{{- define "baton.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}

{{/* A map of flags as arguments, not variables, so that a misspelt one is an error. */}}
{{- define "baton.args" -}}
{{- $args := list -}}
{{- range $name, $given := . -}}
  {{- range $value := kindIs "slice" $given | ternary $given (list $given) -}}
    {{- if kindIs "string" $value -}}
      {{- $args = append $args (printf "--%s=%s" $name $value) -}}
    {{- else if kindIs "bool" $value | or (kindIs "invalid" $value) | not -}}
      {{- $args = append $args (printf "--%s=%s" $name (toJson $value)) -}}
    {{- else if $value -}}
      {{- $args = append $args (printf "--%s" $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{ toJson $args | replace "$" "$$" }}
{{- end }}

{{/* (list $ VARIABLE KEY) */}}
{{- define "baton.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ include "baton.secretName" (first .) | quote }}
      key: {{ last . }}
      optional: {{ has (last .) (list "admin-key" "hub-token") }}
{{- end }}

{{- define "baton.env" -}}
- {name: HOME, value: /tmp}
- {name: BATON_HOST, value: 0.0.0.0}
- {name: BATON_GRACE_PERIOD, value: {{ int .Values.graceSeconds | quote }}}
{{ include "baton.secretEnv" (list . "BATON_CLUSTER_SECRET" "cluster-secret") }}
{{- end }}

{{/* Takes whether the container has RDMA devices. */}}
{{- define "baton.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
    {{- if . }}
    add: [IPC_LOCK]
  # A capability has no effect for any other user.
  runAsUser: 0
  runAsNonRoot: false
    {{- end }}
{{- end }}

{{/* (list $ SETTINGS SELECTOR), where SETTINGS is `router` or a pool. */}}
{{- define "baton.podSpec" -}}
{{- $ := first . -}}
{{- $settings := index . 1 -}}
{{- $selector := dict "labelSelector" (dict "matchLabels" (fromYaml (last .))) -}}
automountServiceAccountToken: false
{{/* A Service named baton would otherwise set BATON_PORT. */ -}}
enableServiceLinks: false
{{/* Baton is then not process 1, so SIGTERM stops a download and dead workers are reaped. */ -}}
shareProcessNamespace: true
{{- $security := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- range $field, $value := $settings.podSecurityContext }}
  {{- $_ := set $security $field $value }}
  {{- if kindIs "invalid" $value }}{{ $_ = unset $security $field }}{{ end }}
{{- end }}
securityContext: {{ toJson $security }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName" }}
{{- with get $settings $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with $settings.topologySpreadConstraints }}
topologySpreadConstraints:
  {{- range . }}
  - {{ hasKey . "labelSelector" | ternary . (merge (deepCopy .) $selector) | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* (list SETTINGS SELECTOR SECRETS). Pods restart when one of the secrets is given a new value. */}}
{{- define "baton.podMetadata" -}}
{{- $settings := first . -}}
labels:
  {{- merge (fromYaml (index . 1)) $settings.podLabels | toYaml | nindent 2 }}
annotations:
  {{- merge (dict "baton/secrets" (toJson (last .) | sha256sum | trunc 8)) $settings.podAnnotations | toYaml | nindent 2 }}
{{- end }}

{{/* (list $ NAME LIMIT SELECTOR) */}}
{{- define "baton.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "baton.metadata" (slice . 0 2) | nindent 2 }}
spec:
  {{ index . 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- last . | nindent 6 }}
{{- end }}
