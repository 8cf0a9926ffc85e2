"""Which checkpoints' layers may take 8-bit activations, which are twice as fast as 14-bit ones.

That depends on the trained values, not on the shapes. So a tower or decoder is listed by the
fingerprint of its final norm, and only once `benchmarks/kl.py` has measured it.
"""

from dataclasses import dataclass

import xxhash

from glisk.backends.ops import ActivationBits, Floats


@dataclass(frozen=True)
class BlockActivationBits:
    """The coarsest activations that a transformer block's linear layers and attention may take."""

    qkv: ActivationBits = ActivationBits.SENSITIVE
    out: ActivationBits = ActivationBits.SENSITIVE
    up: ActivationBits = ActivationBits.SENSITIVE
    down: ActivationBits = ActivationBits.SENSITIVE
    attention: ActivationBits = ActivationBits.SENSITIVE  # Only a tower's can be coarser.


ALL_NARROW = BlockActivationBits(
    qkv=ActivationBits.ROBUST,
    out=ActivationBits.ROBUST,
    up=ActivationBits.ROBUST,
    down=ActivationBits.ROBUST,
    attention=ActivationBits.MODERATE,
)
OUT_AND_UP_NARROW = BlockActivationBits(out=ActivationBits.MODERATE, up=ActivationBits.MODERATE)

MEASURED = {
    "b4a3647ea889dae0": ALL_NARROW,  # The towers of SmolVLM-256M and SmolVLM2-256M-Video.
    "df9b20b4c402690b": OUT_AND_UP_NARROW,  # SmolVLM-256M's decoder.
    "2425b774a33bc5aa": OUT_AND_UP_NARROW,  # SmolVLM2-256M-Video's decoder.
    "0946cfe19ba6965a": ALL_NARROW,  # SmolVLM2-500M-Video's tower.
    "bd2ef118a49a3245": ALL_NARROW,  # granite-docling-258M's tower.
    "13350f49f3ec5e1d": OUT_AND_UP_NARROW,  # granite-docling-258M's decoder.
}


def fingerprint(norm_weight: Floats) -> str:
    """Hashes the values, so that a checkpoint and its GGUF conversion have one fingerprint."""
    return xxhash.xxh3_64_hexdigest(norm_weight.astype("<f4").tobytes())


def activation_bits(final_norm_weight: Floats) -> BlockActivationBits:
    return MEASURED.get(fingerprint(final_norm_weight), BlockActivationBits())
