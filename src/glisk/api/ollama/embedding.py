"""Ollama's routes for embeddings."""

import time
from typing import Annotated, Any, ClassVar

from pydantic import Field

from glisk.api import bodies
from glisk.api.dialect import HttpRequest, PoolingWork, ServedModel
from glisk.api.ollama.protocol import ModelBody
from glisk.api.openai.pooling import require_count
from glisk.config.params import PoolingParams
from glisk.inputs.conversation import PromptOptions
from glisk.tasks.pooling.inputs import read_contents
from glisk.tasks.pooling.pooler import Pooler
from glisk.utils.types import Json


class EmbedBody(ModelBody):
    input: str | Annotated[list[str], Field(fail_fast=True)] = ""
    truncate: bool = False  # Ollama's own default would drop text unasked.
    dimensions: int | None = None

    ignored_fields: ClassVar[Any] = (*ModelBody.ignored_fields, "options")


class OlderEmbedBody(EmbedBody):
    prompt: str = ""


def embed(model: ServedModel, call: HttpRequest) -> PoolingWork:
    """Embeds one text or several."""
    return _embed(*bodies.read_body(model, call, EmbedBody), is_older=False)


def embed_one(model: ServedModel, call: HttpRequest) -> PoolingWork:
    """Embeds a prompt."""
    model, body = bodies.read_body(model, call, OlderEmbedBody)
    body.input = [body.prompt]
    return _embed(model, body, is_older=True)


def _embed(model: ServedModel, body: EmbedBody, *, is_older: bool) -> PoolingWork:
    """No input only asks for the model to be loaded."""
    began = time.perf_counter_ns()
    if isinstance(body.input, list) and body.input:
        require_count(body.input, "input")
    reader = model.runtime.input_processor.parser(trusted=False)
    inputs = read_contents(body.input or [], "input", reader, PromptOptions())
    limit = -1 if body.truncate else None

    def answer(pooler: Pooler) -> Json:
        results = pooler.embed(inputs)
        if is_older:
            return {"embedding": results[0].outputs.embedding}
        return {
            "model": model.names[0],
            "embeddings": [result.outputs.embedding for result in results],
            "total_duration": time.perf_counter_ns() - began,
            "load_duration": 0,
            "prompt_eval_count": sum(len(result.prompt_token_ids) for result in results),
        }

    params = PoolingParams(dimensions=body.dimensions, truncate_prompt_tokens=limit)
    return PoolingWork(inputs, params, answer, model.adapter)
