"""Inputs that both engines see pixel for pixel, and Glisk's whole distributions on them."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import TypeAlias
from unittest import mock

import av
import numpy as np
from PIL import Image

from glisk.backends.ops import Floats, Tensor
from glisk.backends.sampling import Sampled, SamplingRule
from glisk.config.params import SamplingParams
from glisk.inputs.items import never
from glisk.llm import LLM
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.image import WHITE
from glisk.media.limits import MediaLimits

# Under Glisk's default limits, which the reference does not have.
PICTURE_PIXELS, FRAME_PIXELS = 900_000, 150_000
FRAMES, FPS = 8, 2


@dataclass
class Movie:
    """Frames, and the lossless file that holds them."""

    frames: list[Image.Image]
    fps: float

    @cached_property
    def content(self) -> bytes:
        file = io.BytesIO()
        with av.open(file, "w", format="mov") as out:
            stream = out.add_stream("png", rate=Fraction(self.fps).limit_denominator(1001))
            assert isinstance(stream, av.VideoStream)
            stream.pix_fmt, (stream.width, stream.height) = "rgb24", self.frames[0].size
            for frame in self.frames:
                out.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
            out.mux(stream.encode())
        return file.getvalue()


Part: TypeAlias = str | Image.Image | Movie


@dataclass
class Answer:
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: Floats  # [steps, vocabulary]


def _within(size: tuple[int, int], pixels: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(pixels / math.prod(size)))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


def read(path: Path) -> Image.Image | Movie:
    """A picture, a document's first page, or a few frames from all through a clip."""
    blob, limits = Blob(path), MediaLimits()
    if files.kind_of(blob) == "image":
        page = files.open_page(blob, 0, WHITE, limits)
        return page.resize(_within(page.size, PICTURE_PIXELS))
    clip = files.open_clip(blob, WHITE, limits, never)
    frames = [f.picture for f in clip.sample([i * len(clip) // FRAMES for i in range(FRAMES)])]
    return Movie([f.resize(_within(frames[0].size, FRAME_PIXELS)) for f in frames], FPS)


def answer_along(llm: LLM, parts: Sequence[Part], steps: int, forced: Sequence[int] = ()) -> Answer:
    """Takes the `forced` tokens whatever it would have chosen; without any, it is greedy."""
    ops, rows = llm._runtime.network.ops, list[Floats]()

    def record(logits: Tensor, rules: Sequence[SamplingRule]) -> list[Sampled]:
        if not rules:
            return []
        row = ops.numpy(logits)[0].astype(np.float64)
        rows.append((row - row.max() - np.log(np.exp(row - row.max()).sum())).astype(np.float32))
        return [Sampled(int(forced[len(rows) - 1] if len(forced) else row.argmax()))]

    content = [part.content if isinstance(part, Movie) else part for part in parts]
    params = SamplingParams(max_tokens=steps, ignore_eos=bool(len(forced)))
    with mock.patch.object(ops, "sample", record):
        result = llm.chat([{"role": "user", "content": content}], params)[0]
    return Answer(result.prompt_token_ids, result.outputs[0].token_ids, np.array(rows))


def divergences(exact: Floats, ours: Floats) -> list[float]:
    """Each step's KL divergence. A GGUF file may have dropped a vocabulary's unused end."""
    exact = exact[:, : ours.shape[1]]
    return list((np.exp(exact) * (exact - ours)).sum(1, dtype=np.float64).tolist())
