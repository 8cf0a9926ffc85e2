"""Gemma 4 12B, which has no towers: a token is a projection of raw pixels or of raw samples."""

from collections.abc import Generator
from functools import partial

import numpy as np

from glisk.backends.ops import Tensor
from glisk.backends.patches import InterpolationWeights, PatchFormat, PatchSelection, PositionTable
from glisk.checkpoint.folder import Checkpoint
from glisk.media.audio import Samples
from glisk.models.config import DecoderConfig
from glisk.models.encoder import SerialEncoder
from glisk.models.families.gemma import gemma4
from glisk.models.families.gemma.gemma4_audio import Gemma4AudioProcessor
from glisk.models.families.gemma.gemma4_vision import Gemma4Processor
from glisk.models.families.llama import llama
from glisk.models.family import Family, LoadEncoder
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.models.vision.slices import embed_in_slices
from glisk.prompt.prompt import AUDIO, VISION, Pixels
from glisk.utils.types import Floats, Json

TEXT_DEFAULTS: Json = {
    "sliding_window": 1024,
    "max_position_embeddings": 262_144,
    "hidden_size_per_layer_input": 0,
}
VISION_DEFAULTS: Json = {
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "mm_embed_dim": 3840,
    "mm_posemb_size": 1120,
    "rms_norm_eps": 1e-6,
}
AUDIO_DEFAULTS: Json = {"audio_embed_dim": 640, "rms_norm_eps": 1e-6}
RENAMES = {r"embed_vision\.(?=patch_|pos_)": "vision_embedder.", r"\.multimodal_embedder\.": "."}
LAYER_NORM_EPS = 1e-5  # torch's default, whatever the config says.
SLICE_TOKENS = 32  # Each passes through 41 million weights, so a slice takes a CPU a few ms.


class PatchEmbedder(SerialEncoder):
    """An `Encoder` of images and frames. Each square of pixels is embedded on its own."""

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> None:
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        own = load.under("model.vision_embedder")
        side = vision["patch_size"] * vision["pooling_kernel_size"]
        values = 3 * side**2
        size = vision["mm_embed_dim"]
        levels = np.arange(256, dtype=np.float32) / 255
        self._ops = load.ops
        self._out_size = decoder.hidden_size
        self._format = PatchFormat(side, 1, np.stack([levels] * 3, axis=1))
        self._pixel_norm = own.layer_norm("patch_ln1", values, LAYER_NORM_EPS)
        self._dense = own.linear({"patch_dense": size}, values, bias=True)
        self._patch_norm = own.layer_norm("patch_ln2", size, LAYER_NORM_EPS)
        table = own.take("pos_embedding", vision["mm_posemb_size"], 2, size).floats()
        self._positions = PositionTable(table.reshape(-1, size))  # A column's, then a row's.
        self._position_norm = own.layer_norm("pos_norm", size, LAYER_NORM_EPS)
        self._last_norm = load.bare_norm(size, vision["rms_norm_eps"])
        outputs = {"model.embed_vision.embedding_projection": self._out_size}
        self._projection = load.linear(outputs, size, bias=False)

    def encode_piece(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        grid = [side // self._format.side for side in pixels.shape[1:3]]
        y, x = np.indices(grid, np.int32).reshape(2, -1)
        image = self._ops.upload_image(pixels)

        def embed(rows: slice) -> Tensor:
            return self._embed(PatchSelection(image, y[rows], x[rows]))

        return embed_in_slices(self._ops, len(x), self._out_size, embed, SLICE_TOKENS)

    def _embed(self, selection: PatchSelection) -> Tensor:
        ops = self._ops
        pixels = ops.patches([selection], self._format)
        patches = ops.linear(pixels, self._dense, norm=self._pixel_norm)
        rows = np.stack([2 * selection.x, 2 * selection.y + 1])
        weights = InterpolationWeights(rows, np.ones(rows.shape, np.float32))
        placed = ops.blend(self._positions, weights)
        ops.norm(patches, self._patch_norm, add_to=placed)
        normed = ops.norm(placed, self._position_norm)
        return ops.linear(normed, self._projection, norm=self._last_norm)


class WaveformEmbedder(SerialEncoder):
    """An `Encoder` of audio. Each frame of samples is embedded on its own."""

    def __init__(self, load: WeightLoader, audio: Json, out_size: int) -> None:
        size = audio["audio_embed_dim"]
        self._ops = load.ops
        self._out_size = out_size
        self._norm = load.bare_norm(size, audio["rms_norm_eps"])
        self._projection = load.linear({"embedding_projection": out_size}, size, bias=False)

    def encode_piece(self, frames: Floats) -> Generator[None, None, Tensor]:
        ops = self._ops

        def embed(rows: slice) -> Tensor:
            return ops.linear(ops.tensor(frames[rows]), self._projection, norm=self._norm)

        return embed_in_slices(ops, len(frames), self._out_size, embed, SLICE_TOKENS)


def _audio_section(checkpoint: Checkpoint) -> Json | None:
    audio = checkpoint.config.get("audio_config")
    return None if audio is None else AUDIO_DEFAULTS | audio


def _load_audio(
    checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader
) -> WaveformEmbedder | None:
    if audio := _audio_section(checkpoint):
        return WaveformEmbedder(load.under("model.embed_audio"), audio, decoder.hidden_size)
    load.skip("model.embed_audio.")
    return None


def _frames(size: int, samples: Samples) -> Floats:
    """Cuts samples into rows of `size`, and fills the last with silence."""
    return np.pad(samples, (0, -len(samples) % size)).reshape(-1, size)


def _processor(checkpoint: Checkpoint) -> Gemma4Processor:
    if audio := _audio_section(checkpoint):
        frames = partial(_frames, audio["audio_embed_dim"])
        return Gemma4AudioProcessor(checkpoint, frames, lambda count: count)
    return Gemma4Processor(checkpoint)


def _config(config: Json) -> DecoderConfig:
    return gemma4.decoder_config(TEXT_DEFAULTS | llama.text_section(config))


TEXT_FAMILY = Family(Processor, _config)
ENCODERS: dict[str, LoadEncoder] = {VISION: PatchEmbedder, AUDIO: _load_audio}
FAMILY = Family(_processor, _config, encoders=ENCODERS, renames=lambda _: RENAMES)
