"""Each device's default limits."""

from dataclasses import dataclass, replace

LARGE_CARD_BYTES = 70 << 30  # An H100 or an MI300X has more. vLLM draws the same line.
ENCODER_CACHE_SHARE = 1 / 32


@dataclass(frozen=True)
class StepCost:
    """A decode step's time, in units of what each row adds to it."""

    fixed: float  # Mostly reading the weights.
    drafts: float  # The extra cost of a step with draft tokens, which cannot be replayed.


@dataclass(frozen=True)
class BackendDefaults:
    """The limits that a back end uses unless the user sets them. None means no limit."""

    image_tokens: int | None
    step_tokens: int
    length: int | None
    kv_bytes: int | None  # Or one sequence of the maximum length, if that needs more.
    step_cost: StepCost
    sequences: int = 32
    prefill_tokens: int | None = None  # Of prompts, in a step in which any sequence generates.
    encoder_cache_bytes: int = 256 << 20
    encoder_tokens: int = 0  # Pieces are encoded together up to this many tokens, or else alone.
    overlaps: bool = False  # A step is queued before the tokens of the one before are read.

    @property
    def profiles_memory(self) -> bool:
        """Whether the caches take all the memory that a profile run leaves, as on a GPU."""
        return self.kv_bytes is None


# Past these an image takes minutes on a laptop, and a prompt hours.
CPU_DEFAULTS = BackendDefaults(
    image_tokens=1280,
    step_tokens=256,
    length=32_768,
    kv_bytes=1 << 30,
    step_cost=StepCost(fixed=8, drafts=1),
)
# torch-cpu stands in for a GPU in tests, so it batches and overlaps as a GPU does.
TORCH_CPU_DEFAULTS = replace(CPU_DEFAULTS, encoder_tokens=1024, overlaps=True)


def cpu_defaults(threads: int) -> BackendDefaults:
    """Returns limits that give every thread enough rows. From 16 threads on, pieces are encoded
    together, so that each eight threads get a tile of 64 tokens.
    """
    step_tokens = max(CPU_DEFAULTS.step_tokens, 16 * threads)
    encoder_tokens = 8 * threads if threads >= 16 else 0
    return replace(
        CPU_DEFAULTS,
        step_tokens=step_tokens,
        prefill_tokens=step_tokens // 4,
        encoder_tokens=encoder_tokens,
    )


def gpu_defaults(card_bytes: int) -> BackendDefaults:
    is_large = card_bytes >= LARGE_CARD_BYTES
    step_tokens = 8192 if is_large else 2048
    return BackendDefaults(
        image_tokens=None,
        step_tokens=step_tokens,
        length=None,
        kv_bytes=None,
        # An estimate: 128 rows for the weights, and as much for running without a graph.
        step_cost=StepCost(fixed=128, drafts=128),
        sequences=1024 if is_large else 256,
        encoder_cache_bytes=max(
            CPU_DEFAULTS.encoder_cache_bytes, int(card_bytes * ENCODER_CACHE_SHARE)
        ),
        encoder_tokens=step_tokens,
        overlaps=True,
    )
