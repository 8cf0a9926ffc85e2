"""Lets short work overtake long work, but not for ever."""

from collections.abc import Callable, Iterable

from glisk.engine.sequence import Sequence


class FairQueue:
    """Orders sequences by priority, and then by finish tags, as in weighted fair queueing.

    A sequence's tag is the work that had been done when it was first seen, plus its own. So only
    those that arrive before so much more is done can overtake it, and equal ones keep their order.
    """

    def __init__(self, work_left: Callable[[Sequence], int]) -> None:
        self._work_left = work_left
        self._work_done = 0
        self._tags: dict[Sequence, int] = {}

    def ordered(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        return sorted(sequences, key=self._key)

    def record(self, work: int) -> None:
        self._work_done += work

    def remove(self, sequence: Sequence) -> None:
        self._tags.pop(sequence, None)

    def _key(self, sequence: Sequence) -> tuple[int, int, int]:
        if sequence not in self._tags:
            self._tags[sequence] = self._work_done + self._work_left(sequence)
        priority, arrival = sequence.order
        return priority, self._tags[sequence], arrival
