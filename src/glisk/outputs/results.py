"""What generation returns, with vLLM's names."""

from dataclasses import dataclass, field, replace

from glisk.chat.tools.calls import ToolCall


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's raw log-probability, before temperature, penalties or grammars."""

    logprob: float
    rank: int  # 1 is the likeliest.
    decoded_token: str


@dataclass(slots=True)
class CompletionOutput:
    """One answer, or in a stream what it has gained since the last time."""

    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[dict[int, Logprob]] | None = None  # Per token: the chosen one, then the best.
    cumulative_logprob: float | None = None  # Of the whole answer so far.
    finish_reason: str | None = None  # "stop", "length" or "repetition"
    stop_reason: str | int | None = None  # The stop string or id, unless it was the model's own.
    reasoning: str = ""  # What a model that thinks aloud wrote before `text`.
    tool_calls: list[ToolCall] = field(default_factory=list)
    content: str = ""  # `text` without the tool calls.
    reasoning_tokens: int = 0  # Of the whole answer so far.

    def extend(self, delta: "CompletionOutput") -> None:
        """Adds the next part of a stream."""
        self.text += delta.text
        self.reasoning += delta.reasoning
        self.content += delta.content
        self.token_ids += delta.token_ids
        for call in delta.tool_calls:
            if self.tool_calls and self.tool_calls[-1].id == call.id:
                arguments = self.tool_calls[-1].arguments + call.arguments
                self.tool_calls[-1] = replace(call, arguments=arguments)
            else:
                self.tool_calls.append(call)
        if delta.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs += delta.logprobs
        self.cumulative_logprob = delta.cumulative_logprob
        self.reasoning_tokens = delta.reasoning_tokens
        self.finish_reason = delta.finish_reason
        self.stop_reason = delta.stop_reason


@dataclass(slots=True)
class RequestMetrics:
    """Where a request's time went, in seconds. Final once the request has finished."""

    fetch_seconds: float = 0.0
    media_seconds: float = 0.0  # Decoding, resizing and tokenizing.
    tower_seconds: float = 0.0
    prefill_seconds: float = 0.0
    first_token_seconds: float = 0.0  # From the request's arrival, waiting included.
    generate_seconds: float = 0.0  # From the first token to the last.
    pieces: int = 0  # Tiles, crops or frame groups in the prompt.
    pieces_encoded: int = 0  # The others came from a cache.
    accepted_prediction_tokens: int = 0  # Of the `prediction`, that answers had where expected.
    rejected_prediction_tokens: int = 0  # Its others.


@dataclass(slots=True)
class RequestOutput:
    """A request's prompt and its answers."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics
    # The width and height to which each image or page was resized.
    image_sizes: list[tuple[int, int]] = field(default_factory=list)
    prompt: str | None = None  # Its text, after any chat template. None if it was given as ids.
    # Per token of the prompt, like an answer's `logprobs`. The first is None.
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
