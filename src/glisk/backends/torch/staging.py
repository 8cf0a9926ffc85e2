"""Asynchronous copies between the host and the device."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

ALIGNMENT = 16  # Triton compiles a kernel again for a pointer that is less aligned.


class StagedArray:
    """An array that reaches the device when it, or one staged beside it, is first used there."""

    def __init__(self, host: NDArray[Any], staging: "Staging", sent: torch.Tensor | None) -> None:
        self.host = host
        self.sent = sent
        self._staging = staging

    @property
    def device(self) -> torch.Tensor:
        if self.sent is None:
            self._staging.queue(self)  # A copy that failed has dropped it from the queue.
            self._staging.send()
        assert self.sent is not None
        return self.sent

    def at(self, tensor: torch.Tensor) -> "StagedArray":
        """Returns a stand-in, whose values on the device are those in `tensor`."""
        return StagedArray(self.host, self._staging, tensor)


class Staging:
    """Gathers small arrays on the host, and sends all that are waiting in one pinned copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._waiting: dict[StagedArray, None] = {}  # An ordered set.

    def add(self, values: Any, dtype: type[np.generic] = np.int32) -> StagedArray:
        staged = StagedArray(np.array(values, dtype, order="C"), self, None)
        self.queue(staged)
        return staged

    def queue(self, staged: StagedArray) -> None:
        self._waiting[staged] = None

    def send(self) -> None:
        """Sends the queued arrays. A failure empties the queue too, so that later copies work."""
        waiting = self._waiting
        self._waiting = {}
        sizes = [math.ceil(staged.host.nbytes / ALIGNMENT) * ALIGNMENT for staged in waiting]
        *offsets, total = [0, *accumulate(sizes)]
        # torch reuses pinned memory only after the copies that read it have ended.
        host = torch.empty(total, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        memory = host.numpy()
        for staged, at in zip(waiting, offsets, strict=True):
            memory[at : at + staged.host.nbytes] = staged.host.reshape(-1).view(np.uint8)
        sent = host.to(self._device, non_blocking=True)
        for staged, at in zip(waiting, offsets, strict=True):
            dtype = getattr(torch, staged.host.dtype.name)
            staged.sent = sent[at : at + staged.host.nbytes].view(dtype).view(staged.host.shape)


def start_download(x: torch.Tensor) -> Callable[[], NDArray[Any]]:
    """Starts a copy to the host. The result waits for it, on any thread, not for later work."""
    if not x.is_cuda:
        return x.numpy
    host = x.to("cpu", non_blocking=True)  # Into pinned memory.
    done = torch.cuda.current_stream(x.device).record_event()

    def wait() -> NDArray[Any]:
        done.synchronize()
        return host.numpy()

    return wait
