"""Builds a `Rotary` from RoPE settings. A band is a pair of channels, with its frequency."""

import math
from collections.abc import Sequence

import numpy as np

from glisk.backends.ops import Rotary
from glisk.errors import ModelError
from glisk.utils.types import Floats, Ints, Json


def chunked(sections: Sequence[int]) -> Ints:
    """Gives each axis a run of bands: M-RoPE with three sections, XD-RoPE with four."""
    return np.repeat(np.arange(len(sections), dtype=np.int32), sections)


def interleaved(sections: Sequence[int]) -> Ints:
    """Gives bands to time, row and column in turn. Time gets all that the others do not need."""
    axes = np.zeros(sum(sections), np.int32)
    axes[1 : 3 * sections[1] : 3] = 1
    axes[2 : 3 * sections[2] : 3] = 2
    return axes


def alternating(sections: Sequence[int]) -> Ints:
    """Gives the fast bands to row and column in turn, and the slow ones to time, as ERNIE does."""
    rows, columns, time = sections
    return np.array([1 + band % 2 for band in range(rows + columns)] + [0] * time, np.int32)


def rope_settings(config: Json, theta: float) -> Json:
    """Returns a config's RoPE settings as `rope_parameters`. `theta` is the default base."""
    outer = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    settings = {"rope_theta": theta} | {key: config[key] for key in outer if key in config}
    return settings | dict(config.get("rope_scaling") or config.get("rope_parameters") or {})


def max_context_length(config: Json) -> int:
    """Returns the longest context that a config allows. YaRN extends the trained length, whether or
    not `max_position_embeddings` was raised too.
    """
    max_length = int(config.get("max_position_embeddings", 2048))
    rope = rope_settings(config, theta=0)
    if "yarn" not in (rope.get("rope_type"), rope.get("type")):
        return max_length
    return max(max_length, int(rope.get("original_max_position_embeddings", 0) * rope["factor"]))


def mrope_sections(config: Json, default: list[int]) -> list[int]:
    """Returns how many bands each position axis has."""
    return rope_settings(config, theta=0).get("mrope_section") or default


def decoder_rotary(
    settings: Json, head_size: int, axes: Ints | None = None, *, adjacent: bool = False
) -> Rotary:
    """Returns a decoder's rotary. `axes` gives each band's position axis. With `adjacent`, a band
    is two neighbouring channels, and otherwise one from each half.
    """
    width = int(head_size * settings.get("partial_rotary_factor", 1))
    if axes is not None and 2 * len(axes) != width:
        raise ModelError(f"the rope sections cover {len(axes)} bands, but a head has {width // 2}")
    if settings.get("rope_type") == "proportional":  # The slow bands are not rotated.
        factor = np.float32(settings.get("factor", 1))
        frequencies = _frequencies(settings["rope_theta"], head_size) / factor
        frequencies[width // 2 :] = 0
        return Rotary(frequencies, chunked([head_size // 2]))
    frequencies, gain = _scaled(settings, width)
    if axes is None:
        axes = chunked([width // 2])
    return Rotary(frequencies, axes, adjacent, gain)


def tower_rotary(head_size: int, theta: float = 10_000) -> Rotary:
    """Returns a 2-D rotary, with half of the bands for the row and half for the column."""
    half = _frequencies(theta, head_size // 2)
    return Rotary(np.tile(half, 2), chunked([len(half)] * 2))


def _frequencies(theta: float, width: int) -> Floats:
    """Returns the bands' frequencies. It rounds as the references do, because at position 100,000
    the last bit is 0.006 radians.
    """
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    return np.asarray(1 / (theta ** exponents.astype(np.float64)).astype(np.float32))


def _scaled(settings: Json, width: int) -> tuple[Floats, float]:
    """Returns the frequencies after any scaling for long contexts, and the rotation's gain."""
    kind = settings.get("rope_type") or settings.get("type") or "default"
    theta = settings["rope_theta"]
    if kind in ("dynamic", "xdrope") and settings.get("alpha"):  # NTK-alpha
        return _frequencies(theta * settings["alpha"] ** (width / (width - 2)), width), 1.0
    plain = _frequencies(theta, width)
    if divisors := settings.get("divisors"):
        return np.asarray(plain / divisors, np.float32), 1.0
    # Dynamic scaling begins only past the trained length, which a sequence never exceeds here.
    if kind in ("default", "mrope", "dynamic"):
        return plain, 1.0
    if kind not in ("linear", "llama3", "yarn"):
        raise ModelError(f"rope scaling of type {kind!r} is not supported")
    factor = settings["factor"]
    gain = 1.0
    max_length = settings.get("max_position_embeddings", 0)
    trained = settings.get("original_max_position_embeddings") or max_length
    interpolated: Floats | float = 1.0  # For each band, how much of the scaling it gets.
    if kind == "llama3":
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        interpolated = ((high - trained * plain / math.tau) / (high - low)).clip(0, 1)
    elif kind == "yarn":
        interpolated, gain = _yarn(settings, width, trained)
    return np.asarray(plain / factor * interpolated + plain * (1 - interpolated), np.float32), gain


def _yarn(settings: Json, width: int, trained: int) -> tuple[Floats, float]:
    """Returns how far YaRN interpolates each band, from 0 to 1, and its attention factor."""

    def correction_band(rotations: float) -> float:
        return width / 2 * math.log(trained / (rotations * math.tau), settings["rope_theta"])

    def mscale(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(settings["factor"], 1))

    first = max(correction_band(settings.get("beta_fast") or 32), 0)
    last = min(correction_band(settings.get("beta_slow") or 1), width - 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    interpolated = (np.arange(width // 2, dtype=np.float32) - first) / max(last - first, 0.001)
    numerator = settings.get("mscale")
    denominator = settings.get("mscale_all_dim")
    gain = mscale(numerator) / mscale(denominator) if numerator and denominator else mscale(1)
    return interpolated.clip(0, 1), settings.get("attention_factor") or gain
