# Wan 2.1 makes videos, with the text encoder and the VAE sharing one GPU, and a GPU for each denoiser.
# The routers share a Valkey of yours, so that each can answer for any video, and finish it if its router dies.
models:
  wan:
    source: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
    pools:
      ends: {ranks: {encode: 1, vae: 1}}
      denoise: {replicas: 3}

router:
  replicas: 2
  flags: {max-video-frames: 81}
  resources:
    requests: {cpu: 1, memory: 2Gi} # a router holds the last checkpoint of each video that runs

store:
  url: valkey://valkey:6379
  days: 2
  mib: 8192

nodes:
  gpus: 1
  resources:
    requests: {cpu: 4, memory: 48Gi}
