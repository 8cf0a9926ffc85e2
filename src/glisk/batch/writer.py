"""Puts each new row in its place: at the table's end, or where an outdated row was."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from glisk.batch.output import BatchOutput
from glisk.batch.provenance import RowOrigin
from glisk.batch.resuming import EntryPlan
from glisk.batch.tables import StoredRow, error_message
from glisk.batch.task import BatchTask, Row, TaskResult

log = logging.getLogger(__name__)

FLUSH_SECONDS = 30  # Replacing rows rewrites the whole table, so it is done only so often.


@dataclass
class RowCounts:
    """Counts of the rows that one run has made."""

    errors: int = 0
    flagged: int = 0
    replaced: int = 0


class RowWriter:
    """Hands out the plans' tasks, and writes their results, which come in the same order.

    An error never replaces an answer. `advance` is called after each result.
    """

    def __init__(self, output: BatchOutput, advance: Callable[[], None]) -> None:
        self.counts = RowCounts()
        self._output = output
        self._advance = advance
        self._awaited: deque[tuple[EntryPlan, StoredRow | None]] = deque()
        self._plan: EntryPlan | None = None  # That of the latest result.
        self._place: list[Row] | None = None  # Where that plan's rows go, if not at the end.
        self._held: list[tuple[TaskResult, EntryPlan]] = []  # Errors, until an answer overwrites.
        self._flushed = time.monotonic()

    def tasks(self, plans: Iterable[EntryPlan]) -> Iterator[BatchTask]:
        for plan in plans:
            tasks, plan.tasks = plan.tasks, []
            for task, old in tasks:
                _ = plan.file.digest  # Taken before the file is read, so no change goes unseen.
                self._awaited.append((plan, old))
                yield task

    def write(self, result: TaskResult) -> None:
        plan, old = self._awaited.popleft()
        error = error_message(result.row)
        self.counts.errors += bool(error)
        self.counts.flagged += bool(result.row.get("flags"))
        if plan is not self._plan:
            self._begin_entry(plan)
        displaced = [old] if old else plan.obsolete
        if error and self._output.is_overwriting:
            self._held.append((result, plan))
        elif error and not all(row.is_error for row in displaced):
            log.warning("%s keeps its earlier answer, as it now fails: %s", plan.name, error)
        else:
            self._write_held()
            self._put(result, plan, old)
        self._advance()

    def finish(self) -> None:
        if self._held:
            first = error_message(self._held[0][0].row)
            log.warning("Every row failed, so %s is left as it was: %s", self._output.path, first)

    def _begin_entry(self, plan: EntryPlan) -> None:
        self._plan = plan
        self._place = None
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self._output.flush()
            self._flushed = time.monotonic()

    def _write_held(self) -> None:
        held, self._held = self._held, []
        for result, plan in held:
            self._put(result, plan, None)

    def _put(self, result: TaskResult, plan: EntryPlan, old: StoredRow | None) -> None:
        output = self._output
        output.begin()
        new = output.table.stored(result.row)
        file = plan.file
        output.provenance.add(
            RowOrigin(new.key.digest, new.digest, file.stamp, file.digest, result.is_retried)
        )
        while plan.obsolete:
            self._place = output.replace_row(plan.obsolete.pop())
        if old:
            self._place = output.replace_row(old)
            self.counts.replaced += 1
        if self._place is None:
            output.append(result.row)
        else:
            self._place.append(result.row)
