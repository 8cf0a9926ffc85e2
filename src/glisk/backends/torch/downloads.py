"""Copies tensors to the host, and waits only when their values are wanted."""

from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray


def start_download(x: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """The result waits for this copy alone, on any thread, and not for work queued after it."""
    if not x.is_cuda:
        return x.numpy
    host = x.to("cpu", non_blocking=True)  # Into pinned memory.
    done = torch.cuda.current_stream(x.device).record_event()

    def wait() -> NDArray[Any]:
        done.synchronize()
        return host.numpy()

    return wait
