"""Brings a batch's table up to date: it plans the rows, has them answered, and writes them."""

import logging
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Protocol

from glisk.batch.job_record import ADVICE
from glisk.batch.output import BatchOutput
from glisk.batch.resuming import ResumePlanner
from glisk.batch.sources import BatchSource
from glisk.batch.task import BatchTask, WriteResult
from glisk.batch.writer import RowCounts, RowWriter
from glisk.errors import InputError
from glisk.utils.progress import progress

log = logging.getLogger(__name__)


class TaskRunner(Protocol):
    def run(self, tasks: Iterable[BatchTask], count: int, write: WriteResult) -> None:
        """Answers `count` tasks, and calls `write` with their results in order."""


@dataclass
class BatchSummary:
    rows: int = 0
    kept: int = 0  # From earlier runs.
    kept_errors: int = 0
    new: RowCounts = field(default_factory=RowCounts)

    @property
    def errors(self) -> int:
        return self.kept_errors + self.new.errors

    def __str__(self) -> str:
        kept = f" ({self.kept} were there already)" if self.kept else ""
        notes = {
            "earlier errors": self.kept_errors,
            "read again": self.new.replaced,
            "flagged": self.new.flagged,
        }
        others = "".join(f", {count} {what}" for what, count in notes.items() if count)
        return f"{self.rows} rows{kept}, {self.new.errors} new errors{others}"


def update(
    output: BatchOutput, source: BatchSource, runner: AbstractContextManager[TaskRunner]
) -> BatchSummary:
    """Makes the rows that are missing or outdated. The runner is started only if there are any."""
    summary = _survey(output, source)
    if summary.kept == summary.rows:
        return summary
    plans = ResumePlanner(output).plans(source)
    bar = progress("Answering", summary.rows, done=summary.kept, logs=True)
    with runner as started, bar as advance:
        writer = RowWriter(output, advance)
        started.run(writer.tasks(plans), summary.rows - summary.kept, writer.write)
    writer.finish()
    return replace(summary, new=writer.counts)


def require_listed_prompts(output: BatchOutput, source: BatchSource) -> None:
    """Refuses a table that has rows for prompts which its manifest has since lost."""
    unlisted = {row.key.entry for row in output.rows}
    for entry in source if unlisted else ():
        unlisted.discard(output.table.key(entry.labels).entry)
    if unlisted:
        raise InputError(
            f"{output.path} answers prompts that {source.name} no longer has; {ADVICE}"
        )


def _survey(output: BatchOutput, source: BatchSource) -> BatchSummary:
    summary = BatchSummary()
    for plan in ResumePlanner(output).plans(source):
        summary.rows += len(plan.kept) + len(plan.tasks)
        summary.kept += len(plan.kept)
        summary.kept_errors += sum(row.is_error for row in plan.kept)
        if plan.has_outdated_edit:
            log.warning(
                "%s has changed, but its row was edited and stays; delete it for a new one.",
                plan.name,
            )
    return summary
