"""What a watch may be told."""

from dataclasses import dataclass

from glisk.config.checks import require_between
from glisk.errors import InputError
from glisk.media.times import ALL_TIME, TimeRange
from glisk.tasks.extraction.fields import Fields

DAY_SECONDS = 86_400


@dataclass(frozen=True, kw_only=True)
class WatchSettings:
    """The options of a watch; see docs/footage.md."""

    prompt: str | None = None
    fields: Fields | None = None
    system: str | None = None
    window: float = 0
    threshold: float = 0.025
    settle: float = 3
    fps: float = 1
    during: TimeRange = ALL_TIME
    detail: str | None = None
    live: bool = False

    def __post_init__(self) -> None:
        if not (self.prompt or self.fields):
            raise InputError("there is nothing to ask; give a prompt or fields")
        if not isinstance(self.prompt or "", str) or not isinstance(self.system or "", str):
            raise InputError("prompt and system must be text")
        require_between("window", self.window, 0, DAY_SECONDS)
        require_between("threshold", self.threshold, 0, 1)
        require_between("settle", self.settle, 0, DAY_SECONDS)
        require_between("fps", self.fps, 1e-6, 1000)
        if self.detail not in (None, "low", "auto", "high", "original"):
            raise InputError("detail must be low, auto, high or original")
