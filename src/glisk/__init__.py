"""Glisk: a fast inference engine for vision-language models."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from glisk.config.params import SamplingParams, StructuredOutputsParams
    from glisk.errors import EngineError, GliskError, InputError, ModelError
    from glisk.llm import LLM, AsyncLLM
    from glisk.outputs.results import CompletionOutput, RequestOutput

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineError",
    "GliskError",
    "InputError",
    "ModelError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> object:
    """Imports on first use, so that `glisk --help` is instant."""
    if name in __all__:
        for home in ("errors", "outputs.results", "config.params", "llm"):
            module = importlib.import_module(f"glisk.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'glisk' has no attribute {name!r}")
