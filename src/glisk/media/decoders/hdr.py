"""Maps high dynamic range to the ordinary range that models were trained on."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL.ImageFilter import Color3DLUT

Colours: TypeAlias = NDArray[np.float64]  # [..., 3]

GRID = 52  # Points along each side of the table, so that they are 5 codes apart.
WHITE_NITS = 203  # Of paper, by ITU-R BT.2408.
KNEE = 0.6  # Of that white. Brighter light is squeezed into the range that is left.
DISPLAY_GAMMA = 2.4
BT709_PRIMARIES = 1
BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593])
BT2020_TO_BT709 = np.array(  # ITU-R BT.2407.
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
)


def _pq(signal: Colours) -> Colours:
    """Returns nits by the perceptual quantiser of SMPTE ST 2084."""
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)
    return np.asarray(10_000 * ratio ** (1 / 0.1593017578125))


def _hlg(signal: Colours) -> Colours:
    """Returns nits by ITU-R BT.2100's hybrid log-gamma, on a display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    return np.asarray(1000 * scene * (scene @ BT2020_LUMA)[..., None] ** 0.2)


# The keys are ITU-T H.273's numbers for transfer functions.
TO_NITS: dict[int, Callable[[Colours], Colours]] = {16: _pq, 18: _hlg}


@functools.cache
def tone_map(transfer: int, primaries: int) -> Color3DLUT:
    """Returns a filter that keeps all but the highlights as they are."""
    steps = np.linspace(0, 1, GRID)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    light = TO_NITS[transfer](np.stack([red, green, blue], -1)) / WHITE_NITS
    if primaries != BT709_PRIMARIES:
        light = (light @ BT2020_TO_BT709.T).clip(0)
    over = (light - KNEE).clip(0) / (1 - KNEE)
    squeezed = light.clip(max=KNEE) + (1 - KNEE) * over / (1 + over)
    shown = squeezed ** (1 / DISPLAY_GAMMA)
    return Color3DLUT(GRID, shown.astype(np.float32))
