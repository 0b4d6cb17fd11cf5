"""What a router counts."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from metrics.buckets import SECONDS


class RouterMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()  # this process's own requests; summed over the router's workers
        self.shared_registry = CollectorRegistry()  # the ranks' state; the same in every worker, so not summed

        def counter(name: str, text: str, *more: str) -> Counter:
            return Counter(f"baton_{name}", text, ("model", *more), registry=self.registry)

        def gauge(name: str, text: str, *more: str, registry: CollectorRegistry = self.registry) -> Gauge:
            return Gauge(f"baton_{name}", text, ("model", *more), registry=registry)

        def seconds(name: str, text: str, *more: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", text, ("model", *more), registry=self.registry, buckets=SECONDS)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token")
        self.gap = seconds("inter_token_latency", "Between two tokens of a request")
        self.end_to_end = seconds("e2e_request_latency", "From a request's arrival to its last result")
        self.queue_time = seconds("request_queue_time", "From a request's arrival until a rank starts on it")
        self.stage_time = seconds("request_stage_time", "Time that a request spent in a stage", "stage")
        self.handoff_time = seconds("handoff", "From a stage's end until the next rank has its tensors", "transport")
        self.recovery_time = seconds("recovery_pause", "From the last result before a recovery to the first after it")
        self.handoff_bytes = counter("handoff_bytes", "Bytes handed from rank to rank", "transport")
        self.requests = counter("requests", "Sequences and images that have ended", "outcome")
        self.retries = counter("retries", "Attempts given up, and made again", "cause")
        self.prompt_tokens = counter("prompt_tokens", "Tokens in the prompts that were served")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that no rank had to compute")
        self.output_tokens = counter("generation_tokens", "Tokens generated")
        self.video_frames = counter("video_frames", "Frames of the videos that were finished")
        self.checkpoint_bytes = counter("checkpoint_bytes", "Bytes of the denoising checkpoints that ranks sent")
        self.waiting = gauge("requests_waiting", "Requests in this router's queue")
        self.running = gauge("requests_running", "Requests that this router has placed on ranks")
        self.routable = gauge("model_ready", "1 while the model has a whole route", registry=self.shared_registry)
        self.ranks = gauge("ranks", "Ranks that this router knows", "role", "state", registry=self.shared_registry)
        self.tenant_requests = counter("tenant_requests", "Sequences and images that have ended", "tenant", "outcome")
        self.tenant_tokens = counter("tenant_tokens", "Tokens of the requests that have ended", "tenant", "kind")
        self.limited = Counter(
            "baton_tenant_limited",
            "HTTP requests that a tenant's limit refused",
            ("tenant", "limit"),
            registry=self.registry,
        )
        self.broken_files = Gauge(
            "baton_file_broken",
            "1 while a watched file is broken, and its last good version is in use",
            ("file",),
            registry=self.shared_registry,
        )
        self.dropped_connections = Counter(
            "baton_dropped_connections",
            "Connections that the router closed or refused",
            ("cause",),
            registry=self.registry,
        )
