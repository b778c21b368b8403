"""What the router counts, under vLLM's names where vLLM has one. A request here is one sequence."""

from collections import Counter as Tally
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from deployments.router.jobs import Job
from deployments.router.link import Increments
from gemma_engine.types import EngineStats, TokenEvent

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600, 3600)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_TOKENS = (16, 64, 256, 512, 1024, 4096, 16384, 65536)
_MODEL = "model_name"
_KEY = "key_name"


class Meter:
    """One router's counts for one model."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str) -> Counter:
            return Counter(name, text, [_MODEL], registry=registry).labels(model)

        def histogram(name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(name, text, [_MODEL], registry=registry, buckets=buckets).labels(model)

        self.resumes = counter("gemma:resumes", "Sequences resumed after their replica was lost.")
        self.recomputed_tokens = histogram(
            "gemma:recomputed_tokens", "Tokens that a resumed sequence had to compute again.", _TOKENS
        )
        self.batch_sizes = histogram("gemma:router_batch_size", "Prompts in one call to a replica.", _SIZES)
        self.queue_times = histogram("vllm:request_queue_time_seconds", "Time in the router's queue.")
        self._prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached ones included.")
        self._new_tokens = counter("vllm:generation_tokens", "Generated tokens.")
        self._queries = counter("vllm:prefix_cache_queries", "Tokens that the prefix cache could have held.")
        self._hits = counter("vllm:prefix_cache_hits", "Tokens that it did hold.")
        self._preemptions = counter("vllm:num_preemptions", "For lack of pages.")
        self._loaded_tokens = counter("gemma:prefix_store_loaded_tokens", "Read from disk, not computed.")
        self._store_faults = counter("gemma:prefix_store_faults", "Reads and writes that failed.")
        self._first_token = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self._next_token = histogram(
            "vllm:inter_token_latency_seconds", "Between tokens, averaged by message."
        )
        self._latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self._endings = Counter(
            "vllm:request_success", "Sequences finished.", [_MODEL, "finished_reason"], registry=registry
        )

    def count_event(self, job: Job, event: TokenEvent, now: float) -> None:
        if job.last_event_at is None:
            self._first_token.observe(now - job.ticket.arrived)
            self._prompt_tokens.inc(len(job.request.prompt))
            self._queries.inc(len(job.request.prompt))
            self._hits.inc(event.cached_tokens)
        else:
            for _ in event.tokens:
                self._next_token.observe((now - job.last_event_at) / len(event.tokens))
        self._new_tokens.inc(len(event.tokens))

    def count_ending(self, job: Job, reason: str, now: float) -> None:
        self._endings.labels(self._model, reason).inc()
        self._latency.observe(now - job.ticket.arrived)

    def count_increments(self, increments: Increments) -> None:
        self._preemptions.inc(increments.preemptions)
        self._loaded_tokens.inc(increments.loaded_tokens)
        self._store_faults.inc(increments.store_faults)

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


class KeyMeter:
    """One router's counts by key and model. A request here is one HTTP request."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, [_KEY, _MODEL, *labels], registry=self._registry)

        self.prompt_tokens = counter("gemma:key_prompt_tokens", "Prompt tokens, cached ones included.")
        self.cached_tokens = counter("gemma:key_cached_tokens", "Prompt tokens that were cached.")
        self.generation_tokens = counter("gemma:key_generation_tokens", "Generated tokens.")
        self.refusals = counter("gemma:refusals", "Requests that were refused, or failed.", "reason")

    def collect(self) -> list[Metric]:
        return list(self._registry.collect())


def stale_keys_gauge(is_stale: bool) -> Metric:
    text = "Routers that cannot read their file of keys, and use its last good contents."
    return GaugeMetricFamily("gemma:stale_key_files", text, is_stale)


def replica_gauges(model: str, replicas: Sequence[EngineStats]) -> list[Metric]:
    """Asked of the replicas at each scrape, so that they count once however many routers there are."""
    pages = sum(stats.pages for stats in replicas)
    used = pages - sum(stats.free_pages for stats in replicas)
    return [
        _gauge("gemma:replicas", "Replicas that answer.", model, len(replicas)),
        _gauge(
            "vllm:num_requests_running",
            "Sequences in the replicas' batches.",
            model,
            sum(s.running for s in replicas),
        ),
        waiting_gauge(model, sum(stats.waiting for stats in replicas)),
        _gauge(
            "vllm:kv_cache_usage_perc",
            "Share of the pages that sequences hold, 0 to 1.",
            model,
            used / (pages or 1),
        ),
    ]


def exposition(families: Iterable[Metric]) -> bytes:
    """Prometheus's text format, with samples of equal name and labels added up."""
    merged: dict[str, Metric] = {}
    totals: dict[str, Tally[tuple]] = {}
    for family in families:
        merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        for sample in family.samples:
            if not sample.name.endswith("_created"):
                totals.setdefault(family.name, Tally())[sample.name, *sample.labels.items()] += sample.value  # type: ignore[assignment]
    for name, samples in totals.items():
        for (sample_name, *labels), value in samples.items():
            merged[name].add_sample(sample_name, dict(labels), value)
    return generate_latest(_Collected(list(merged.values())))


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def waiting_gauge(model: str, count: int) -> Metric:
    return _gauge("vllm:num_requests_waiting", "Sequences waiting, in routers and replicas.", model, count)


def _gauge(name: str, text: str, model: str, value: float) -> Metric:
    gauge = GaugeMetricFamily(name, text, labels=[_MODEL])
    gauge.add_metric([model], value)
    return gauge
