"""Transcribes recordings of any length, several windows at a time."""

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Self

from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.inputs.conversation import fetch_links
from glisk.inputs.lazy_data import DataBudget
from glisk.inputs.media import Media, Waveform
from glisk.inputs.modalities import AUDIO_FEATURE_BYTES
from glisk.media.arrays import audio_from_array
from glisk.media.audio import SAMPLE_BYTES, SAMPLE_RATE, Audio, Samples
from glisk.media.blob import Blob
from glisk.media.stored_audio import StoredAudio
from glisk.media.times import ALL_TIME, TimeRange
from glisk.media.urls import RemoteUrl
from glisk.runtime.async_runtime import run_on_new_loop
from glisk.tasks.replicas import Cluster
from glisk.tasks.speech.coverage import Heard
from glisk.tasks.speech.language_id import LanguageTracker
from glisk.tasks.speech.listener import (
    LanguageQuestion,
    Listener,
    LocalListener,
    ReplicatedListener,
    WindowQuestion,
)
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Gap, Segment
from glisk.tasks.speech.transcript import Transcript
from glisk.tasks.speech.voice.stretches import stretches_in
from glisk.tasks.speech.windows import AudioWindow, Stretch, longest_stretch, windows
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, interrupt_scope, never_interrupt, result_of

UNDECODABLE = "the sound could not be decoded"


class WindowResult(NamedTuple):
    """What one more window has added."""

    segments: list[Segment]
    language: str | None  # That which has been spoken most so far.
    seconds: float  # Of the recording, that are done.
    gaps: tuple[Gap, ...] = ()

    def add_to(self, transcript: Transcript) -> None:
        transcript.segments += self.segments
        transcript.gaps += self.gaps
        transcript.language = self.language or transcript.language


class StartedWindow(NamedTuple):
    window: AudioWindow
    heard: Future[Heard]

    def cancel(self) -> None:
        self.heard.cancel()


class Transcriber:
    """Transcribes recordings, for any number of threads at once.

    A window keeps one thread of the pool from its features to its last token, so the engine's cache
    has room for all that have begun.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.settings = listener.settings
        self.capacity = listener.capacity  # Of windows.
        self._threads = ThreadPoolExecutor(self.capacity, "glisk-speech")
        # An open recording holds its share of the listener's budget while its windows ask for more.
        # So recordings first queue here, where each also counts one window.
        self._admitted = DataBudget(self.settings.limits.pixel_bytes)

    @classmethod
    def load(
        cls, settings: Settings, options: SpeechOptions, cluster: Cluster | None = None
    ) -> Self:
        """Loads a model, whose name may be "auto", and checks that it can do this."""
        if cluster:
            return cls(ReplicatedListener(options, settings, cluster))
        return cls(LocalListener.load(options, settings))

    def close(self) -> None:
        self._listener.close()

    def check(self, options: SpeechOptions) -> None:
        """Raises if the model cannot do this, whatever the recording."""
        self._listener.windowing(options, never_interrupt)

    def prepare(self, options: SpeechOptions) -> None:
        """Loads any further model that the first speech would have to wait for."""
        self._listener.prepare(options)

    def open(
        self,
        media: Media,
        interrupt: Interrupt = never_interrupt,
        *,
        track: int | str | None = None,
    ) -> Audio:
        """Fetches a recording, or a video's audio track, and decodes it as `decode` does."""
        settings = self.settings
        if isinstance(media.source, RemoteUrl):
            run_on_new_loop(fetch_links([media], settings))
        with error_context(media.where):
            if isinstance(media.source, Waveform):
                return audio_from_array(media.source.samples, media.source.rate, settings.limits)
            if not isinstance(media.source, Blob):
                raise InputError("it has no sound")
            if (audio := self.decode(media.source, ALL_TIME, interrupt, track=track)) is None:
                raise InputError("the recording is empty")
            return audio

    def decode(
        self,
        blob: Blob,
        during: TimeRange,
        interrupt: Interrupt = never_interrupt,
        *,
        track: int | str | None = None,
    ) -> Audio | None:
        """Decodes a part of a file's audio as soon as there is room, which it holds until it is
        closed. Returns None if the audio ends before the part.
        """
        stored = StoredAudio(blob, during, self.settings.limits, interrupt, track)
        size = SAMPLE_BYTES * stored.length
        window = min(stored.length, self._listener.window_samples)
        with contextlib.ExitStack() as room:
            room.enter_context(
                self._admitted.reserved(size + AUDIO_FEATURE_BYTES * window, interrupt)
            )
            room.enter_context(self._listener.budget.reserved(size, interrupt))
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
        transcript = Transcript(audio.seconds, lists_words=options.timestamps == "word")
        done = 0
        with audio, contextlib.closing(self.stream(audio, options, interrupt)) as results:
            for result in results:
                result.add_to(transcript)
                check(transcript)
                advance(int(result.seconds) - done)
                done = int(result.seconds)
        if options.timestamps is None and len(audio) <= self._listener.window_samples:
            transcript.segments = _as_one(transcript.segments)
        return transcript

    def stream(
        self, audio: Audio, options: SpeechOptions, interrupt: Interrupt = never_interrupt
    ) -> Generator[WindowResult, None, None]:
        """Yields each window's text in order. Closing it stops the work on those that follow."""
        self.check(options)
        damaged = deque(Gap(each.start, each.end, UNDECODABLE) for each in audio.damaged)
        spoken: Counter[str | None] = Counter()
        with interrupt_scope(interrupt) as abandoned:
            started = self._start_windows(audio, options, abandoned)
            for window, future in in_order(started, self.capacity + 1):
                segments, gaps = result_of(future, interrupt)
                seconds = window.stop / SAMPLE_RATE
                while damaged and damaged[0].start < seconds:
                    gaps.append(damaged.popleft())
                if segments:
                    spoken[segments[0].language] += sum(map(len, window.voice))
                language = max(spoken, key=spoken.__getitem__, default=None)
                gaps.sort(key=lambda gap: gap.start)
                yield WindowResult(segments, language, seconds, tuple(gaps))
        if damaged:
            yield WindowResult([], None, audio.seconds, tuple(damaged))

    def _start_windows(
        self, audio: Audio, options: SpeechOptions, interrupt: Interrupt
    ) -> Iterator[StartedWindow]:
        max_samples, max_pause = self._listener.windowing(options, interrupt)
        if len(audio) > max_samples and options.timestamps is None:
            options = replace(options, timestamps="segment")  # They show where the model stopped.
        voice = stretches_in(audio, longest_stretch(max_samples), interrupt)
        stretches: Iterator[Stretch] = (Stretch(each, options.language) for each in voice)
        if not options.language:
            identify = partial(self._language_odds, options, interrupt)
            stretches = LanguageTracker(identify, options.likely_language).label(audio, voice)
        for window in windows(audio, stretches, max_samples, max_pause):
            if window.stop < options.resume_at * SAMPLE_RATE:
                continue
            asked = WindowQuestion(window, options)
            yield StartedWindow(window, self._threads.submit(self._listener.hear, asked, interrupt))

    def _language_odds(
        self, options: SpeechOptions, interrupt: Interrupt, samples: Samples, closely: bool
    ) -> dict[str, float]:
        asked = LanguageQuestion(samples, closely, options)
        return result_of(
            self._threads.submit(self._listener.language_odds, asked, interrupt), interrupt
        )


def _as_one(segments: list[Segment]) -> list[Segment]:
    if not segments:
        return []
    whole = replace(
        segments[0],
        end=segments[-1].end,
        text="".join(each.text for each in segments),
        tokens=[token for each in segments for token in each.tokens],
        words=[word for each in segments for word in each.words],
    )
    return [whole]
