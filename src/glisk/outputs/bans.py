"""The tokens that are ruled out: by `allowed_token_ids`, by `bad_words`, or by the checkpoint."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from glisk.config.params import SamplingParams
from glisk.errors import InputError
from glisk.prompt.tokenizer import Tokenizer


def bitmask(tokens: Sequence[int], vocab_size: int) -> NDArray[np.uint8]:
    chosen = np.zeros(vocab_size, np.bool_)
    chosen[list(tokens)] = True
    return np.packbits(chosen, bitorder="little")


class TokenBans:
    """The tokens that an answer may not use next.

    As in vLLM, a bad word's last token is banned after its others, with or without a space before
    the word. Other spellings of it stay possible.
    """

    def __init__(
        self,
        params: SamplingParams,
        tokenizer: Tokenizer,
        vocab_size: int,
        suppressed_ids: Sequence[int],
    ) -> None:
        listed = params.allowed_token_ids
        self._allowed = bitmask(listed, vocab_size) if listed else None
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)  # By what precedes them.
        if suppressed_ids:
            self._endings[()].update(token for token in suppressed_ids if token < vocab_size)
        for word in params.bad_words or ():
            for text in (word.lstrip(), " " + word.lstrip()):
                ids, _ = tokenizer.encode_marked(text, (), add_bos=False)
                if ids and ids[-1] < vocab_size:
                    self._endings[tuple(ids[:-1])].add(ids[-1])
        self._lengths = {len(beginning) for beginning in self._endings}

    def after(self, answer: Sequence[int]) -> set[int]:
        """Returns the tokens that would complete a bad word."""
        tails = (tuple(answer[len(answer) - length :]) for length in self._lengths)
        return {token for tail in tails for token in self._endings.get(tail, ())}

    def allowed(self, by_grammar: NDArray[np.uint8] | None) -> NDArray[np.uint8] | None:
        """Returns the bitmask of what both the request's list and the grammar allow."""
        if self._allowed is None or by_grammar is None:
            return by_grammar if self._allowed is None else self._allowed
        both = self._allowed & by_grammar[: len(self._allowed)]
        if not both.any():
            raise InputError("allowed_token_ids has no token with which the grammar can go on")
        return both
