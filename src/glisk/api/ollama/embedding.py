"""Ollama's routes for embeddings."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field

from glisk.api.dialect import PoolingWork, ServedModel
from glisk.api.ollama.protocol import ModelBody
from glisk.api.openai.pooling import require_count
from glisk.config.params import PoolingParams
from glisk.inputs.conversation import PromptOptions
from glisk.tasks.pooling.inputs import read_contents
from glisk.tasks.pooling.results import EmbeddingRequestOutput
from glisk.utils.types import Json


class EmbedBody(ModelBody):
    input: str | Annotated[list[str], Field(fail_fast=True)] = ""
    truncate: bool = False  # Ollama's own default would drop text unasked.
    dimensions: int | None = None

    ignored_fields: ClassVar[Any] = (*ModelBody.ignored_fields, "options")


class LegacyEmbedBody(EmbedBody):
    prompt: str = ""


def embed(model: ServedModel, body: EmbedBody) -> PoolingWork:
    """Embeds one text or several."""
    reply = partial(_reply, model.name, time.perf_counter_ns())
    if isinstance(body.input, list) and body.input:  # With none, a client only has a model loaded.
        require_count(body.input, "input")
    inputs = read_contents(body.input or [], "input", model.parser(), PromptOptions())
    limit = -1 if body.truncate else None
    params = PoolingParams(dimensions=body.dimensions, truncate_prompt_tokens=limit)
    return PoolingWork(inputs, params, reply, model.adapter)


def embed_legacy(model: ServedModel, body: LegacyEmbedBody) -> PoolingWork:
    """Embeds a prompt."""
    body.input = [body.prompt]
    return replace(embed(model, body), reply=_legacy_reply)


def _reply(name: str, began_ns: int, results: Sequence[EmbeddingRequestOutput]) -> Json:
    return {
        "model": name,
        "embeddings": [result.outputs.embedding for result in results],
        "total_duration": time.perf_counter_ns() - began_ns,
        "load_duration": 0,
        "prompt_eval_count": sum(len(result.prompt_token_ids) for result in results),
    }


def _legacy_reply(results: Sequence[EmbeddingRequestOutput]) -> Json:
    return {"embedding": results[0].outputs.embedding}
