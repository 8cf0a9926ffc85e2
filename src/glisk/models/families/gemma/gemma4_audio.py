"""Gemma 4's audio: its own mel features, in pieces of up to 30 seconds, and a conformer tower.

A row of the tower sees only a few rows before it, so a piece goes through a slice at a time, and
each layer remembers how the last slice ended.
"""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint
from glisk.errors import ModelError
from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.models.audio.features import HOP_LENGTH, hann, pad_to_length, runs_of, triangles
from glisk.models.audio.layers import HalvingConvolution, halved, sinusoids
from glisk.models.config import DecoderConfig
from glisk.models.encoder import SerialEncoder
from glisk.models.families.gemma.gemma4_vision import ClippedLinear, Gemma4Processor
from glisk.models.loader import WeightLoader, activation_named
from glisk.models.processor import ProcessedMedia, audio_layout
from glisk.models.prompts import DEFAULT_ASR_PROMPT
from glisk.models.vision.slices import MIN_SLICE_ROWS, embed_in_slices
from glisk.utils.types import Floats, Json

START = "<|audio>"
AUDIO_TOKEN = "<|audio|>"
END = "<audio|>"
PIECE_SAMPLES = 30 * SAMPLE_RATE  # The model was trained on nothing longer.
WINDOW = 320
FFT_SIZE = 512
CORNER_HERTZ = 700  # Of HTK's mel scale.
# The feature extractor's settings that no published model changes.
FIXED: Json = {
    "sampling_rate": SAMPLE_RATE,
    "frame_length": WINDOW,
    "hop_length": HOP_LENGTH,
    "min_frequency": 0,
    "max_frequency": SAMPLE_RATE / 2,
    "preemphasis": 0,
    "fft_overdrive": False,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}
DEFAULTS: Json = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "hidden_act": "silu",
    "subsampling_conv_channels": [128, 32],
    "conv_kernel_size": 5,
    "residual_weight": 0.5,
    "attention_chunk_size": 12,
    "attention_context_left": 13,
    "attention_context_right": 0,
    "attention_logit_cap": 50.0,
    "rms_norm_eps": 1e-6,
    "output_proj_dims": 1536,
}
EPS = 1e-6  # Of the norms that do not take the config's.
TOKEN_FRAMES = 4
PREFIXES = ("model.audio_tower.", "model.embed_audio.")


class MelFeatures:
    """Gemma 4's feature extractor, which differs from Whisper's in its window and its scale."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = checkpoint.json("processor_config.json").get("feature_extractor") or {}
        for key, expected in FIXED.items():
            if settings.get(key, expected) != expected:
                raise ModelError(f"Gemma 4 with another {key} than {expected} is not supported")
        self._floor = settings.get("mel_floor", 0.001)
        top = 1 + SAMPLE_RATE / 2 / CORNER_HERTZ
        corners = CORNER_HERTZ * (np.geomspace(1, top, settings.get("feature_size", 128) + 2) - 1)
        self._filters = triangles(corners, FFT_SIZE)

    def __call__(self, samples: Samples) -> Floats:
        """Returns the log of each band's magnitude. A frame counts only if a sample follows it."""
        padded = pad_to_length(np.pad(samples, (WINDOW // 2, 0)), WINDOW + 1)
        frames = sliding_window_view(padded[:-1], WINDOW)[::HOP_LENGTH]
        magnitudes = np.abs(np.fft.rfft(frames * hann(WINDOW), FFT_SIZE))
        # Not a matrix product: the threads of BLAS would spin beside the kernels' own.
        bands = np.einsum("fk,bk->fb", magnitudes, self._filters)
        return np.asarray(np.log(bands + self._floor), np.float32)


class Gemma4AudioProcessor(Gemma4Processor):
    """Gemma 4's processor with audio. `features` makes a piece's frames, and `token_count` gives
    its tokens from their number.
    """

    option_names = Gemma4Processor.option_names | {"use_audio_in_video"}
    asr_prompt = DEFAULT_ASR_PROMPT

    def __init__(
        self,
        checkpoint: Checkpoint,
        features: Callable[[Samples], Floats],
        token_count: Callable[[int], int],
    ) -> None:
        super().__init__(checkpoint)
        self._features = features
        self._token_count = token_count
        self.control_tokens = (*self.control_tokens, START, AUDIO_TOKEN, END)
        self.placeholders = {**self.placeholders, "audio": AUDIO_TOKEN}

    def audio(self, samples: Samples) -> ProcessedMedia:
        """Lays long audio out as several items, each between its own markers."""
        pieces = [self._features(run) for run in runs_of(samples, PIECE_SAMPLES)]
        audio = audio_layout(pieces, self._token_count, AUDIO_TOKEN, between=END + START)
        return ProcessedMedia((START, *audio.layout, END), features=pieces)


def processor_for(checkpoint: Checkpoint) -> Gemma4Processor:
    """Returns a processor that takes audio if the model does, as only the small ones do."""
    if checkpoint.config.get("audio_config") is None:
        return Gemma4Processor(checkpoint)
    return Gemma4AudioProcessor(checkpoint, MelFeatures(checkpoint), lambda n: halved(n, 2))


@dataclass
class History:
    """The rows before a slice that it can see."""

    rows: Floats
    total: int = 0  # How many rows have been added. Before the first there are zeros.

    def windows(self, latest: Floats) -> Floats:
        """Adds rows. Returns [rows, columns, window]: each with those before it, oldest first."""
        joined = np.concatenate([self.rows, latest])
        self.rows = joined[len(latest) :]
        self.total += len(latest)
        return sliding_window_view(joined, len(self.rows) + 1, axis=0)


class ConformerFeedForward:
    def __init__(self, load: WeightLoader, audio: Json) -> None:
        size = audio["hidden_size"]
        self._ops = load.ops
        self._activation = activation_named(audio["hidden_act"])
        self._before = load.rms_norm("pre_layer_norm", size, EPS)
        self._up = ClippedLinear(load.under("ffw_layer_1"), 4 * size, size)
        self._down = ClippedLinear(load.under("ffw_layer_2"), size, 4 * size)
        gains = load.take("post_layer_norm.weight", size).floats() * audio["residual_weight"]
        self._after = load.ops.load_norm(gains, None, EPS, layer_norm=False)

    def add(self, x: Tensor) -> None:
        ops = self._ops
        hidden = ops.activate(self._up(ops.norm(x, self._before)), self._activation)
        ops.norm(self._down(hidden), self._after, add_to=x)


class LocalAttention:
    """Attention over a few earlier rows, with relative positions and capped scores. There are so
    few keys that NumPy computes it.
    """

    def __init__(self, layer: WeightLoader, audio: Json) -> None:
        size = audio["hidden_size"]
        load = layer.under("self_attn")
        self._ops = load.ops
        self._heads = audio["num_attention_heads"]
        self._cap = np.float32(audio["attention_logit_cap"])
        self._window: int = audio["attention_context_left"] - 1
        self._before = layer.rms_norm("norm_pre_attn", size, EPS)
        self._after = layer.rms_norm("norm_post_attn", size, EPS)
        self._qkv = [ClippedLinear(load.under(f"{part}_proj"), size, size) for part in "qkv"]
        self._out = ClippedLinear(load.under("post"), size, size)
        head_size = size // self._heads
        gains = np.logaddexp(0, load.take("per_dim_scale", head_size).floats())
        self._query_gains = gains * np.float32(head_size**-0.5 / math.log(2))
        self._key_gain = np.float32(math.log2(1 + math.e))
        farthest = (audio["attention_chunk_size"] + self._window) // 2 - 1
        distances = sinusoids(range(farthest, farthest - self._window, -1), size)
        weight = load.take("relative_k_proj.weight", size, size).floats()
        relative = np.einsum("oi,wi->ow", weight, distances)
        self._relative_keys = relative.reshape(self._heads, head_size, self._window)

    def new_history(self) -> History:
        heads, head_size, window = self._relative_keys.shape
        return History(np.zeros((window - 1, 2 * heads * head_size), np.float32))

    def add(self, x: Tensor, history: History) -> None:
        ops = self._ops
        count = x.shape[0]
        normed = ops.norm(x, self._before)
        queries, keys, values = (ops.numpy(layer(normed)) for layer in self._qkv)
        key_rows = history.total + np.arange(count)[:, None] + np.arange(1 - self._window, 1)
        windows = history.windows(np.concatenate([keys * self._key_gain, values], axis=1))
        windows = windows.reshape(count, 2, self._heads, -1, self._window)
        queries = queries.reshape(count, self._heads, -1) * self._query_gains
        scores = np.einsum("thd,thdw->thw", queries, windows[:, 0])
        scores += np.einsum("thd,hdw->thw", queries, self._relative_keys)
        scores = np.where(key_rows[:, None] < 0, -np.inf, self._cap * np.tanh(scores / self._cap))
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        attended = np.einsum("thw,thdw->thd", weights, windows[:, 1]).reshape(count, -1)
        ops.norm(self._out(ops.tensor(attended)), self._after, add_to=x)


class CausalConvolution:
    """A gated projection, and then a short depthwise convolution."""

    def __init__(self, load: WeightLoader, audio: Json) -> None:
        size = audio["hidden_size"]
        self._ops = load.ops
        self._activation = activation_named(audio["hidden_act"])
        self._before = load.rms_norm("pre_layer_norm", size, audio["rms_norm_eps"])
        self._up = ClippedLinear(load.under("linear_start"), 2 * size, size)
        kernel = load.take("depthwise_conv1d.weight", size, 1, audio["conv_kernel_size"])
        self._kernel = kernel.floats()[:, 0]
        self._norm = load.rms_norm("conv_norm", size, audio["rms_norm_eps"])
        self._down = ClippedLinear(load.under("linear_end"), size, size)

    def new_history(self) -> History:
        size, kernel = self._kernel.shape
        return History(np.zeros((kernel - 1, size), np.float32))

    def add(self, x: Tensor, history: History) -> None:
        ops = self._ops
        size = x.shape[1]
        both = self._up(ops.norm(x, self._before))
        ops.gate(both[:, :size], both[:, size:])
        windows = history.windows(ops.numpy(both[:, :size]))
        convolved = ops.tensor(np.einsum("tcw,cw->tc", windows, self._kernel))
        hidden = ops.activate(ops.norm(convolved, self._norm), self._activation)
        ops.assign(x, self._down(hidden), add=True)


class ConformerLayer:
    def __init__(self, load: WeightLoader, audio: Json) -> None:
        self._ops = load.ops
        self._first = ConformerFeedForward(load.under("feed_forward1"), audio)
        self._attention = LocalAttention(load, audio)
        self._convolution = CausalConvolution(load.under("lconv1d"), audio)
        self._second = ConformerFeedForward(load.under("feed_forward2"), audio)
        self._norm = load.rms_norm("norm_out", audio["hidden_size"], EPS)

    def run(self, slices: list[Tensor]) -> Iterator[None]:
        """Replaces each slice by its result."""
        ops = self._ops
        attended = self._attention.new_history()
        convolved = self._convolution.new_history()
        for number, x in enumerate(slices):
            self._first.add(x)
            self._attention.add(x, attended)
            ops.end_slice()
            yield
            self._convolution.add(x, convolved)
            self._second.add(x)
            slices[number] = ops.norm(x, self._norm)
            ops.end_slice()
            yield


class Subsampler:
    """Two convolutions, which make one row from every four frames."""

    def __init__(self, load: WeightLoader, audio: Json) -> None:
        channels = [1, *audio["subsampling_conv_channels"]]
        bands = channels[1]  # The reference assumes that these are equal.
        self._ops = load.ops
        self._stages = []
        for index in range(2):
            stage = load.under(f"layer{index}")
            inputs, outputs = channels[index : index + 2]
            convolution = HalvingConvolution(stage.under("conv"), outputs, inputs, bands)
            gains = stage.take("norm.weight", outputs).floats()
            zeros = np.zeros_like(gains)
            norm = load.ops.load_norm(gains, zeros, audio["rms_norm_eps"], layer_norm=True)
            self._stages.append((convolution, norm))
            bands = halved(bands)
        self._bands = bands
        outputs = {"input_proj_linear": audio["hidden_size"]}
        self._projection = load.linear(outputs, bands * channels[2], bias=False)

    def rows(self, features: Floats, start: int, stop: int) -> Tensor:
        """Returns the rows [start, stop), or fewer at the end of the piece."""
        ops = self._ops
        margin = min(start, 1)  # A row reads some frames of the one before.
        frames = features[(start - margin) * TOKEN_FRAMES : stop * TOKEN_FRAMES]
        x = ops.tensor(frames.reshape(-1, 1))
        for convolution, norm in self._stages:
            x = ops.clamp(ops.norm(convolution(x), norm), 0, math.inf)
        return ops.linear(ops.join_rows(x, self._bands)[margin:], self._projection)


class Conformer(SerialEncoder):
    """The `Encoder` of audio. The reference's `gradient_clipping`, at ten billion, is left out."""

    def __init__(self, load: WeightLoader, audio: Json, out_size: int) -> None:
        if audio["attention_context_right"]:
            raise ModelError("Gemma 4 with attention_context_right is not supported")
        tower = load.under("audio_tower")
        wide = audio["output_proj_dims"]
        self._ops = load.ops
        self._out_size = out_size
        self._subsampler = Subsampler(tower.under("subsample_conv_projection"), audio)
        count = audio["num_hidden_layers"]
        self._layers = [ConformerLayer(tower.under(f"layers.{i}"), audio) for i in range(count)]
        self._up = tower.linear({"output_proj": wide}, audio["hidden_size"], bias=True)
        self._norm = load.bare_norm(wide, audio["rms_norm_eps"])
        self._down = load.linear({"embed_audio.embedding_projection": out_size}, wide, bias=False)

    def encode_piece(self, features: Floats) -> Generator[None, None, Tensor]:
        ops = self._ops
        count = halved(len(features), 2)
        slices = []
        for start in range(0, count, MIN_SLICE_ROWS):
            slices.append(self._subsampler.rows(features, start, start + MIN_SLICE_ROWS))
            ops.end_slice()
            yield
        for layer in self._layers:
            yield from layer.run(slices)

        def project(rows: slice) -> Tensor:
            x = slices[rows.start // MIN_SLICE_ROWS]
            return ops.linear(ops.linear(x, self._up), self._down, norm=self._norm)

        return (yield from embed_in_slices(ops, count, self._out_size, project))


def load_tower(
    checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader
) -> Conformer | None:
    if checkpoint.config.get("audio_config") is None:
        for prefix in PREFIXES:
            load.skip(prefix)
        return None
    audio = DEFAULTS | checkpoint.config["audio_config"]
    return Conformer(load.under("model"), audio, decoder.hidden_size)
