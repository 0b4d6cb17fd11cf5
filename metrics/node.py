"""What a node's engine counts."""

from prometheus_client import CollectorRegistry, Counter, Gauge

from metrics.rank import LABELS


class NodeMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.up = Gauge("baton_node_rank_up", "1 while the rank is started and warm", LABELS, registry=self.registry)
        self.restarts = Counter(
            "baton_node_rank_restarts", "Restarts of dead or stuck ranks", LABELS, registry=self.registry
        )
