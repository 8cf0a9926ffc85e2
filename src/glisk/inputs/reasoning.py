"""Reasoning that a client has left in an assistant's content, between the model's own tags."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from glisk.chat.formats import ReasoningTags
from glisk.inputs.messages import Turn

OPENING_CHARACTERS = 64  # More than a template writes from its opening tag on.


@dataclass(frozen=True)
class InlineReasoning:
    tags: ReasoningTags
    reasoning: str
    answer: str | None  # None if the reasoning has not been closed.

    def after(self, prompt: str, escape: Callable[[str], str]) -> str:
        """Returns the prompt with this as the answer's beginning, in place of the template's."""
        tag = self.tags.open
        if tag in prompt[-OPENING_CHARACTERS:]:
            prompt = prompt.rpartition(tag)[0]
        begun = prompt + tag + escape(self.reasoning)
        return begun if self.answer is None else begun + self.tags.close + escape(self.answer)


def inline_reasoning_of(turn: Turn, tags: ReasoningTags) -> InlineReasoning | None:
    """Reads an assistant's text that begins with reasoning. If the template wrote the opening tag,
    the text has only the closing one.
    """
    parts = [turn.content] if isinstance(turn.content, str) else turn.content
    if turn.role != "assistant" or not all(isinstance(part, str) for part in parts):
        return None
    reasoning, closed, answer = "".join(map(str, parts)).partition(tags.close)
    opened = re.match(rf"\s*{re.escape(tags.open)}", reasoning)
    if opened:
        return InlineReasoning(tags, reasoning[opened.end() :], answer if closed else None)
    is_mention = tags.open in reasoning or not answer.startswith("\n")
    return InlineReasoning(tags, reasoning, answer) if closed and not is_mention else None


def split_reasoning(turn: Turn, tags: ReasoningTags) -> Turn:
    """Moves an earlier answer's reasoning to where the template looks for it."""
    inline = inline_reasoning_of(turn, tags)
    if inline is None:
        return turn
    reasoning = inline.reasoning.removeprefix(tags.label.decode()).strip("\n")
    extras = {"reasoning_content": reasoning} | turn.extras
    return Turn(turn.role, (inline.answer or "").lstrip("\n"), extras)
