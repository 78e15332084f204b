"""What /metrics shows."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from relume.engine.engine import Engine
from relume.engine.pooling_engine import PoolingEngine
from relume.engine.request import Request
from relume.server.budget import MemoryBudget
from relume.types.metrics import PipelineMetrics

_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5)]


class Metrics:
    """A request is counted when it ends."""

    def __init__(self, requests: Callable[[], list[Request]], budget: MemoryBudget) -> None:
        self._requests, self._registry = requests, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._ended = self._counter("requests", "Prompts that have left the engine.", "outcome")
        self._refused = self._counter("errors", "Errors sent to clients.", "status")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts.")
        self._cached_tokens = self._counter("prefix_cache_hit_tokens", "Tokens of prompts that were not computed.")
        self._generated_tokens = self._counter("generated_tokens", "Tokens of answers.")
        self._preemptions = self._counter("preemptions", "Times that a request gave up its KV blocks.")
        self._graphs = self._counter("graph_cache", "Uses of the graph cache.", "event")
        self._graphs_counted: WeakKeyDictionary[Engine | PoolingEngine, dict[str, int]] = WeakKeyDictionary()
        self._loaded = self._gauge("model_loaded", "1 while a model is in memory.", "model")
        self._running = self._gauge("requests_running", "Prompts that have begun.")
        self._waiting = self._gauge("requests_waiting", "Prompts that wait for their first step.")
        self._kv_usage = self._gauge("kv_cache_usage_ratio", "The share of the KV cache that requests hold.")
        self._kv_size = self._gauge("kv_cache_size_bytes", "The most that the KV cache can hold.")
        self._gauge("queue_memory_bytes", "What requests hold of --queue-memory.").set_function(lambda: budget.held)
        self._first_token = self._histogram("time_to_first_token_seconds", "From a request's arrival.")
        self._next_token = self._histogram("time_between_tokens_seconds", "Between the steps that extend an answer.")

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, "relume", registry=self._registry)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(name, text, labels, "relume", registry=self._registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(name, text, namespace="relume", registry=self._registry, buckets=_SECONDS)

    def count_error(self, status: int) -> None:
        self._refused.labels(status).inc()

    def count_request(self, request: Request, arrived: float, server_failed: bool) -> None:
        """The engine only sees a request cancelled when the server ends it for a fault of its own."""
        stats, unfinished = request.stats, "failed" if server_failed else "cancelled"
        self._ended.labels({"FINISHED": "finished", "IGNORED": "failed"}.get(request.status.name, unfinished)).inc()
        self._prompt_tokens.inc(stats.prompt_tokens)
        self._cached_tokens.inc(stats.cached_tokens)
        self._generated_tokens.inc(stats.generated_tokens)
        self._preemptions.inc(stats.preemptions)
        if stats.steps:
            self._first_token.observe(stats.steps[0].ended - arrived)
        for before, after in pairwise(stats.steps):
            self._next_token.observe(after.ended - before.ended)

    def render(self, engines: Mapping[str, Engine | PoolingEngine | None]) -> bytes:
        """`engines` has None for a model that is not loaded."""
        begun = [request.stats.computed_tokens > 0 for request in self._requests()]
        self._running.set(sum(begun))
        self._waiting.set(len(begun) - sum(begun))
        held = size = 0.0
        for name, engine in engines.items():
            self._loaded.labels(name).set(engine is not None)
            if engine:
                now = engine.metrics()
                held += now.cache_usage / 100 * now.cache_size_in_bytes
                size += now.cache_size_in_bytes
                self._count_graphs(engine, now)
        self._kv_usage.set(held / size if size else 0)
        self._kv_size.set(size)
        return generate_latest(self._registry)

    def _count_graphs(self, engine: Engine | PoolingEngine, now: PipelineMetrics) -> None:
        totals = {"hit": now.graph_hits, "capture": now.graph_captures, "eviction": now.graph_evictions}
        for name, total in totals.items():
            self._graphs.labels(name).inc(total - self._graphs_counted.get(engine, {}).get(name, 0))
        self._graphs_counted[engine] = totals
