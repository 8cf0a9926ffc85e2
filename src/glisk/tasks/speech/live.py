"""`glisk transcribe --live`: a microphone, a stream or a pipe, utterance by utterance."""

import logging
import queue
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias, cast

from glisk.errors import InputError, LimitError, error_context
from glisk.media.audio import SAMPLE_RATE, Audio, Samples
from glisk.media.limits import MediaLimits
from glisk.media.stream_address import URL, StreamAddress
from glisk.media.workers import STREAM_WORKERS, stream_job_limits
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Gap
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import Transcript
from glisk.tasks.speech.utterances import Utterance, UtteranceCutter
from glisk.utils.interrupts import POLL_SECONDS, Interrupt, interrupt_scope, pause

log = logging.getLogger(__name__)

Source: TypeAlias = StreamAddress | Path
Event: TypeAlias = Utterance | Gap | BaseException | None  # None is the end.

MICROPHONE = "mic"
MAX_WAITING = 32  # Utterances. With more, the source has to wait.
RETRY_SECONDS = 1
OFF_AIR = "the stream was interrupted"


def source_of(name: str) -> Source:
    kind, _, device = name.partition(":")
    if kind == MICROPHONE and not Path(name).exists():
        return StreamAddress.of_microphone(device or "default")
    if URL.match(name):
        return StreamAddress.of_url(name)
    if not Path(name).exists():
        raise InputError(f"{name}: there is no such file; for a microphone, give {MICROPHONE}")
    return Path(name)


def transcripts(
    transcriber: Transcriber, source: Source, options: SpeechOptions
) -> Generator[Transcript, None, None]:
    """Yields a transcript of each utterance, with its times in the source, until that ends."""
    limits = transcriber.settings.limits
    events: queue.Queue[Event] = queue.Queue(MAX_WAITING)
    transcriber.prepare(options)
    with interrupt_scope() as interrupt:
        heard = _utterances(source, options, limits, interrupt)
        threading.Thread(target=_relay, args=[heard, events, interrupt], daemon=True).start()
        while (event := events.get()) is not None:
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, Gap):
                yield Transcript(event.end, gaps=[event])
                continue
            transcript = transcriber.transcribe(Audio([event.samples], limits), options)
            if transcript.segments or transcript.gaps:
                options = replace(options, likely_language=transcript.language)
                yield transcript.moved(event.start / SAMPLE_RATE)


def _relay(
    heard: Iterator[Utterance | Gap], events: queue.Queue[Event], interrupt: Interrupt
) -> None:
    """Listens on this thread, so that no sound is missed while the model works."""
    try:
        for event in heard:
            while events.full():
                pause(POLL_SECONDS, interrupt)
            events.put(event)
        events.put(None)
    except BaseException as error:
        events.put(error)


def _utterances(
    source: Source, options: SpeechOptions, limits: MediaLimits, interrupt: Interrupt
) -> Iterator[Utterance | Gap]:
    """Yields utterances. A stream without an end is connected again when it drops, with a gap."""
    from glisk.media.decoders.stream import listen

    position = 0
    dropped = None  # When the last connection ended.
    is_endless = False
    while True:
        cutter = UtteranceCutter(start=position)
        job_limits = stream_job_limits(limits, interrupt)
        try:
            with (
                error_context(source.name),
                STREAM_WORKERS.stream(job_limits, listen, source, options.track, limits) as parts,
            ):
                is_endless = bool(next(parts))
                if dropped:
                    lost = range(
                        position, position + round((time.monotonic() - dropped) * SAMPLE_RATE)
                    )
                    yield Gap(lost.start / SAMPLE_RATE, lost.stop / SAMPLE_RATE, OFF_AIR)
                    position, dropped = lost.stop, None
                    cutter = UtteranceCutter(start=position)
                log.info("Listening to %s.", source.name)
                for samples in cast(Iterator[Samples], parts):
                    position += len(samples)
                    yield from cutter.push(samples)
        except InputError as error:
            if isinstance(error, LimitError) or not is_endless:
                yield from cutter.close()
                raise
        yield from cutter.close()
        if not is_endless:
            return
        if not dropped:
            log.warning("%s was interrupted. Reconnecting.", source.name)
            dropped = time.monotonic()
        pause(RETRY_SECONDS, interrupt)
