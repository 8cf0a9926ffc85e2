"""Gemma 4's audio processor: its own mel features, in pieces of up to 30 seconds."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glisk.checkpoint.folder import Checkpoint
from glisk.errors import ModelError
from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.models.audio.features import HOP_LENGTH, hann, pad_to_length, runs_of, triangles
from glisk.models.audio.layers import halved
from glisk.models.families.gemma.gemma4_vision import Gemma4Processor
from glisk.models.processor import ProcessedMedia, audio_layout
from glisk.models.prompts import DEFAULT_ASR_PROMPT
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

    options = Gemma4Processor.options | {"use_audio_in_video"}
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
