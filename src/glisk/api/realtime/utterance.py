"""The private route by which a session has each utterance transcribed, here or on a replica."""

import base64
from dataclasses import asdict, replace
from typing import ClassVar

import numpy as np

from glisk.api import bodies
from glisk.api.dialect import ServedModel, TranscribeWork, to_json
from glisk.api.openai.dialect import OPENAI
from glisk.errors import InputError
from glisk.inputs.media import Media, Waveform
from glisk.loading.description import Job
from glisk.media.audio import SAMPLE_RATE
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.transcript import Transcript

PATH = "/v1/realtime/utterance"


class UtteranceBody(bodies.Body):
    audio: str  # Little-endian 16-bit samples at 16 kHz, in base64.
    language: str | None = None
    likely_language: str | None = None
    prompt: str | None = None

    job: ClassVar = Job.SPEECH


class UtteranceReply:
    content_type = "application/json"
    streams = False

    def chunk(self, segment: Segment) -> bytes:
        return b""

    def end(self, transcript: Transcript) -> bytes:
        text = "".join(segment.text for segment in transcript.segments)
        gaps = list(map(asdict, transcript.gaps))
        return to_json({"text": text, "language": transcript.language, "gaps": gaps}).encode()


def transcribe(model: ServedModel, body: UtteranceBody) -> TranscribeWork:
    try:
        samples = np.frombuffer(base64.b64decode(body.audio), "<i2")
    except ValueError as error:
        raise InputError("audio must be 16-bit samples in base64") from error
    options = SpeechOptions(
        language=body.language,
        likely_language=body.likely_language,
        prompt=body.prompt,
        adapter=model.adapter,
        may_swap=model.may_swap,
    )
    media = Media("the utterance", Waveform(samples, SAMPLE_RATE), "audio")
    return TranscribeWork(media, options, UtteranceReply())


REALTIME = replace(OPENAI, routes={("POST", PATH): transcribe}, is_public=False)
