"""Keye-VL: PaddleOCR-VL's tower, before a Qwen3 decoder with Qwen2-VL's M-RoPE."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from glisk.checkpoint.folder import Checkpoint
from glisk.media.video import Video
from glisk.models.config import DecoderConfig
from glisk.models.families import paddle
from glisk.models.families.llama import llama
from glisk.models.families.qwen.vision import END, FPS, IMAGE, MIN_FRAMES, START, VIDEO
from glisk.models.layers.rotary import chunked, mrope_sections
from glisk.models.processor import FrameGroup, SizeOptions, spread_frames
from glisk.models.vision.grids import GridProcessor, pixel_bounds
from glisk.prompt.layout import Layout, Placeholder
from glisk.utils.types import Json


class KeyeProcessor(GridProcessor):
    control_tokens = START, END, IMAGE, VIDEO
    enlarges_thin = True
    group_size = 1
    video_token = VIDEO

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = paddle.VISION_DEFAULTS | checkpoint.config["vision_config"]
        pixels = checkpoint.processor("image")
        super().__init__(vision, IMAGE, pixel_bounds(pixels, 56 * 56, 1280 * 28 * 28))
        self.resampling = Image.Resampling(pixels.get("resample", Image.Resampling.BILINEAR))
        self.video_bounds = self.image_bounds
        self.placeholders = {"image": IMAGE, "video": VIDEO}
        self.markers = {kind: START + token + END for kind, token in self.placeholders.items()}

    def sample_indices(self, video: Video, options: SizeOptions, limit: int) -> list[int]:
        default = max(MIN_FRAMES, int(video.duration * FPS + 1e-6))
        return spread_frames(video, replace(options, max_frames=limit), default, 1)

    def video_layout(self, grid: Placeholder, groups: Sequence[FrameGroup], fps: float) -> Layout:
        """Gives each frame the positions of a separate image."""
        return (grid,) * len(groups)


def _config(config: Json) -> DecoderConfig:
    text = llama.text_section(config)
    return llama.plain_config(text, "qwen3", chunked(mrope_sections(text, [16, 24, 24])))


FAMILY = replace(paddle.FAMILY, processor=KeyeProcessor, config=_config)
