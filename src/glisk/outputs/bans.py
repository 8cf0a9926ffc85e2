"""The tokens that a request rules out: by `allowed_token_ids`, and by `bad_words`."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from glisk.config.params import SamplingParams
from glisk.prompt.tokenizer import Tokenizer


def bitmask(tokens: Sequence[int], vocab_size: int) -> NDArray[np.uint8]:
    chosen = np.zeros(vocab_size, np.bool_)
    chosen[list(tokens)] = True
    return np.packbits(chosen, bitorder="little")


class Bans:
    """As in vLLM, a bad word's last token is banned after its others, with or without a space
    before the word. Other spellings of it stay possible.
    """

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer, vocab_size: int) -> None:
        listed = params.allowed_token_ids
        self._allowed = bitmask(listed, vocab_size) if listed else None
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)  # By what precedes them.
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
        if self._allowed is None or by_grammar is None:
            return by_grammar if self._allowed is None else self._allowed
        return self._allowed & by_grammar[: len(self._allowed)]
