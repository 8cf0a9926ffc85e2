"""What a request may choose, with vLLM's names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator, Field

from glisk.config.checks import require_between
from glisk.config.options import (
    Float,
    Int,
    ItemList,
    NonNegativeInt,
    PositiveInt,
    Seed,
    frozen_options,
    mutable_options,
)
from glisk.errors import InputError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_BAD_WORDS = 1024
MAX_STOP_LENGTH = 1024
MAX_PREDICTION_LENGTH = 1 << 20
MAX_PATTERN_SIZE = 8192


def _positive_or_all(count: int) -> int:
    if count < 1 and count != -1:
        raise ValueError(f"must be at least 1, or -1 for all that fits, not {count}")
    return count


Probability: TypeAlias = Annotated[Float, Field(ge=0, le=1)]
Penalty: TypeAlias = Annotated[Float, Field(ge=-2, le=2)]
LogprobCount: TypeAlias = Annotated[Int, Field(ge=0, le=MAX_LOGPROBS)]
PatternSize: TypeAlias = Annotated[Int, Field(ge=0, le=MAX_PATTERN_SIZE)]
Truncation: TypeAlias = Annotated[Int, AfterValidator(_positive_or_all)]


@frozen_options
class StructuredOutputsParams:
    """Constrains the answer. Give exactly one field."""

    json: Mapping[str, Any] | str | None = None  # A JSON schema.
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[ItemList[str], Field(min_length=1)] | None = None
    grammar: str | None = None  # Lark or GBNF.

    def __post_init__(self) -> None:
        given = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(value is not None for value in given) != 1:
            raise InputError(
                "structured_outputs takes just one of json, json_object, regex, choice, grammar"
            )


@frozen_options
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are `min_count` copies of a pattern. Sizes count tokens."""

    max_pattern_size: PatternSize = 0  # 0 turns it off.
    min_pattern_size: PatternSize = 0
    min_count: Annotated[Int, Field(ge=0, le=2**31)] = 0

    def __post_init__(self) -> None:
        if self.min_pattern_size > self.max_pattern_size:
            raise InputError("repetition_detection.min_pattern_size is over max_pattern_size")
        if self.max_pattern_size and self.min_count < 2:
            raise InputError("repetition_detection.min_count must be at least 2")


@mutable_options
class SamplingParams:
    """How to generate an answer; see docs/library.md. A request checks its own copy again."""

    n: Annotated[Int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: PositiveInt | None = None
    min_tokens: NonNegativeInt = 0
    temperature: Annotated[Float, Field(ge=0, le=1000)] = 1.0
    top_k: Annotated[Int, Field(ge=-1)] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    seed: Seed | None = None
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[Float, Field(ge=0.001, le=1000)] = 1.0
    logit_bias: Mapping[Int, Float] | None = None
    stop: str | ItemList[str] | None = None
    stop_token_ids: ItemList[Int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: LogprobCount | None = None
    structured_outputs: StructuredOutputsParams | None = None
    prediction: str | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    allowed_token_ids: Annotated[ItemList[Int], Field(min_length=1)] | None = None
    bad_words: ItemList[str] | None = None
    thinking_token_budget: NonNegativeInt | None = None
    truncate_prompt_tokens: Truncation | None = None
    prompt_logprobs: LogprobCount | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InputError(f"min_tokens is {self.min_tokens}, which is over max_tokens")
        # pydantic would make an error for each of a million wrong values.
        for bias in (self.logit_bias or {}).values():
            require_between("a logit_bias", bias, -100, 100)
        # pydantic measures only valid Unicode, and a client may send half of a surrogate pair.
        _require_texts("stop", self.stop_strings, MAX_STOP_STRINGS)
        _require_texts("bad_words", self.bad_words or (), MAX_BAD_WORDS)
        if len(self.prediction or "") > MAX_PREDICTION_LENGTH:
            raise InputError(
                f"prediction must be text of up to {MAX_PREDICTION_LENGTH:,} characters"
            )

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()


@frozen_options
class PoolingParams:
    """How to embed or score; see docs/retrieval.md."""

    dimensions: PositiveInt | None = None
    truncate_prompt_tokens: Truncation | None = None
    use_activation: bool | None = None
    instruction: str | None = None
    max_tokens_per_query: NonNegativeInt = 0  # 0 is no limit.
    max_tokens_per_doc: NonNegativeInt = 0


@dataclass(frozen=True)
class LoRARequest:
    """An adapter, by its folder or hub name. Its content identifies it, so the id is ignored."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


def _require_texts(name: str, texts: Sequence[str], limit: int) -> None:
    if len(texts) > limit or not all(0 < len(text) <= MAX_STOP_LENGTH for text in texts):
        raise InputError(f"{name} takes up to {limit} strings of 1 to {MAX_STOP_LENGTH} characters")
