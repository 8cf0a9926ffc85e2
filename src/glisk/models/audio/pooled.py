"""The tower of Qwen2-Audio and Qwen2.5-Omni: Whisper's, with each two rows averaged."""

import math
from collections.abc import Generator
from dataclasses import dataclass

from glisk.backends.ops import Ops, Tensor
from glisk.backends.sources import Linear
from glisk.media.audio import Samples
from glisk.models.audio.features import HOP_LENGTH, N_FFT, log_mel, pad_to_length
from glisk.models.audio.layers import halved, project
from glisk.models.audio.whisper import WhisperTower
from glisk.models.encoder import SerialEncoder
from glisk.utils.types import Floats, Json

# Of Whisper large-v3's encoder. Published configs may omit what equals these.
DEFAULTS: Json = {
    "num_mel_bins": 128,
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "encoder_ffn_dim": 5120,
    "max_source_positions": 1500,
}
MIN_SAMPLES = 3 * HOP_LENGTH  # The fewest that make a token.


def token_count(frames: int) -> int:
    return halved(frames) // 2


def features_then_silence(samples: Samples, bands: int, limit: int | None) -> tuple[Floats, int]:
    """Returns the features of the samples and of some silence after them, `limit` frames at most,
    and how many frames begin within the samples.
    """
    samples = pad_to_length(samples, MIN_SAMPLES)
    frames = math.ceil(len(samples) / HOP_LENGTH)
    length = frames * HOP_LENGTH + 2 * N_FFT
    return log_mel(samples, bands, min(length, limit * HOP_LENGTH) if limit else length), frames


@dataclass(frozen=True)
class PooledTower(SerialEncoder):
    """An `Encoder` that runs Whisper's tower, averages each two rows, and projects them.

    With `has_margin`, a piece's last odd frame is there only for the convolutions to read. It
    stands for all the padding that attention does not see.
    """

    ops: Ops
    tower: WhisperTower
    projection: Linear
    out_size: int
    has_margin: bool = False

    def encode_piece(self, features: Floats) -> Generator[None, None, Tensor]:
        rows = len(features) // 2 if self.has_margin else halved(len(features))
        x = yield from self.tower.run(features, rows)
        return (yield from project(self.ops, x[:rows], 2, self.out_size, self._project))

    def _project(self, x: Tensor) -> Tensor:
        pooled = self.ops.join_rows(x, 2, average=True)
        return self.ops.linear(pooled, self.projection, norm=self.tower.final_norm)
