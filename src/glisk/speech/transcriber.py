"""Transcribes recordings of any length, several windows at a time."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from glisk.errors import InputError, naming
from glisk.inputs.conversation import fetch_links
from glisk.inputs.media import Media, Waveform
from glisk.interrupts import Interrupt, abandonable, never, result_of
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.sound import RATE, Sound, sound_of
from glisk.media.urls import Link
from glisk.runtime.asynchronous import run_apart
from glisk.runtime.runtime import Runtime
from glisk.speech.dictation import DictationRecogniser
from glisk.speech.recogniser import Recogniser, SpeechOptions
from glisk.speech.transcript import Segment, Transcript
from glisk.speech.whisper.recogniser import WhisperRecogniser
from glisk.speech.windows import Window, windows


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

    def check(self, options: SpeechOptions) -> None:
        """Raises if the model cannot do this, whatever the recording."""
        self._runtime.require_own_process()
        if self._recogniser is None:
            raise InputError("this model cannot hear; openai/whisper-small is one that transcribes")
        self._recogniser.check(options)

    def open(self, media: Media, interrupt: Interrupt = never) -> Sound:
        """Fetches and decodes a recording, or a clip's sound track."""
        settings = self._runtime.settings
        if isinstance(media.source, Link):
            run_apart(fetch_links([media], settings))
        with naming(media.where):
            if isinstance(media.source, Waveform):
                return sound_of(media.source.samples, media.source.rate, settings.limits)
            if not isinstance(media.source, Blob):
                raise InputError("it has no sound")
            return files.open_sound(media.source, settings.limits, interrupt)

    def transcribe(
        self,
        sound: Sound,
        options: SpeechOptions,
        interrupt: Interrupt = never,
        advance: Callable[[int], None] = lambda _: None,
    ) -> Transcript:
        """`advance` hears how many more whole seconds are done."""
        transcript = Transcript(sound.seconds)
        done = 0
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
