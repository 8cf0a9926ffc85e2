"""Recordings in the forms in which people save them."""

import io
from fractions import Fraction

import av
import numpy as np

from glisk.media import files
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits


def tone(seconds, hertz=440, rate=SAMPLE_RATE, level=0.3):
    times = np.arange(round(seconds * rate)) / rate
    return (level * np.sin(2 * np.pi * hertz * times)).astype(np.float32)


def silence(seconds):
    return np.zeros(round(seconds * SAMPLE_RATE), np.float32)


def saved(samples, container="wav", codec="pcm_s16le", rate=SAMPLE_RATE, *, starts=(0,), **options):
    """Encodes [samples] or [channels, samples], once for each of the times in `starts`."""
    channels = np.atleast_2d(samples)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(channels)]
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as out:
        stream = out.add_stream(codec, rate=rate, layout=layout)
        for start in starts:
            frame = av.AudioFrame.from_ndarray(channels.copy(), format="fltp", layout=layout)
            frame.rate = rate
            frame.time_base = Fraction(1, rate)
            frame.pts = round(start * rate)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
    return file.getvalue()


def heard(content, **limits):
    return files.open_audio(Blob(content), MediaLimits(**limits)).read()
