"""Images, video frames and audio that a program holds as NumPy arrays or as tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from glisk.errors import InputError
from glisk.media.audio import Audio, Samples
from glisk.media.limits import MediaLimits

CHANNELS = (1, 3, 4)
SAMPLE_RATES = range(1000, 768_001)
MAX_AUDIO_CHANNELS = 64


def is_array(value: object) -> bool:
    return not isinstance(value, Image.Image) and hasattr(value, "__array__")


def as_bytes(value: Any) -> NDArray[np.uint8]:
    """Returns values from 0 to 255, or floats from 0 to 1, as bytes. Bytes are not copied."""
    array = np.asarray(value)
    if array.dtype.kind not in "buif" or not array.size:
        raise InputError(f"an array of {array.dtype} in the shape {array.shape} holds no pixels")
    if array.dtype == np.uint8:
        return array
    if not 0 <= array.min() <= array.max() <= 255:
        raise InputError("an array's values must be from 0 to 255, or floats from 0 to 1")
    scale = 255 if array.dtype.kind in "bf" and array.max() <= 1 else 1
    return np.asarray(np.rint(array * np.float32(scale)), np.uint8)


def image_from_array(array: NDArray[np.uint8]) -> Image.Image:
    """Returns the image in an array of [height, width], or that with channels last or first."""
    if array.ndim == 3 and array.shape[2] not in CHANNELS and array.shape[0] in CHANNELS:
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in CHANNELS):
        raise InputError(f"the shape {array.shape} is not [height, width, 1, 3 or 4 channels]")
    return Image.fromarray(array)


def audio_from_array(array: Any, rate: float, limits: MediaLimits) -> Audio:
    """Returns the audio in floats or PCM integers: [samples], or with channels first or last."""
    from glisk.media.decoders.audio import converted

    if not isinstance(rate, int | float | np.number) or rate not in SAMPLE_RATES:
        raise InputError(f"{rate!r:.40} is not a sampling rate in hertz")
    given = np.asarray(array)
    values = given[:, None] if given.ndim == 1 else given
    if values.ndim == 2 and len(values) < values.shape[1]:
        values = values.T
    if values.ndim != 2 or values.shape[1] > MAX_AUDIO_CHANNELS or not values.size:
        raise InputError(f"the shape {given.shape} is not [samples] or [samples, channels]")
    return Audio(converted(_as_floats(values), int(rate)), limits)


def _as_floats(values: NDArray[Any]) -> Samples:
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    if values.dtype not in (np.int16, np.int32):
        raise InputError(f"samples must be floats, int16 or int32, not {values.dtype}")
    return values.astype(np.float32) / np.float32(-np.iinfo(values.dtype).min)
