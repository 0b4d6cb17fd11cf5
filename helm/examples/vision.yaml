# A vision model, with its tower in pods of its own, so that pictures don't hold up the streams.
# Without the `encode` pool, the `mixed` ranks encode pictures themselves.
models:
  qwen:
    source: Qwen/Qwen3-VL-8B-Instruct
    flags:
      mm-processor-kwargs: '{"size": {"shortest_edge": 65536, "longest_edge": 1048576}}' # at most 1,024 tokens a picture
      picture-cache-mib: 4096
    pools:
      encode: {}
      mixed: {replicas: 3}

nodes:
  gpus: 1
  resources:
    requests: {cpu: 8, memory: 48Gi}

router:
  flags:
    allowed-media-domains: [pictures.example.com] # with none, pictures come only as data URLs
  resources:
    requests: {cpu: 2, memory: 2Gi}
