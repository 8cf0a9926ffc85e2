"""The routes for embeddings, as OpenAI and vLLM have them, and vLLM's for scores and reranking."""

import base64
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import numpy as np
from pydantic import AliasChoices, Field

from glisk.api.dialect import PoolingWork, ServedModel
from glisk.api.openai.protocol import PromptBody, TokenIds
from glisk.config.params import PoolingParams
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.processor import TRUNCATABLE_CHARACTERS
from glisk.loading.description import Job
from glisk.media.limits import require_at_most
from glisk.prompt.tokenizer import Tokenizer
from glisk.tasks.pooling.inputs import PromptInput, read_content, read_contents
from glisk.tasks.pooling.results import EmbeddingRequestOutput, ScoringRequestOutput
from glisk.utils.types import Json

Embeddings: TypeAlias = Sequence[EmbeddingRequestOutput]
Scores: TypeAlias = Sequence[ScoringRequestOutput]

Messages: TypeAlias = Annotated[list[dict[str, Any]], Field(fail_fast=True)]
Inputs: TypeAlias = Annotated[list[str | TokenIds | Messages], Field(fail_fast=True)]

MAX_INPUTS = 2048


class PoolingBody(PromptBody):
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    instruction: str | None = None
    dimensions: int | None = None
    priority: int = 0
    max_tokens_per_query: int = 0
    max_tokens_per_doc: int = 0
    chat_template_kwargs: dict[str, Any] | None = None

    job: ClassVar = Job.RERANKING
    neutral_values: ClassVar[Mapping[str, object]] = {
        "embed_dtype": "float32",
        "endianness": "native",
        "truncation_side": "right",
        "return_documents": True,
    }

    @property
    def options(self) -> PromptOptions:
        names = [*PromptBody.__annotations__, "chat_template_kwargs"]
        return PromptOptions(**{name: getattr(self, name) for name in names})

    @property
    def params(self) -> PoolingParams:
        fields = {name: getattr(self, name) for name in PoolingParams.__annotations__}
        in_template = (self.chat_template_kwargs or {}).get("instruction")  # As vLLM's take it.
        fields["instruction"] = self.instruction or in_template
        return PoolingParams(**fields)


class EmbeddingBody(PoolingBody):
    job: ClassVar = Job.EMBEDDING

    input: str | TokenIds | Messages | Inputs | None = None
    messages: Any = None
    encoding_format: Literal["float", "base64"] = "float"
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class ScoreBody(PoolingBody):
    queries: Any = Field(validation_alias=AliasChoices("text_1", "data_1", "queries"))
    documents: Any = Field(validation_alias=AliasChoices("text_2", "data_2", "documents", "items"))


class RerankBody(PoolingBody):
    query: Any
    documents: Any
    top_n: int = Field(0, ge=0)
    return_documents: bool = True


def embeddings(model: ServedModel, body: EmbeddingBody) -> PoolingWork:
    """Embeds texts, token ids, or a conversation with its files."""
    inputs = _embedding_inputs(model, body)
    reply = partial(_embeddings_reply, model, body.encoding_format == "base64")
    return PoolingWork(inputs, body.params, reply, model.adapter, body.priority)


def score(model: ServedModel, body: ScoreBody) -> PoolingWork:
    """Scores one query against each document, or each query against its own."""
    queries = _contents(model, body, body.queries, "text_1")
    documents = _contents(model, body, body.documents, "text_2")
    reply = partial(_scores_reply, model)
    return PoolingWork(documents, body.params, reply, model.adapter, body.priority, queries)


def rerank(model: ServedModel, body: RerankBody) -> PoolingWork:
    """Sorts documents by how well they answer a query."""
    query = read_content(body.query, "query", model.parser(), body.options)
    documents = _contents(model, body, body.documents, "documents")
    reply = partial(_rerank_reply, model, body)
    return PoolingWork(documents, body.params, reply, model.adapter, body.priority, [query])


def _embeddings_reply(model: ServedModel, as_base64: bool, results: Embeddings) -> Json:
    vectors = [result.outputs.embedding for result in results]
    data = [
        {"object": "embedding", "index": index, "embedding": _base64(v) if as_base64 else v}
        for index, v in enumerate(vectors)
    ]
    return _head("embd", model, results) | {"object": "list", "data": data}


def _scores_reply(model: ServedModel, results: Scores) -> Json:
    data = [
        {"object": "score", "index": index, "score": result.outputs.score}
        for index, result in enumerate(results)
    ]
    return _head("score", model, results) | {"object": "list", "data": data}


def _rerank_reply(model: ServedModel, body: RerankBody, results: Scores) -> Json:
    given = body.documents if isinstance(body.documents, list) else [body.documents]
    order = sorted(range(len(results)), key=lambda index: -results[index].outputs.score)
    best = []
    for index in order[: body.top_n or None]:
        shown = {"document": _document(given[index])} if body.return_documents else {}
        best.append({"index": index, "relevance_score": results[index].outputs.score, **shown})
    return _head("rerank", model, results) | {"results": best}


def require_count(inputs: Sequence[object], name: str) -> None:
    if not inputs:
        raise InputError(f"{name} is empty")
    require_at_most(len(inputs), MAX_INPUTS, f"entries in {name}")


def _embedding_inputs(model: ServedModel, body: EmbeddingBody) -> list[PromptInput]:
    parser = model.parser()
    if (body.input is None) == (body.messages is None):
        raise InputError("give either input or messages")
    if body.input is None:
        return [_conversation(model, body, body.messages)]
    is_one = isinstance(body.input, str) or (body.input and isinstance(body.input[0], int | dict))
    entries: list[Any] = [body.input] if is_one else list(body.input)
    require_count(entries, "input")
    tokenizer = model.runtime.input_processor.tokenizer
    escape = tokenizer.escape

    def read(entry: str | list[Any]) -> PromptInput:
        if isinstance(entry, list) and entry and isinstance(entry[0], dict):
            return _conversation(model, body, entry)
        if not isinstance(entry, str):
            if body.add_special_tokens is not False:
                _require_own_ids(entry, tokenizer)
            return RawPrompt(entry, body.options)
        if body.add_special_tokens is False:
            require_at_most(len(entry), TRUNCATABLE_CHARACTERS, "characters in an input")
            return RawPrompt(escape(entry), body.options, add_special_tokens=False)
        return read_content(entry, "input", parser, body.options)

    return list(map(read, entries))


def _conversation(model: ServedModel, body: EmbeddingBody, messages: object) -> Conversation:
    opens = body.add_generation_prompt
    options = replace(
        body.options,
        add_generation_prompt=not body.continue_final_message if opens is None else opens,
        continue_final_message=body.continue_final_message,
    )
    return Conversation(model.parser().turns(messages), options, body.add_special_tokens)


def _require_own_ids(ids: Sequence[int], tokenizer: Tokenizer) -> None:
    """Refuses ids that have none of the tokens which this tokenizer puts around every text."""
    around, _ = tokenizer.encode_typed("")
    if ids and around and {ids[0], ids[-1]}.isdisjoint(around):
        raise InputError(
            "these token ids seem to be another tokenizer's, such as tiktoken's; send text (in "
            "LangChain, check_embedding_ctx_length=False), or if they are this model's, set "
            "add_special_tokens to false"
        )


def _contents(model: ServedModel, body: PoolingBody, given: Any, name: str) -> list[Conversation]:
    if isinstance(given, list):
        require_count(given, name)
    return read_contents(given, name, model.parser(), body.options)


def _document(given: Any) -> Json:
    if isinstance(given, str):
        return {"text": given}
    if isinstance(given, dict) and "text" in given:
        return given
    parts = given.get("content", given) if isinstance(given, dict) else given
    return {"multi_modal": parts if isinstance(parts, list) else [parts]}


def _base64(vector: list[float]) -> str:
    return base64.b64encode(np.array(vector, "<f4").tobytes()).decode()


def _head(prefix: str, model: ServedModel, results: Embeddings | Scores) -> Json:
    tokens = sum(len(result.prompt_token_ids) for result in results)
    return {
        "id": f"{prefix}-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": model.name,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
