"""Whisper's encoder, which most audio models reuse."""

from collections.abc import Generator
from functools import partial

import numpy as np

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation, Linear
from glisk.models.loader import WeightLoader, activation_named
from glisk.models.probes import probe_spectrogram
from glisk.models.vision.blocks import BlockConfig, BlockNames, load_blocks
from glisk.models.vision.slices import Slice, run_blocks, slice_piece, slice_ranges
from glisk.models.vision.tolerance import measured_runners
from glisk.utils.types import Floats, Json

KERNEL_SIZE = 3
EPS = 1e-5
PROBE_ROWS = 400  # Of the sound on which a tower is measured.
NAMES = BlockNames(
    attention_norm="self_attn_layer_norm",
    mlp_norm="final_layer_norm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up=("fc1",),
    down="fc2",
)


def tower_config(audio: Json) -> BlockConfig:
    """Returns the blocks' settings from a config with Whisper's keys."""
    return BlockConfig(
        hidden_size=audio["d_model"],
        intermediate_size=audio["encoder_ffn_dim"],
        heads=audio["encoder_attention_heads"],
        layers=audio["encoder_layers"],
        eps=EPS,
        activation=activation_named(audio.get("activation_function", "gelu")),
        key_bias=False,
    )


class WhisperTower:
    """Two convolutions, which halve the frames, and then transformer blocks. The caller applies
    `final_norm`, because families pool before it or after it. `positions` has a row for each row of
    the result, and by default is the checkpoint's learned table.
    """

    def __init__(
        self,
        load: WeightLoader,
        audio: Json,
        final_norm: str = "layer_norm",
        positions: Floats | None = None,
    ) -> None:
        size = audio["d_model"]
        config = tower_config(audio)
        if positions is None:
            rows = audio["max_source_positions"]
            positions = load.take("embed_positions.weight", rows, size).floats()
        self.final_norm = config.load_norm(load, final_norm)
        self._ops = load.ops
        self._config = config
        self._positions = positions
        self._first = load.under("conv1").convolution(size, audio["num_mel_bins"], KERNEL_SIZE)
        self._second = load.under("conv2").convolution(size, size, KERNEL_SIZE)
        blocks = load_blocks(load.under("layers"), NAMES, config)
        self._blocks = measured_runners(
            load, config, blocks, partial(self._probe, audio["num_mel_bins"])
        )

    def run(self, features: Floats, seen: int | None = None) -> Generator[None, None, Tensor]:
        """Takes [frames, bands], and returns a row for each two frames, or for a last lone one.
        Attention sees only the first `seen` rows, if that is given.
        """
        ops = self._ops
        count = (len(features) + 1) // 2
        x = ops.tensor(self._positions[:count].copy())
        for rows in slice_ranges(ops, self._config, count):
            self._add_convolved(features, rows, x[rows.start : rows.stop])
            ops.end_slice()
            yield
        yield from run_blocks(self._blocks, x, seen)
        return x

    def _probe(self, bands: int) -> list[list[Slice]]:
        x = self._ops.tensor(self._positions[:PROBE_ROWS].copy())
        rows = x.shape[0]
        self._add_convolved(probe_spectrogram(2 * rows, bands), range(rows), x)
        return [slice_piece(self._ops, self._config, x)] * self._config.layers

    def _add_convolved(self, features: Floats, rows: range, x: Tensor) -> None:
        """Adds these rows of the convolutions' result to x. Both pad their input with zeros."""
        ops = self._ops
        frames = np.arange(2 * rows.start - 1, 2 * rows.stop)
        receptive_field = frames[:, None] + np.arange(KERNEL_SIZE) - 1
        is_inside = (receptive_field >= 0) & (receptive_field < len(features))
        windows = features.take(receptive_field, axis=0, mode="clip") * is_inside[..., None]
        hidden = self._convolve(ops.tensor(windows.reshape(len(frames), -1)), self._first)
        for outside in np.flatnonzero(~is_inside[:, 1]).tolist():
            ops.scale(hidden[outside : outside + 1], 0)
        strided = 2 * np.arange(len(rows))[:, None] + np.arange(KERNEL_SIZE)
        joined = ops.join_rows(ops.take(hidden, strided.astype(np.int32).ravel()), KERNEL_SIZE)
        self._convolve(joined, self._second, x)

    def _convolve(self, windows: Tensor, weights: Linear, add_to: Tensor | None = None) -> Tensor:
        return self._ops.linear(windows, weights, activation=Activation.GELU, add_to=add_to)
