"""Implements `ApproximateOps` with the compiled kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from glisk.backends.cpu import _kernels
from glisk.backends.cpu.arrays import CpuRotation, aligned_empty, empty_matrix
from glisk.backends.cpu.weights import WeightPacker
from glisk.backends.ops import Approximation
from glisk.utils.types import Floats


class CpuApproximateOps:
    def __init__(self, stream: _kernels.Stream, packer: WeightPacker) -> None:
        self.choices: list[str] = []  # Of each tower, with a digit for each block.
        self._stream = stream
        self._packer = packer

    def available(self, head_size: int) -> Approximation:
        available = Approximation.NONE
        if head_size <= _kernels.MAX_INT8_HEAD:
            available |= Approximation.INT8_ATTENTION
        if self._stream.has_short_sums:
            available |= Approximation.LONG_SUMS
        return available

    def measured(
        self, tower: str, measure: Callable[[], list[Approximation]]
    ) -> list[Approximation]:
        key = f"approximations of {tower}"
        chosen = self._packer.stored(key, lambda: np.array(measure(), np.uint8)).tolist()
        self.choices.append("".join(map(str, chosen)))
        return list(map(Approximation, chosen))

    @contextmanager
    def applying(self, approximation: Approximation) -> Iterator[None]:
        self._stream.long_sums = Approximation.LONG_SUMS in approximation
        try:
            yield
        finally:
            self._stream.long_sums = False

    def prepare_heads(
        self,
        qkv: Floats,
        head_size: int,
        norms: Sequence[_kernels.Norm],
        rotation: CpuRotation | None,
    ) -> None:
        if not (norms or rotation):
            return
        width = qkv.shape[1] // 3
        for number, norm in enumerate(norms or (None, None)):
            heads = qkv[:, number * width : (number + 1) * width]
            self._stream.norm_heads(heads, head_size, norm, *rotation or (None, False, False))

    def quantise_kv(
        self, sequences: Sequence[Sequence[Floats]], heads: int
    ) -> list[_kernels.Int8KvCache]:
        caches = []
        for runs in sequences:
            head_size = runs[0].shape[1] // (3 * heads)
            tokens = sum(map(len, runs))
            memory = aligned_empty(heads * _kernels.int8_head_bytes(head_size, tokens))
            caches.append(_kernels.Int8KvCache(memory, heads, head_size, tokens))
        self._stream.quantise_kv(list(zip(caches, sequences, strict=True)))
        return caches

    def attend(
        self, queries: Floats, runs: Sequence[tuple[_kernels.Int8KvCache, int]], scale: float
    ) -> Floats:
        out = empty_matrix(*queries.shape)
        self._stream.attend_int8(queries, runs, scale, out)
        return out
