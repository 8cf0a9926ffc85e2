"""Implements `Backend` with torch tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, chain
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glisk.backends.cpu import machine
from glisk.backends.defaults import TORCH_CPU_DEFAULTS, gpu_defaults
from glisk.backends.ops import AttentionLayout, Bytes, Rotary, StateRun
from glisk.backends.patches import InterpolationWeights, PatchFormat, PatchSelection, PositionTable
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.backends.sources import Activation
from glisk.backends.torch import plain, sampler
from glisk.backends.torch.capture import CudaCapture, empty_cache
from glisk.backends.torch.graphs import GraphRunner
from glisk.backends.torch.handles import (
    BLOCK_SIZE,
    TorchAttentionPlan,
    TorchDeltaLayer,
    TorchNorm,
    TorchRotation,
    TorchScoreTerms,
    TorchStatePlan,
)
from glisk.backends.torch.layers import TorchLayers
from glisk.backends.torch.memory import GpuMemory
from glisk.backends.torch.staging import StagedArray, start_download
from glisk.utils.types import Floats, Ints

MAX_RUN_TOKENS = 128  # Attention launches programs for the longest run, so long ones waste more.


def _by_block(cache: Tensor) -> Tensor:
    """Returns a KV or state cache as bytes, with its blocks on the first axis."""
    return (cache if cache.ndim == 2 else cache.transpose(0, 1)).view(torch.uint8)


def _grid(pixels: Tensor, form: PatchFormat) -> Tensor:
    """Returns a view [y, x, frame, row, column, RGB]."""
    cells = pixels.unfold(1, form.side, form.side).unfold(2, form.side, form.side)
    return cells.permute(1, 2, 0, 4, 5, 3).expand(-1, -1, form.frames, -1, -1, -1)


class TorchOps(TorchLayers):
    """The torch back end, for GPUs, and for CPUs as `torch-cpu`."""

    block_size = BLOCK_SIZE

    def __init__(
        self, device: str, dtype: str, kernels: str, utilization: float = 0.9, eager: bool = False
    ) -> None:
        super().__init__(device, dtype, kernels)
        gpu = self.device.type == "cuda"
        fused = kernels == "triton"
        self.defaults = TORCH_CPU_DEFAULTS
        self.memory: GpuMemory | None = None
        if gpu:
            card = torch.cuda.get_device_properties(self.device)
            self.defaults = gpu_defaults(card.total_memory)
            self.memory = GpuMemory(self.device, utilization, bool(card.is_integrated))
        self.slice_operations = 1e12 if gpu else 1e9
        self.needs_warm_up = gpu and fused
        self.graphs = GraphRunner(CudaCapture) if gpu and fused and not eager else None
        name = torch.cuda.get_device_name(self.device) if gpu else "torch-cpu"
        self.description = f"{name}, {dtype}, {kernels} kernels"
        self.approximate = None
        self.arithmetic = f"{self.description}, torch {torch.__version__}"
        self._rotaries: dict[Rotary, tuple[Tensor, Tensor]] = {}
        self._uploaded: dict[PatchFormat | PositionTable, Tensor] = {}

    def on_device(self) -> AbstractContextManager[object]:
        """Sets the current GPU, which Triton, graphs and events use, whatever their tensors' is."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def require_working(self) -> None:
        self.synchronize()  # After a fault such as an illegal access, every CUDA call fails.

    def release_memory(self) -> None:
        empty_cache()

    def available_bytes(self) -> int:
        return (self.memory or machine).available_bytes()

    def working_bytes(self, profile_run: Callable[[], None]) -> int:
        if self.memory is None:
            return machine.WORKING_BYTES
        return self.memory.working_bytes(profile_run, self.drop_graphs)

    def drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.clear()

    def tensor(self, values: Floats) -> Tensor:
        return self.staging.add(values, np.float32).device.to(self.dtype, copy=True)

    def numpy(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty(rows, columns, dtype=self.dtype, device=self.device)

    def zeros(self, rows: int, columns: int) -> Tensor:
        return torch.zeros(rows, columns, dtype=self.dtype, device=self.device)

    def upload_image(self, pixels: Bytes) -> StagedArray:
        return self.staging.add(pixels, np.uint8)

    def patches(self, parts: Sequence[PatchSelection], form: PatchFormat) -> Tensor:
        """Cuts the patches on the device, so that only bytes and indices are uploaded."""
        coordinates = [self.staging.add([part.y, part.x]) for part in parts]
        values = self._upload_once(form, form.values).to(self.dtype)
        grids = (_grid(cast(StagedArray, part.image).device, form) for part in parts)
        places = zip(grids, coordinates, strict=True)
        levels = torch.cat([grid[tuple(yx.device)] for grid, yx in places])
        channels = torch.arange(3, dtype=torch.int32, device=levels.device)
        indices = levels.int().mul_(3).add_(channels)
        return values.view(-1).index_select(0, indices.view(-1)).view(len(levels), -1)

    def blend(self, table: PositionTable, interpolation: InterpolationWeights) -> Tensor:
        rows = self.staging.add(interpolation.rows.T)
        weights = self.staging.add(interpolation.weights.T, np.float32)
        values = self._upload_once(table, table.rows)
        return functional.embedding_bag(
            rows.device, values, mode="sum", per_sample_weights=weights.device
        ).to(self.dtype)

    def _upload_once(self, owner: PatchFormat | PositionTable, values: Floats) -> Tensor:
        if owner not in self._uploaded:
            self._uploaded[owner] = self.staging.add(values, np.float32).device.clone()
        return self._uploaded[owner]

    def take(self, x: Tensor, rows: Sequence[int] | Ints) -> Tensor:
        if isinstance(rows, range) and rows.step == 1:
            return x[rows.start : rows.stop].clone()
        return x.index_select(0, self.staging.add(rows).device)

    def assign(self, target: Tensor, x: Tensor, *, add: bool = False) -> None:
        if add:
            target.add_(x)
        else:
            target.copy_(x)

    def add_rows(self, target: Tensor, rows: Ints, x: Tensor) -> None:
        target.index_add_(0, self.staging.add(rows).device, x.to(target.dtype))

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        return plain.ACTIVATIONS[activation](x)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(1)

    def gate(self, x: Tensor, gates: Tensor) -> None:
        x.mul_(gates.sigmoid())

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        x.mul_(factors)

    def scale(self, x: Tensor, factor: float) -> None:
        x.mul_(factor)

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor | None = None) -> Tensor:
        return torch.clamp(x, low, high, out=out)

    def join_rows(self, x: Tensor, count: int, *, average: bool = False) -> Tensor:
        groups = torch.unflatten(x, 0, (-1, count))
        return groups.mean(1) if average else groups.flatten(1)

    def rotation(self, rotary: Rotary, positions: Ints) -> TorchRotation:
        if rotary not in self._rotaries:
            axes = torch.tensor(rotary.axes, device=self.device)
            self._rotaries[rotary] = self._floats(rotary.frequencies), axes
        frequencies, axes = self._rotaries[rotary]
        staged = self.staging.add(positions.T)
        return TorchRotation(
            staged, frequencies, axes, rotary.adjacent, rotary.gain, rotary.before_norm
        )

    def kv_block_bytes(self, heads: int, head_size: int, *, keys_are_values: bool = False) -> int:
        parts = 1 if keys_are_values else 2
        return parts * self.block_size * heads * head_size * self.value_bytes

    def kv_cache(
        self, heads: int, head_size: int, blocks: int, *, keys_are_values: bool = False
    ) -> Tensor:
        shape = (1 if keys_are_values else 2, blocks, self.block_size, heads, head_size)
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def plan_attention(self, layout: AttentionLayout) -> TorchAttentionPlan:
        offsets = np.array([0, *accumulate(map(len, layout.tables))])
        table = np.fromiter(chain.from_iterable(layout.tables), np.int32, offsets[-1])
        sequences = np.array(layout.sequences, np.intp)
        block, within_block = np.divmod(np.array(layout.token_indices, np.intp), BLOCK_SIZE)
        slots = table[offsets[sequences] + block] * BLOCK_SIZE + within_block
        key_ranges = np.array([slots + 1, offsets[sequences], layout.begins, layout.ends]).T
        starts = np.flatnonzero(np.diff(sequences, prepend=-1)).tolist()
        runs = [
            (first, min(MAX_RUN_TOKENS, stop - first))
            for start, stop in zip(starts, [*starts[1:], len(sequences)], strict=False)
            for first in range(start, stop, MAX_RUN_TOKENS)
        ]
        arrays = key_ranges, np.reshape(runs, (-1, 2)), table
        return TorchAttentionPlan(*map(self.staging.add, arrays))

    def store_kv(
        self,
        qkv: Tensor,
        cache: Tensor,
        plan: TorchAttentionPlan,
        rotation: TorchRotation | None,
        query_norm: TorchNorm | None = None,
        key_norm: TorchNorm | None = None,
    ) -> None:
        self.kernels.store_kv(qkv, cache, plan, rotation, query_norm, key_norm)

    def norm_heads(self, x: Tensor, norm: TorchNorm, rotation: TorchRotation | None = None) -> None:
        self.kernels.norm_heads(x, norm, rotation)

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        plan: TorchAttentionPlan,
        scale: float,
        terms: TorchScoreTerms | None = None,
    ) -> Tensor:
        terms = terms or TorchScoreTerms()
        result: Tensor = self.kernels.attend(queries, cache, plan, scale, terms)
        return result

    def attend_relative(
        self, qkv: Tensor, positions: Tensor, biases: Tensor, lengths: Sequence[int], heads: int
    ) -> Tensor:
        sequences = torch.split(qkv, list(lengths))
        return torch.cat(
            [plain.attend_relative(each, positions, biases, heads) for each in sequences]
        )

    def depthwise(
        self,
        x: Tensor,
        weights: Tensor,
        sources: Ints,
        activation: Activation = Activation.IDENTITY,
    ) -> Tensor:
        padded = torch.cat([torch.zeros_like(x[:1]), x])
        out = weights[-1].float().repeat(len(sources), 1)
        for tap, rows in zip(weights, sources.T, strict=False):
            out.addcmul_(self.take(padded, rows + 1).float(), tap.float())
        return self.activate(out, activation).to(x.dtype)

    def state_cache(self, values: int, slots: int) -> Tensor:
        return torch.empty(slots, values, dtype=torch.float32, device=self.device)

    def plan_states(self, runs: Sequence[StateRun]) -> TorchStatePlan:
        firsts = accumulate((run.tokens for run in runs), initial=0)
        rows = [
            (first, run.tokens, 0 if run.source is None else run.source + 1, run.target)
            for first, run in zip(firsts, runs, strict=False)
        ]
        return TorchStatePlan(self.staging.add(rows))

    def delta_rule(
        self, x: Tensor, layer: TorchDeltaLayer, states: Tensor, plan: TorchStatePlan
    ) -> Tensor:
        result: Tensor = self.kernels.delta_rule(x, layer, states, plan)
        return result

    def read_blocks(self, caches: Sequence[Tensor], blocks: Sequence[int]) -> Callable[[], Bytes]:
        indices = self.staging.add(blocks).device
        copy = torch.stack([_by_block(cache).index_select(0, indices) for cache in caches], 1)
        return start_download(copy.flatten(1))

    def write_blocks(self, caches: Sequence[Tensor], blocks: Sequence[int], data: Bytes) -> None:
        indices = self.staging.add(blocks, np.int64)
        sent = self.staging.add(data, np.uint8)
        views = list(map(_by_block, caches))
        layers = sent.device.view(len(blocks), len(views), *views[0].shape[1:]).unbind(1)
        for view, layer in zip(views, layers, strict=True):
            view.index_copy_(0, indices.device, layer)

    def read_keys(self, cache: Tensor, blocks: Sequence[int], head: int) -> Floats:
        keys = cache[0, :, :, head].index_select(0, self.staging.add(blocks).device)
        return self.numpy(keys.flatten(0, 1))

    def run_replayable(self, work: Callable[..., Tensor], x: Tensor, *inputs: Any) -> Tensor:
        if self.graphs and not self._loras:  # A graph would fix which rows have which adapter.
            return self.graphs.run(work, [x, *inputs])
        return work(x, *inputs)

    def sample(self, logits: Tensor, rules: Sequence[SamplingRule]) -> list[SampledToken | None]:
        return sampler.start(logits, rules, self.staging).wait() if rules else []

    def start_sampling(
        self, logits: Tensor, rules: Sequence[SamplingRule]
    ) -> Callable[[], list[SampledToken | None]]:
        if not rules:
            return list
        self.chosen, wait = sampler.start(logits, rules, self.staging)
        return wait

    def end_slice(self) -> None:
        pass

    def synchronize(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()
