"""The FastConformer encoder: strided convolutions, and blocks that attend and convolve."""

import functools
from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glisk.backends.ops import Tensor
from glisk.backends.sources import ActivationBits
from glisk.checkpoint.stored import StoredTensor
from glisk.models.audio.layers import KERNEL_SIZE, MAX_TIMESCALE, halved
from glisk.models.loader import WeightLoader, activation_named
from glisk.utils.types import Floats, Ints, Json

EPS = 1e-5
HALVINGS = 3
SLICE_ROWS = 8  # Of the subsampling's result. For each, its first convolution writes 256 kB.
BITS = ActivationBits.MODERATE
QKV = ("q_proj", "k_proj", "v_proj")
BATCH_NORM = ("weight", "bias", "running_mean", "running_var")


def rows_for(frames: int) -> int:
    return halved(frames, HALVINGS)


def _scaled(tensor: StoredTensor, factor: float) -> StoredTensor:
    return tensor.derived(tensor.shape, lambda: tensor.floats() * np.float32(factor))


@functools.cache
def _halving_windows(times: int, bands: int, first: int, count: int) -> Ints:
    """Returns the rows of a [times, bands] grid under each place of a 3x3 kernel of stride 2, whose
    centre is at `count` times from `first` on. Those outside are -1.
    """
    grid = np.arange(times * bands, dtype=np.int32).reshape(times, bands)
    windows = sliding_window_view(np.pad(grid, 1, constant_values=-1), (KERNEL_SIZE, KERNEL_SIZE))
    return windows[first::2, ::2][:count].reshape(-1, KERNEL_SIZE**2).copy()


class Subsampling:
    """Three convolutions that each halve time and bands, and a projection of each time's bands."""

    def __init__(self, load: WeightLoader, config: Json) -> None:
        channels = config["subsampling_conv_channels"]
        self._ops = load.ops
        self._bands = config["num_mel_bins"]
        self._first = load.under("layers.0").convolution(channels, 1, KERNEL_SIZE, KERNEL_SIZE)
        self._separable = [
            (
                self._depthwise(load.under(f"layers.{index}"), channels),
                load.under(f"layers.{index + 1}").convolution(channels, channels, 1, 1),
            )
            for index in (2, 5)
        ]
        self._width = inputs = channels * halved(self._bands, HALVINGS)
        size = config["hidden_size"]
        gain = size**0.5 if config.get("scale_input", True) else 1
        stored = load.take("linear.weight", size, inputs)
        channels_last = stored.derived(
            stored.shape, lambda: stored.floats().reshape(size, channels, -1).swapaxes(1, 2)
        )
        parts = channels_last, load.take("linear.bias", size)
        self._linear = load.layer("linear", *([_scaled(part, gain)] for part in parts))

    def _depthwise(self, load: WeightLoader, channels: int) -> Tensor:
        taps = load.take("weight", channels, 1, KERNEL_SIZE, KERNEL_SIZE).floats()
        bias = load.take("bias", channels).floats()
        return self._ops.tensor(np.vstack([taps.reshape(channels, -1).T, bias]))

    def run(self, pieces: Sequence[Floats]) -> Generator[None, None, Tensor]:
        """Returns the rows for features of [frames, bands], one piece after another."""
        ops = self._ops
        x = ops.empty(sum(rows_for(len(features)) for features in pieces), self._width)
        done = 0
        for features in pieces:
            count = rows_for(len(features))
            for first in range(0, count, SLICE_ROWS):
                rows = range(first, min(count, first + SLICE_ROWS))
                ops.assign(x[done + first : done + rows.stop], self._convolved(features, rows))
                yield
            done += count
        return ops.linear(x, self._linear)

    def _convolved(self, features: Floats, rows: range) -> Tensor:
        ops = self._ops
        spans = [rows]  # The times that each convolution has to give, and then the frames.
        for halvings in reversed(range(HALVINGS)):
            stop = min(2 * spans[0].stop, halved(len(features), halvings))
            spans.insert(0, range(max(0, 2 * spans[0].start - 1), stop))
        windows = [
            _halving_windows(
                len(given), halved(self._bands, at), 2 * made.start - given.start, len(made)
            )
            for at, (given, made) in enumerate(pairwise(spans))
        ]
        values = np.append(features[spans[0].start : spans[0].stop], np.float32(0))
        x = self._rectified(ops.linear(ops.tensor(values[windows[0]]), self._first))
        for (taps, pointwise), sources in zip(self._separable, windows[1:], strict=True):
            x = self._rectified(ops.linear(ops.depthwise(x, taps, sources), pointwise))
        return ops.join_rows(x, x.shape[0] // len(rows))

    def _rectified(self, x: Tensor) -> Tensor:
        return self._ops.clamp(x, 0, np.inf, out=x)


class Batch(NamedTuple):
    """What the blocks need to know of sequences whose rows follow each other."""

    lengths: list[int]
    distances: Tensor  # The embedding of each, from the longest sequence's largest to its negative.
    neighbours: Ints  # The rows under each row's convolution.


class FeedForward:
    """Adds half of an MLP's result."""

    def __init__(self, load: WeightLoader, name: str, config: Json) -> None:
        size, hidden = config["hidden_size"], config["intermediate_size"]
        has_bias = config.get("attention_bias", True)
        self._ops = load.ops
        self._activation = activation_named(config.get("hidden_act", "silu"))
        self._norm = load.layer_norm(f"norm_{name}", size, EPS)
        own = load.under(name)
        self._up = own.linear({"linear1": hidden}, size, bias=has_bias, activation_bits=BITS)
        parts = own.parts({"linear2": size}, hidden, bias=has_bias)
        halves = ([_scaled(tensor, 0.5) for tensor in part] for part in parts)
        self._down = own.layer("linear2", *halves, activation_bits=BITS)

    def add(self, x: Tensor, batch: Batch) -> None:
        hidden = self._ops.linear(x, self._up, norm=self._norm, activation=self._activation)
        self._ops.linear(hidden, self._down, add_to=x)


class RelativeAttention:
    def __init__(self, load: WeightLoader, config: Json) -> None:
        size: int = config["hidden_size"]
        heads = config["num_attention_heads"]
        has_bias = config.get("attention_bias", True)
        self._ops = load.ops
        self._heads = heads
        self._norm = load.layer_norm("norm_self_att", size, EPS)
        own = load.under("self_attn")
        content, position = (own.take(f"bias_{name}", heads, size // heads) for name in "uv")
        weights, biases = own.parts(dict.fromkeys(QKV, size), size, bias=has_bias)
        bias = np.concatenate(
            [each.floats() for each in biases] or [np.zeros(3 * size, np.float32)]
        )
        bias[:size] += content.floats().ravel()
        fused = content.derived(bias.shape, lambda: bias)
        self._qkv = own.layer("qkv", weights, [fused], activation_bits=BITS)
        self._position_bias = self._ops.tensor(
            (position.floats() - content.floats()).reshape(1, -1)
        )
        self._positions = own.linear(
            {"relative_k_proj": size}, size, bias=False, activation_bits=BITS
        )
        self._out = own.linear({"o_proj": size}, size, bias=has_bias, activation_bits=BITS)

    def add(self, x: Tensor, batch: Batch) -> None:
        ops = self._ops
        qkv = ops.linear(x, self._qkv, norm=self._norm)
        positions = ops.linear(batch.distances, self._positions)
        mixed = ops.attend_relative(qkv, positions, self._position_bias, batch.lengths, self._heads)
        ops.linear(mixed, self._out, add_to=x)


class Convolution:
    """A gated depthwise convolution over time. Its batch norm is folded into its taps."""

    def __init__(self, load: WeightLoader, config: Json) -> None:
        size = config["hidden_size"]
        self._ops = load.ops
        self._activation = activation_named(config.get("hidden_act", "silu"))
        self._norm = load.layer_norm("norm_conv", size, EPS)
        own = load.under("conv")
        self._first = own.under("pointwise_conv1").convolution(
            2 * size, size, 1, activation_bits=BITS
        )
        self._last = own.under("pointwise_conv2").convolution(size, size, 1, activation_bits=BITS)
        taps = own.take("depthwise_conv.weight", size, 1, config["conv_kernel_size"]).floats()
        has_bias = own.has("depthwise_conv.bias")
        bias = own.take("depthwise_conv.bias", size).floats() if has_bias else 0
        gain, shift, mean, variance = (
            own.take(f"norm.{name}", size).floats() for name in BATCH_NORM
        )
        own.skip("norm.num_batches_tracked")
        gain = gain / np.sqrt(variance + EPS)
        self._taps = self._ops.tensor(
            np.vstack([taps[:, 0].T * gain, (bias - mean) * gain + shift])
        )

    def add(self, x: Tensor, batch: Batch) -> None:
        ops = self._ops
        size = x.shape[1]
        gated = ops.linear(x, self._first, norm=self._norm)
        ops.gate(gated[:, :size], gated[:, size:])
        convolved = ops.depthwise(gated[:, :size], self._taps, batch.neighbours, self._activation)
        ops.linear(convolved, self._last, add_to=x)


class Block:
    def __init__(self, load: WeightLoader, config: Json) -> None:
        self.parts = (
            FeedForward(load, "feed_forward1", config),
            RelativeAttention(load, config),
            Convolution(load, config),
            FeedForward(load, "feed_forward2", config),
        )
        self.norm = load.layer_norm("norm_out", config["hidden_size"], EPS)


class Conformer:
    """Encodes several recordings' features as one batch, to a row for each eight frames."""

    def __init__(self, load: WeightLoader, config: Json) -> None:
        self._ops = load.ops
        self._config = config
        self._subsampling = Subsampling(load.under("subsampling"), config)
        layers = range(config["num_hidden_layers"])
        self._blocks = [Block(load.under(f"layers.{index}"), config) for index in layers]

    def run(self, pieces: Sequence[Floats]) -> Generator[None, None, Tensor]:
        """Returns the pieces' rows, one after another."""
        ops = self._ops
        lengths = [rows_for(len(features)) for features in pieces]
        x = yield from self._subsampling.run(pieces)
        batch = Batch(lengths, ops.tensor(self._distances(max(lengths))), self._neighbours(lengths))
        for block in self._blocks:
            for part in block.parts:
                part.add(x, batch)
                ops.end_slice()
                yield
            x = ops.norm(x, block.norm)
        return x

    def _distances(self, length: int) -> Floats:
        size = self._config["hidden_size"]
        rates = (float(MAX_TIMESCALE) ** (-np.arange(0, size, 2) / size)).astype(np.float32)
        angles = np.outer(np.arange(length - 1, -length, -1, dtype=np.float32), rates)
        return np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(len(angles), size)

    def _neighbours(self, lengths: Sequence[int]) -> Ints:
        width = self._config["conv_kernel_size"]
        rows = np.split(np.arange(sum(lengths), dtype=np.int32), np.cumsum(lengths)[:-1])
        padded = (np.pad(own, width // 2, constant_values=-1) for own in rows)
        return np.concatenate([sliding_window_view(own, width) for own in padded])
