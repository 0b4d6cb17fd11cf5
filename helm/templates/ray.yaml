{{- /*
A pool whose ranks span hosts. Each replica is a RayCluster: the head pod is the node, and has no devices; its ranks'
workers are actors in the worker pods.
*/}}
{{- range $pool := include "baton.pools" . | fromJsonArray }}
{{- if gt (int $pool.hosts) 1 }}
{{- $small := dict "requests" (dict "cpu" 1 "memory" "4Gi") }}
{{- $head := mergeOverwrite (omit (deepCopy $pool) "resources" "rdmaDevices") (dict "gpus" 0 "rdmaDevices" dict "resources" $small) }}
{{- $secret := $.Values.secrets.clusterSecret }}
{{- /* Tensors never pass through Ray's object store. */}}
{{- $store := "100000000" }}
{{- range $replica := until (int $pool.replicas) }}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  {{- include "baton.metadata" (list $ (include "baton.name" (list $ $pool.id (toString $replica)))) | nindent 2 }}
spec:
  rayVersion: 2.61.0
  upgradeStrategy: {type: Recreate}
  # Without a token, whoever reaches Ray's ports can run code.
  authOptions: {mode: token}
  headGroupSpec:
    rayStartParams: {}
    template:
      metadata:
        {{- $own := dict "podAnnotations" (dict "ray.io/overwrite-container-cmd" "true") }}
        {{- include "baton.podMetadata" (list (merge $own $pool) (include "baton.selector" (list $ "node" $pool)) $secret) | nindent 8 }}
      spec:
        {{- include "baton.nodeSpec" (list $ $pool) | nindent 8 }}
        containers:
          - name: node
            command:
              - sh
              - -c
              - >-
                ray start --head --node-ip-address="$BATON_ADVERTISE_HOST" --port=6379 --include-dashboard=false
                --num-cpus=0 --num-gpus=0 --object-store-memory={{ $store }} && exec baton node "$@"
              - sh
            args: {{ include "baton.args" $pool.flags }}
            env:
              - {name: BATON_LAUNCHER, value: ray}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              {{- include "baton.nodeEnv" (list $ $pool) | nindent 14 }}
            {{- include "baton.nodeContainer" (list $ $head) | nindent 12 }}
            {{- include "baton.nodeProbes" (list $ $pool) | nindent 12 }}
  workerGroupSpecs:
    - groupName: workers
      replicas: {{ int $pool.hosts }}
      minReplicas: {{ int $pool.hosts }}
      maxReplicas: {{ int $pool.hosts }}
      rayStartParams:
        node-ip-address: $BATON_ADVERTISE_HOST
        node-manager-port: "6380"
        object-store-memory: {{ quote $store }}
      template:
        metadata:
          {{- include "baton.podMetadata" (list $pool (include "baton.selector" (list $ "worker" $pool)) $secret) | nindent 10 }}
        spec:
          {{- include "baton.nodeSpec" (list $ $pool) | nindent 10 }}
          containers:
            - name: ray
              env:
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                {{- include "baton.nodeEnv" (list $ $pool) | nindent 16 }}
              {{- include "baton.nodeContainer" (list $ $pool) | nindent 14 }}
              # KubeRay's own probes need Ray's dashboard.
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, initialDelaySeconds: 60, failureThreshold: 6}
              # Workers outlive the head, which is draining.
              lifecycle:
                preStop:
                  exec:
                    command: [sh, -c, 'while timeout 20 ray health-check --address "$RAY_ADDRESS"; do sleep 1; done']
{{- end }}
---
{{- /* A RayCluster has no scale subresource, so the budget must count. */}}
{{- $least := mul $pool.hosts $pool.replicas | add -1 | max 0 }}
{{ include "baton.budget" (list $ $pool.name (printf "minAvailable: %d" $least) (include "baton.selector" (list $ "worker" $pool))) }}
{{- end }}
{{- end }}
