"""Prometheus metrics, under vLLM's names where it has them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from glisk.engine.engine import Engine
from glisk.inputs.lazy_data import DataBudget
from glisk.runtime.stats import RequestStats
from glisk.server.admission import Admission
from glisk.step import CacheKind

# Three buckets to a decade: from 2 ms to 1,000 s, and from 1 to 100,000 tokens.
STEPS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
SECONDS_BUCKETS = [step / 1000 for step in STEPS if 2 <= step <= 1_000_000]
TOKEN_BUCKETS = [step for step in STEPS if step <= 100_000]
HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": "From arrival to the first token.",
    "vllm:inter_token_latency_seconds": "Between two tokens of an answer.",
    "vllm:request_time_per_output_token_seconds": "Mean time per token after the first.",
    "vllm:e2e_request_latency_seconds": "From arrival to the last token.",
    "vllm:request_prefill_time_seconds": "A request's time in the decoder, on its prompt.",
    "vllm:request_decode_time_seconds": "From the first token to the last.",
    "vllm:request_prompt_tokens": "Prompt tokens in a request.",
    "vllm:request_generation_tokens": "Generated tokens in a request.",
    "glisk:request_fetch_time_seconds": "A request's time fetching URLs.",
    "glisk:request_media_decode_time_seconds": "A request's time decoding media and tokenizing.",
    "glisk:request_tower_time_seconds": "A request's time in the vision tower.",
}


def public_name(model: str) -> str:
    """Returns a model's label. Metrics need no key, so they show no path."""
    return PurePath(model).name if PurePath(model).is_absolute() else model


class Metrics(Collector):
    """Histograms of finished requests, and the engine's gauges and counters at each scrape."""

    def __init__(
        self, model: str, engine: Engine, admission: Admission, budget: DataBudget
    ) -> None:
        model = public_name(model)
        self._model = model
        self._engine = engine
        self._admission = admission
        self._budget = budget
        registry = CollectorRegistry()
        self.registry = registry
        registry.register(self)
        ProcessCollector(registry=registry)
        self._histograms = {
            name.partition(":")[2]: Histogram(
                name,
                about,
                ["model_name"],
                registry=registry,
                buckets=TOKEN_BUCKETS if name.endswith("tokens") else SECONDS_BUCKETS,
            ).labels(model)
            for name, about in HISTOGRAMS.items()
        }
        labels = ["model_name", "finished_reason"]
        self._successes = Counter(
            "vllm:request_success", "Finished answers.", labels, registry=registry
        )
        self.add_token_gap = self._histograms["inter_token_latency_seconds"].observe

    def add(self, stats: RequestStats) -> None:
        """Counts a request of any task."""
        times = stats.times
        lengths = stats.answer_tokens
        per_token = times.generate_seconds / max(1, max(lengths) - 1)
        for reason in stats.finish_reasons:
            self._successes.labels(self._model, reason).inc()
        values = {
            "time_to_first_token_seconds": times.first_token_seconds,
            "request_time_per_output_token_seconds": per_token,
            "e2e_request_latency_seconds": times.first_token_seconds + times.generate_seconds,
            "request_prefill_time_seconds": times.prefill_seconds,
            "request_decode_time_seconds": times.generate_seconds,
            "request_prompt_tokens": stats.prompt_tokens,
            "request_generation_tokens": sum(lengths),
            "request_fetch_time_seconds": times.fetch_seconds,
            "request_media_decode_time_seconds": times.media_seconds,
            "request_tower_time_seconds": times.tower_seconds,
        }
        if not any(lengths):  # As for an embedding. A zero would flatter the mean.
            del values["request_time_per_output_token_seconds"]
        for name, value in values.items():
            self._histograms[name].observe(value)

    def collect(self) -> Iterator[Metric]:
        engine = self._engine
        stats = engine.stats
        kv = [group for kind, group in engine.caches.groups.items() if kind is not CacheKind.STATE]
        usage = max((group.pool.held / group.pool.size for group in kv), default=0)
        running = len(engine.scheduler.running)
        gauges = {
            "vllm:num_requests_running": ("Sequences that hold KV blocks.", running),
            "vllm:num_requests_waiting": ("Sequences that wait.", len(engine.sequences) - running),
            "vllm:kv_cache_usage_perc": ("The share of KV blocks held, up to 1.", usage),
            "glisk:queued_requests": ("Unfinished HTTP requests.", self._admission.requests),
            "glisk:queued_bytes": ("Their bodies and downloads.", self._admission.bytes),
            "glisk:decoding_pixel_bytes": ("Reserved by decoders.", self._budget.reserved_bytes),
            "glisk:held_pixel_bytes": ("Decoded, and kept for the tower.", self._budget.held_bytes),
            "glisk:encoder_cache_bytes": ("Embeddings held.", engine.embeddings.bytes),
            "glisk:encoder_cache_pinned": ("Pieces that requests hold.", engine.embeddings.pinned),
        }
        counters = {
            "vllm:prompt_tokens": ("Prompt tokens admitted.", stats.prefix_queries),
            "vllm:generation_tokens": ("Tokens generated.", stats.generated_tokens),
            "vllm:prefix_cache_queries": ("Tokens looked up.", stats.prefix_queries),
            "vllm:prefix_cache_hits": ("Tokens found.", stats.prefix_hits),
            "vllm:num_preemptions": ("Sequences preempted.", stats.preemptions),
            "vllm:spec_decode_num_drafts": ("Drafts checked.", stats.drafts),
            "vllm:spec_decode_num_draft_tokens": ("Their tokens.", stats.draft_tokens),
            "vllm:spec_decode_num_accepted_tokens": ("Those kept.", stats.accepted_draft_tokens),
            "glisk:piece_hits": ("Pieces found in the encoder cache.", stats.piece_hits),
            "glisk:pieces_encoded": ("Pieces that the tower encoded.", stats.pieces_encoded),
            "glisk:pieces_loaded": ("Pieces from a tier or an encoder.", stats.pieces_loaded),
            "glisk:blocks_loaded": ("KV blocks from a tier.", stats.blocks_loaded),
            "glisk:tower_seconds": ("Engine time in the tower.", stats.tower_seconds),
            "glisk:prefill_seconds": ("Engine time on prompts.", stats.prefill_seconds),
            "glisk:generate_seconds": ("Engine time on answers.", stats.generate_seconds),
        }
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (about, value) in values.items():
                family = kind(name, about, labels=["model_name"])
                family.add_metric([self._model], value)
                yield family


class MergedMetrics(Collector):
    """The metrics of several processes, each with the labels that tell it from the others."""

    def __init__(self, sources: Sequence[tuple[Mapping[str, str], str]]) -> None:
        self._sources = sources

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for labels, text in self._sources:
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels.update(labels)
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return families.values()

    def text(self) -> bytes:
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)
