"""The values of a batch: its entries, their tasks, and the rows that result."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from glisk.errors import InputError
from glisk.inputs.media import Media
from glisk.media.blob import Blob

Row: TypeAlias = dict[str, Any]

# The fields that tell rows apart, in the order of their columns.
LABELS = ("custom_id", "id", "file", "page", "start", "end", "prompt")


@dataclass(frozen=True)
class BatchTask:
    """The work for one row: a file, a line of an OpenAI batch file, or why there is neither."""

    labels: Row
    work: Media | Row | InputError


@dataclass(frozen=True)
class BatchEntry:
    """A file or a manifest's line, with a task for each of its rows."""

    labels: Row
    blob: Blob | None
    tasks: Iterable[BatchTask]  # It can be iterated once.

    @property
    def name(self) -> str:
        return str(self.labels.get("file") or self.labels["custom_id"])


class TaskResult(NamedTuple):
    row: Row
    is_retried: bool = False  # The row is a transient error, so the next run tries again.


WriteResult: TypeAlias = Callable[[TaskResult], None]
