"""Records a function's launches as a CUDA graph."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import torch

# Freeing memory waits for the whole GPU, which would break another thread's capture. torch also
# allows a process only one capture at a time.
_CAPTURING = threading.RLock()


def empty_cache() -> None:
    """Releases the allocator's cached memory, once no capture is under way."""
    with _CAPTURING:
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which must not destroy an old graph during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaCapture:
    """Captures CUDA graphs, which share one memory pool because only one runs at a time.

    It avoids `torch.cuda.graph`, which waits for the whole GPU.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, work: Callable[[], object]) -> Callable[[], object]:
        self._stream.wait_stream(torch.cuda.current_stream())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # This compiles the kernels, and makes cuBLAS's workspace for the stream. It comes
            # before the lock, because it may wait for other ranks.
            try:
                work()
            finally:
                self._stream.synchronize()
            with _CAPTURING, _gc_paused():
                empty_cache()  # The graphs' pool cannot use what that run has left cached.
                self._record(graph, work)
        return graph.replay

    def _record(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            self._end(graph)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # Some versions raise before they tell the allocator, which then frees nothing more.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
            raise
