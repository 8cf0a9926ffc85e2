"""Gives a model that takes no audio the transcript of a recording or a video."""

import logging
import re
from typing import NamedTuple

from glisk.config.defaults import AUTO_SPEECH
from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.inputs.conversation import fetch_links
from glisk.inputs.media import Media
from glisk.inputs.processor import InputProcessor
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.times import minutes, parse_range
from glisk.media.urls import RemoteUrl
from glisk.runtime.async_runtime import run_on_new_loop
from glisk.tasks.speech.models import companion_settings
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import Transcript
from glisk.utils.interrupts import Interrupt, never_interrupt

log = logging.getLogger(__name__)

TIME_MARK = re.compile(r"\[(\d+):(\d\d)-(\d+):(\d\d)\] ")


class CaptionerOptions(NamedTuple):
    model: str  # It may be "auto".
    language: str | None


class AudioCaptioner:
    """Runs a speech model of its own, on the device of the main model's `settings`."""

    def __init__(self, settings: Settings, captioner_options: CaptionerOptions) -> None:
        self._options = SpeechOptions(
            language=captioner_options.language, may_swap=captioner_options.model == AUTO_SPEECH
        )
        self._settings = companion_settings(settings, captioner_options.model)
        self._transcriber = Transcriber.load(self._settings, self._options)

    def close(self) -> None:
        self._transcriber.close()

    def parts(
        self, media: Media, input_processor: InputProcessor, interrupt: Interrupt = never_interrupt
    ) -> list[Media | str]:
        """Returns what the main model is given of a file: itself, its transcript, or both."""
        limits = self._settings.limits
        if isinstance(media.source, RemoteUrl):
            run_on_new_loop(fetch_links([media], self._settings))
        with error_context(media.where):
            blob = media.source
            if not (isinstance(blob, Blob) and files.has_audio(blob, limits, interrupt)):
                return [media]
            is_video = files.kind_of(blob, None, limits, interrupt) == "video"
            during = parse_range(media.keys.get("video_start"), media.keys.get("video_end"))
            audio = self._transcriber.decode(blob, during, interrupt)
            if audio is None and not is_video:
                raise InputError(f"the recording has no sound from {during.start:g} s on")
        transcript = Transcript(0)
        if audio is not None:
            transcript = self._transcriber.transcribe(audio, self._options, interrupt)
        for gap in transcript.gaps:
            log.warning("%s, %s", media.where, gap)
        text = timed_text(transcript, during.start)
        shows_video = "video" in input_processor.media_kinds
        if is_video and not shows_video:
            log.warning("This model takes no video, so it is given only what the clip says.")
        return [media, text] if is_video and shows_video else [text]


def timed_text(transcript: Transcript, start: float) -> str:
    """Returns a transcript as lines with their times.

    It begins `start` seconds into the recording.
    """
    if not (segments := transcript.with_gaps()):
        return "Nothing is said in the recording.\n"
    lines = [
        f"[{minutes(start + segment.start)}-{minutes(start + segment.end)}] {segment.line}\n"
        for segment in segments
    ]
    return "Transcript of the recording:\n" + "".join(lines)


def times_in(lines: str) -> tuple[float, float] | None:
    """Returns when a part of a `timed_text` starts and ends, or None for other text."""
    marks = [list(map(int, mark)) for mark in TIME_MARK.findall(lines)]
    return (60 * marks[0][0] + marks[0][1], 60 * marks[-1][2] + marks[-1][3]) if marks else None
