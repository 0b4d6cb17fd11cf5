# One rank across two hosts of eight GPUs. Needs KubeRay, and a node image that was built with the ray extra.
models:
  qwen:
    source: Qwen/Qwen3-235B-A22B
    flags: {tp: 8, pp: 2}
    pools:
      mixed: {hosts: 2, gpus: 8}

nodes:
  startupSeconds: 3600
  sharedMemory: 16Gi
  cache: {persistentVolumeClaim: {claimName: models}} # ReadWriteMany, so that the weights are downloaded once
  resources:
    requests: {cpu: 32, memory: 512Gi}
