"""How GLM-4.1V and GLM-OCR resize images, sample video and write timestamps."""

import math
from collections.abc import Sequence

import numpy as np

from glisk.checkpoint.folder import Checkpoint
from glisk.media.video import Video
from glisk.models.processor import FrameGroup, SizeOptions
from glisk.models.prompts import Markup, OcrPrompt
from glisk.models.vision.grids import GridProcessor, PixelBounds, pixel_bounds
from glisk.prompt.layout import Layout, Placeholder
from glisk.utils.types import Json

VISION_DEFAULTS: Json = {
    "depth": 24,
    "hidden_size": 1536,
    "intermediate_size": 13_696,
    "num_heads": 12,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
    "image_size": 336,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "attention_bias": False,
}
OCR_VISION_DEFAULTS = VISION_DEFAULTS | {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "attention_bias": True,
}
START = "<|begin_of_image|>"
IMAGE = "<|image|>"
END = "<|end_of_image|>"
VIDEO = "<|video|>"
VIDEO_START = "<|begin_of_video|>"
VIDEO_END = "<|end_of_video|>"
OCR_RATES = {30: 6, 300: 2, math.inf: 1}  # Frames per second, by a video's maximum length.
OCR_FRAMES = 640


def vision_section(config: Json) -> Json:
    defaults = OCR_VISION_DEFAULTS if config["model_type"] == "glm_ocr" else VISION_DEFAULTS
    return defaults | dict(config["vision_config"])


class GlmProcessor(GridProcessor):
    video_token = IMAGE
    bounds_whole_video = True
    writes_times = True
    control_tokens = START, IMAGE, END
    markup_tokens = "<|begin_of_box|>", "<|end_of_box|>"

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = vision_section(checkpoint.config)
        self.group_size = vision["temporal_patch_size"]
        # The checkpoint's bounds count every copy of a still.
        bounds = pixel_bounds(checkpoint.processor("image"), 112 * 112, 15_000 * 28 * 28)
        super().__init__(vision, IMAGE, PixelBounds(*(bound / self.group_size for bound in bounds)))
        self._video = checkpoint.processor("video")
        self.video_bounds = pixel_bounds(self._video, 112 * 112, 60_000 * 28 * 28)
        self.placeholders = {"image": IMAGE, "video": VIDEO}
        self.markers = {"image": START + IMAGE + END, "video": VIDEO_START + VIDEO + VIDEO_END}

    def enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        scale = max(1, self.cell / min(size))
        return int(size[0] * scale), int(size[1] * scale)

    def sample_indices(self, video: Video, options: SizeOptions, limit: int) -> list[int]:
        total = len(video)
        fps = options.fps or self._video.get("fps", 2)
        count = max(1, int(video.duration * fps + 1e-6))
        limit = max(1, min(limit, int(self._video.get("max_duration", 300) * fps)))
        if count > limit or options.num_frames:
            count = options.num_frames or limit
            if count >= total:
                return list(range(total))
            moments = np.linspace(0, total, count)
        else:
            moments = np.arange(count, dtype=np.float64) * (total / video.duration / fps)
        return sorted({min(total - 1, math.ceil(moment - 1e-4)) for moment in moments})

    def video_layout(self, grid: Placeholder, groups: Sequence[FrameGroup], fps: float) -> Layout:
        """Lays each group out as an image, followed by its time."""
        layout: list[str | Placeholder] = []
        for group in groups:
            layout += [START, grid, END + self.timestamp(group.seconds[0])]
        return tuple(layout)

    def timestamp(self, seconds: float) -> str:
        return str(int(seconds + 1e-6))


class GlmOcrProcessor(GlmProcessor):
    """GLM-OCR's processor, which has GLM-4.6V's rules for video."""

    ocr_prompt = OcrPrompt(
        "Text Recognition:",
        Markup.MARKDOWN,
        table="Table Recognition:",
        formula="Formula Recognition:",
    )

    def sample_indices(self, video: Video, options: SizeOptions, limit: int) -> list[int]:
        if options.fps or options.num_frames:
            return super().sample_indices(video, options, limit)
        total = len(video)
        rate = next(rate for seconds, rate in OCR_RATES.items() if video.duration <= seconds)
        count = max(1, min(int(video.duration * rate + 1e-3), OCR_FRAMES, limit))
        if count >= total:
            return list(range(total))
        # Summed as the reference does, whose rounding decides when a frame is just due.
        due = np.cumsum([0, *[1 / rate] * (count + 1)])
        due = due[: max(1, due.searchsorted(int(video.duration)))]
        fps = round(total / video.duration, 3)
        indices = (np.arange(total) * (1 / fps)).searchsorted(due)
        indices = indices[indices < total]
        if len(indices) != count:
            last = indices[-1] if len(indices) < count else total - 1
            indices = np.linspace(0, last, count, dtype=int)
        return sorted(set(indices.tolist()))

    def timestamp(self, seconds: float) -> str:
        return f"{seconds:.1f} seconds"
