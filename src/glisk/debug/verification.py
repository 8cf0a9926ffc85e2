"""Inputs that Glisk and the reference get value for value, and Glisk's logprobs on them."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import av
import numpy as np
from PIL import Image

from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.engine.sequence import Sequence as EngineSequence
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.prompt.prompt import Prompt
from glisk.runtime.handles import FutureListener
from glisk.runtime.runtime import Runtime
from glisk.step import ChunkResult, Readout
from glisk.utils.interrupts import never_interrupt
from glisk.utils.types import Floats

# Under Glisk's default limits, which the reference does not have.
IMAGE_PIXELS = 900_000
FRAME_PIXELS = 150_000
FRAMES = 8
FPS = 2
AUDIO_SECONDS = 30


class AudioCase(NamedTuple):
    samples: Samples
    rate: int = SAMPLE_RATE


@dataclass
class VideoCase:
    """Frames and any audio, and the lossless file that holds them."""

    frames: list[Image.Image]
    fps: float
    audio: Samples | None = None

    @cached_property
    def content(self) -> bytes:
        file = io.BytesIO()
        with av.open(file, "w", format="mov") as out:
            stream = out.add_stream("png", rate=Fraction(self.fps).limit_denominator(1001))
            assert isinstance(stream, av.VideoStream)
            stream.pix_fmt = "rgb24"
            stream.width, stream.height = self.frames[0].size
            if self.audio is not None:
                track = out.add_stream("pcm_f32le", rate=SAMPLE_RATE, layout="mono")
                assert isinstance(track, av.AudioStream)
                samples = av.AudioFrame.from_ndarray(self.audio[None].copy(), "flt", "mono")
                samples.sample_rate = SAMPLE_RATE
                out.mux(track.encode(samples))
            for frame in self.frames:
                out.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(frame), "rgb24")))
            out.mux(stream.encode())
        return file.getvalue()


CasePart: TypeAlias = str | Image.Image | VideoCase | AudioCase


@dataclass
class Answer:
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: Floats  # [steps, vocabulary]


def kind_of(part: CasePart) -> str:
    if isinstance(part, str | Image.Image):
        return "text" if isinstance(part, str) else "image"
    return "video" if isinstance(part, VideoCase) else "audio"


def chirp(seconds: float) -> AudioCase:
    """Returns a tone that rises from 100 to 4,000 hertz."""
    hertz = np.geomspace(100, 4000, int(seconds * SAMPLE_RATE))
    return AudioCase((0.5 * np.sin(math.tau * hertz.cumsum() / SAMPLE_RATE)).astype(np.float32))


def read(path: Path, *, takes_audio: bool = False) -> CasePart:
    """Returns a small case from a file: an image, a first page, or a recording's start.

    Of a video it takes a few frames from all through, and if the model `takes_audio`, the start of
    its audio.
    """
    blob = Blob(path)
    limits = MediaLimits()
    kind = files.kind_of(blob)
    if kind == "audio":
        return AudioCase(files.open_audio(blob, limits).read(0, AUDIO_SECONDS * SAMPLE_RATE))
    if kind == "image":
        page = files.open_page(blob, 0, WHITE, limits)
        return page.resize(_size_within(page.size, IMAGE_PIXELS))
    video = files.open_video(blob, WHITE, limits, never_interrupt)
    indices = [number * len(video) // FRAMES for number in range(FRAMES)]
    images = [frame.image for frame in video.sample(indices)]
    size = _size_within(images[0].size, FRAME_PIXELS)
    case = VideoCase([image.resize(size) for image in images], FPS)
    if takes_audio and files.has_audio(blob, limits):
        case.audio = files.open_audio(blob, limits).read(0, FRAMES * SAMPLE_RATE // FPS)
    return case


def _size_within(size: tuple[int, int], pixels: int) -> tuple[int, int]:
    scale = min(1, math.sqrt(pixels / math.prod(size)))
    return max(1, int(size[0] * scale)), max(1, int(size[1] * scale))


class Recorder(FutureListener[Answer]):
    """A listener and `PromptReader` that keeps every step's distribution.

    It takes the `forced` tokens whatever the model would choose. Without any, it is greedy and
    stops at an end token.
    """

    def __init__(self, runtime: Runtime, prompt: Prompt, steps: int, forced: Sequence[int]) -> None:
        super().__init__()
        self.start = prompt.pruned_length - 1
        self._vocabulary = runtime.vocabulary
        self._steps = steps
        self._forced = forced
        self._prompt_ids: list[int] = []
        self._token_ids: list[int] = []
        self._logprobs: dict[int, Floats] = {}  # By the position of the token that they follow.

    def begin(self, prompt: Prompt) -> None:
        self._prompt_ids = prompt.token_ids.tolist()

    def readout(self, prompt: Prompt, tokens: range) -> Readout:
        return Readout(logits=True)

    def receive(self, tokens: range, result: ChunkResult) -> None:
        rows = () if result.logits is None else result.logits
        for position, logits in enumerate(rows, tokens.stop - len(rows)):
            shifted = logits.astype(np.float64) - logits.max()
            self._logprobs[position] = (shifted - np.log(np.exp(shifted).sum())).astype(np.float32)

    def rule(self) -> SamplingRule:
        if not len(self._forced):
            return SamplingRule()
        only = np.arange(self._vocabulary.size) == self._forced[len(self._token_ids)]
        return SamplingRule(allowed=np.packbits(only, bitorder="little"))

    def accept(self, sampled: SampledToken) -> bool:
        self._token_ids.append(sampled.token)
        ended = not len(self._forced) and sampled.token in self._vocabulary.end_ids
        if not ended and len(self._token_ids) < self._steps:
            return True
        logprobs = [self._logprobs[self.start + step] for step in range(len(self._token_ids))]
        self.future.set_result(Answer(self._prompt_ids, self._token_ids, np.array(logprobs)))
        return False


def answer_along(
    runtime: Runtime, parts: Sequence[CasePart], steps: int, forced: Sequence[int] = ()
) -> Answer:
    """Answers one user turn as `Recorder` describes."""
    content = [part.content if isinstance(part, VideoCase) else part for part in parts]
    parser = runtime.input_processor.parser(trusted=True)
    turns = parser.turns([{"role": "user", "content": content}])
    has_audio = any(isinstance(part, VideoCase) and part.audio is not None for part in parts)
    options = PromptOptions(mm_processor_kwargs={"use_audio_in_video": True} if has_audio else None)
    prompt = runtime.input_processor.build(Conversation(turns, options))
    steps = min(steps, runtime.input_processor.max_length - prompt.pruned_length)
    recorder = Recorder(runtime, prompt, steps, forced)
    sequence = EngineSequence(prompt, recorder, prompt_reader=recorder)
    with runtime.submit_sequences([sequence], [recorder.future]) as handle:
        return handle.results()[0]


def divergences(exact: Floats, ours: Floats) -> list[float]:
    """Returns each step's KL divergence. A GGUF file may have dropped a vocabulary's unused end."""
    exact = exact[:, : ours.shape[1]]
    return list((np.exp(exact) * (exact - ours)).sum(1, dtype=np.float64).tolist())
