"""What the server asks of a process that it starts. It is pickled, and sent to `child.py`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from glisk.config.settings import Settings
from glisk.server.admission import ServerLimits


class DescribeOrder(NamedTuple):
    """The replies are, for each model, its `Description` or its error."""

    models: Sequence[Settings]


class ServeOrder(NamedTuple):
    """The one reply is the model's `Description` once it answers at `socket`, or else its error."""

    settings: Settings
    names: Sequence[str]
    limits: ServerLimits
    number: int  # With which the ids of its responses begin.
    is_default_speech: bool
    socket: Path
    responses: Path  # Keeps the stored responses while the model is not loaded.
