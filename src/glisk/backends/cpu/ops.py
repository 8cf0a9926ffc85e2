"""Implements `Backend` with NumPy arrays and the compiled kernels."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from glisk.backends.cpu import _kernels, machine, sampler, topology
from glisk.backends.cpu.approximate import CpuApproximateOps
from glisk.backends.cpu.arrays import CpuRotation, empty_matrix, lazy_zeros
from glisk.backends.cpu.recent_rows import RecentRows
from glisk.backends.cpu.weights import CpuLinear, WeightPacker, pack_lora
from glisk.backends.defaults import cpu_defaults
from glisk.backends.ops import AttentionLayout, Bytes, LoraRows, Rotary, StateRun
from glisk.backends.patches import InterpolationWeights, PatchFormat, PatchSelection, PositionTable
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.backends.sources import (
    Activation,
    DeltaSource,
    EmbeddingSource,
    ExpertsSource,
    LinearSource,
    LoraSource,
)
from glisk.utils.types import Floats, Footprint, Ints

# Part of the disk cache's key. Raise it with any change to the results of the integer path alone.
INTEGER_VERSION = 4
NARROW_BITS = {"int4": 5.25, "int6": 6.5}  # For a weight, with its share of all else.
ACTIVATIONS = {kind: _kernels.Activation[kind.name] for kind in Activation}
MAX_REPLAYED_ROWS = 32  # A recorded step keeps all of its temporaries.
MAX_MEMORY_BOUND_ROWS = 4  # A step with more is bound by arithmetic, and gets every thread.


class CpuKvCache(NamedTuple):
    pages: _kernels.KvCache
    width: int  # Of the keys.
    memory: Bytes  # [heads, blocks, bytes]


class CpuAttentionPlan(NamedTuple):
    slots: Ints
    key_ranges: Ints  # [tokens, (offset into table, begin, end)]
    table: Ints


class CpuScoreTerms(NamedTuple):
    sinks: Floats | None
    slopes: Floats | None


@dataclass(frozen=True, eq=False)
class CpuLoraWeights:
    by_part: dict[_kernels.Weights, _kernels.LoraFactors]


class RecordedStep(NamedTuple):
    key: object
    inputs: list[NDArray[Any]]
    program: _kernels.Program
    result: Floats


def _by_block(cache: CpuKvCache | Floats) -> Bytes:
    """Returns a view of a KV or state cache whose first axis is its blocks."""
    return cache.memory.swapaxes(0, 1) if isinstance(cache, CpuKvCache) else cache.view(np.uint8)


def _patches(part: PatchSelection, form: PatchFormat) -> Floats:
    pixels = cast(Bytes, part.image)
    side = form.side
    height, width = (size // side for size in pixels.shape[1:3])
    grid = pixels[:, : height * side, : width * side].reshape(-1, height, side, width, side, 3)
    grid = grid.transpose(1, 3, 0, 2, 4, 5)  # [y, x, frame, row, column, RGB]
    levels = np.broadcast_to(grid[part.y, part.x], (len(part.y), form.frames, side, side, 3))
    values = np.empty(levels.shape, np.float32)
    for channel in range(3):
        values[..., channel] = form.values[:, channel].take(levels[..., channel])
    return values.reshape(len(values), -1)


class CpuOps:
    """The CPU back end. Unless `dtype` is float32, weights are integers and attention is int16."""

    block_size = _kernels.PAGE_TOKENS
    value_bytes = 4
    needs_warm_up = False

    def __init__(
        self,
        dtype: str,
        threads: int | None = None,
        kernel_set: str | None = None,
        decode_threads: int | None = None,
    ) -> None:
        self.dtype = dtype
        self.exact = dtype == "float32"
        self.threads = threads or machine.default_threads()
        self.kernel_set = kernel_set or machine.kernel_set()
        cores = topology.decoding_cores()
        self.decode_threads = min(decode_threads or cores.physical, self.threads)
        cpus = cores.cpus if self.decode_threads <= cores.physical else []
        self.stream = _kernels.Stream(self.kernel_set, self.threads, self.decode_threads, cpus)
        self.defaults = cpu_defaults(self.threads)
        self.slice_operations = 2.5e9 * self.threads
        self._packer = WeightPacker(self.stream, dtype)
        self.approximate = None if self.exact else CpuApproximateOps(self.stream, self._packer)
        self._recorded: RecordedStep | None = None
        self._tables: list[EmbeddingSource] = []  # Their rows stay in the checkpoint's files.
        self._loras: list[tuple[CpuLoraWeights, slice]] = []

    @property
    def arithmetic(self) -> str:
        parts = ["cpu", self.dtype, self.kernel_set]
        if self.approximate:
            parts += [str(INTEGER_VERSION), *self.approximate.choices]
        return " ".join(parts)

    @property
    def description(self) -> str:
        precision = self.dtype
        if precision == "auto":
            precision = "int8 and the file's 4 bits" if self._packer.keeps_codes else "int8"
        return f"cpu, {precision}, {self.kernel_set} kernels, {self.threads} threads"

    def available_bytes(self) -> int:
        return machine.available_bytes()

    def weight_bytes(self, footprint: Footprint) -> int:
        parameters = footprint.parameters - footprint.looked_up
        if self.exact:
            return 4 * parameters
        if bits := NARROW_BITS.get(self.dtype):
            return int(parameters * bits / 8)
        four_bit = footprint.four_bit if self.dtype == "auto" else 0
        return parameters - four_bit * 3 // 8  # With its scale, a 4-bit code takes five bits.

    def working_bytes(self, profile_run: Callable[[], None]) -> int:
        return machine.WORKING_BYTES

    def on_device(self) -> AbstractContextManager[object]:
        return nullcontext()

    def require_working(self) -> None:
        pass

    def release_memory(self) -> None:
        pass

    def drop_graphs(self) -> None:
        self._recorded = None

    def begin_loading(self, name: str, stamp: str) -> None:
        self._packer.begin(f"{name} {self.kernel_set} {self.dtype}", stamp)

    def load_linear(self, source: LinearSource) -> CpuLinear:
        return self._packer.linear(source)

    def load_norm(
        self, weight: Floats, bias: Floats | None, eps: float, layer_norm: bool
    ) -> _kernels.Norm:
        return _kernels.Norm(weight, bias, eps, layer_norm)

    def load_table(self, source: EmbeddingSource, tied: CpuLinear | None) -> RecentRows:
        self._tables.append(source)
        return RecentRows(source)

    def load_delta(self, source: DeltaSource, norm: _kernels.Norm) -> _kernels.DeltaLayer:
        weights = source.convolution, source.rates, source.biases
        return _kernels.DeltaLayer(source.shape.key_heads, source.shape.key_size, *weights, norm)

    def load_experts(self, source: ExpertsSource) -> _kernels.Experts:
        layers = cast("list[CpuLinear]", [*chain.from_iterable(source.mlps)])
        weights = tuple(part.weights for layer in layers for part in layer.parts)
        activation = ACTIVATIONS[source.activation]
        routing = _kernels.Routing(*source.routing)
        return _kernels.Experts(
            weights, source.biases, source.gains, source.top_k, routing, activation
        )

    def load_score_terms(self, sinks: Floats | None, slopes: Floats | None) -> CpuScoreTerms:
        return CpuScoreTerms(sinks, slopes)

    def finish_loading(self) -> None:
        self._packer.finish()

    def load_lora(self, sources: Sequence[LoraSource]) -> CpuLoraWeights:
        by_part = {}
        for source in sources:
            layer = cast(CpuLinear, source.layer)
            for part, columns in layer.parts:
                up = source.up if layer.gated else source.up[columns]
                by_part[part] = pack_lora(source.down, up, gated=layer.gated, exact=self.exact)
        return CpuLoraWeights(by_part)

    def tensor(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def numpy(self, x: Floats) -> Floats:
        self.stream.flush()
        return x

    def empty(self, rows: int, columns: int) -> Floats:
        return empty_matrix(rows, columns)

    def zeros(self, rows: int, columns: int) -> Floats:
        out = self.empty(rows, columns)
        self.stream.elementwise(_kernels.Elementwise.FILL, out, out, out, 0, 0)
        return out

    def lookup(self, table: RecentRows, ids: Sequence[int], scale: float) -> Floats:
        rows = table.take(ids)
        return rows if scale == 1 else rows * np.float32(scale)

    def upload_image(self, pixels: Bytes) -> Bytes:
        return pixels

    def patches(self, parts: Sequence[PatchSelection], form: PatchFormat) -> Floats:
        return np.concatenate([_patches(part, form) for part in parts])

    def blend(self, table: PositionTable, interpolation: InterpolationWeights) -> Floats:
        if len(interpolation.rows) == 1 and (interpolation.weights == 1).all():
            exact: Floats = table.rows[interpolation.rows[0]]
            return exact
        out = np.zeros((interpolation.rows.shape[1], table.rows.shape[1]), np.float32)
        for rows, weights in zip(*interpolation, strict=True):
            out += table.rows[rows] * weights[:, None]
        return out

    def take(self, x: Floats, rows: Sequence[int] | Ints) -> Floats:
        return self.numpy(x)[np.asarray(rows, np.intp)]

    def assign(self, target: Floats, x: Floats, *, add: bool = False) -> None:
        kind = _kernels.Elementwise.ADD if add else _kernels.Elementwise.COPY
        self.stream.elementwise(kind, target if add else x, x, target, 0, 0)

    def add_rows(self, target: Floats, rows: Ints, x: Floats) -> None:
        self.stream.flush()
        target[rows] += x

    def activate(self, x: Floats, activation: Activation) -> Floats:
        out = np.empty(x.shape, np.float32)
        self.stream.activate(x, ACTIVATIONS[activation], out)
        return out

    def softmax(self, x: Floats) -> Floats:
        weights: Floats = np.exp(self.numpy(x) - x.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        return weights

    def gate(self, x: Floats, gates: Floats) -> None:
        self.stream.elementwise(_kernels.Elementwise.GATE, x, gates, x, 0, 0)

    def multiply(self, x: Floats, factors: Floats) -> None:
        self.stream.elementwise(_kernels.Elementwise.MULTIPLY, x, factors, x, 0, 0)

    def scale(self, x: Floats, factor: float) -> None:
        self.stream.elementwise(_kernels.Elementwise.SCALE, x, x, x, factor, 0)

    def clamp(self, x: Floats, low: float, high: float, out: Floats | None = None) -> Floats:
        out = self.empty(*x.shape) if out is None else out
        self.stream.elementwise(_kernels.Elementwise.CLAMP, x, x, out, low, high)
        return out

    def join_rows(self, x: Floats, count: int, *, average: bool = False) -> Floats:
        groups = self.numpy(x).reshape(-1, count, x.shape[1])
        joined: Floats = groups.mean(axis=1) if average else groups.reshape(len(groups), -1)
        return joined

    def norm(self, x: Floats, norm: _kernels.Norm, *, add_to: Floats | None = None) -> Floats:
        out = np.empty(x.shape, np.float32) if add_to is None else add_to
        self.stream.norm(x, norm, out, add_to is not None)
        return out

    def norm_in_place(self, x: Floats, norm: _kernels.Norm) -> None:
        self.stream.norm(x, norm, x, False)

    def linear(
        self,
        x: Floats,
        weights: CpuLinear,
        *,
        norm: _kernels.Norm | None = None,
        activation: Activation = Activation.IDENTITY,
        add_to: Floats | None = None,
        out: Floats | None = None,
    ) -> Floats:
        if out is None:
            out = self.empty(len(x), weights.outputs) if add_to is None else add_to
        kind = ACTIVATIONS[activation]
        for part, columns in weights.parts:
            target = out if len(weights.parts) == 1 else out[:, columns]
            adapted = self._lora_rows(part, len(x)) if self._loras else None
            self.stream.linear(x, part, norm, kind, target, add_to is not None, adapted)
        return out

    def use_adapters(self, adapted: Sequence[LoraRows]) -> None:
        self._loras = cast("list[tuple[CpuLoraWeights, slice]]", list(adapted))

    def _lora_rows(
        self, part: _kernels.Weights, count: int
    ) -> list[tuple[_kernels.LoraFactors, int, int]]:
        return [
            (factors, *rows.indices(count)[:2])
            for adapter, rows in self._loras
            if (factors := adapter.by_part.get(part))
        ]

    def add_experts(
        self, x: Floats, logits: Floats, experts: _kernels.Experts, add_to: Floats
    ) -> None:
        self.stream.add_experts(x, logits, experts, add_to)

    def rotation(self, rotary: Rotary, positions: Ints) -> CpuRotation:
        table = np.empty((positions.shape[1], 2 * len(rotary.axes)), np.float32)
        positions = np.ascontiguousarray(positions, np.int32)
        _kernels.rotation(positions, rotary.axes, rotary.frequencies, rotary.gain, table)
        return CpuRotation(table, rotary.adjacent, rotary.before_norm)

    def kv_block_bytes(self, heads: int, head_size: int, *, keys_are_values: bool = False) -> int:
        """Counts both keys and values, which are always kept because their layouts differ."""
        return heads * _kernels.page_bytes(head_size, self.exact)

    def kv_cache(
        self, heads: int, head_size: int, blocks: int, *, keys_are_values: bool = False
    ) -> CpuKvCache:
        memory = lazy_zeros(blocks * self.kv_block_bytes(heads, head_size))
        pages = _kernels.KvCache(memory, heads, head_size, blocks, self.exact)
        return CpuKvCache(pages, heads * head_size, memory.reshape(heads, blocks, -1))

    def plan_attention(self, layout: AttentionLayout) -> CpuAttentionPlan:
        """Builds the plan with lists. A decode step has few rows, and a NumPy call is slow once the
        weights have evicted its code from the processor's caches.
        """
        tables = layout.tables
        size = self.block_size
        offsets = [0, *accumulate(map(len, tables))]
        slots: list[int] = []
        key_ranges: list[int] = []
        columns = layout.sequences, layout.token_indices, layout.begins, layout.ends
        for sequence, index, begin, end in zip(*columns, strict=True):
            slots.append(tables[sequence][index // size] * size + index % size)
            key_ranges += [offsets[sequence], begin, end]
        # The table is padded, so that a recorded step still fits when its sequences have grown.
        padding = [0] * ((1 << offsets[-1].bit_length()) - offsets[-1])
        table = np.array([*chain.from_iterable(tables), *padding], np.int32)
        ranges = np.array(key_ranges, np.int32).reshape(-1, 3)
        return CpuAttentionPlan(np.array(slots, np.int32), ranges, table)

    def store_kv(
        self,
        qkv: Floats,
        cache: CpuKvCache,
        plan: CpuAttentionPlan,
        rotation: CpuRotation | None,
        query_norm: _kernels.Norm | None = None,
        key_norm: _kernels.Norm | None = None,
    ) -> None:
        table, adjacent, norm_last = rotation or (None, False, False)
        self.stream.store(
            qkv, cache.pages, plan.slots, table, adjacent, query_norm, key_norm, norm_last
        )

    def norm_heads(
        self, x: Floats, norm: _kernels.Norm, rotation: CpuRotation | None = None
    ) -> None:
        table, adjacent, norm_last = rotation or (None, False, False)
        self.stream.norm_heads(x, norm.size, norm, table, adjacent, norm_last)

    def attend(
        self,
        queries: Floats,
        cache: CpuKvCache,
        plan: CpuAttentionPlan,
        scale: float,
        terms: CpuScoreTerms | None = None,
    ) -> Floats:
        out = self.empty(*queries.shape)
        self.stream.attend(
            queries, cache.pages, plan.key_ranges, plan.table, scale, out, *terms or ()
        )
        return out

    def attend_relative(
        self, qkv: Floats, positions: Floats, biases: Floats, lengths: Sequence[int], heads: int
    ) -> Floats:
        out = self.empty(len(qkv), positions.shape[1])
        starts = np.array([0, *accumulate(lengths)], np.int32)
        self.stream.attend_relative(qkv, positions, biases, starts, heads, out)
        return out

    def depthwise(
        self,
        x: Floats,
        weights: Floats,
        sources: Ints,
        activation: Activation = Activation.IDENTITY,
    ) -> Floats:
        out = self.empty(len(sources), x.shape[1])
        self.stream.depthwise(
            x, weights, np.ascontiguousarray(sources), ACTIVATIONS[activation], out
        )
        return out

    def state_cache(self, values: int, slots: int) -> Floats:
        return lazy_zeros(4 * values * slots).view(np.float32).reshape(slots, values)

    def plan_states(self, runs: Sequence[StateRun]) -> Ints:
        firsts = accumulate((run.tokens for run in runs), initial=0)
        rows = [
            (first, run.tokens, -1 if run.source is None else run.source, run.target)
            for first, run in zip(firsts, runs, strict=False)
        ]
        return np.array(rows, np.int32)

    def delta_rule(
        self, x: Floats, layer: _kernels.DeltaLayer, states: Floats, plan: Ints
    ) -> Floats:
        out = np.empty((len(x), layer.outputs), np.float32)
        self.stream.delta_rule(x, layer, states, plan, out)
        return out

    def read_blocks(
        self, caches: Sequence[CpuKvCache | Floats], blocks: Sequence[int]
    ) -> Callable[[], Bytes]:
        self.stream.flush()
        copies = [_by_block(cache)[list(blocks)] for cache in caches]
        return lambda: np.stack(copies, 1).reshape(len(blocks), -1)

    def write_blocks(
        self, caches: Sequence[CpuKvCache | Floats], blocks: Sequence[int], data: Bytes
    ) -> None:
        self.stream.flush()
        views = list(map(_by_block, caches))
        layers = data.reshape(len(blocks), len(views), *views[0].shape[1:]).swapaxes(0, 1)
        for view, layer in zip(views, layers, strict=True):
            view[list(blocks)] = layer

    def read_keys(self, cache: CpuKvCache, blocks: Sequence[int], head: int) -> Floats:
        """Unpacks keys from the layout of `KvCache` in csrc/kernels.h."""
        self.stream.flush()
        pages = cache.memory[head, list(blocks)]
        size = cache.width // len(cache.memory)
        tokens = self.block_size
        if self.exact:
            keys = pages.view(np.float32)[:, : size * tokens].reshape(-1, size, tokens)
            return keys.swapaxes(1, 2).reshape(-1, size)
        pairs = pages.view(np.int16)[:, : size * tokens].reshape(-1, size // 2, tokens, 2)
        scales = pages.view(np.float32)[:, -2 * tokens : -tokens]
        return pairs.swapaxes(1, 2).reshape(-1, size) * scales.reshape(-1, 1)

    def run_replayable(self, work: Callable[..., Floats], x: Floats, *inputs: Any) -> Floats:
        if len(x) > MAX_REPLAYED_ROWS:
            return work(x, *inputs)
        arrays = [x]
        for value in inputs:
            parts = value if isinstance(value, tuple) else [value]
            arrays += [part for part in parts if isinstance(part, np.ndarray)]
        self.stream.flush()
        key = (work, [array.shape for array in arrays], self._loras)
        if self._recorded and self._recorded.key == key:
            # NumPy's copy would release the GIL, and the server would send the last token while the
            # kernels wait. This way it does so while they run: 5% on one stream.
            for kept, array in zip(self._recorded.inputs, arrays, strict=True):
                kept.data.cast("B")[:] = array.tobytes()
        else:
            self._recorded = None
            self.stream.auto_flush = False
            try:
                result = work(x, *inputs)
            finally:
                program = self.stream.take()
                self.stream.auto_flush = True
            self._recorded = RecordedStep(key, arrays, program, result)
        is_memory_bound = len(x) <= MAX_MEMORY_BOUND_ROWS
        run = self.stream.run_decoding if is_memory_bound else self.stream.run
        run(self._recorded.program)
        return self._recorded.result

    def sample(self, logits: Floats, rules: Sequence[SamplingRule]) -> list[SampledToken | None]:
        rows = self.numpy(logits)
        for table in self._tables:  # Not in `lookup`, because this releases the GIL.
            table.require_unchanged()
        return [sampler.sample(row, rule) for row, rule in zip(rows, rules, strict=True)]

    def start_sampling(
        self, logits: Floats, rules: Sequence[SamplingRule]
    ) -> Callable[[], list[SampledToken | None]]:
        return self.sample(logits, rules).copy

    def end_slice(self) -> None:
        self.stream.flush()

    def synchronize(self) -> None:
        self.stream.flush()
