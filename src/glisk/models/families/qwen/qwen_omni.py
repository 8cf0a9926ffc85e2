"""The thinkers of Qwen2.5-Omni and Qwen3-Omni: Qwen-VL with a tower for sound. They write text,
and the parts that speak are left out.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glisk.checkpoint.folder import Checkpoint, Json
from glisk.errors import ModelError
from glisk.media.audio import Samples
from glisk.media.video import Video
from glisk.models.audio import pooled, qwen3, whisper
from glisk.models.audio.features import HOP_LENGTH, log_mel, pad_to_length, runs_of
from glisk.models.audio.layers import sinusoids
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.qwen import qwen_media, qwen_moe, qwen_vl
from glisk.models.families.qwen.qwen_media import QwenProcessor, thinker_section
from glisk.models.family import Family
from glisk.models.layers.rotary import chunked, interleaved, mrope_sections
from glisk.models.loader import WeightLoader
from glisk.models.processor import FrameGroup, ProcessedMedia, SizeOptions, audio_layout
from glisk.models.prompts import DEFAULT_ASR_PROMPT
from glisk.models.vision.grids import PixelBounds
from glisk.prompt.layout import Layout, Placeholder, placeholders_of
from glisk.prompt.prompt import AUDIO, VISION
from glisk.prompt.timelines import Timelines, interleave

TEXT_DEFAULTS: Json = {"max_position_embeddings": 32_768, "rope_theta": 1_000_000}
# Qwen3-Omni's times are not rounded. A power of two divides the rotary's frequencies exactly.
POSITION_UNIT = 1024
RENAMES = {
    r"^thinker\.": "",
    r"^model\.audio_tower\.": "audio_tower.",
    r"visual\.merger_list\.": "visual.deepstack_merger_list.",
}
UNUSED = ("talker.", "token2wav.", "code2wav.", "audio_tower.audio_bos_eos_token.")


class OmniTokens(NamedTuple):
    vision_start: str
    image: str
    video: str
    vision_end: str
    audio_start: str
    audio: str
    audio_end: str


class OmniProcessor(QwenProcessor, ABC):
    options = QwenProcessor.options | {"use_audio_in_video"}
    asr_prompt = DEFAULT_ASR_PROMPT
    tokens: OmniTokens

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        tokens = self.tokens
        self._thinker = thinker_section(checkpoint.config)
        self.image_token = tokens.image
        self.video_token = tokens.video
        self.video_bounds = PixelBounds(128 * self.cell**2, 768 * self.cell**2)
        self.control_tokens = tokens
        self.placeholders = {"image": tokens.image, "video": tokens.video, "audio": tokens.audio}
        self.markers = {
            "image": tokens.vision_start + tokens.image + tokens.vision_end,
            "video": tokens.vision_start + tokens.video + tokens.vision_end,
            "audio": tokens.audio_start + tokens.audio + tokens.audio_end,
        }

    @property
    def _positions_per_second(self) -> float:
        return float(self._thinker.get("position_id_per_seconds", 25))

    def video_layout(
        self, placeholder: Placeholder, groups: Sequence[FrameGroup], fps: float
    ) -> list[str | Placeholder]:
        # In float32 and in this order, as the model was trained: float64 moves some floors.
        seconds = np.array([group.number for group in groups[1:]], np.float32)
        seconds *= np.float32(self.group_size / fps)
        times = np.floor(seconds * np.float32(self._positions_per_second * self.position_unit))
        later = [replace(placeholder, time=time / self.position_unit) for time in times.tolist()]
        return [placeholder, *later]

    def video_with_audio(
        self, video: Video, sizing: SizeOptions, audio: ProcessedMedia
    ) -> ProcessedMedia:
        seen = self.video(video, sizing)
        frames = self._after_audio(placeholders_of(seen.layout))
        streams = interleave(frames, placeholders_of(audio.layout))
        layout: Layout = (self.tokens.audio_start, *streams, self.tokens.audio_end)
        return replace(seen, layout=layout, features=audio.features)

    @abstractmethod
    def _after_audio(self, frames: Sequence[Placeholder]) -> Iterator[tuple[int, Placeholder]]:
        """Yields the frames' tokens, with the number of sound tokens that come before them."""


class Qwen25OmniProcessor(OmniProcessor):
    tokens = OmniTokens(
        *("<|vision_bos|>", "<|IMAGE|>", "<|VIDEO|>", "<|vision_eos|>"),
        *("<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"),
    )
    position_rule = Timelines(shares_markers=True)

    def audio(self, samples: Samples) -> ProcessedMedia:
        audio = pooled.DEFAULTS | self._thinker["audio_config"]
        features, frames = pooled.features_then_silence(samples, audio["num_mel_bins"], None)
        runs = runs_of(features[:frames], 2 * audio.get("n_window", 100))
        pieces = [run for run in runs if pooled.token_count(len(run))]
        return audio_layout(pieces, pooled.token_count, self.tokens.audio)

    def _after_audio(self, frames: Sequence[Placeholder]) -> Iterator[tuple[int, Placeholder]]:
        """The streams take turns. As in the reference, a turn that has no frames of its own gets
        one token of the next.
        """
        length = int(self._positions_per_second * self._thinker.get("seconds_per_chunk", 2))
        turn = 0
        for placeholder in frames:
            due = int(placeholder.time or 0) // length
            turn = min(turn + 1, due)
            rest = placeholder
            while turn < due and rest.tokens > 1:
                first, rest = rest.split(1)
                yield turn * length, first
                turn += 1
            yield turn * length, rest


class Qwen3OmniProcessor(OmniProcessor):
    tokens = OmniTokens(
        *(qwen_media.START, qwen_media.IMAGE, qwen_media.VIDEO, qwen_media.END),
        *("<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"),
    )
    position_rule = Timelines(unit=POSITION_UNIT)
    position_unit = POSITION_UNIT

    def audio(self, samples: Samples) -> ProcessedMedia:
        audio = _qwen3_audio_section(self._thinker)
        framing = qwen3.Framing(audio)
        features = log_mel(pad_to_length(samples, 2 * HOP_LENGTH), audio["num_mel_bins"])
        if len(features) > framing.chunk:  # Chunks are padded to the longest of them.
            features = framing.filled(features)
        return audio_layout(framing.pieces(features), framing.token_count, self.tokens.audio)

    def _after_audio(self, frames: Sequence[Placeholder]) -> Iterator[tuple[int, Placeholder]]:
        """Tokens are in the order of their times, and frames come first on a tie."""
        return ((math.ceil(placeholder.time or 0), placeholder) for placeholder in frames)


def _text_section(config: Json) -> Json:
    return TEXT_DEFAULTS | llama.text_section(thinker_section(config))


def _config(config: Json) -> DecoderConfig:
    text = _text_section(config)
    return llama.plain_config(text, "qwen2", chunked(mrope_sections(text, [16, 24, 24])))


def _qwen3_config(config: Json) -> DecoderConfig:
    text = qwen_moe.sized(_text_section(config))
    if not text.get("norm_topk_prob", True):
        raise ModelError("Qwen3-Omni without norm_topk_prob is not supported")
    rotary = llama.rotary(text, "qwen3", interleaved(mrope_sections(text, [24, 20, 20])))
    rotary = replace(rotary, frequencies=rotary.frequencies / np.float32(POSITION_UNIT))
    layers = [llama.attention_spec(text, "qwen3", rotary)] * text["num_hidden_layers"]
    return qwen_moe.with_experts(llama.decoder_config(text, "qwen3", layers), text)


def _load_tower(
    checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader
) -> pooled.PooledTower:
    load = load.under("audio_tower")
    audio = pooled.DEFAULTS | thinker_section(checkpoint.config)["audio_config"]
    size = audio["d_model"]
    config = whisper.tower_config(audio, load.peek("ln_post.weight", size).floats())
    positions = sinusoids(range(audio.get("n_window", 100)), size)
    return pooled.PooledTower(
        load.ops,
        whisper.WhisperTower(load, config, audio["num_mel_bins"], positions),
        config.load_norm(load, "ln_post"),
        load.linear({"proj": decoder.hidden_size}, size, bias=True),
        decoder.hidden_size,
    )


def _qwen3_audio_section(thinker: Json) -> Json:
    return pooled.DEFAULTS | qwen3.DEFAULTS | dict(thinker["audio_config"])


def _load_qwen3_tower(
    checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader
) -> qwen3.Qwen3AudioTower:
    audio = _qwen3_audio_section(thinker_section(checkpoint.config))
    return qwen3.Qwen3AudioTower(load.under("audio_tower"), audio, decoder.hidden_size)


FAMILY = Family(
    Qwen25OmniProcessor,
    _config,
    encoders={VISION: qwen_vl.load_tower, AUDIO: _load_tower},
    renames=lambda _: RENAMES,
    unused_prefixes=UNUSED,
)
QWEN3_FAMILY = replace(
    FAMILY,
    processor=Qwen3OmniProcessor,
    config=_qwen3_config,
    encoders={VISION: qwen_vl.load_tower, AUDIO: _load_qwen3_tower},
)
