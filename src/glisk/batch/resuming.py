"""Decides which of a table's rows stay, and which tasks are still to be done."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from glisk.batch.intervals import starting_at
from glisk.batch.output import BatchOutput
from glisk.batch.provenance import FileVersion
from glisk.batch.tables import RowKey, StoredRow
from glisk.batch.task import BatchEntry, BatchTask


@dataclass
class EntryPlan:
    """What is to become of one file's rows."""

    name: str
    file: FileVersion
    kept: list[StoredRow] = field(default_factory=list)
    # Each task to do, with the row that its result will replace.
    tasks: list[tuple[BatchTask, StoredRow | None]] = field(default_factory=list)
    # Rows for pages or intervals that the file no longer has.
    obsolete: list[StoredRow] = field(default_factory=list)
    has_outdated_edit: bool = False  # The file has changed under a row that the user edited.


class ResumePlanner:
    """Matches entries with a table's rows, in one pass.

    A manifest may list a file twice, so each row counts for only one task.
    """

    def __init__(self, output: BatchOutput) -> None:
        self._table = output.table
        self._provenance = output.provenance
        self._unclaimed: dict[str, list[StoredRow]] = defaultdict(list)
        for row in output.rows:
            self._unclaimed[row.key.entry].append(row)

    def plans(self, entries: Iterable[BatchEntry]) -> Iterator[EntryPlan]:
        return map(self._plan, entries)

    def _plan(self, entry: BatchEntry) -> EntryPlan:
        plan = EntryPlan(entry.name, FileVersion(entry.blob))
        entry_key = self._table.key(entry.labels).entry
        rows: dict[RowKey, list[StoredRow]] = defaultdict(list)
        for row in self._unclaimed.pop(entry_key, ()):
            rows[row.key].append(row)
        listed = set()
        for task in self._around_edited_rows(entry.tasks, rows, plan):
            key = self._table.key(task.labels)
            listed.add(key)
            old = rows[key].pop(0) if rows.get(key) else None
            if old is None or self._is_outdated(old, plan.file):
                plan.tasks.append((task, old))
            else:
                self._keep(old, plan)
        for row in (row for left in rows.values() for row in left):
            if row.key not in listed and self._is_outdated(row, plan.file):
                plan.obsolete.append(row)
            else:
                self._unclaimed[entry_key].append(row)
        return plan

    def _around_edited_rows(
        self, tasks: Iterable[BatchTask], rows: dict[RowKey, list[StoredRow]], plan: EntryPlan
    ) -> Iterator[BatchTask]:
        """Yields the tasks, without the time that is covered by a row that has to stay.

        If a recording grows past its last row, and the user has edited that, the next row begins
        where it ends, so that no second is counted twice.
        """
        edited = {
            key.start: same[0]
            for key, same in rows.items()
            if key.seconds and not self._provenance.by_row.get(same[0].digest)
        }
        for task in tasks:
            key = self._table.key(task.labels)
            while (row := edited.pop(key.start, None)) and key not in rows and key.seconds:
                self._keep(rows.pop(row.key)[0], plan)
                _, covered = row.key.seconds or key.seconds
                if covered >= key.seconds[1]:
                    break
                task = starting_at(task, covered)
                key = self._table.key(task.labels)
            else:
                yield task

    def _is_outdated(self, row: StoredRow, file: FileVersion) -> bool:
        """Returns whether to make a row again. One that was edited, or has no record, stays."""
        origin = self._provenance.by_row.get(row.digest)
        return bool(origin and (origin.is_retried or self._provenance.has_changed(origin, file)))

    def _keep(self, row: StoredRow, plan: EntryPlan) -> None:
        plan.kept.append(row)
        if origin := self._provenance.by_row.get(row.digest):
            self._provenance.restamp(origin, plan.file)
        elif before_edit := self._provenance.by_key.get(row.key.digest):
            plan.has_outdated_edit |= self._provenance.has_changed(before_edit, plan.file)
