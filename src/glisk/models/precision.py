"""How far the operands of a transformer block may be quantised.

Every block's linear layers take 8-bit activations: once a row is rotated as a whole, rounding it
costs what rounding the weights does. Whether a block tolerates 7-bit weights or 8-bit attention
depends on its trained values. So a tower or decoder is listed for those by the fingerprint of its
final norm, and only once a benchmark has measured it.
"""

from dataclasses import dataclass

import xxhash

from glisk.backends.sources import ActivationBits
from glisk.utils.types import Floats


@dataclass(frozen=True)
class BlockActivationBits:
    """The lowest precision that a transformer block's linear layers and attention may use."""

    qkv: ActivationBits = ActivationBits.MODERATE
    out: ActivationBits = ActivationBits.MODERATE
    up: ActivationBits = ActivationBits.MODERATE
    down: ActivationBits = ActivationBits.MODERATE
    attention: ActivationBits = ActivationBits.SENSITIVE  # Only a tower's can be lower.


ROBUST_TOWER = BlockActivationBits(
    qkv=ActivationBits.ROBUST,
    out=ActivationBits.ROBUST,
    up=ActivationBits.ROBUST,
    down=ActivationBits.ROBUST,
    attention=ActivationBits.MODERATE,
)
INT8_ATTENTION = BlockActivationBits(attention=ActivationBits.MODERATE)

MEASURED = {
    "b4a3647ea889dae0": ROBUST_TOWER,  # SmolVLM-256M and SmolVLM2-256M-Video.
    "0946cfe19ba6965a": ROBUST_TOWER,  # SmolVLM2-500M-Video.
    "bd2ef118a49a3245": ROBUST_TOWER,  # granite-docling-258M.
    "f2c969bd95d8faa4": INT8_ATTENTION,  # whisper-tiny.
    "a1667aa4c45bede3": INT8_ATTENTION,  # whisper-base.
    "e495f8c1d478de18": INT8_ATTENTION,  # whisper-small.
}


def fingerprint(norm_weight: Floats) -> str:
    """Hashes the values, so that a checkpoint and its GGUF conversion have one fingerprint."""
    return xxhash.xxh3_64_hexdigest(norm_weight.astype("<f4").tobytes())


def activation_bits(final_norm_weight: Floats) -> BlockActivationBits:
    """Returns the precision that was measured for these weights, or else the safe default."""
    return MEASURED.get(fingerprint(final_norm_weight), BlockActivationBits())
