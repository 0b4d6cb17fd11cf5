# A large mixture of experts with long prompts. Each rank spans two hosts of eight GPUs: prefill splits every prompt
# over sixteen workers, and each of decode's sixteen takes requests of its own. A worker holds a sixteenth of the experts.
# Needs KubeRay, and a node image that was built with the ray extra.
models:
  deepseek:
    source: deepseek-ai/DeepSeek-V3
    pools:
      prefill: {hosts: 2, gpus: 8, flags: {cp: 16}}
      decode: {hosts: 2, gpus: 8, flags: {dp-attention: 16}}

nodes:
  startupSeconds: 3600
  sharedMemory: 16Gi
  cache: {persistentVolumeClaim: {claimName: models}} # ReadWriteMany, so that the weights are downloaded once
  resources:
    requests: {cpu: 32, memory: 512Gi}
