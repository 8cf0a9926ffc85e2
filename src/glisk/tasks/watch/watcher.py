"""Asks the model about each scene of a source."""

import contextlib
import logging
import math
from collections.abc import Generator, Sequence
from functools import partial

from glisk.config.params import SamplingParams
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.media.video import Frame
from glisk.prompt.prompt import Adapter
from glisk.runtime.request import Request
from glisk.runtime.runtime import Runtime
from glisk.tasks.extraction.asking import Asker
from glisk.tasks.extraction.extractor import Extractor
from glisk.tasks.watch.observation import Observation
from glisk.tasks.watch.options import WatchSettings
from glisk.tasks.watch.scenes import FrameWindow, SampledFrame, SceneDetector
from glisk.tasks.watch.sources import WatchSource
from glisk.utils.interrupts import Interrupt

log = logging.getLogger(__name__)

EDGE_FRAMES = 3  # Beyond a window's own: the one on show as it opens, and those between ticks.


class Watcher:
    """Asks one question about each scene.

    A window's frames are given as images, each after its time. As a video they would be paired and
    sized anew whenever the window moved, and so be encoded again.
    """

    def __init__(
        self,
        runtime: Runtime,
        settings: WatchSettings,
        params: SamplingParams,
        options: PromptOptions,
        adapter: Adapter | None,
    ) -> None:
        if params.n != 1:
            raise InputError("a watch gives one answer at a time, so n must be 1")
        if settings.fields and params.structured_outputs:
            raise InputError("give fields or structured_outputs, not both")
        runtime.check(params, options)
        if "image" not in runtime.input_processor.media_kinds:
            raise InputError("this model takes no images, so it cannot watch")
        self._runtime = runtime
        self._settings = settings
        self._params = params
        self._options = options
        self._adapter = adapter
        asker = Asker(runtime, options, settings.system, params.max_tokens, adapter)
        self._extractor = Extractor(asker, settings.fields) if settings.fields else None
        sizes = runtime.settings.max_image_tokens, runtime.settings.mm_processor_kwargs
        is_sized = any(sizes) or options.mm_processor_kwargs
        self._detail = settings.detail or ("auto" if is_sized else "low")

    def watch(
        self, source: WatchSource, interrupt: Interrupt
    ) -> Generator[Observation, None, None]:
        settings = self._settings
        scenes = SceneDetector(settings.threshold, settings.settle)
        window = FrameWindow(settings.window, settings.threshold, settings.settle)
        skipped = 0.0
        with contextlib.closing(source.sampled_frames(interrupt)) as samples:
            for number, sample in enumerate(samples):
                if number == 0 and settings.window:
                    self._require_room(sample.frame)
                if sample.skipped:
                    log.info("Skipped %.1f s, to keep up with the source.", sample.skipped)
                skipped += sample.skipped
                for chosen in scenes.see(sample):
                    yield self._observe(chosen, window.up_to(chosen), skipped, interrupt)
                    skipped = 0
                window.add(sample)
        for chosen in scenes.end():
            yield self._observe(chosen, window.up_to(chosen), skipped, interrupt)

    def _require_room(self, frame: Frame) -> None:
        """Raises now if the fullest window would not fit, and not hours later when it comes."""
        input_processor = self._runtime.input_processor
        one, two = (
            len(input_processor.build(self._conversation([frame] * count))) for count in (1, 2)
        )
        room = input_processor.max_length - one - min(self._params.max_tokens or 1, one)
        fitting = min(1 + room // (two - one), input_processor.item_limits["image"])
        limit = math.ceil(self._settings.window * self._settings.fps) + EDGE_FRAMES
        if limit > fitting:
            raise InputError(
                f"the window may hold {limit} frames, but a prompt has room for {fitting}; "
                "choose a shorter window, or lower fps or detail"
            )

    def _observe(
        self, sample: SampledFrame, frames: Sequence[Frame], skipped: float, interrupt: Interrupt
    ) -> Observation:
        observe = partial(
            Observation,
            time=round(sample.seconds, 3),
            picture=sample.frame.image.copy(),  # The window keeps the original.
            clock=sample.clock,
            skipped=round(skipped, 3),
        )
        if self._extractor:
            found = self._extractor.extract(
                self._parts(frames), self._settings.prompt or "", interrupt
            )
            return observe(answer=found.values, flags=found.flags, metrics=found.metrics)
        request = Request(self._conversation(frames), self._params, adapter=self._adapter)
        with self._runtime.submit(request, interrupt) as handle:
            result = handle.result()
        output = result.outputs[0]
        is_cut = output.finish_reason != "stop"
        return observe(answer=output.text.strip(), truncated=is_cut, metrics=result.metrics)

    def _parts(self, frames: Sequence[Frame]) -> list[str | Media]:
        settings = self._settings
        parts: list[str | Media] = []
        for frame in frames:
            if settings.window:
                parts.append(_caption(frame.seconds, has_tenths=settings.fps > 1))
            where = f"the frame at {frame.seconds:g} s"
            parts.append(Media(where, frame.image, "image", self._detail))
        return [*parts, "\n"] if settings.window else parts

    def _conversation(self, frames: Sequence[Frame]) -> Conversation:
        settings = self._settings
        question = "\n" * bool(settings.window) + (settings.prompt or "")
        turns = [Turn("system", settings.system)] if settings.system else []
        return Conversation([*turns, Turn("user", [*self._parts(frames), question])], self._options)


def _caption(seconds: float, *, has_tenths: bool) -> str:
    """Returns a frame's time in SmolVLM2's wording, which any model can read."""
    whole, tenths = divmod(int(seconds * 10 + 1e-3), 10)
    fraction = f".{tenths}" if has_tenths else ""
    return f"\nFrame from {whole // 60:02}:{whole % 60:02}{fraction}:"
