"""Transcribes recordings of any length, several windows at a time."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from glisk.errors import InputError, error_context
from glisk.inputs.conversation import fetch_links
from glisk.inputs.lazy_data import DataBudget
from glisk.inputs.media import Media, Waveform
from glisk.inputs.modalities import AUDIO_FEATURE_BYTES
from glisk.loading.tasks import Task, require_task
from glisk.media.arrays import audio_from_array
from glisk.media.audio import SAMPLE_BYTES, SAMPLE_RATE, Audio
from glisk.media.blob import Blob
from glisk.media.stored_audio import StoredAudio
from glisk.media.times import ALL_TIME, TimeRange
from glisk.media.urls import RemoteUrl
from glisk.runtime.async_runtime import run_on_new_loop
from glisk.runtime.runtime import Runtime
from glisk.tasks.speech.chat_recogniser import ChatRecogniser
from glisk.tasks.speech.recogniser import Recogniser, SpeechOptions
from glisk.tasks.speech.transcript import Segment, Transcript
from glisk.tasks.speech.whisper.recogniser import WhisperRecogniser
from glisk.tasks.speech.windows import AudioWindow, windows
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, interrupt_scope, never_interrupt, result_of


class WindowResult(NamedTuple):
    """What one more window has added."""

    segments: list[Segment]
    language: str | None
    seconds: float  # Of the recording, that are done.

    def add_to(self, transcript: Transcript) -> None:
        transcript.segments += self.segments
        if self.segments:
            transcript.language = transcript.language or self.language


class StartedWindow(NamedTuple):
    window: AudioWindow
    segments: Future[list[Segment]]
    language: Future[str | None]

    def cancel(self) -> None:
        self.segments.cancel()


class Transcriber:
    """Transcribes recordings, for any number of threads at once.

    A window keeps one thread of the pool from its features to its last token, so the engine's cache
    has room for all that have begun.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._recogniser: Recogniser | None = None
        if runtime.config.is_encoder_decoder:
            self._recogniser = WhisperRecogniser(runtime)
        elif Task.TRANSCRIBE in runtime.tasks:
            self._recogniser = ChatRecogniser(runtime)
        self._max_windows = self._recogniser.max_concurrent_windows if self._recogniser else 1
        self._threads = ThreadPoolExecutor(self._max_windows, "glisk-speech")
        # An open recording holds its share of the runtime's budget while its windows ask for more.
        # So recordings first queue here, where each also counts one window.
        self._admitted = DataBudget(runtime.settings.limits.pixel_bytes)

    def check(self, options: SpeechOptions) -> None:
        """Raises if the model cannot do this, whatever the recording."""
        self._runtime.require_own_process()
        require_task(self._runtime.tasks, Task.TRANSCRIBE)
        assert self._recogniser
        self._recogniser.check(options)

    def open(self, media: Media, interrupt: Interrupt = never_interrupt) -> Audio:
        """Fetches a recording, or a video's audio track, and decodes it as `decode` does."""
        settings = self._runtime.settings
        if isinstance(media.source, RemoteUrl):
            run_on_new_loop(fetch_links([media], settings))
        with error_context(media.where):
            if isinstance(media.source, Waveform):
                return audio_from_array(media.source.samples, media.source.rate, settings.limits)
            if not isinstance(media.source, Blob):
                raise InputError("it has no sound")
            if (audio := self.decode(media.source, ALL_TIME, interrupt)) is None:
                raise InputError("the recording is empty")
            return audio

    def decode(
        self, blob: Blob, during: TimeRange, interrupt: Interrupt = never_interrupt
    ) -> Audio | None:
        """Decodes a part of a file's audio as soon as there is room, which it holds until it is
        closed. Returns None if the audio ends before the part.
        """
        stored = StoredAudio(blob, during, self._runtime.settings.limits, interrupt)
        size = SAMPLE_BYTES * stored.length
        window = min(stored.length, self._recogniser.window_samples if self._recogniser else 0)
        with contextlib.ExitStack() as room:
            room.enter_context(
                self._admitted.reserved(size + AUDIO_FEATURE_BYTES * window, interrupt)
            )
            room.enter_context(self._runtime.input_processor.items.budget.reserved(size, interrupt))
            if (audio := stored.decode()) is not None:
                audio.resources.push(room.pop_all())
            return audio

    def transcribe(
        self,
        audio: Audio,
        options: SpeechOptions,
        interrupt: Interrupt = never_interrupt,
        advance: Callable[[int], None] = lambda _: None,
        check: Callable[[Transcript], None] = lambda _: None,
    ) -> Transcript:
        """Transcribes audio, and closes it.

        After each window, `check` gets the transcript so far and may raise to stop the work, and
        `advance` gets the whole seconds that were added.
        """
        transcript = Transcript(audio.seconds)
        done = 0
        with audio, contextlib.closing(self.stream(audio, options, interrupt)) as results:
            for result in results:
                result.add_to(transcript)
                check(transcript)
                advance(int(result.seconds) - done)
                done = int(result.seconds)
        return transcript

    def stream(
        self, audio: Audio, options: SpeechOptions, interrupt: Interrupt = never_interrupt
    ) -> Generator[WindowResult, None, None]:
        """Yields each window's text in order, while the next are worked on. Closing it stops those.
        With Whisper, the first window decides the language of all.
        """
        self.check(options)
        with interrupt_scope(interrupt) as abandoned:
            started = self._start_windows(audio, options, abandoned)
            for window, segments, language in in_order(started, self._max_windows + 1):
                found = result_of(segments, interrupt)
                yield WindowResult(found, language.result(), window.stop / SAMPLE_RATE)

    def _start_windows(
        self, audio: Audio, options: SpeechOptions, interrupt: Interrupt
    ) -> Iterator[StartedWindow]:
        assert self._recogniser
        max_samples = self._recogniser.window_samples
        if len(audio) > max_samples and options.timestamps is None:
            options = replace(options, timestamps="segment")  # They show where the model stopped.
        language: Future[str | None] = Future()
        for number, window in enumerate(windows(audio, max_samples)):
            if number == 1 and self._recogniser.keeps_first_language:
                options = replace(options, language=result_of(language, interrupt))
            language = Future()
            segments = self._threads.submit(self._recognise, window, options, language, interrupt)
            yield StartedWindow(window, segments, language)

    def _recognise(
        self,
        window: AudioWindow,
        options: SpeechOptions,
        language: Future[str | None],
        interrupt: Interrupt,
    ) -> list[Segment]:
        assert self._recogniser
        try:
            interrupt()
            return self._recogniser.recognise(window, options, language.set_result, interrupt)
        finally:
            if not language.done():
                language.set_result(options.language)
