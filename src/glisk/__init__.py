"""Glisk: a fast inference engine for vision-language models."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from glisk.config.params import (
        LoRARequest,
        PoolingParams,
        RepetitionDetectionParams,
        SamplingParams,
        StructuredOutputsParams,
    )
    from glisk.errors import EngineError, GliskError, InputError, ModelError
    from glisk.library.llm import LLM, AsyncLLM
    from glisk.outputs.results import CompletionOutput, RequestOutput
    from glisk.tasks.documents.conversion import Conversion, convert
    from glisk.tasks.extraction.extractor import Extraction
    from glisk.tasks.pooling.results import EmbeddingRequestOutput, ScoringRequestOutput
    from glisk.tasks.search.results import SearchResult
    from glisk.tasks.search.searcher import search
    from glisk.tasks.speech.transcript import Transcript
    from glisk.tasks.watch.observation import Observation

__version__ = "0.2.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Conversion",
    "EmbeddingRequestOutput",
    "EngineError",
    "Extraction",
    "GliskError",
    "InputError",
    "LoRARequest",
    "ModelError",
    "Observation",
    "PoolingParams",
    "RepetitionDetectionParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "SearchResult",
    "StructuredOutputsParams",
    "Transcript",
    "convert",
    "search",
]
_HOMES = """
    errors outputs.results tasks.pooling.results config.params tasks.speech.transcript
    tasks.watch.observation tasks.search.results library.llm tasks.documents.conversion
    tasks.search.searcher
""".split()


def __getattr__(name: str) -> object:
    """Imports on first use, so that `glisk --help` is instant."""
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"glisk.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'glisk' has no attribute {name!r}")
