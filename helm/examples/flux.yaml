# FLUX, with the text encoders and the VAE sharing one GPU, and a GPU for each denoiser.
# The model is gated: install with --set secrets.hubToken=$HF_TOKEN.
models:
  flux:
    source: black-forest-labs/FLUX.1-schnell
    pools:
      ends: {ranks: {encode: 1, vae: 1}}
      denoise: {replicas: 3}

nodes:
  gpus: 1
  resources:
    requests: {cpu: 4, memory: 48Gi}
