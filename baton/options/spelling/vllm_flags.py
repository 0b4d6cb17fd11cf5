"""What becomes of each flag of `vllm serve`, as of vLLM 0.36, and of SGLang's usual ones. See docs/from-vllm.md.

A flag that would change the answers, or who may get them, is never passed over: it is translated or refused.
"""

from collections.abc import Callable
from fnmatch import fnmatchcase

from baton.options.spelling import vllm_values as values
from baton.options.spelling.vllm_values import Flags

SHORT = {
    "-q": "quantization",
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-ep": "enable-expert-parallel",
    "-pcp": "prefill-context-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-sc": "speculative-config",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "-asc": "api-server-count",
    "-O": "optimization-level",
    "-n": "nnodes",
    "-r": "node-rank",
    "-dc": "diffusion-config",
    **dict.fromkeys(["-dpn", "-dpr", "-dpl", "-dpa", "-dpp", "-dpb", "-dph", "-dpe", "-dpm"], "data-parallel-rank"),
}

# The same setting under another name.
RENAMED = {
    "api-server-count": "workers",
    "device": "devices",
    "device-memory-utilization": "gpu-memory-utilization",
    "kv-offloading-size": "kv-host-gib",
    "lora-modules": "lora",
    "max-num-queued-reqs": "max-queue",
    "num-gpu-blocks-override": "kv-blocks",
    "otlp-traces-endpoint": "otlp-endpoint",
    "pipeline-parallel-size": "pp",
    "prefill-context-parallel-size": "cp",
    "shutdown-timeout": "grace-period",
    "ssl-certfile": "tls-cert",
    "ssl-keyfile": "tls-key",
    "tensor-parallel-size": "tp",
    # Abbreviations that vLLM's recipes use
    "data-parallel": "data-parallel-size",
    "pipeline-parallel": "pp",
    "tensor-parallel": "tp",
    # SGLang's
    "admin-api-key": "admin-key",
    "chunked-prefill-size": "max-batch-tokens",
    "context-length": "max-model-len",
    "dp": "data-parallel-size",
    "dp-size": "data-parallel-size",
    "ep-size": "ep",
    "expert-parallel-size": "ep",
    "lora-paths": "lora",
    "max-loras-per-batch": "max-loras",
    "max-queued-requests": "max-queue",
    "max-running-requests": "max-batch",
    "mem-frac": "gpu-memory-utilization",
    "mem-fraction-static": "gpu-memory-utilization",  # SGLang's leaves out activations, so the cache comes out smaller
    "model-path": "model",
    "pp-size": "pp",
    "speculative-algo": "speculative-algorithm",
    "speculative-draft-model-path": "draft-model",
    "tokenizer-worker-num": "workers",
    "tp-size": "tp",
    "weight-version": "model-version",
}


def _spelled(flag: str, **ours: str) -> Callable[[str], Flags]:
    return lambda text: {flag: [ours.get(text.strip().lower(), text)]}


# Flags of one value that vLLM writes in another way. Some have the same name in Baton.
CONVERTED: dict[str, Callable[[str], Flags]] = {
    "allowed-origins": values.origins,
    "device-ids": values.device_ids,
    "distributed-executor-backend": values.executor,
    "dtype": _spelled("dtype", half="float16", float="float32"),
    "kv-cache-dtype": _spelled("kv-cache-dtype", fp8_e4m3="fp8", bfloat16="auto", bf16="auto", float16="auto"),
    "max-model-len": values.max_model_len,
    "max-num-batched-tokens": lambda text: {"max-batch-tokens": [values.count(text)]},
    "max-num-seqs": lambda text: {"max-batch": [values.count(text)]},
    "model-impl": _spelled("model-impl", vllm="auto"),
    "quantization": values.quantization,
    "spec-method": values.speculative_method,
    "spec-model": values.speculative_model,
    "speculative-algorithm": values.speculative_algorithm,
    "speculative-config": values.speculative_config,
    "speculative-model": values.speculative_model,
    "structured-outputs-config": values.structured_outputs,
}

SWITCHES: dict[str, Flags] = {
    "disable-cuda-graph": {"enforce-eager": []},
    "disable-hybrid-kv-cache-manager": {"window-cache": ["full"]},
    # What these mean depends on the parallel sizes, so `parallelism.py` settles them last.
    "enable-dp-attention": {"enable-dp-attention": []},
    "enable-expert-parallel": {"enable-expert-parallel": []},
    "no-enable-dp-attention": {"enable-dp-attention": None},
    "no-enable-expert-parallel": {"enable-expert-parallel": None},
}

VARIABLES = {"download-dir": "HF_HUB_CACHE", "hf-token": "HF_TOKEN"}

# The names below may have shell wildcards.

# What Baton always does.
ALWAYS = """
    async-scheduling enable-auto-tool-choice enable-cache-report enable-chunked-prefill enable-deterministic-inference
    enable-metrics enable-mixed-chunk enable-multimodal enable-prefix-caching enable-prompt-tokens-details
    enable-request-id-headers enable-ssl-refresh enable-tokenizer-info-endpoint is-embedding
    schedule-low-priority-values-first scheduling-policy sleep-on-idle
"""

# Accepted with one of these values, which says what Baton does anyway. Any other is refused.
ALWAYS_WITH = {
    "config-format": "auto hf",
    "convert": "auto none embed",
    "cpu-offload-gb": "0",
    "decode-context-parallel-size": "1",
    "generation-config": "auto",
    "load-format": "auto safetensors fastsafetensors gguf",
    "logprobs-mode": "raw_logprobs",
    "max-logprobs": " ".join(map(str, range(21))),
    "nnodes": "1",
    "node-rank": "0",
    "response-role": "assistant",
    "runner": "auto generate pooling",
    "sampling-defaults": "model",
    "task": "auto generate embed score",
    "tokenizer-mode": "auto hf slow",
}

# They tune machinery that Baton lacks, or sets by itself. Start-up names each with this reason, and goes on.
NO_EFFECT = {
    "Baton has slots for adapters when it is given --lora, --lora-dir or --lora-hub": """
        enable-lora fully-sharded-loras lora-dtype lora-split-k-reduction lora-target-modules max-cpu-loras
        specialize-active-lora lora-backend lora-eviction-policy max-loaded-loras""",
    "Baton chooses how many tokens to propose at each step": """
        spec-tokens num-speculative-tokens ngram-prompt-lookup-* speculative-num-* speculative-eagle-topk
        speculative-adaptive* speculative-ngram-* speculative-attention-mode enable-multi-layer-eagle""",
    "Baton always serves by priority, and takes the lowest number first, where SGLang's default is the highest": """
        enable-priority-scheduling""",
    "a request's own `seed` fixes its text": "seed random-seed use-fp64-gumbel",
    "Baton picks its own kernels and graphs; see --kernels and --enforce-eager": """
        *attention-backend attention-config *-prefill-backend kda-decode-backend linear-backend mamba-backend
        moe-backend all2all-* compilation-config optimization-level performance-mode *cudagraph-capture-size*
        cuda-graph-* max-seq-len-to-capture kernel-config ir-op-priority monokernel enable-flashinfer-autotune
        disable-cascade-attn disable-custom-all-reduce disable-nccl-* guided-decoding-backend grammar-backend
        sparse-indexer-* mamba-ssu-algorithm enable-batch-sharded-sampling enable-hc-sp enable-shm-tensor-arena
        enable-cumem-allocator enable-dbo dbo-* ubatch-size enable-eplb eplb-config expert-placement-strategy
        enable-ep-weight-filter dp-sync-interval dcp-* cp-kv-cache-interleave-size numa-bind*
        *-decode-backend *-runner-backend *-gemm-backend *-a2a-backend linear-attn-backend sampling-backend deepep-*
        *allreduce-fusion* *shared-experts-fusion *symm-mem *-batch-overlap *torch-compile* *piecewise-cuda-graph*
        disable-cuda-graph-padding disable-flashinfer-* triton-attention-* enable-dp-lm-head moe-dense-tp-size
        enable-nccl-nvls enable-p2p-check nccl-port numa-node skip-server-warmup""",
    "Baton schedules by --max-batch, --max-batch-tokens and the router's --first-token-target and --gap-target": """
        async-scheduling-depth long-prefill-token-threshold* max-num-scheduled-tokens
        max-num-active-seqs *-partial-prefills num-scheduler-steps scheduler-reserve-full-isl watermark
        prefill-schedule-interval *prefill-hold* cache-aware-admission-* pp-microbatch-min-tokens stream-interval
        *-kv-loads* schedule-policy sse-keep-alive-interval renderer-num-workers schedule-conservativeness
        max-prefill-tokens prefill-max-requests scheduler-recv-interval num-continuous-decode-steps
        disable-overlap-schedule load-balance-method""",
    "Baton lays out its own cache; see --kv-blocks, --kv-host-gib and --kv-dir": """
        swap-space prefix-caching-hash-algo prefix-cache-retention-interval prefix-match-unit kv-offloading-backend
        enable-extensible-kv-cache kv-sharing-fast-prefill swa-bounded-replay mamba-*cache-* mamba-block-size
        enable-mamba-* *replayssm* calculate-kv-scales page-size radix-eviction-policy swa-full-tokens-ratio
        max-mamba-cache-size mamba-full-memory-ratio mamba-scheduler-strategy mamba-ssm-dtype mamba-track-interval""",
    "Baton has its own limits on pictures; see --language-model-only and --picture-cache-mib": """
        limit-mm-per-prompt mm-processor-cache-* mm-hasher-algorithm mm-shm-* mm-encoder-tp-mode mm-encoder-attn-*
        mm-encoder-fp8-* mm-tensor-ipc mm-processor-device mm-ipc-* mm-device-do-normalize skip-mm-profiling
        encoder-cache-size disable-chunked-mm-input interleave-mm-strings limit-mm-data-per-request
        mm-enable-dp-encoder keep-mm-feature-on-device""",
    "Baton loads weights in its own way": """
        safetensors-* shuffle-safetensors-files use-tqdm-on-load release-weight-page-cache pt-load-map-location
        ignore-patterns max-parallel-loading-workers allow-deprecated-quantization weight-loader-*""",
    "Baton reads that from the chat template": "chat-template-content-format cohere-*",
    "Baton restarts a failed rank, and moves its requests; see --freeze-timeout and --step-timeout": """
        enable-fault-tolerance fault-tolerance-config watchdog-* *distributed-timeout-seconds dist-timeout""",
    "Baton's logs and metrics are set by --log-level, --log-format and --vllm-metrics": """
        *-log-requests log-requests disable-log-stats enable-log-outputs enable-log-deltas max-log-len log-error-stack
        uvicorn-log-level disable-uvicorn-access-log disable-access-log-* aggregate-engine-logging logging-config
        enable-logging-* show-hidden-metrics-* collect-detailed-traces *-metrics kv-cache-metrics-sample
        custom-histogram-buckets enable-layerwise-* jit-monitor-* enable-server-load-tracking ray-workers-use-nsight
        fail-on-environ-validation log-requests-* log-level-http decode-log-interval show-time-cost bucket-*
        enable-metrics-for-all-schedulers enable-request-time-stats-logging""",
    "Baton sends traces when it is given --otlp-endpoint": "enable-trace",
    "Baton's HTTP server has no such setting": """
        disable-fastapi-docs enable-offline-docs disable-frontend-multiprocessing h11-*
        enable-flash-late-interaction""",
}

# Refused, with what to do instead.
INSTEAD = {
    "Baton always caches prefixes. To keep requests apart, give each its own `cache_salt`": """
        no-enable-prefix-caching disable-radix-cache""",
    "Baton always chunks prompts. Raise --max-batch-tokens for larger chunks": "no-enable-chunked-prefill",
    "use --ranks prefill=N,decode=M, or a `baton node` for each role. Baton hands the cache over by itself": """
        kv-transfer-config ec-* mm-encoder-only disaggregation-* enable-scale-out tokens-only kv-events-config
        encoder-only encoder-urls language-only""",
    "start `baton node --router URL` on each host, and a `baton router`": """
        headless* data-parallel-* dp-supervisor-* *elastic-ep*""",
    "use --launcher ray for a rank that spans hosts": "nnodes node-rank master-addr master-port dist-init-addr",
    "use --cp N, which adds workers that share each request's cache": """
        decode-context-parallel-size dcp-size attn-cp-size""",
    "use --dp-attention N, and divide --tp by N": "attn-dp-size",
    "use --moe-dp N": "moe-dp-size",
    "use --devices, as in cuda:2,cuda:3": "base-gpu-id gpu-id-step",
    "use --mm-processor-kwargs, which takes the image processor's own options": "mm-process-config",
    "use --gpu-memory-utilization, or --kv-blocks for the cache alone": "kv-cache-memory* max-total-tokens",
    "use --kv-host-gib and --kv-dir": "enable-hierarchical-cache *hicache* enable-lmcache",
    "use --speculate ngram, mtp, eagle or draft": "speculative-*",
    "use --quantization, or more devices with --tp or --pp. Baton keeps all weights on the device": """
        cpu-offload-* offload-*""",
    "use --quantization or --kv-cache-dtype, which apply to all layers": """
        quantization-config kv-cache-dtype-skip-layers""",
    "use --max-queue, or a tenant's limits in --tenants": "max-num-queued-tokens max-tokenize-tokens",
    "use --max-model-len to stay within the window": "disable-sliding-window",
    "use --cors-origin. Baton allows the API's own methods and headers, and no cookies": """
        allowed-methods allowed-headers allow-credentials""",
    "use --tool-call-parser or --reasoning-parser with a built-in format": """
        *-parser-plugin reasoning-config tool-strict-level""",
    "use --chat-template, or --default-chat-template-kwargs": """
        trust-request-* response-role exclude-tools-when-* reasoning-effort-map anthropic-disabled-thinking-effort""",
    "use --revision, which covers the weights, the tokenizer and the code": "code-revision tokenizer-revision",
    "put the change in a local copy of the checkpoint: its config.json, tokenizer or sentence-transformers' files": """
        hf-overrides hf-config-path rope-scaling rope-theta json-model-override-args tokenizer tokenizer-path
        *pooler-config""",
    "set sampling in each request, or the defaults in a local copy's generation_config.json": """
        *generation-config sampling-defaults preferred-sampling-params""",
    "leave it out. Baton reads Hugging Face's safetensors and tokenizer, or a GGUF file": """
        load-format config-format tokenizer-mode model-loader-extra-config skip-tokenizer-init""",
    "leave it out. The checkpoint decides whether a model generates, embeds or scores": "runner convert task",
    "leave it out. A request gets up to 20 of the model's raw `logprobs`": "max-logprobs logprobs-mode",
    "ask in each request, with `return_token_ids` or `stream_options.include_usage`": """
        return-tokens-as-token-ids enable-prompt-token-ids enable-force-include-usage""",
    "use a request's `logit_bias`, `allowed_token_ids`, `bad_words` or a grammar": """
        logits-processor* masked-token-ids enable-custom-logit-processor""",
    "send pictures as data URLs, or from a host in --allowed-media-domains": """
        allowed-local-media-path enable-*-embeds media-io-kwargs video-pruning-* mm-tensor-refs-config""",
    "use --lora. Baton adapts only linear layers, so merge any other adapter into its base": "*lora*",
    "put a proxy in front of Baton, which serves HTTP on --host and --port, with --tls-cert": """
        *root-path middleware uds ssl-* grpc*""",
    "stop the node to free its GPUs, or start another with new weights. Routers move the requests": """
        *sleep* *checkpoint-prepare* enable-nccl-comm-suspend weight-transfer-config model-share-config
        enable-memory-saver""",
    "leave it out. Baton has no such feature, and runs no plugins": """
        *-cls *-plugin* model-class-overrides tool-server additional-config profiler-config aux-output-config
        engram-config diffusion-config watermark-config enable-return-* return-sampling-mask enable-trace-replay
        fingerprint-* dllm-*""",
}

_SWITCH_NAMES = """
    enable-* disable-* no-* skip-* async-scheduling fully-sharded-loras headless is-embedding log-requests sleep-on-idle
"""


def is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def reason_in(table: dict[str, str], name: str) -> str | None:
    return next((reason for reason, patterns in table.items() if is_among(name, patterns)), None)


def is_switch(name: str) -> bool:
    """Whether it takes no value. Otherwise a MODEL that follows the flag would be read as its value."""
    return is_among(name, _SWITCH_NAMES)
