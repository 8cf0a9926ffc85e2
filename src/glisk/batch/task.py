"""One row to be made."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from glisk.errors import InputError
from glisk.inputs.media import Media

Row: TypeAlias = dict[str, Any]

# The fields that tell rows apart, in the order of their columns.
LABELS = ("custom_id", "id", "file", "page", "start", "end", "prompt")


@dataclass(frozen=True)
class Task:
    """`work` is a file to ask about, a line of an OpenAI batch file, or why there is neither."""

    labels: Row
    work: Media | Row | InputError
