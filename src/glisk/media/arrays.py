"""Pictures and clips that a program holds as NumPy arrays or as tensors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from glisk.errors import InputError

CHANNELS = (1, 3, 4)


def is_array(value: object) -> bool:
    return not isinstance(value, Image.Image) and hasattr(value, "__array__")


def as_bytes(value: Any) -> NDArray[np.uint8]:
    """Reads values from 0 to 255, or floats from 0 to 1. Bytes are not copied."""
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
    """Reads [height, width], or that with channels last or first."""
    if array.ndim == 3 and array.shape[2] not in CHANNELS and array.shape[0] in CHANNELS:
        array = np.moveaxis(array, 0, 2)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim != 2 and (array.ndim != 3 or array.shape[2] not in CHANNELS):
        raise InputError(f"the shape {array.shape} is not [height, width, 1, 3 or 4 channels]")
    return Image.fromarray(array)
