"""Keeps a request that has many answers from taking every slot in the scheduler."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from glisk.engine.scheduler import Scheduler
from glisk.engine.sequence import Sequence

SHARE_DIVISOR = 4  # A request keeps one in so many slots while others wait.


@dataclass
class SequenceGroup:
    """The unfinished sequences of one request."""

    own: list[Sequence] = field(default_factory=list)  # Scheduled like any other.
    lent: list[Sequence] = field(default_factory=list)  # Scheduled while nobody else waits.
    held: deque[Sequence] = field(default_factory=deque)  # Not in the scheduler.


class FairShare:
    """Limits each request's sequences in the scheduler, and lends it slots that nobody wants."""

    def __init__(self, scheduler: Scheduler, max_sequences: int) -> None:
        self._scheduler = scheduler
        self._max_sequences = max_sequences
        self._share = max(1, max_sequences // SHARE_DIVISOR)
        self._groups: dict[Hashable, SequenceGroup] = {}

    @property
    def held(self) -> list[Sequence]:
        return [sequence for group in list(self._groups.values()) for sequence in list(group.held)]

    def add(self, sequence: Sequence) -> None:
        group = self._groups.setdefault(sequence.group, SequenceGroup())
        if len(group.own) < self._share:
            group.own.append(sequence)
            self._scheduler.add(sequence)
        else:
            group.held.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Frees all that the sequence holds, and passes on its slot."""
        self._scheduler.remove(sequence)
        group = self._groups.get(sequence.group, SequenceGroup())
        for sequences in (group.own, group.lent, group.held):
            if sequence in sequences:
                sequences.remove(sequence)
        if len(group.own) < self._share and group.lent:
            group.own.append(group.lent.pop(0))
        elif len(group.own) < self._share and group.held:
            self._schedule(group, group.own)
        if not group.own:
            self._groups.pop(sequence.group, None)

    def balance(self) -> bool:
        """Lends or takes back slots after a step. Returns whether it did."""
        large = [group for group in self._groups.values() if group.lent or group.held]
        if not large:
            return False
        waiting = set(self._scheduler.waiting)
        if not waiting:
            return self._lend(large)
        return self._take_back(large, len(waiting.difference(*(group.lent for group in large))))

    def _lend(self, groups: list[SequenceGroup]) -> bool:
        free = self._max_sequences - len(self._scheduler.running)
        count = min(free, sum(len(group.held) for group in groups))
        for _ in range(count):
            group = min((group for group in groups if group.held), key=lambda g: len(g.lent))
            self._schedule(group, group.lent)
        return count > 0

    def _take_back(self, groups: list[SequenceGroup], wanted: int) -> bool:
        """Those that are taken back are computed again, mostly from the prefix cache."""
        count = min(wanted, sum(len(group.lent) for group in groups))
        for _ in range(count):
            group = max(groups, key=lambda group: len(group.lent))
            sequence = group.lent.pop()
            self._scheduler.remove(sequence)
            group.held.appendleft(sequence)
        return count > 0

    def _schedule(self, group: SequenceGroup, among: list[Sequence]) -> None:
        sequence = group.held.popleft()
        sequence.requeue()
        among.append(sequence)
        self._scheduler.add(sequence)
