# docs/kubernetes.md explains these, and examples/ has whole files.

# The images are REGISTRY/baton-node:TAG and REGISTRY/baton-router:TAG, built from the Dockerfile.
image:
  registry: ""
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: [] # names

# With none, the chart serves HuggingFaceTB/SmolLM2-135M-Instruct on CPUs.
models: {}
#  chat:
#    source: Qwen/Qwen3-8B       # a Hugging Face name, REPO:QUANT for GGUF, or a folder or GGUF file in a volume
#    name: chat                  # what clients ask for; the key by default
#    traffic: 10                 # its percentage of the requests, if another entry has the same name
#    loras: {sql: my-team/sql}   # LoRA adapters, served as models: hub names, or folders in a volume
#    flags: {dtype: bfloat16}    # for all its pools, such as speculate, draft-model, max-loras or lora-dir
#    pools:                      # one `mixed` pool by default; each may override anything in `nodes`
#      prefill: {gpus: 1}        # a pool that is named after a role runs one rank of it in each pod
#      both: {gpus: 4, ranks: {prefill: 1, decode: 3}}

# What every pool starts from. A pool's maps are merged into these, and its lists replace them.
nodes:
  replicas: 1
  gpus: 0 # nvidia.com/gpu in each pod
  hosts: 1 # above 1, each replica is a RayCluster with that many worker pods
  rdmaDevices: {} # such as {rdma/ib: 1}; these pods are outside the `restricted` Pod Security level
  flags: {} # flags of `baton node`, without the dashes
  maxSurge: 1 # spare pods during an upgrade; with 0, each pod stops before its successor starts
  startupSeconds: 1800 # time allowed to download, load and warm up
  sharedMemory: 2Gi # /dev/shm, through which NCCL connects the workers of a sharded rank
  cache: {} # a volume source for downloads, such as {persistentVolumeClaim: {claimName: models}}; emptyDir by default
  kvVolume: {} # a volume source for --kv-dir, which keeps cached prefixes; pods may share a ReadWriteMany claim
  autoscaling: # needs KEDA and monitoring.prometheusUrl; `replicas` is the minimum
    maxReplicas: 0 # 0 is off
    promptTokens: 8192 # prefill: the backlog for each pod
    cacheUse: 0.7 # decode: the share of the cache that requests hold
    denoiseSteps: 100 # denoise: queued steps for each pod, counted at 4,096 latent tokens a step
  image: {} # any of repository, tag, digest and pullPolicy, in place of those above
  resources: {}
  env: []
  envFrom: []
  initContainers: [] # one without an image gets the pool's, and one without a securityContext a restricted one
  podSecurityContext: {} # over user and group 10001; null takes a field out
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: [] # one without a labelSelector gets the pool's
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  podLabels: {}
  podAnnotations: {}

router:
  replicas: 2
  requireApiKey: true
  tenantsSecret: "" # a Secret of yours with the key tenants.yaml, in place of secrets.tenants
  tlsSecret: "" # a kubernetes.io/tls Secret; the routers then serve HTTPS
  corsOrigins: [] # such as [https://app.example.com]
  # Flags of `baton router`, without the dashes. Among them are the limits on clients: max-queue, max-connections,
  # header-timeout, body-timeout, body-memory-mib, max-image-side, max-image-pixels, max-image-steps,
  # max-video-frames, max-video-pixels and max-video-steps.
  flags: {}
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  autoscaling: # needs metrics-server; `replicas` is the minimum
    maxReplicas: 0 # 0 is off
    cpu: 600m # the target for each pod
  image: {} # this and the rest are as for `nodes`
  env: []
  envFrom: []
  initContainers: []
  podSecurityContext: {}
  volumes: []
  volumeMounts: []
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}

# Where responses and videos are kept. By default each router has its own, which lasts as long as its pod.
store:
  url: "" # Valkey or Redis, which all routers share, such as valkey://:PASSWORD@valkey:6379
  existingSecret: "" # a Secret of yours with the key url, in place of it
  volume: {} # keeps a single router's own store, such as {persistentVolumeClaim: {claimName: responses}}
  days: 30
  mib: 1024 # for each tenant

graceSeconds: 120 # time for open requests to finish when a pod stops

# An empty secret keeps its value in the cluster. apiKey and clusterSecret are generated on install.
secrets:
  apiKey: "" # or several, one on each line
  adminKey: "" # if set, only this key may change the cluster
  tenants: {} # such as {search: {keys: ["sha256:..."], weight: 2}}; routers take a change without a restart
  clusterSecret: ""
  hubToken: ""
  existing: "" # a Secret of yours instead, with the keys api-key, cluster-secret and optionally admin-key and hub-token

networkPolicy:
  enabled: true
  metricsFrom: # who may reach the nodes' metrics
    - namespaceSelector: {}

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  annotations: {}

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []

monitoring:
  podMonitor: false # needs prometheus-operator
  alerts: false # needs prometheus-operator
  dashboard: false # a ConfigMap for Grafana's sidecar
  labels: {} # added to those three objects, for your Prometheus's selectors
  prometheusUrl: "" # where KEDA queries
