"""Whisper's control tokens, its prompts, and which tokens may follow which."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from glisk.errors import InputError, ModelError
from glisk.media.limits import require_at_most
from glisk.prompt.tokenizer import Tokenizer
from glisk.tasks.speech.languages import NAMES
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.utils.types import Json

TIMESTAMP_SECONDS = 0.02
EARLIER_TOKENS = 64


class WhisperTokens:
    """Whisper's vocabulary: ids below `end` are text, and those from `first_timestamp` are times.

    `settings` are those of generation_config.json, over config.json's.
    """

    def __init__(self, tokenizer: Tokenizer, settings: Json) -> None:
        self._tokenizer = tokenizer
        self._max_prompt_length = settings["max_target_positions"] // 2 - 1
        self._first_timestamps = (settings.get("max_initial_timestamp_index") or 50) + 1
        self.end = self._id("endoftext")
        self.start = self._id("startoftranscript")
        self._no_timestamps = self._id("notimestamps")
        self.no_speech = self._no_timestamps - 1
        self.first_timestamp = self._no_timestamps + 1
        self.size: int = settings["vocab_size"]
        self.languages: dict[str, int] = {}  # Empty if it knows only English.
        if settings.get("is_multilingual", self.size >= 51865):
            ids = {code: tokenizer.token_id(f"<|{code}|>") for code in NAMES}
            self.languages = {code: token for code, token in ids.items() if token is not None}
        self._allowed = np.ones(self.size, bool)
        self._allowed[self.end + 1 : self.first_timestamp] = False
        self._allowed[settings.get("suppress_tokens") or []] = False
        self._never_first: list[int] = settings.get("begin_suppress_tokens") or []

    def check(self, options: SpeechOptions) -> None:
        if options.language not in (None, "en", *self.languages):
            raise InputError(f"this model does not know {NAMES[str(options.language)]}")
        self.opening(options)

    def opening(self, options: SpeechOptions, earlier: Sequence[int] = ()) -> list[int]:
        """Returns the tokens up to the start token, whose logits tell speech from none. The end of
        the `earlier` text follows the prompt, as far as there is room.
        """
        prompt = self._prompt_ids((options.prompt or "").strip())
        text = [token for token in earlier if token < self.end]
        room = min(EARLIER_TOKENS, self._max_prompt_length - len(prompt), len(text))
        context = prompt + text[len(text) - room :]
        return [self._id("startofprev"), *context, self.start] if context else [self.start]

    def _prompt_ids(self, prompt: str) -> list[int]:
        if not prompt:
            return []
        tokenizer = self._tokenizer
        limit = self._max_prompt_length
        require_at_most(len(prompt), limit * tokenizer.max_token_length, "characters in the prompt")
        ids, _ = tokenizer.encode_marked(" " + tokenizer.escape(prompt), (), add_bos=False)
        if len(ids) > limit:
            raise InputError(f"the prompt has {len(ids)} tokens, and Whisper takes at most {limit}")
        return ids

    def task(self, options: SpeechOptions, *, timed: bool) -> list[int]:
        """Returns the tokens between the opening and the text. The language must be known."""
        tokens = []
        if self.languages:
            task = self._id("translate" if options.translate else "transcribe")
            tokens = [self.languages[str(options.language)], task]
        return tokens if timed else [*tokens, self._no_timestamps]

    def allowed_after(self, tokens: Sequence[int], *, timed: bool) -> NDArray[np.bool_]:
        """Returns which tokens may come next. In a timed answer, times never go back."""
        allowed = self._allowed.copy()
        times = allowed[self.first_timestamp :]
        if not tokens:
            allowed[self._never_first] = False
        if not timed:
            times[:] = False
        elif not tokens:
            allowed[: self.first_timestamp] = False
            times[self._first_timestamps :] = False
        elif not self.is_time(tokens[-1]):
            opened = next(filter(self.is_time, reversed(tokens)))
            allowed[self.first_timestamp : opened + 1] = False
        elif len(tokens) == 1 or self.is_time(tokens[-2]):  # A segment has just been opened.
            times[:] = False
        else:
            allowed[: self.end] = False
            allowed[self.first_timestamp : tokens[-1]] = False
        return allowed

    def is_time(self, token: int) -> bool:
        return token >= self.first_timestamp

    def seconds(self, token: int) -> float:
        return (token - self.first_timestamp) * TIMESTAMP_SECONDS

    def text_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if token < self.end else b""

    def text(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self.text_bytes, tokens)).decode(errors="replace")

    def _id(self, name: str) -> int:
        token = self._tokenizer.token_id(f"<|{name}|>")
        if token is None:
            raise ModelError(f"the tokenizer has no token <|{name}|>, which Whisper needs")
        return token
