"""The audio tower of Qwen3-ASR and Qwen3-Omni."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial

import numpy as np

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation
from glisk.models.audio import whisper
from glisk.models.audio.features import runs_of
from glisk.models.audio.layers import HalvingConvolution, halved, project, sinusoids
from glisk.models.encoder import SerialEncoder, run_to_end
from glisk.models.loader import WeightLoader
from glisk.models.probes import probe_spectrogram
from glisk.models.vision.blocks import load_blocks
from glisk.models.vision.slices import Slice, run_blocks, slice_piece
from glisk.models.vision.tolerance import measured_runners
from glisk.utils.types import Floats, Json

DEFAULTS: Json = {"n_window": 50, "n_window_infer": 800, "downsample_hidden_size": 480}
PROBE_CHUNKS = 8  # Of the sound on which the tower is measured.
HALVINGS = 3


class Framing:
    """How the tower divides its frames. A chunk is the second or so of frames that are convolved
    together, and a piece is the few whole chunks that attention sees.
    """

    def __init__(self, audio: Json) -> None:
        self.chunk: int = 2 * audio["n_window"]
        self._piece: int = audio["n_window_infer"] // self.chunk * self.chunk

    def token_count(self, frames: int) -> int:
        chunks, rest = divmod(frames, self.chunk)
        return chunks * halved(self.chunk, HALVINGS) + halved(rest, HALVINGS)

    def pieces(self, features: Floats) -> list[Floats]:
        return runs_of(features, self._piece)

    def padded(self, features: Floats) -> Floats:
        """Adds the zeros that the last token reads when its chunk is padded to a whole one."""
        rest = len(features) % self.chunk
        missing = min(-rest % 2**HALVINGS, self.chunk - rest)
        return np.pad(features, [(0, missing), (0, 0)])


class Qwen3AudioTower(SerialEncoder):
    """An `Encoder` of three 2-D convolutions, Whisper's blocks and an MLP."""

    def __init__(self, load: WeightLoader, audio: Json, out_size: int) -> None:
        size = audio["d_model"]
        channels = audio["downsample_hidden_size"]
        self._ops = load.ops
        self._config = replace(whisper.tower_config(audio), key_bias=True)
        self._framing = Framing(audio)
        self._out_size = out_size
        self._convolutions = []
        for index in range(HALVINGS):
            own = load.under(f"conv2d{index + 1}")
            inputs = channels if index else 1
            bands = halved(audio["num_mel_bins"], index)
            convolution = HalvingConvolution(own, channels, inputs, bands, bands_first=True)
            self._convolutions.append(convolution)
        self._bands = halved(audio["num_mel_bins"], HALVINGS)
        by_band = np.arange(channels * self._bands).reshape(channels, -1).T.ravel()
        weight = load.take("conv_out.weight", size, len(by_band)).reorder_columns(by_band)
        self._embedding = load.layer("conv_out", [weight])
        self._positions = sinusoids(range(halved(self._framing.chunk, HALVINGS)), size)
        blocks = load_blocks(load.under("layers"), whisper.NAMES, self._config)
        probe = partial(self._probe, audio["num_mel_bins"])
        self._blocks = measured_runners(load, self._config, blocks, probe)
        self._norm = self._config.load_norm(load, "ln_post")
        self._up = load.linear({"proj1": size}, size, bias=True)
        self._down = load.linear({"proj2": out_size}, size, bias=True)

    def encode_piece(self, features: Floats) -> Generator[None, None, Tensor]:
        x = yield from self._embed(features)
        yield from run_blocks(self._blocks, x)
        return (yield from project(self._ops, x, 1, self._out_size, self._project))

    def _probe(self, bands: int) -> list[list[Slice]]:
        x = run_to_end(self._embed(probe_spectrogram(PROBE_CHUNKS * self._framing.chunk, bands)))
        return [slice_piece(self._ops, self._config, x)] * self._config.layers

    def _embed(self, features: Floats) -> Generator[None, None, Tensor]:
        ops = self._ops
        count = self._framing.token_count(len(features))
        step = len(self._positions)
        x = ops.tensor(self._positions[np.arange(count) % step])
        for number, chunk in enumerate(runs_of(features, self._framing.chunk)):
            hidden = ops.tensor(chunk.reshape(-1, 1))
            for convolution in self._convolutions:
                hidden = convolution(hidden, Activation.GELU)
                ops.end_slice()
                yield
            rows = x[number * step : (number + 1) * step]
            ops.linear(ops.join_rows(hidden, self._bands), self._embedding, add_to=rows)
        return x

    def _project(self, x: Tensor) -> Tensor:
        ops = self._ops
        hidden = ops.linear(x, self._up, norm=self._norm, activation=self._config.activation)
        return ops.linear(hidden, self._down)
