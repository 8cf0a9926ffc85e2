"""What a model wrote for a view: whether it ended well, and how sure the model was."""

import math
import re
import statistics
from itertools import accumulate
from typing import NamedTuple

from glisk.config.params import RepetitionDetectionParams
from glisk.models.prompts import OcrPrompt
from glisk.outputs.results import CompletionOutput

# A loop is at least 480 tokens, which dotted lines and empty rows of a table seldom reach.
LOOP_DETECTION = RepetitionDetectionParams(min_pattern_size=48, max_pattern_size=400, min_count=10)
MIN_LOOP_LENGTH = 400  # In characters.
PROBLEMS = {
    "length": "the model's answer was cut off by --max-tokens or the context's length",
    "repetition": "the model began to repeat itself",
}
MARKUP = re.compile(r"<[^<>\s]*>|\s+")


class Answer(NamedTuple):
    text: str
    confidence: float = 1  # The geometric mean of the probabilities of its text's tokens.
    problem: str | None = None  # Why it is not all of the view's text.

    @staticmethod
    def of(output: CompletionOutput, prompt: OcrPrompt) -> "Answer":
        text = without_loop(output.text) if output.finish_reason == "repetition" else output.text
        confidence = _confidence(output, len(text))
        # JSON can spell half of a surrogate pair, which no file can hold.
        text = prompt.as_markup(text).encode(errors="replace").decode()
        return Answer(text.strip(), confidence, PROBLEMS.get(output.finish_reason or ""))


def _confidence(output: CompletionOutput, length: int) -> float:
    """Judges an answer's first `length` characters. Tags do not count, as any place is a guess."""
    chosen = [each[id] for id, each in zip(output.token_ids, output.logprobs or (), strict=True)]
    texts = [token.decoded_token for token in chosen]
    bare = MARKUP.sub(lambda match: " " * len(match[0]), "".join(texts))[:length]
    logprobs = [
        token.logprob
        for token, end in zip(chosen, accumulate(map(len, texts)), strict=True)
        if bare[end - len(token.decoded_token) : end].strip()
    ]
    return math.exp(statistics.fmean(logprobs)) if logprobs else 0


def without_loop(text: str) -> str:
    """Leaves one copy of what the text ends in repeating."""
    for size in range(1, len(text) // 2):
        unit = text[-size:]
        if text.endswith(unit * max(LOOP_DETECTION.min_count - 1, MIN_LOOP_LENGTH // size)):
            end = len(text)
            while text.endswith(unit * 2, 0, end):
                end -= size
            return text[:end]
    return text
