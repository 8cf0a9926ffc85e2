"""What the thinkers of Qwen2.5-Omni and Qwen3-Omni share. A thinker is Qwen-VL with an audio tower,
and writes text. The parts that make speech are left out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from glisk.checkpoint.folder import Checkpoint
from glisk.media.video import Video
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.families.qwen.vision import QwenProcessor, load_tower, thinker_section
from glisk.models.family import Family, LoadEncoder
from glisk.models.processor import FrameGroup, ProcessedMedia, SizeOptions
from glisk.models.prompts import DEFAULT_ASR_PROMPT
from glisk.models.vision.grids import PixelBounds
from glisk.prompt.layout import Layout, Placeholder, placeholders_of
from glisk.prompt.positions import interleave
from glisk.prompt.prompt import AUDIO, VISION
from glisk.utils.types import Json

TEXT_DEFAULTS: Json = {"max_position_embeddings": 32_768, "rope_theta": 1_000_000}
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
    """Qwen-VL's processor with audio, which it can interleave with a video's frames."""

    option_names = QwenProcessor.option_names | {"use_audio_in_video"}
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

    def video_layout(self, grid: Placeholder, groups: Sequence[FrameGroup], fps: float) -> Layout:
        # In float32 and in this order, as the model was trained: float64 moves some floors.
        seconds = np.array([group.number for group in groups[1:]], np.float32)
        seconds *= np.float32(self.group_size / fps)
        times = np.floor(seconds * np.float32(self._positions_per_second * self.position_unit))
        return (grid, *(replace(grid, time=time / self.position_unit) for time in times.tolist()))

    def video_with_audio(
        self, video: Video, options: SizeOptions, audio: ProcessedMedia
    ) -> ProcessedMedia:
        visual = self.video(video, options)
        frames = self._after_audio(placeholders_of(visual.layout))
        streams = interleave(frames, placeholders_of(audio.layout))
        layout: Layout = (self.tokens.audio_start, *streams, self.tokens.audio_end)
        return replace(visual, layout=layout, features=audio.features)

    @abstractmethod
    def _after_audio(self, frames: Sequence[Placeholder]) -> Iterator[tuple[int, Placeholder]]:
        """Yields each placeholder of the frames, with the number of audio tokens before it."""


def text_section(config: Json) -> Json:
    return TEXT_DEFAULTS | llama.text_section(thinker_section(config))


def family(
    processor: type[OmniProcessor], config: Callable[[Json], DecoderConfig], audio: LoadEncoder
) -> Family:
    encoders = {VISION: load_tower, AUDIO: audio}
    return Family(
        processor, config, encoders=encoders, renames=lambda _: RENAMES, unused_prefixes=UNUSED
    )
