"""Packs an adapter's factors for one linear layer, as `LoraFactors` (csrc/kernels.h)."""

import numpy as np

from glisk.backends.cpu import _kernels
from glisk.backends.ops import Bytes
from glisk.utils.types import Floats

PANEL = _kernels.PAGE_TOKENS
RANK_GROUP = _kernels.RANK_GROUP


def pack(down: Floats, up: Floats, *, gated: bool, exact: bool) -> _kernels.LoraFactors:
    """Packs `down` and `up`, keeping for each panel of `up` only the ranks that it uses."""
    down = _padded(_padded(down, 0, RANK_GROUP), 1, PANEL)
    halves = _padded(up.reshape(1 + gated, -1, up.shape[1]), 1, PANEL)
    panels = _padded(halves, 2, RANK_GROUP).reshape(1 + gated, -1, PANEL, len(down))
    pairs = panels.swapaxes(0, 1).reshape(-1, PANEL, len(down) // 2, 2).transpose(0, 2, 3, 1)
    is_used = np.asarray(pairs.any(axis=(2, 3)))
    firsts = is_used.argmax(axis=1)
    stops = np.where(is_used.any(axis=1), is_used.shape[1] - is_used[:, ::-1].argmax(axis=1), 1)
    width = int((stops - firsts).max())
    firsts = np.minimum(firsts, is_used.shape[1] - width)
    kept = pairs[np.arange(len(pairs))[:, None], firsts[:, None] + np.arange(width)]
    steps = down.reshape(len(down) // 2, 2, -1, PANEL).swapaxes(1, 2)
    return _kernels.LoraFactors(
        _steps(steps, exact), _steps(kept, exact), firsts.astype(np.int32), len(down), width, exact
    )


def _padded(values: Floats, axis: int, multiple: int) -> Floats:
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, -values.shape[axis] % multiple)
    return np.pad(values, widths)


def _steps(values: Floats, exact: bool) -> Bytes:
    """Flattens [..., 2, PANEL] to bytes. Unless `exact`, each pair is two bfloat16 in a word."""
    words = np.ascontiguousarray(values).view(np.uint32)
    if not exact:
        halves = (words + 0x8000) >> 16
        words = np.ascontiguousarray(halves[..., 0, :] | halves[..., 1, :] << 16)
    return words.ravel().view(np.uint8)
