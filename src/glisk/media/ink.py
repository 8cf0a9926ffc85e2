"""Finds lettering and drawings in a page's grey pixels, and which way up the page is.

Lengths suit about 100 dots an inch.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from glisk.media.boxes import Box

Grey: TypeAlias = NDArray[np.int16]
Mask: TypeAlias = NDArray[np.bool_]

FAINT = 24  # The least step in grey that is taken for ink.
STRONG = 40  # The step at the side of a letter.
CELL = 4  # Drawings are found on a grid of so many pixels.
STRAIGHT_CELLS = 8  # A longer run of cells is a rule or a frame.
MIN_CURVED_CELLS = 30
MIN_DRAWING_SIDE = 36
LETTER_GAP = 6
LETTER_HEIGHTS = range(5, 48)
RULE_HEIGHT = 28  # A longer upright stroke is a rule or a frame.
COARSE = 4  # Larger lettering is looked for in a picture that is so many times smaller.
SURVEY_SIDE = 1200  # Of a page.
MIN_LETTERING = 80  # The length of text that is worth a model's reading.
MIN_LETTER_PIXELS = 8  # At the sides of its strokes.
UPSIDE_DOWN = 0.45  # Below this share of rising strokes. Prose has over 0.6, and capitals 0.5.
SIDEWAYS = 1.5  # Lines that are so many times longer one way than the other decide which it is.
STRIP = 250  # Skew is judged within strips, since two columns' lines need not be level.
MAX_SKEW = 8  # In degrees.


def grey_of(image: Image.Image) -> Grey:
    return np.asarray(image.convert("L"), np.int16)


def has_ink(grey: Grey) -> bool:
    return bool(grey.size) and int(np.ptp(grey)) > FAINT


def _steps(grey: Grey, axis: int, least: int) -> Mask:
    """Returns where the grey changes along an axis, from two pixels before."""
    steps = np.zeros(grey.shape, bool)
    along = np.moveaxis(grey, axis, 0)
    np.moveaxis(steps, axis, 0)[1:-1] = np.abs(along[2:] - along[:-2]) > least
    return steps


def _long_runs(mask: Mask, length: int, axis: int) -> Mask:
    """Returns the runs along an axis that have at least this length."""
    runs = mask.copy(order="K")
    along = np.moveaxis(runs, axis, 0)
    shifts = np.diff([min(2**power, length) for power in range(length.bit_length() + 1)])
    for shift in filter(None, shifts.tolist()):  # Until only the runs' starts are left.
        along[:-shift] &= along[shift:]
        along[-shift:] = False
    for shift in filter(None, shifts.tolist()):
        along[shift:] |= along[:-shift]
    return runs


def _closed(mask: Mask, gap: int, axis: int) -> Mask:
    """Fills the gaps along an axis that are shorter than `gap`."""
    return ~_long_runs(~mask, gap, axis)


def components(mask: Mask) -> list[Box]:
    """Returns the boxes of a mask's connected parts."""
    rows, edges = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    rows, lefts, rights = rows[::2], edges[::2], edges[1::2]
    stride = mask.shape[1] + 2
    # The runs of the row above that touch a run are those from `first` up to `last`.
    first = np.searchsorted(rows * stride + rights, (rows - 1) * stride + lefts)
    last = np.searchsorted(rows * stride + lefts, (rows - 1) * stride + rights, "right")
    parents = list(range(len(rows)))

    def root(run: int) -> int:
        while parents[run] != run:
            parents[run] = parents[parents[run]]
            run = parents[run]
        return run

    for run, touching in enumerate(map(range, first.tolist(), last.tolist())):
        for other in touching:
            parents[root(run)] = root(other)
    roots, labels = np.unique([root(run) for run in range(len(rows))], return_inverse=True)
    least = np.full((len(roots), 4), np.inf)
    np.minimum.at(least, labels, np.stack([lefts, rows, -rights, -rows - 1], axis=1))
    return [Box(*edges) for edges in np.abs(least).tolist()]


def _letter_runs(grey: Grey, ignored: Mask | None = None) -> list[Box]:
    """Returns the boxes that are as high as a line, and full of strokes' sides."""
    sides = _steps(grey, 1, STRONG)
    if ignored is not None:
        sides &= ~ignored
    sides &= ~_long_runs(sides, RULE_HEIGHT, 0)
    joined = _closed(sides, LETTER_GAP, 1)
    boxes = (box for box in components(joined) if int(box.height) in LETTER_HEIGHTS)
    return [box for box in boxes if joined[box.slices].mean() > 0.4]


def _is_word(box: Box) -> bool:
    return box.width >= 2.5 * box.height


def _lettering(grey: Grey, ignored: Mask | None = None) -> list[Box]:
    return list(filter(_is_word, _letter_runs(grey, ignored)))


def _lines(grey: Grey, ignored: Mask) -> list[Box]:
    """Returns lines that have a long word, with the short words that stand beside it."""
    runs = _letter_runs(grey, ignored)
    lines: list[Box] = []
    for run in sorted(runs, key=lambda box: box.left):
        before = next((line for line in reversed(lines) if _goes_on(line, run)), None)
        if before:
            lines.remove(before)
        lines.append(Box.around([before or run, run]))
    words = list(filter(_is_word, runs))
    return [line for line in lines if _is_word(line) and any(map(line.holds, words))]


def _goes_on(line: Box, run: Box) -> bool:
    is_near = run.left - line.right < line.height
    return is_near and line.is_level_with(run) and 0.5 < run.height / line.height < 2


def lettering(grey: Grey, ignored: Mask | None = None) -> list[Box]:
    """Returns the boxes of what looks like level lines of text, of any size."""
    ignored = np.zeros(grey.shape, bool) if ignored is None else ignored
    lines = _lines(grey, ignored)
    taken = ignored | covered(grey.shape, (line.grown(COARSE) for line in lines))
    small = np.asarray(Image.fromarray(grey.astype(np.uint8)).reduce(COARSE), np.int16)
    return lines + [box.scaled(COARSE) for box in _lines(small, taken[::COARSE, ::COARSE])]


def passages(lines: Sequence[Box], reach: float) -> list[list[Box]]:
    """Groups the lines that are within `reach` of their heights of each other, from the top."""
    if not lines:
        return []
    grown = [line.grown(reach * line.height / 2) for line in lines]
    whole = Box.around(grown)
    areas = components(covered((int(whole.bottom) + 1, int(whole.right) + 1), grown))
    areas.sort(key=lambda box: (box.top, box.left))
    groups: list[list[Box]] = [[] for _ in areas]
    for line in lines:
        groups[next(at for at, area in enumerate(areas) if area.holds(line))].append(line)
    return list(filter(None, groups))


def covered(shape: tuple[int, ...], boxes: Iterable[Box]) -> Mask:
    mask = np.zeros(shape, bool)
    for box in boxes:
        mask[box.slices] = True
    return mask


def drawings(grey: Grey, ignored: Mask) -> Iterator[Box]:
    """Yields the boxes of connected ink that is more than rules, frames and shading."""
    edges = (_steps(grey, 0, FAINT) | _steps(grey, 1, FAINT)) & ~ignored
    padded = np.pad(edges, [(0, -side % CELL) for side in edges.shape])
    cells: Mask = padded.reshape(len(padded) // CELL, CELL, -1, CELL).max(axis=(1, 3))
    straight = _long_runs(cells, STRAIGHT_CELLS, 0) | _long_runs(cells, STRAIGHT_CELLS, 1)
    dense = _long_runs(_long_runs(cells, CELL, 0), CELL, 1)
    curved = cells & ~straight | dense
    for box in components(_closed(_closed(cells, CELL, 0), CELL, 1)):
        count = curved[box.slices].sum()
        if count >= MIN_CURVED_CELLS and 2 * count >= (box.width + box.height):
            yield box.scaled(CELL)


def has_lettering(grey: Grey) -> bool:
    return length_of(lettering(grey)) >= MIN_LETTERING


def lettered_share(grey: Grey) -> float:
    """Returns how much of the ink is lettering."""
    sides = _steps(grey, 1, STRONG)
    return float((sides & covered(grey.shape, lettering(grey))).sum() / max(1, sides.sum()))


def most_letters(grey: Grey) -> int:
    """Returns how many letters there can be at most. It is several times as many as in print."""
    return int(_steps(grey, 1, FAINT).sum()) // MIN_LETTER_PIXELS


def surveyed(image: Image.Image, page_side: int) -> Grey:
    """Returns the greys of a page or its part, at the resolution of the other functions here."""
    scale = min(1.0, SURVEY_SIDE / page_side)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return grey_of(image.convert("L").resize(size, Image.Resampling.BOX))


def likely_turns(grey: Grey) -> list[float]:
    """Returns the turns, in degrees clockwise, that may set a scan upright, the likeliest first.

    Letters of one width also line up from top to bottom, so then all four sides are candidates.
    """
    level, sideways = (length_of(_lettering(each)) for each in (grey, np.rot90(grey, -1)))
    if not (level or sideways):
        return [0]
    quarters = [0] * (SIDEWAYS * level >= sideways) + [90] * (SIDEWAYS * sideways > level)
    return [turn for quarter in quarters for turn in _both_ways(grey, quarter)]


def _both_ways(grey: Grey, quarter: int) -> list[float]:
    """Returns the two turns that level the lines. Latin letters rise more often than they hang."""
    turned = np.rot90(grey, -quarter // 90)
    skew = _skew(turned)
    straight = Image.fromarray(turned.astype(np.uint8)).rotate(-skew, Image.Resampling.BILINEAR)
    turns = [quarter + skew, quarter + 180 + skew]
    return turns if _share_rising(grey_of(straight)) >= UPSIDE_DOWN else turns[::-1]


def length_of(lines: Iterable[Box]) -> float:
    return sum(box.width for box in lines)


def _skew(grey: Grey) -> float:
    """Returns the small turn after which strokes line up best, or 0 if it is under a degree."""
    ys, xs = np.nonzero(_steps(grey, 1, STRONG))

    def sharpness(degrees: float) -> float:
        heights = ys + xs * math.tan(math.radians(degrees))
        places = (heights - heights.min()).astype(int) + xs // STRIP * sum(grey.shape)
        counts = np.bincount(places)
        return float(np.square(counts).sum())

    best = max((half / 2 for half in range(-2 * MAX_SKEW, 2 * MAX_SKEW + 1)), key=sharpness)
    return best if 1 <= abs(best) < MAX_SKEW else 0


def _share_rising(grey: Grey) -> float:
    """Returns how many of the strokes that leave their line's small letters do so upwards."""
    sides = _steps(grey, 1, STRONG)
    rising = hanging = 1
    for box in _lettering(grey):
        counts = sides[box.slices].sum(axis=1)
        band = np.flatnonzero(counts >= 0.5 * counts.max())
        rising += int(counts[: band[0]].sum())
        hanging += int(counts[band[-1] + 1 :].sum())
    return rising / (rising + hanging)


def _inked_box(grey: Grey) -> Box | None:
    """Returns the box around all strokes."""
    ys, xs = np.nonzero(_steps(grey, 1, STRONG))
    return Box(int(xs.min()), int(ys.min()), int(xs.max()), int(ys.max())) if len(xs) else None


def halves(grey: Grey) -> tuple[Box, Box]:
    """Cuts a page between its two columns, or else between two lines near its text's middle."""
    height, width = grey.shape
    sides = _steps(grey, 1, STRONG)
    inked = _inked_box(grey) or Box(0, 0, width, height)
    across = sides.sum(axis=0)[inked.slices[1]]
    gutters = list(_gaps(across <= 0.1 * np.median(across), LETTER_GAP))
    if len(gutters) == 1 and 0.3 < np.mean(gutters[0]) / len(across) < 0.7:
        x = inked.left + float(np.mean(gutters[0]))
        return Box(0, 0, x, height), Box(x, 0, width, height)
    down = sides.sum(axis=1)[inked.slices[0]]
    third = len(down) // 3
    middle = down[third : len(down) - third]
    gaps = _gaps(middle <= middle.min() + 0.1 * np.median(middle), 1)
    widest = max(gaps, key=lambda gap: gap[1] - gap[0], default=(0, len(middle)))
    y = inked.top + third + float(np.mean(widest))
    return Box(0, 0, width, y), Box(0, y, width, height)


def _gaps(is_blank: Mask, least: int) -> Iterator[tuple[int, int]]:
    """Yields the start and end of each blank stretch that has ink on both sides."""
    for before, after in pairwise(np.flatnonzero(~is_blank).tolist()):
        if after - before > least:
            yield before + 1, after
