"""What suits the torch back end on each kind of device."""

from dataclasses import replace

from glisk.backends.defaults import CPU_DEFAULTS, BackendDefaults, StepCost

LARGE_CARD_BYTES = 70 << 30  # An H100 or an MI300X has more. vLLM draws the same line.
ENCODER_CACHE_SHARE = 1 / 32

# It batches and overlaps as a GPU does, because it is there to stand in for one.
TORCH_CPU_DEFAULTS = replace(CPU_DEFAULTS, encoder_tokens=1024, overlaps=True)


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
