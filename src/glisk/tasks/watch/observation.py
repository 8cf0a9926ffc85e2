"""What a watch gives."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from PIL import Image

from glisk.outputs.results import RequestMetrics


@dataclass(frozen=True, kw_only=True)
class Observation:
    """The model's answer about one moment."""

    time: float  # In seconds: into a file, or since a stream's first frame.
    answer: str | dict[str, Any]  # With fields, their values.
    picture: Image.Image = field(repr=False)
    metrics: RequestMetrics = field(repr=False)
    clock: datetime | None = None  # When a live source's frame arrived.
    skipped: float = 0  # Seconds of a live source that went unseen since the last observation.
    truncated: bool = False
    flags: dict[str, str] = field(default_factory=dict)  # Why a field is in doubt.
