"""Chooses each linear layer's recipe, and packs its weights for the kernels."""

import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np

from glisk.backends.cpu import _kernels
from glisk.backends.cpu.balance import gain_balance, input_balance
from glisk.backends.cpu.packed import PackedFile, advise_huge_pages, aligned, cache_folder
from glisk.backends.ops import Bytes
from glisk.backends.sources import ActivationBits, LinearSource
from glisk.utils.floats import QuantFormat
from glisk.utils.types import Floats

RECIPES_BY_FORMAT = {
    QuantFormat.NIBBLES: _kernels.Recipe.CODES,
    QuantFormat.NIBBLES_WITH_MINIMUMS: _kernels.Recipe.CODES_WITH_MINIMUMS,
}
CODE_RECIPES = RECIPES_BY_FORMAT.values()
W8_RECIPES = _kernels.Recipe.W8A14, _kernels.Recipe.W8A8
NARROW_INPUTS = 256  # A layer with fewer inputs is too cheap for W8A8 to be worth its error.
ARENA_BYTES = 64 << 20
MAP_FLAGS = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS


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
        if source.decoding and self._dtype == "int4":
            return _kernels.Recipe.W4A8
        if source.activation_bits <= self._stream.w8a8_bits and source.inputs >= NARROW_INPUTS:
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

        memory = self._file.get(f"{source.name} {shape}", pack) if self._file else pack()
        return _kernels.Weights(memory, *shape)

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
    if recipe in W8_RECIPES:
        return input_balance(source.blocks(), source.inputs)
    if recipe is _kernels.Recipe.W4A8 and source.input_gains is not None:
        return gain_balance(source.input_gains)
    return None
