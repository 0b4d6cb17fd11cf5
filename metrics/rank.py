"""What each rank counts. Its node's /metrics and its control socket both serve these."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from metrics.buckets import SECONDS, SIZES

LABELS = ("model", "role", "rank")


class _ExpertTokens(Collector):
    """The workers keep the counts, on their devices. They are added up only when they are scraped."""

    def __init__(self, labels: Callable[[], Sequence[str]], by_worker: Mapping[int, Sequence[int]]) -> None:
        self._labels, self._by_worker = labels, by_worker

    def collect(self) -> Iterator[Metric]:
        text = "Tokens routed to the expert of this number, over all layers, under --dp-attention or --cp"
        family = CounterMetricFamily("baton_rank_expert_tokens", text, labels=(*LABELS, "expert"))
        for expert, counts in enumerate(zip_longest(*self._by_worker.values(), fillvalue=0)):
            family.add_metric((*self._labels(), str(expert)), sum(counts))
        yield family


class RankMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()

        def counter(name: str, text: str, *more: str) -> Counter:
            return Counter(f"baton_rank_{name}", text, (*LABELS, *more), registry=self.registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"baton_rank_{name}", text, LABELS, registry=self.registry, buckets=buckets)

        self.batch_size = histogram("batch_size", "Requests in a step", SIZES)
        self.step_seconds = histogram("step_seconds", "Time that a step took", SECONDS)
        self.prefill_tokens = counter("prefill_tokens", "Prompt tokens computed here")
        self.decode_tokens = counter("decode_tokens", "Tokens sampled here")
        self.spec_drafts = counter("spec_drafts", "Times that a step verified a request's proposed tokens")
        self.spec_proposed = counter("spec_proposed_tokens", "Tokens proposed for a step to verify")
        self.spec_accepted = counter("spec_accepted_tokens", "Proposed tokens that equalled the model's own")
        self.cache_queries = counter("prefix_cache_query_tokens", "Prompt tokens looked up in the prefix cache")
        self.cache_hits = counter("prefix_cache_hit_tokens", "Prompt tokens found in the prefix cache")
        self.encoded_pictures = counter("encoded_pictures", "Pictures that went through the vision tower here")
        self.picture_hits = counter("picture_cache_hits", "Pictures whose embeddings were found in the cache")
        self.tier_hits = counter("tier_hit_tokens", "Of those found, the tokens that were restored from a tier", "tier")
        self.tier_restored_bytes = counter("tier_restored_bytes", "Bytes copied from a tier into the cache", "tier")
        self.tier_saved_bytes = counter("tier_saved_bytes", "Bytes written to a tier", "tier")
        self.tier_faults = counter("tier_faults", "Blocks or calls that a tier failed on", "tier", "cause")
        self.lora_page_ins = counter("lora_page_ins", "Times that a LoRA adapter was written into a slot")
        self.denoise_steps = counter("denoise_steps", "Denoising steps, counted once for each image in them")
        self.handoff_bytes = counter("handoff_bytes", "Bytes pulled from other ranks", "transport")
        self.returned = counter("returned_requests", "Requests given back to the router unfinished", "reason")

    def watch_experts(self, labels: Callable[[], Sequence[str]], by_worker: Mapping[int, Sequence[int]]) -> None:
        self.registry.register(_ExpertTokens(labels, by_worker))
