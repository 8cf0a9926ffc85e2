"""Puts many short questions about one input to the engine together."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from glisk.config.params import MAX_LOGPROBS, SamplingParams, StructuredOutputsParams
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.loading.tasks import Task, require_task
from glisk.models.prompts import FieldPrompts
from glisk.outputs.results import CompletionOutput, RequestMetrics
from glisk.prompt.prompt import Adapter
from glisk.runtime.request import Request
from glisk.runtime.runtime import Runtime
from glisk.tasks.extraction.questions import Question
from glisk.utils.interrupts import Interrupt

VALUE_TOKENS = 64
YES_OR_NO_TOKENS = 2  # A model may begin with a space or with bold.
THINKING_TOKENS = 512


class Ask(NamedTuple):
    question: Question
    is_yes_or_no: bool = False
    forced: str = ""  # The answer, in any case, if only its likelihood is wanted.


@dataclass(frozen=True)
class Asker:
    """Its answers are greedy. `max_tokens` may shorten them, and is what a model may think for."""

    runtime: Runtime
    options: PromptOptions
    system: str | None = None
    max_tokens: int | None = None
    adapter: Adapter | None = None

    def __post_init__(self) -> None:
        require_task(self.runtime.tasks, Task.GENERATE)

    @property
    def prompts(self) -> FieldPrompts:
        return self.runtime.input_processor.processor.field_prompts

    @property
    def sees(self) -> bool:
        return "image" in self.runtime.input_processor.media_kinds

    def text_layers(self, parts: Sequence[str | Media], limit: int, interrupt: Interrupt) -> str:
        given = Conversation([Turn("user", list(parts))], self.options)
        return self.runtime.input_processor.text_layers(given, limit, interrupt)

    def answers(
        self, parts: Sequence[str | Media], context: str, asks: Sequence[Ask], interrupt: Interrupt
    ) -> tuple[dict[Ask, CompletionOutput], RequestMetrics]:
        """Returns the answers, and the metrics of the first, which reads the input for them all."""
        distinct = list(dict.fromkeys(asks))
        prepared = [
            self.runtime.prepare(self._request(parts, context, ask), interrupt) for ask in distinct
        ]
        with contextlib.ExitStack() as stack:
            handles = [
                stack.enter_context(self.runtime.submit_prepared(each, interrupt))
                for each in prepared
            ]
            results = [handle.result() for handle in handles]
        answers = {ask: each.outputs[0] for ask, each in zip(distinct, results, strict=True)}
        return answers, results[0].metrics

    def _request(self, parts: Sequence[str | Media], context: str, ask: Ask) -> Request:
        text, opening = ask.question
        is_after_text = bool(parts) and isinstance(parts[-1], str)
        lines = "\n" * is_after_text + "\n".join(filter(None, [context, text]))
        turns = [Turn("system", self.system)] if self.system else []
        turns += [Turn("user", [*parts, lines]), *([Turn("assistant", opening)] if opening else [])]
        options = replace(
            self.options,
            chat_template_kwargs={
                "enable_thinking": False,
                **(self.options.chat_template_kwargs or {}),
            },
            add_generation_prompt=not opening,
            continue_final_message=bool(opening),
        )
        return Request(Conversation(turns, options), self._params(ask), adapter=self.adapter)

    def _params(self, ask: Ask) -> SamplingParams:
        tokens = (
            YES_OR_NO_TOKENS
            if ask.is_yes_or_no
            else min(VALUE_TOKENS, self.max_tokens or VALUE_TOKENS)
        )
        thinking = None
        if self.runtime.input_processor.renderer.reasoning_tags:  # Some cannot be told not to.
            thinking = self.max_tokens or THINKING_TOKENS
        params = SamplingParams(
            temperature=0,
            max_tokens=tokens + (thinking + VALUE_TOKENS if thinking else 0),
            thinking_token_budget=thinking,
            logprobs=MAX_LOGPROBS if ask.is_yes_or_no else 0,
            prediction=" ",  # Or a PDF's text would be read again for each question.
        )
        if not ask.forced:
            return params
        spelled = "".join(rf"\x{{{ord(character):x}}}" for character in ask.forced)
        return replace(
            params, structured_outputs=StructuredOutputsParams(regex=f" ?(?i:{spelled})")
        )
