# A text model on GPUs, monitored, with each role scaling on its own. Needs prometheus-operator and KEDA.
models:
  qwen:
    source: Qwen/Qwen3-8B
    pools:
      prefill: {replicas: 1, autoscaling: {maxReplicas: 4}}
      decode: {replicas: 2, autoscaling: {maxReplicas: 8}}

nodes:
  gpus: 1
  resources:
    requests: {cpu: 4, memory: 32Gi}

monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
  prometheusUrl: http://prometheus-operated.monitoring:9090
