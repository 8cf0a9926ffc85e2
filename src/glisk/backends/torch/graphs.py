"""Replays decode steps as CUDA graphs: one for each power of two of batch size."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from glisk.backends.torch.staging import Staged

MOST_ROWS = 256
TABLE_ENTRIES = 1 << 16  # To begin with.

# Records what a function launches. Calling the result launches it again, on the same memory.
Capture: TypeAlias = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]


class Graph(NamedTuple):
    buffers: list[Tensor]
    replay: Callable[[], Tensor]


class CudaCapture:
    """Its graphs share their temporaries, because only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        work()  # Kernels cannot be compiled during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


class Graphs:
    """A graph reads its inputs from buffers of its own. Those with two dimensions have a row per
    token, and are padded with zeros. Those with one are block tables, of any length.
    """

    def __init__(self, new_capture: Callable[[], Capture]) -> None:
        self._new_capture = new_capture
        self._capture: Capture | None = None
        self._graphs: dict[tuple[object, int], Graph] = {}
        self._table_entries = TABLE_ENTRIES

    def clear(self) -> None:
        self._graphs = {}
        self._capture = None

    def run(self, work: Callable[..., Tensor], inputs: Sequence[Any]) -> Tensor:
        count = len(inputs[0])
        if count > MOST_ROWS:
            return work(*inputs)
        arrays = [array for given in inputs for array in _arrays(given)]
        longest = max((len(array) for array in arrays if array.ndim == 1), default=0)
        if longest > self._table_entries:
            self.clear()  # The old buffers are freed before larger ones are made.
            self._table_entries = 2 * longest
        rows = 1 << (count - 1).bit_length()
        if (work, rows) not in self._graphs:
            self._graphs[work, rows] = self._record(work, inputs, arrays, rows)
        graph = self._graphs[work, rows]
        _fill(graph.buffers, arrays)
        return graph.replay()[:count]

    def _record(
        self, work: Callable[..., Tensor], inputs: Sequence[Any], arrays: list[Tensor], rows: int
    ) -> Graph:
        buffers = [
            array.new_zeros(rows if array.ndim > 1 else self._table_entries, *array.shape[1:])
            for array in arrays
        ]
        unused = iter(buffers)

        def stand_in(given: Any) -> Any:
            """Returns an input with buffers in place of its arrays."""
            if isinstance(given, Tensor):
                return next(unused)
            if given is None:
                return None
            return given._make(
                part.at(next(unused)) if isinstance(part, Staged) else part for part in given
            )

        stand_ins = [stand_in(given) for given in inputs]
        self._capture = self._capture or self._new_capture()
        replay = self._capture(lambda: work(*stand_ins))  # On padding alone, so no cache changes.
        return Graph(buffers, replay)


def _arrays(given: Any) -> list[Tensor]:
    if isinstance(given, Tensor):
        return [given]
    return [part.device for part in given or () if isinstance(part, Staged)]


def _fill(buffers: list[Tensor], arrays: list[Tensor]) -> None:
    for buffer, array in zip(buffers, arrays, strict=True):
        buffer[: len(array)] = array
        if array.ndim > 1 and len(array) < len(buffer):
            buffer[len(array) :].zero_()
