"""The names that the `device` and `dtype` options accept."""

import re


def gpu_index(device: str) -> int | None:
    """Returns the N of `cuda:N`."""
    found = re.fullmatch(r"cuda:(0|[1-9][0-9]{0,3})", device)
    return int(found[1]) if found else None


def is_gpu(device: str) -> bool:
    """Returns whether a device is `cuda` or `cuda:N`, as ROCm's torch calls AMD GPUs too."""
    return device == "cuda" or gpu_index(device) is not None


class _Devices(tuple[str, ...]):
    """A tuple of device names whose `in` also accepts any `cuda:N`."""

    def __contains__(self, device: object) -> bool:
        return isinstance(device, str) and (is_gpu(device) or super().__contains__(device))


DEVICES = _Devices(("auto", "cpu", "cuda", "torch-cpu"))
INTEGER_DTYPES = ("int8", "int6", "int4")
HALF_DTYPES = ("bfloat16", "float16", "half")
DTYPES = ("auto", "float32", *HALF_DTYPES, *INTEGER_DTYPES)
