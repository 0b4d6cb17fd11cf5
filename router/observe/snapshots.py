"""What one worker of a router tells the others of its own state, for /metrics, /ranks and the status page."""

from collections import Counter
from collections.abc import Callable

from metrics.exposition import render
from router.dispatch.dispatcher import Dispatcher
from router.observe.history import History
from router.observe.request_log import RequestLog
from router.workers import Snapshot, Topic


class Snapshots:
    def __init__(
        self, dispatcher: Dispatcher, request_log: RequestLog, history: History, tenants_file: Callable[[], bytes]
    ) -> None:
        self._dispatcher, self._request_log, self._history = dispatcher, request_log, history
        self._tenants_file = tenants_file

    def take(self, topic: Topic, since: int) -> Snapshot:
        match topic:
            case "tenants":
                return Snapshot(tenants=self._tenants_file())
            case "ranks":
                return Snapshot(in_flight=self._in_flight())
            case "status":
                records, history = self._request_log.records(), self._history.since(since)
                return Snapshot("", self._in_flight(), *self._waiting_and_running(), records=records, history=history)
            case "metrics":
                return self._metrics()

    def _in_flight(self) -> dict[str, int]:
        return {address: len(rank.tasks) for address, rank in self._dispatcher.registry.ranks.items() if rank.live}

    def _waiting_and_running(self) -> tuple[dict[str, int], dict[str, int]]:
        """Requests, by model. A preview is a part of its image's request."""
        dispatcher = self._dispatcher
        states, queues, models = dispatcher.request_states.values(), dispatcher.queues, dispatcher.registry.models
        open_requests = Counter(state.request.model.base for state in states if not state.is_preview)
        waiting = {name: sum(not state.is_preview for state in queues.get(name, ())) for name in models}
        return waiting, {name: open_requests[name] - count for name, count in waiting.items()}

    def _metrics(self) -> Snapshot:
        metrics, (waiting, running) = self._dispatcher.metrics, self._waiting_and_running()
        for name in waiting:
            self._dispatcher.tracker.metrics_of(name)  # creates the model's series, at zero
            metrics.waiting.labels(name).set(waiting[name])
            metrics.running.labels(name).set(running[name])
        snapshot = Snapshot(render(metrics.registry))
        for request, state in self._dispatcher.request_states.items():
            if request.lora:
                (snapshot.running_loras if state.tasks else snapshot.waiting_loras).add(request.model.name)
        return snapshot
