"""Notices that an answer has begun to loop."""

import numpy as np

from glisk.config.params import RepetitionDetectionParams


class RepetitionDetector:
    """Counts, for each size of pattern, the latest tokens that equal the one a pattern before."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._min_size = max(params.min_pattern_size, 1)
        sizes = np.arange(self._min_size, params.max_pattern_size + 1)
        self._needed = sizes * (params.min_count - 1)
        self._runs = np.zeros_like(sizes)
        self._recent = np.full(params.max_pattern_size, -1)  # The latest token is first.

    def push(self, token: int) -> bool:
        """Returns whether the answer now ends in `min_count` copies of a pattern."""
        self._runs += 1
        self._runs *= self._recent[self._min_size - 1 :] == token
        self._recent[1:] = self._recent[:-1]
        self._recent[0] = token
        return bool((self._runs >= self._needed).any())
