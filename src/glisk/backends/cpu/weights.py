"""Chooses each linear layer's recipe, and packs its weights and adapters for the kernels."""

import mmap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glisk.backends.cpu import _kernels
from glisk.backends.cpu.arrays import MAP_FLAGS
from glisk.backends.cpu.packed import PackedFile, advise_huge_pages, aligned, cache_folder
from glisk.backends.ops import Bytes
from glisk.backends.sources import ActivationBits, LinearSource, WeightSensitivity
from glisk.utils.floats import QuantFormat
from glisk.utils.types import Floats

RECIPES_BY_FORMAT = {
    QuantFormat.INT4: _kernels.Recipe.CODES,
    QuantFormat.INT4_WITH_MINIMUMS: _kernels.Recipe.CODES_WITH_MINIMUMS,
}
CODE_RECIPES = RECIPES_BY_FORMAT.values()
# With four bits for all, a small model's answers change too much. See docs/models.md.
NARROW_RECIPES = {
    ("int6", WeightSensitivity.LOW): _kernels.Recipe.W6A8,
    ("int4", WeightSensitivity.LOW): _kernels.Recipe.W5A8,
    ("int4", WeightSensitivity.MEDIUM): _kernels.Recipe.W5A8,
}
MIN_W8A8_INPUTS = 256  # A layer with fewer inputs is too cheap for W8A8 to be worth its error.
MIN_ENERGY = 1e-12  # Of a column's energy, relative to the mean. An unused input has none.
MAX_INPUT_SIZE = 1000  # Relative to the median.
TINY = np.finfo(np.float32).tiny
ARENA_BYTES = 64 << 20
PANEL = _kernels.PAGE_TOKENS
RANK_GROUP = _kernels.RANK_GROUP


class LinearPart(NamedTuple):
    """Outputs of a layer that have one recipe."""

    weights: _kernels.Weights
    columns: slice


class CpuLinear(NamedTuple):
    parts: list[LinearPart]
    outputs: int
    gated: bool


class WeightPacker:
    """Packs linear layers, or maps them from the file that an earlier start saved."""

    def __init__(self, stream: _kernels.Stream, dtype: str) -> None:
        self.keeps_codes = False  # Whether any layer uses its file's own 4-bit codes.
        self._stream = stream
        self._dtype = dtype
        self._file: PackedFile | None = None
        self._arena: Bytes = np.empty(0, np.uint8)

    def begin(self, name: str, stamp: str) -> None:
        """Opens the file in which these weights are kept for later starts."""
        if (folder := cache_folder()) and self._dtype != "float32":
            build = Path(_kernels.__file__).stat()
            self._file = PackedFile(folder, name, f"{stamp} {build.st_size} {build.st_mtime_ns}")

    def finish(self) -> None:
        if self._file:
            self._file.save()
        self._file = None

    def stored(self, key: str, make: Callable[[], Bytes]) -> Bytes:
        """Returns what an earlier start made under this key, or else makes it."""
        return self._file.get(key, make) if self._file else make()

    def linear(self, source: LinearSource) -> CpuLinear:
        splits = any(self._recipe(part) in CODE_RECIPES for part in source.parts)
        parts = []
        start = 0
        for part in source.parts if splits else [source]:
            parts.append(LinearPart(self._weights(part), slice(start, start + part.outputs)))
            start += part.outputs
        return CpuLinear(parts, source.outputs, source.gated)

    def _recipe(self, source: LinearSource) -> _kernels.Recipe:
        if self._dtype == "float32" or source.activation_bits == ActivationBits.EXACT:
            return _kernels.Recipe.FLOAT
        if source.coding in RECIPES_BY_FORMAT and self._dtype != "int8":
            return RECIPES_BY_FORMAT[source.coding]
        if (self._dtype, source.sensitivity) in NARROW_RECIPES:
            return NARROW_RECIPES[self._dtype, source.sensitivity]
        if source.activation_bits == ActivationBits.MODERATE and source.inputs >= MIN_W8A8_INPUTS:
            return _kernels.Recipe.W8A8
        return _kernels.Recipe.W8A14

    def _weights(self, source: LinearSource) -> _kernels.Weights:
        recipe = self._recipe(source)
        self.keeps_codes |= recipe in CODE_RECIPES
        blocks = source.codes if source.codes and recipe in CODE_RECIPES else source.blocks
        shape = (source.inputs, source.outputs, source.gated, recipe)

        def pack() -> Bytes:
            memory = self._allocate(self._stream.packed_bytes(*shape))
            weights = _kernels.Weights(memory, *shape)
            balance = _balance(source, recipe)
            first = 0
            for rows in blocks():
                bias = None if source.bias is None else source.bias[first : first + len(rows)]
                self._stream.pack(weights, first, rows, bias, balance)
                first += len(rows)
            return memory

        return _kernels.Weights(self.stored(f"{source.name} {shape}", pack), *shape)

    def _allocate(self, size: int) -> Bytes:
        """Returns aligned zeros. Layers share large mappings, so that small ones get huge pages."""
        if size > len(self._arena):
            memory = mmap.mmap(-1, max(size, ARENA_BYTES), MAP_FLAGS)
            advise_huge_pages(memory)
            self._arena = np.frombuffer(memory, np.uint8)
        taken = self._arena[:size]
        self._arena = self._arena[aligned(size) :]
        return taken


def _balance(source: LinearSource, recipe: _kernels.Recipe) -> Floats | None:
    """Returns factors that rescale the input channels before rounding, as SmoothQuant does.

    Scaling an input down and its weights up changes no product, and keeps an outlier channel from
    setting the rounding step for the rest. The best factor is the square root of the weights' size
    over the values'. The values are not known while packing, so their sizes are estimates. Only
    those above the median count, because a norm often gives a small gain to a large channel.
    """
    if recipe is _kernels.Recipe.FLOAT or recipe in CODE_RECIPES:
        return None
    ratios = _column_sizes(source.blocks(), source.inputs)
    if source.input_sizes:
        sizes = source.input_sizes()
        ratios /= np.clip(sizes / max(np.median(sizes), TINY), 1, MAX_INPUT_SIZE)
    return np.sqrt(ratios)


def _column_sizes(blocks: Iterable[Floats], inputs: int) -> Floats:
    """Returns the size of each input's weights, relative to that of all."""
    energy = np.full(inputs, TINY, np.float64)
    for rows in blocks:
        squares = np.square(rows)
        # Every row counts alike, because each has a scale of its own.
        energy += np.einsum("i,ij->j", 1 / np.maximum(squares.sum(axis=1), TINY), squares)
    sizes: Floats = np.sqrt(np.maximum(energy / energy.mean(), MIN_ENERGY)).astype(np.float32)
    return sizes


def pack_lora(down: Floats, up: Floats, *, gated: bool, exact: bool) -> _kernels.LoraFactors:
    """Packs an adapter's factors, keeping for each panel of `up` only the ranks that it uses."""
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
