"""The routes and errors of Ollama's API."""

import hashlib
import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from glisk.api import bodies
from glisk.api.catalog import Catalog, Listing
from glisk.api.dialect import Dialect, GenerateWork, HttpRequest, PoolingWork, ServedModel
from glisk.api.ollama.protocol import (
    ChatBody,
    EmbedBody,
    GenerateBody,
    LegacyEmbedBody,
    PullBody,
    ShowBody,
)
from glisk.api.ollama.replies import OllamaReply, json_line, unloaded
from glisk.api.openai import protocol
from glisk.api.openai.completions import as_chat_request
from glisk.api.openai.pooling import require_count
from glisk.api.translation import file_part
from glisk.config.params import PoolingParams
from glisk.inputs.conversation import PromptOptions, RawPrompt
from glisk.inputs.media import Media
from glisk.loading.tasks import Task
from glisk.runtime.request import Request
from glisk.tasks.pooling.inputs import read_contents
from glisk.tasks.pooling.results import EmbeddingRequestOutput
from glisk.utils.types import Json

log = logging.getLogger(__name__)

VERSION = "0.12.11"  # Of Ollama, by which clients decide what they may send.
NEVER = "2999-01-01T00:00:00Z"


def chat(model: ServedModel, body: ChatBody) -> GenerateWork | Json:
    """Answers a conversation."""

    reply = OllamaReply(model, body)
    if not body.messages:
        return reply.loaded()
    request = as_chat_request(model, body.as_chat(body.messages) | {"tools": body.tools})
    return GenerateWork([request], reply)


def generate(model: ServedModel, body: GenerateBody) -> GenerateWork | Json:
    """Answers a prompt. A raw one gets no template."""

    reply = OllamaReply(model, body)
    if not body.prompt and not body.images:
        return reply.loaded()
    if body.raw:
        return GenerateWork([_raw_request(model, body)], reply)
    return GenerateWork([as_chat_request(model, body.as_chat(body.messages))], reply)


def _raw_request(model: ServedModel, body: GenerateBody) -> Request:
    parser = model.parser()
    parts = (parser.part(file_part(image), f"images[{i}]") for i, image in enumerate(body.images))
    media = [part for part in parts if isinstance(part, Media)]
    params = bodies.validate_body(protocol.SamplingBody, body.sampling_fields()).sampling_params(
        model.runtime.sampling_defaults, logprobs=body.top_logprobs if body.logprobs else None
    )
    return Request(RawPrompt(body.prompt, PromptOptions(), media), params, adapter=model.adapter)


def embed(model: ServedModel, body: EmbedBody) -> PoolingWork:
    """Embeds one text or several."""
    reply = partial(_embed_reply, model, time.perf_counter_ns())
    if isinstance(body.input, list) and body.input:  # With none, a client only has a model loaded.
        require_count(body.input, "input")
    inputs = read_contents(body.input or [], "input", model.parser(), PromptOptions())
    limit = -1 if body.truncate else None
    params = PoolingParams(dimensions=body.dimensions, truncate_prompt_tokens=limit)
    return PoolingWork(inputs, params, reply, model.adapter)


def embed_legacy(model: ServedModel, body: LegacyEmbedBody) -> PoolingWork:
    """Embeds a prompt."""
    body.input = [body.prompt]
    return replace(embed(model, body), reply=partial(_legacy_reply, model))


def _note_cuts(model: ServedModel, results: Sequence[EmbeddingRequestOutput]) -> None:
    limit = model.runtime.input_processor.max_length
    if count := sum(len(result.prompt_token_ids) >= limit for result in results):
        log.warning(
            "%d of %d inputs fill the context of %d tokens, where they are cut.",
            count,
            len(results),
            limit,
        )


def _embed_reply(
    model: ServedModel, began_ns: int, results: Sequence[EmbeddingRequestOutput]
) -> Json:
    _note_cuts(model, results)
    return {
        "model": model.name,
        "embeddings": [result.outputs.embedding for result in results],
        "total_duration": time.perf_counter_ns() - began_ns,
        "load_duration": 0,
        "prompt_eval_count": sum(len(result.prompt_token_ids) for result in results),
    }


def _legacy_reply(model: ServedModel, results: Sequence[EmbeddingRequestOutput]) -> Json:
    _note_cuts(model, results)
    return {"embedding": results[0].outputs.embedding}


def list_models(catalog: Catalog, http: HttpRequest) -> Json:
    """Lists the served models under each of their names, and their adapters."""
    return {"models": [_card(catalog, *each) for each in catalog.by_name()]}


def list_running(catalog: Catalog, http: HttpRequest) -> Json:
    """Lists the models that are loaded."""
    return {"models": [_running(catalog, each) for each in catalog.listings if each.is_loaded]}


def _running(catalog: Catalog, listing: Listing) -> Json:
    about = listing.description
    size = about.memory_bytes or about.file_bytes
    return _card(catalog, listing.names[0], listing) | {
        "size": size,
        "size_vram": size if about.is_on_gpu else 0,
        "expires_at": _timestamp(listing.leaves_at) if listing.leaves_at else NEVER,
        "context_length": about.max_length,
    }


def show(catalog: Catalog, body: ShowBody) -> Json:
    """Says what a model can do."""
    listing = catalog.find(body.model or body.name)
    about = listing.description
    capabilities = {
        "completion": Task.GENERATE in about.tasks,
        "tools": Task.GENERATE in about.tasks,
        "embedding": Task.EMBED in about.tasks,
        "vision": "image" in about.media_kinds,
        "thinking": about.thinks,
    }
    card = _card(catalog, listing.names[0], listing)
    return {
        "details": card["details"],
        "modified_at": card["modified_at"],
        "capabilities": [name for name, has in capabilities.items() if has],
        "model_info": {
            "general.architecture": about.model_type,
            "general.parameter_count": about.parameters,
            f"{about.model_type}.context_length": about.max_length,
        },
        **dict.fromkeys(["modelfile", "parameters", "template"], ""),
    }


def pull(catalog: Catalog, body: PullBody) -> Json:
    """Downloads a model that is served, or with --allow-pulls any of the hub's."""
    catalog.find(body.model or body.name)
    return {"status": "success"}


def version(catalog: Catalog, http: HttpRequest) -> Json:
    """Returns the version of Ollama whose API this is. /version has Glisk's own."""
    return {"version": VERSION}


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _card(catalog: Catalog, name: str, listing: Listing) -> Json:
    about = listing.description
    identity = listing.names[0], about.model_type, about.parameters, about.file_bytes
    billions = about.parameters / 1e9
    return {
        "name": name,
        "model": name,
        "modified_at": _timestamp(catalog.created),
        "size": about.file_bytes,
        "digest": hashlib.sha256(ascii(identity).encode()).hexdigest(),
        "details": {
            "family": about.model_type,
            "families": [about.model_type],
            "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{billions * 1000:.0f}M",
            "quantization_level": about.dtype,
        },
    }


OLLAMA = Dialect(
    routes={
        ("POST", "/api/chat"): chat,
        ("POST", "/api/generate"): generate,
        ("POST", "/api/embed"): embed,
        ("POST", "/api/embeddings"): embed_legacy,
        ("POST", "/api/show"): show,
        ("POST", "/api/pull"): pull,
        ("GET", "/api/tags"): list_models,
        ("GET", "/api/ps"): list_running,
        ("GET", "/api/version"): version,
    },
    error_body=lambda _, message: {"error": message},
    stream_error=lambda _, message: json_line({"error": message}),
    unloaded=unloaded,
)
