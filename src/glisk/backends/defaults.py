"""The limits that suit a back end, where the user chooses none."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepCost:
    """A decode step's time, in units of what each row adds to it."""

    fixed: float  # Mostly reading the weights.
    drafts: float  # A step that has drafts cannot be replayed.


@dataclass(frozen=True)
class BackendDefaults:
    """What suits a back end's speed and memory, unless the user chooses. None is no limit."""

    image_tokens: int | None
    step_tokens: int
    length: int | None
    kv_bytes: int | None  # Or one sequence of the longest length, if that needs more.
    step_cost: StepCost
    sequences: int = 32
    encoder_cache_bytes: int = 256 << 20
    encoder_tokens: int = 0  # Pieces are encoded together up to so many tokens, or else alone.
    overlaps: bool = False  # A step is queued before the tokens of the one before are read.

    @property
    def profiles_memory(self) -> bool:
        """Whether the caches take all the memory that a profile run leaves, as on a GPU."""
        return self.kv_bytes is None


# Past these a picture takes minutes on a laptop, and a prompt hours.
CPU_DEFAULTS = BackendDefaults(
    image_tokens=1280,
    step_tokens=256,
    length=32_768,
    kv_bytes=1 << 30,
    step_cost=StepCost(fixed=8, drafts=1),
)
