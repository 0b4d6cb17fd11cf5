# A small text model on CPUs, with prefill and decode in pods of their own.
models:
  smollm:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
    pools:
      prefill: {}
      decode: {}

nodes:
  resources: # a rank sizes its threads and its cache by these
    limits: {cpu: 2, memory: 4Gi}
