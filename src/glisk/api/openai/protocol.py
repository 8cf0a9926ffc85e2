"""Request bodies, checked field by field."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, StrictInt, model_validator

from glisk.api import bodies
from glisk.config.params import RepetitionDetectionParams, SamplingParams, StructuredOutputsParams
from glisk.errors import InputError
from glisk.inputs.conversation import PromptOptions
from glisk.runtime.sampling_defaults import SamplingDefaults

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

IGNORED_FIELDS = {
    *"metadata prediction request_id safety_identifier service_tier store user".split(),
    *"prompt_cache_key prompt_cache_options prompt_cache_retention verbosity".split(),
    # Of vLLM, llama.cpp and Ollama.
    *"guided_decoding_backend stream_interval cache_prompt id_slot timings_per_token".split(),
    *"return_progress keep_alive".split(),
}
NEUTRAL_VALUES: dict[str, object] = {
    "add_special_tokens": False,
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
REPLACEMENTS = {
    "best_of": "n",
    "chat_template": "--chat-template",
    "function_call": "tool_choice",
    "functions": "tools",
    "grammar": "structured_outputs.grammar",
    "json_schema": "structured_outputs.json",
    "logits_processors": "logit_bias, bad_words or repetition_detection",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "enable_thinking": "reasoning_effort, or chat_template_kwargs.enable_thinking",
}


class OpenAIModel(bodies.StrictModel):
    """A JSON object in OpenAI's API, with the fields that its clients send and Glisk ignores."""

    ignored_fields: ClassVar[Collection[str]] = IGNORED_FIELDS
    neutral_values: ClassVar[Mapping[str, object]] = NEUTRAL_VALUES
    replacements: ClassVar[Mapping[str, str]] = REPLACEMENTS


class StreamOptions(OpenAIModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class JsonSchema(OpenAIModel):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(OpenAIModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(OpenAIModel):
    definition: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class TextPart(OpenAIModel):
    type: Literal["text"]
    text: str


class Prediction(OpenAIModel):
    type: Literal["content"] = "content"
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class RepetitionDetection(OpenAIModel):
    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0


class OpenAIBody(OpenAIModel, bodies.Body):
    """The body of any of OpenAI's routes."""


class PromptBody(OpenAIBody):
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None


class ChatFields(PromptBody):
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    reasoning_effort: ReasoningEffort | None = None

    def prompt_options(self) -> PromptOptions:
        options = {name: getattr(self, name) for name in PromptOptions.__annotations__}
        if effort := self.reasoning_effort:
            implied = {"enable_thinking": effort != "none", "reasoning_effort": effort}
            options["chat_template_kwargs"] = implied | (self.chat_template_kwargs or {})
        return PromptOptions(**options)


class SamplerFields(PromptBody):
    """The fields that completions and responses share. `SamplingParams` has their defaults."""

    stream: bool = False
    priority: int = 0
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


class SamplingBody(SamplerFields):
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_metrics: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    prediction: Prediction | None = None
    repetition_detection: RepetitionDetection | None = None
    # From here on, SamplingParams checks the ranges and has the defaults.
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: int | None = None

    def sampling_params(self, defaults: SamplingDefaults, **chosen: Any) -> SamplingParams:
        """Returns `defaults`, overridden by the body and then by `chosen`. None is no choice."""
        if self.stream and self.prompt_logprobs is not None:
            raise InputError("prompt_logprobs cannot be streamed; echo with logprobs can")
        names = SamplingParams.__annotations__.keys() - {"logprobs", "structured_outputs"}
        given = {name: getattr(self, name) for name in names}
        given["prediction"] = self.prediction.text if self.prediction else None
        if patterns := self.repetition_detection:
            given["repetition_detection"] = RepetitionDetectionParams(**patterns.model_dump())
        given["stop"] = self.stop or None
        given["structured_outputs"] = self._structured_outputs()
        fields: dict[str, Any] = {}
        for layer in (given, chosen):
            fields |= {name: value for name, value in layer.items() if value is not None}
        return defaults.params(fields)

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        form = self.response_format
        wanted = self.structured_outputs
        given = wanted.model_dump(by_alias=True, exclude_defaults=True) if wanted else {}
        for kind in ("json", "regex", "choice", "grammar"):
            if (guided := getattr(self, f"guided_{kind}")) is not None:
                given[kind] = guided
        if form is None or form.type == "text":
            return StructuredOutputsParams(**given) if given else None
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


TokenIds = Annotated[list[StrictInt], Field(fail_fast=True)]


class CompletionBody(SamplingBody):
    prompt: str | TokenIds | Annotated[list[str | TokenIds], Field(fail_fast=True)]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0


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


class DetokenizeBody(OpenAIBody):
    tokens: TokenIds
