"""Bare samples of one channel that arrive in pieces."""

import av
import numpy as np

from glisk.media.audio import SAMPLE_RATE, Samples


class PcmDecoder:
    """Decodes and resamples one stream. `codec` is FFmpeg's name, such as pcm_s16le."""

    def __init__(self, codec: str, rate: int) -> None:
        decoder = av.CodecContext.create(codec, "r")
        assert isinstance(decoder, av.AudioCodecContext)
        decoder.sample_rate = rate
        decoder.layout = av.AudioLayout("mono")
        self._decoder = decoder
        self._resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
        self._rest = b""  # What may be half of a sample.

    def decode(self, data: bytes) -> Samples:
        data = self._rest + data
        even = len(data) - len(data) % 2
        self._rest = data[even:]
        frames = self._decoder.decode(av.Packet(data[:even])) if even else []
        parts = [part.to_ndarray()[0] for each in frames for part in self._resampler.resample(each)]
        return np.concatenate([np.zeros(0, np.float32), *parts])
