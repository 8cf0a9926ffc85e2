"""Request bodies, checked field by field."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from glisk import json_text
from glisk.config.checks import require_shallow
from glisk.config.params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from glisk.errors import InputError
from glisk.inputs.conversation import PromptOptions

# Fields that never change a result.
HARMLESS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Fields that are not supported, and the value at which they do nothing.
NEUTRAL: dict[str, object] = {
    "add_special_tokens": False,
    "bad_words": [],
    "best_of": 1,
    "echo": False,
    "include_reasoning": True,
    "length_penalty": 1,
    "modalities": ["text"],
    "return_tokens_as_token_ids": False,
    "spaces_between_special_tokens": True,
    "suffix": "",
    "use_beam_search": False,
}


class Strict(BaseModel):
    """Null means absent."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if not cls._is_idle(key, value)}

    @classmethod
    def _is_idle(cls, key: str, value: object) -> bool:
        if value is None:
            return True
        return key not in cls.model_fields and (key in HARMLESS or NEUTRAL.get(key) == value)


class StreamOptions(Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Strict):
    definition: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Prediction(Strict):
    type: Literal["content"] = "content"
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class RepetitionDetection(Strict):
    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class Body(Strict):
    model: str | None = None


class PromptBody(Body):
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None


class ChatFields(PromptBody):
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def prompt_options(self) -> PromptOptions:
        return PromptOptions(
            **{name: getattr(self, name) for name in PromptOptions.__annotations__}
        )


class SamplingBody(PromptBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    priority: int = 0
    return_token_ids: bool = False
    return_metrics: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    prediction: Prediction | None = None
    repetition_detection: RepetitionDetection | None = None
    # From here on, SamplingParams checks the ranges and has the defaults.
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None

    def sampling_params(self, defaults: Mapping[str, Any], **chosen: Any) -> SamplingParams:
        """Lays the body's fields over `defaults`, and `chosen` over both. None is no choice."""
        names = SamplingParams.__annotations__.keys() - {"logprobs", "structured_outputs"}
        given = {name: getattr(self, name) for name in names}
        given["prediction"] = self.prediction.text if self.prediction else None
        if patterns := self.repetition_detection:
            given["repetition_detection"] = RepetitionDetectionParams(**patterns.model_dump())
        given["stop"] = self.stop or None
        given["structured_outputs"] = self._constraint()
        params = dict(defaults)
        for layer in (given, chosen):
            params |= {name: value for name, value in layer.items() if value is not None}
        return SamplingParams(**params)

    def _constraint(self) -> StructuredOutputsParams | None:
        form = self.response_format
        given = self.structured_outputs
        if form is None or form.type == "text":
            return StructuredOutputsParams(**given.model_dump(by_alias=True)) if given else None
        if given:
            raise InputError("give response_format or structured_outputs, not both")
        if form.type == "json_object":
            return StructuredOutputsParams(json_object=True)
        if form.json_schema is None:
            raise InputError("response_format of type json_schema needs json_schema")
        return StructuredOutputsParams(json=form.json_schema.definition)


class ChatBody(SamplingBody, ChatFields):
    messages: Any
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True


Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


class CompletionBody(SamplingBody):
    prompt: str | Ids | Annotated[list[str | Ids], Field(fail_fast=True)]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True


class TokenizeBody(ChatFields):
    prompt: str | None = None
    messages: Any = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeBody(Body):
    tokens: Ids


Parsed = TypeVar("Parsed", bound=Body)


def parse(kind: type[Parsed], raw: bytes | bytearray) -> Parsed:
    data = json_text.parse(raw, "the body")
    require_shallow(data, json_text.DEPTH, "the body")
    return validate(kind, data)


def validate(kind: type[Parsed], data: object) -> Parsed:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        # A union's branches show up as steps like "list[str]" and "str".
        steps = [str(s) for s in first["loc"] if "[" not in str(s) and s not in ("str", "int")]
        field = ".".join(steps)[:100] or "the body"
        if first["type"] == "extra_forbidden":
            raise InputError(f"the field {field} is not supported") from None
        raise InputError(f"{field}: {first['msg']}") from None
