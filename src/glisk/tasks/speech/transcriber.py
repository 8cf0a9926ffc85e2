"""Transcribes recordings of any length, several windows at a time."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from glisk.errors import InputError, naming
from glisk.inputs.conversation import fetch_links
from glisk.inputs.lazy_data import DataBudget
from glisk.inputs.media import Media, Waveform
from glisk.inputs.modalities import HEARING_BYTES
from glisk.media.audio import RATE, SAMPLE_BYTES, Sound, sound_of
from glisk.media.blob import Blob
from glisk.media.stored_audio import StoredSound
from glisk.media.times import ALL_TIME, TimeRange
from glisk.media.urls import Link
from glisk.runtime.async_runtime import run_apart
from glisk.runtime.runtime import Runtime
from glisk.tasks.speech.chat_recogniser import DictationRecogniser
from glisk.tasks.speech.recogniser import Recogniser, SpeechOptions
from glisk.tasks.speech.transcript import Segment, Transcript
from glisk.tasks.speech.whisper.recogniser import WhisperRecogniser
from glisk.tasks.speech.windows import Window, windows
from glisk.utils.interrupts import Interrupt, abandonable, never, result_of


class Progress(NamedTuple):
    """What one more window has added."""

    segments: list[Segment]
    language: str | None
    seconds: float  # Of the recording, that are done.

    def add_to(self, transcript: Transcript) -> None:
        transcript.segments += self.segments
        if self.segments:
            transcript.language = transcript.language or self.language


class Transcriber:
    """Thread-safe. A window has one of its threads from its features to its last token, so the
    engine's cache has room for all that have begun.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._recogniser: Recogniser | None = None
        if runtime.config.source_tokens:
            self._recogniser = WhisperRecogniser(runtime)
        elif "audio" in runtime.prompter.media_kinds:
            self._recogniser = DictationRecogniser(runtime)
        self._at_once = self._recogniser.windows_at_once if self._recogniser else 1
        self._threads = ThreadPoolExecutor(self._at_once, "glisk-speech")
        # An open recording holds its share of the runtime's budget while its windows ask for more.
        # So recordings first queue here, where each also counts one window.
        self._admitted = DataBudget(runtime.settings.limits.pixel_bytes)

    def check(self, options: SpeechOptions) -> None:
        """Raises if the model cannot do this, whatever the recording."""
        self._runtime.require_own_process()
        if self._recogniser is None:
            raise InputError("this model cannot hear; openai/whisper-small is one that transcribes")
        self._recogniser.check(options)

    def open(self, media: Media, interrupt: Interrupt = never) -> Sound:
        """Fetches a recording, or a clip's sound track, and decodes it as `decode` does."""
        settings = self._runtime.settings
        if isinstance(media.source, Link):
            run_apart(fetch_links([media], settings))
        with naming(media.where):
            if isinstance(media.source, Waveform):
                return sound_of(media.source.samples, media.source.rate, settings.limits)
            if not isinstance(media.source, Blob):
                raise InputError("it has no sound")
            if (sound := self.decode(media.source, ALL_TIME, interrupt)) is None:
                raise InputError("the recording is empty")
            return sound

    def decode(self, blob: Blob, during: TimeRange, interrupt: Interrupt = never) -> Sound | None:
        """Decodes a part of a file's sound as soon as there is room, which it holds until it is
        closed. Returns None if the sound ends before the part.
        """
        stored = StoredSound(blob, during, self._runtime.settings.limits, interrupt)
        size = SAMPLE_BYTES * stored.length
        window = min(stored.length, self._recogniser.window_samples if self._recogniser else 0)
        with contextlib.ExitStack() as room:
            room.enter_context(self._admitted.reserved(size + HEARING_BYTES * window, interrupt))
            room.enter_context(self._runtime.prompter.items.budget.reserved(size, interrupt))
            if (sound := stored.decode()) is not None:
                sound.resources.push(room.pop_all())
            return sound

    def transcribe(
        self,
        sound: Sound,
        options: SpeechOptions,
        interrupt: Interrupt = never,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Transcript:
        """Transcribes a sound, and closes it. `advance` is called with the whole seconds that each
        window adds.
        """
        transcript = Transcript(sound.seconds)
        done = 0
        with sound:
            for progress in self.stream(sound, options, interrupt):
                progress.add_to(transcript)
                advance(int(progress.seconds) - done)
                done = int(progress.seconds)
        return transcript

    def stream(
        self, sound: Sound, options: SpeechOptions, interrupt: Interrupt = never
    ) -> Generator[Progress, None, None]:
        """Yields each window's text in order, while the next are worked on. Closing it stops those.
        With Whisper, the first window decides the language of all.
        """
        self.check(options)
        assert self._recogniser
        longest = self._recogniser.window_samples
        if len(sound) > longest and options.timestamps is None:
            options = replace(options, timestamps="segment")  # They show where the model stopped.
        pending: deque[tuple[Window, Future[list[Segment]], Future[str | None]]] = deque()
        first_language: Future[str | None] = Future()

        def finish_oldest() -> Progress:
            window, job, language = pending.popleft()
            return Progress(result_of(job, interrupt), language.result(), window.stop / RATE)

        with abandonable(interrupt) as abandoned:
            for number, window in enumerate(windows(sound, longest)):
                if number == 1 and self._recogniser.keeps_first_language:
                    options = replace(options, language=result_of(first_language, interrupt))
                told = first_language if number == 0 else Future()
                job = self._threads.submit(self._recognise, window, options, told, abandoned)
                pending.append((window, job, told))
                while pending and (len(pending) > self._at_once or pending[0][1].done()):
                    yield finish_oldest()
            while pending:
                yield finish_oldest()

    def _recognise(
        self,
        window: Window,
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
