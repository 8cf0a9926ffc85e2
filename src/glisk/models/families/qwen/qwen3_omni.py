"""Qwen3-Omni's thinker: Qwen3-VL-MoE with Qwen3-ASR's audio tower."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from glisk.checkpoint.folder import Checkpoint
from glisk.errors import ModelError
from glisk.media.audio import Samples
from glisk.models.audio import pooled, qwen3
from glisk.models.audio.features import HOP_LENGTH, log_mel, pad_to_length
from glisk.models.config import DecoderConfig
from glisk.models.encoder import Encoder
from glisk.models.families.llama import llama
from glisk.models.families.qwen import omni, qwen3_moe, vision
from glisk.models.families.qwen.vision import thinker_section
from glisk.models.layers.rotary import interleaved, mrope_sections
from glisk.models.loader import WeightLoader
from glisk.models.processor import ProcessedMedia, audio_layout
from glisk.prompt.layout import Placeholder
from glisk.prompt.positions import Timelines
from glisk.utils.types import Json

# Qwen3-Omni's times are not rounded. A power of two divides the rotary's frequencies exactly.
POSITION_UNIT = 1024


class Qwen3OmniProcessor(omni.OmniProcessor):
    tokens = omni.OmniTokens(
        *(vision.START, vision.IMAGE, vision.VIDEO, vision.END),
        *("<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"),
    )
    position_rule = Timelines(unit=POSITION_UNIT)
    position_unit = POSITION_UNIT

    def audio(self, samples: Samples) -> ProcessedMedia:
        audio = _audio_section(self._thinker)
        framing = qwen3.Framing(audio)
        features = log_mel(pad_to_length(samples, 2 * HOP_LENGTH), audio["num_mel_bins"])
        if len(features) > framing.chunk:  # Chunks are padded to the longest of them.
            features = framing.padded(features)
        return audio_layout(framing.pieces(features), framing.token_count, self.tokens.audio)

    def _after_audio(self, frames: Sequence[Placeholder]) -> Iterator[tuple[int, Placeholder]]:
        """Orders the tokens by time. Frames come first on a tie."""
        return ((math.ceil(placeholder.time or 0), placeholder) for placeholder in frames)


def _config(config: Json) -> DecoderConfig:
    text = qwen3_moe.with_head_dim(omni.text_section(config))
    if not text.get("norm_topk_prob", True):
        raise ModelError("Qwen3-Omni without norm_topk_prob is not supported")
    rotary = llama.rotary(text, "qwen3", interleaved(mrope_sections(text, [24, 20, 20])))
    rotary = replace(rotary, frequencies=rotary.frequencies / np.float32(POSITION_UNIT))
    layers = [llama.attention_spec(text, "qwen3", rotary)] * text["num_hidden_layers"]
    return qwen3_moe.with_experts(llama.decoder_config(text, "qwen3", layers), text)


def _audio_section(thinker: Json) -> Json:
    return pooled.DEFAULTS | qwen3.DEFAULTS | dict(thinker["audio_config"])


def _load_audio(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Encoder:
    audio = _audio_section(thinker_section(checkpoint.config))
    return qwen3.Qwen3AudioTower(load.under("audio_tower"), audio, decoder.hidden_size)


FAMILY = omni.family(Qwen3OmniProcessor, _config, _load_audio)
