{{- $router := .Values.router }}
{{- $name := include "baton.name" (list . "router") }}
{{- $selector := include "baton.selector" (list . "router") }}
{{- $scheme := include "baton.scheme" . }}
{{- $tenants := include "baton.tenantsSecret" . }}
{{- $store := .Values.store | default dict }}
{{- $scaling := $router.autoscaling | default dict }}
{{- if gt (list $store.url $store.existingSecret $store.volume | compact | len) 1 }}
{{- fail "Give only one of store.url, store.existingSecret and store.volume." }}
{{- else if and $store.volume (gt (max $router.replicas $scaling.maxReplicas) 1) }}
{{- fail "store.volume serves one router. Set router.replicas to 1, with no autoscaling, or give store.url." }}
{{- else if and $scaling.maxReplicas (gt (int $router.replicas) (int $scaling.maxReplicas)) }}
{{- fail (printf "router.replicas is %v. Make it from 1 to autoscaling.maxReplicas." $router.replicas) }}
{{- end }}
{{- $traffic := list }}
{{- range $key, $model := .Values.models }}
{{- if hasKey $model "traffic" }}{{ $traffic = append $traffic (printf "%s=%s" $key (toJson $model.traffic)) }}{{ end }}
{{- end }}
{{- $pause := 5 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" (list . $name) | nindent 2 }}
spec:
  {{- if not $scaling.maxReplicas }}
  replicas: {{ int $router.replicas }}
  {{- end }}
  strategy:
    {{- if $store.volume }}
    type: Recreate # SQLite can't be shared between hosts
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  # A router is not ready before the first model is.
  {{- $startup := 0 }}
  {{- range include "baton.pools" . | fromJsonArray }}{{ $startup = max $startup .startupSeconds }}{{ end }}
  progressDeadlineSeconds: {{ add $startup .Values.graceSeconds 600 }}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "baton.podMetadata" (list $router $selector (merge (pick .Values.secrets "apiKey" "adminKey" "clusterSecret") (pick $store "url"))) | nindent 6 }}
    spec:
      {{- include "baton.podSpec" (list . $router $selector) | nindent 6 }}
      {{- with include "baton.initContainers" (list . "router" $router) }}
      {{- nindent 6 . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add $pause .Values.graceSeconds 5 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with $store.volume }}
        - {{ merge (dict "name" "store") . | toJson }}
        {{- end }}
        {{- if or $tenants $router.tlsSecret }}
        # The kubelet updates these files when their Secrets change, and the router reads them again.
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              {{- with $tenants }}
              - secret: {name: {{ quote . }}, items: [{key: tenants.yaml, path: tenants.yaml}]}
              {{- end }}
              {{- with $router.tlsSecret }}
              - secret: {name: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
              {{- end }}
        {{- end }}
        {{- with $router.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: router
          {{- include "baton.image" (list . "router" $router) | nindent 10 }}
          {{- include "baton.containerSecurity" false | nindent 10 }}
          command: [baton, router]
          args: {{ include "baton.args" $router.flags }}
          env:
            {{- include "baton.env" . | nindent 12 }}
            {{- if $router.requireApiKey }}
            {{- include "baton.secretEnv" (list . "BATON_API_KEY" "api-key") | nindent 12 }}
            {{- end }}
            {{- include "baton.secretEnv" (list . "BATON_ADMIN_KEY" "admin-key") | nindent 12 }}
            {{- if $tenants }}
            - {name: BATON_TENANTS, value: /run/baton/tenants.yaml}
            {{- end }}
            {{- if $router.tlsSecret }}
            - {name: BATON_TLS_CERT, value: /run/baton/tls.crt}
            - {name: BATON_TLS_KEY, value: /run/baton/tls.key}
            {{- end }}
            {{- with $traffic }}
            - {name: BATON_TRAFFIC, value: {{ join "," . | quote }}}
            {{- end }}
            {{- with $router.corsOrigins }}
            - {name: BATON_CORS_ORIGIN, value: {{ include "baton.literal" (join "," .) }}}
            {{- end }}
            {{- if or $store.url $store.existingSecret }}
            - name: BATON_STORE
              valueFrom:
                secretKeyRef: {name: {{ $store.existingSecret | default (include "baton.name" (list . "store")) | quote }}, key: url}
            {{- else if $store.volume }}
            - {name: BATON_STORE, value: /var/lib/baton/}
            {{- end }}
            {{- range $name := list "days" "mib" }}
            {{- with get $store $name }}
            - {name: BATON_STORE_{{ upper $name }}, value: {{ toJson . | quote }}}
            {{- end }}
            {{- end }}
            - {name: BATON_PORT, value: "8000"}
            - {name: BATON_RANK_DNS, value: "{{ include "baton.name" (list . "nodes") }}:8200"}
            {{- with $router.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with $router.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          resources: {{ toJson $router.resources }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if $store.volume }}
            - {name: store, mountPath: /var/lib/baton}
            {{- end }}
            {{- if or $tenants $router.tlsSecret }}
            - {name: secrets, mountPath: /run/baton, readOnly: true}
            {{- end }}
            {{- with $router.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ upper $scheme }}}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          # A router joins the Service once it has a route, and then stays. A missing role fails /ready on all routers
          # at once, and they should then hold requests until it is back, not refuse connections.
          readinessProbe:
            httpGet: {path: /ready, port: http, scheme: {{ upper $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
            successThreshold: 2
            failureThreshold: 1000000
          livenessProbe:
            httpGet: {path: /health, port: http, scheme: {{ upper $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 4
          # A draining router refuses new requests, so proxies must hear of the stop before it does.
          lifecycle:
            preStop:
              sleep: {seconds: {{ $pause }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . $name) | nindent 2 }}
  {{- with $router.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ $router.service.type }}
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ int $router.service.port }}, targetPort: http{{ if $router.tlsSecret }}, appProtocol: https{{ end }}}
---
{{ include "baton.budget" (list . $name "maxUnavailable: 1" $selector) }}
{{- if $scaling.maxReplicas }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" (list . $name) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int $router.replicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  # A router's limit is its one event loop. A long queue means too few ranks, which more routers would not mend.
  metrics:
    - type: ContainerResource
      containerResource:
        name: cpu
        container: router
        target: {type: AverageValue, averageValue: {{ $scaling.cpu | default "600m" | toString | quote }}}
  behavior:
    # A router that stops ends the streams that outlast its grace period.
    scaleDown:
      stabilizationWindowSeconds: 600
      policies:
        - {type: Pods, value: 1, periodSeconds: 120}
{{- end }}
