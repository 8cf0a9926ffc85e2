"""The kinds of work that a model can do, as vLLM calls them."""

import enum
from collections.abc import Set

from glisk.errors import InputError
from glisk.inputs.processor import InputProcessor
from glisk.models.config import DecoderConfig
from glisk.models.pooling import Pooling


class Task(enum.Enum):
    GENERATE = enum.auto()
    TRANSCRIBE = enum.auto()
    EMBED = enum.auto()
    SCORE = enum.auto()


def supported_tasks(
    config: DecoderConfig, input_processor: InputProcessor, pooling: Pooling | None
) -> frozenset[Task]:
    can_do = {
        Task.GENERATE: config.generates and not config.only_transcribes,
        Task.TRANSCRIBE: config.only_transcribes or "audio" in input_processor.media_kinds,
        Task.EMBED: pooling and not pooling.is_reranker,
        Task.SCORE: pooling,
    }
    return frozenset(task for task, is_supported in can_do.items() if is_supported)


def require_task(supported: Set[Task], task: Task) -> None:
    """Raises, with what to do instead, unless the model supports the task."""
    if task not in supported:
        raise InputError(f"this model {_obstacle(supported, task)}")


def _obstacle(supported: Set[Task], task: Task) -> str:
    if task is Task.TRANSCRIBE:
        return "cannot hear; nvidia/parakeet-tdt-0.6b-v3 is one that transcribes"
    if task is not Task.GENERATE:
        if Task.SCORE in supported:
            return "is a reranker: it scores pairs, and embeds nothing"
        return "is not loaded to embed or score; use --runner pooling"
    if supported == {Task.TRANSCRIBE}:
        routes = "/v1/audio/transcriptions, `glisk transcribe` or LLM.transcribe"
        return f"only transcribes: use {routes}"
    return "only embeds or scores: use /v1/embeddings, /v1/rerank, LLM.embed or LLM.score"
