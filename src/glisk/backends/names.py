"""The devices and precisions that can be asked for."""

import re


def gpu_index(device: str) -> int | None:
    """Returns the N of `cuda:N`."""
    found = re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", device)
    return int(found[1]) if found else None


def is_gpu(device: str) -> bool:
    """ROCm's torch calls an AMD GPU `cuda` too."""
    return device == "cuda" or gpu_index(device) is not None


class _Devices(tuple[str, ...]):
    """It lists the names, and also contains each `cuda:N`."""

    def __contains__(self, device: object) -> bool:
        return isinstance(device, str) and (is_gpu(device) or super().__contains__(device))


DEVICES = _Devices(("auto", "cpu", "cuda", "torch-cpu"))
INTEGER_DTYPES = ("int8", "int4")
HALF_DTYPES = ("bfloat16", "float16", "half")
DTYPES = ("auto", "float32", *HALF_DTYPES, *INTEGER_DTYPES)
