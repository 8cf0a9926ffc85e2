"""What a request may choose, with vLLM's names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from glisk.config.checks import require_between, require_whole
from glisk.errors import InputError

MOST_CHOICES = 128
MOST_LOGPROBS = 20
MOST_STOPS = 64
MOST_BAD_WORDS = 1024
LONGEST_STOP = 1024
LONGEST_PREDICTION = 1 << 20
LONGEST_PATTERN = 8192


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Constrains the answer. Give exactly one field."""

    json: str | Mapping[str, Any] | None = None  # A JSON schema.
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF.

    def __post_init__(self) -> None:
        given = (self.json, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(value is not None for value in given) != 1:
            raise InputError(
                "structured_outputs takes just one of json, json_object, regex, choice, grammar"
            )
        if self.choice is not None and (isinstance(self.choice, str) or not self.choice):
            raise InputError("structured_outputs.choice must be a list of one or more strings")


@dataclass(frozen=True, kw_only=True)
class RepetitionDetectionParams:
    """Ends an answer whose last tokens are `min_count` copies of a pattern. Sizes count tokens."""

    max_pattern_size: int = 0  # 0 turns it off.
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        name = "repetition_detection.{}".format
        require_whole(name("max_pattern_size"), self.max_pattern_size, 0, LONGEST_PATTERN)
        require_whole(name("min_pattern_size"), self.min_pattern_size, 0, self.max_pattern_size)
        require_whole(name("min_count"), self.min_count, 2 if self.max_pattern_size else 0, 2**31)


@dataclass(unsafe_hash=True, kw_only=True)
class SamplingParams:
    """docs/library.md describes each field. A request takes a copy, and checks it again."""

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    prediction: str | None = None
    repetition_detection: RepetitionDetectionParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        require_whole("n", self.n, 1, MOST_CHOICES)
        if self.max_tokens is not None:
            require_whole("max_tokens", self.max_tokens, 1)
        require_whole("min_tokens", self.min_tokens, 0, self.max_tokens or float("inf"))
        require_between("temperature", self.temperature, 0, 1000)
        require_whole("top_k", self.top_k, -1)
        require_between("top_p", self.top_p, 0, 1)
        require_between("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            require_whole("seed", self.seed, -(2**63), 2**64 - 1)
        require_between("presence_penalty", self.presence_penalty, -2, 2)
        require_between("frequency_penalty", self.frequency_penalty, -2, 2)
        require_between("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        for bias in (self.logit_bias or {}).values():
            require_between("a logit_bias", bias, -100, 100)
        if self.logprobs is not None:
            require_whole("the number of logprobs", self.logprobs, 0, MOST_LOGPROBS)
        if self.prompt_logprobs is not None:
            require_whole("prompt_logprobs", self.prompt_logprobs, 0, MOST_LOGPROBS)
        _require_texts("stop", self.stop_strings, MOST_STOPS)
        _require_texts("bad_words", self.bad_words or (), MOST_BAD_WORDS)
        if self.allowed_token_ids is not None and not len(self.allowed_token_ids):
            raise InputError("allowed_token_ids is empty")
        if self.thinking_token_budget is not None:
            require_whole("thinking_token_budget", self.thinking_token_budget, 0)
        if self.truncate_prompt_tokens not in (None, -1):
            require_whole("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        prediction = "" if self.prediction is None else self.prediction
        if not isinstance(prediction, str) or len(prediction) > LONGEST_PREDICTION:
            raise InputError(f"prediction must be text of up to {LONGEST_PREDICTION:,} characters")
        if not isinstance(self.repetition_detection, RepetitionDetectionParams | None):
            raise InputError("repetition_detection must be a RepetitionDetectionParams")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """docs/retrieval.md describes each field."""

    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    instruction: str | None = None

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            require_whole("dimensions", self.dimensions, 1)
        if self.truncate_prompt_tokens not in (None, -1):
            require_whole("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if not isinstance(self.instruction, str | None):
            raise InputError("instruction must be a string")


@dataclass(frozen=True)
class LoRARequest:
    """An adapter's folder or hub name. It is known by its content, so the number has no effect."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


def _require_texts(name: str, texts: Sequence[str], most: int) -> None:
    all_valid = all(isinstance(text, str) and 0 < len(text) <= LONGEST_STOP for text in texts)
    if isinstance(texts, str) or len(texts) > most or not all_valid:
        raise InputError(f"{name} takes up to {most} strings of 1 to {LONGEST_STOP} characters")
