"""Replays decode steps as CUDA graphs: one for each padded size of batch."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from glisk.backends.batch_sizes import padded_rows
from glisk.backends.torch.staging import StagedArray
from glisk.errors import one_line

log = logging.getLogger(__name__)

# A step with more blocks than this reads 16 million tokens' keys. Beside that, launches cost
# nothing, so it runs without a graph.
TABLE_ENTRIES = 1 << 20

StepFunction: TypeAlias = Callable[..., Tensor]
# Records what a function launches. Calling the result launches it again, on the same memory.
Capture: TypeAlias = Callable[[Callable[[], object]], Callable[[], object]]


class GraphBuffers(NamedTuple):
    """A graph's static inputs and result. Those with two dimensions have a row per token, and are
    padded with zeros. Those with one are block tables, of any length.
    """

    inputs: list[Tensor]
    result: Tensor

    def first_rows(self, rows: int) -> "GraphBuffers":
        inputs = [buffer[:rows] if buffer.ndim > 1 else buffer for buffer in self.inputs]
        return GraphBuffers(inputs, self.result[:rows])


class Graph(NamedTuple):
    buffers: GraphBuffers
    replay: Callable[[], object]


class GraphRunner:
    """Captures a graph for each batch size at its first use, and replays it. If the largest comes
    first, the others reuse its memory. After a failed capture, every step runs without a graph.
    """

    def __init__(self, new_capture: Callable[[], Capture]) -> None:
        # Whether a condition holds on every rank that shares this one's collectives. They must all
        # replay, or none.
        self.on_all_ranks: Callable[[bool], bool] = bool
        self._new_capture = new_capture
        self._capture: Capture | None = None
        self._largest: dict[StepFunction, GraphBuffers] = {}
        self._graphs: dict[tuple[StepFunction, int], Graph] = {}
        self._has_failed = False

    def clear(self) -> None:
        self._graphs = {}
        self._largest = {}
        self._capture = None

    def run(self, work: StepFunction, inputs: Sequence[Any]) -> Tensor:
        count = len(inputs[0])
        rows = padded_rows(count)
        arrays = [array for value in inputs for array in _arrays(value)]
        fits = all(len(array) <= TABLE_ENTRIES for array in arrays if array.ndim == 1)
        if fits and not self._has_failed and (work, rows) not in self._graphs:
            self._record(work, inputs, self._buffers(work, inputs, arrays, rows))
        if self._has_failed or not fits:
            return work(*inputs)
        buffers, replay = self._graphs[work, rows]
        _fill(buffers.inputs, arrays)
        replay()
        return buffers.result[:count]

    def _buffers(
        self, work: StepFunction, inputs: Sequence[Any], arrays: list[Tensor], rows: int
    ) -> GraphBuffers:
        if work not in self._largest or len(self._largest[work].result) < rows:
            zeros = [
                array.new_zeros(rows if array.ndim > 1 else TABLE_ENTRIES, *array.shape[1:])
                for array in arrays
            ]
            result = work(*_with_buffers(inputs, zeros))
            self._largest[work] = GraphBuffers(zeros, result.new_empty(result.shape))
        return self._largest[work].first_rows(rows)

    def _record(self, work: StepFunction, inputs: Sequence[Any], buffers: GraphBuffers) -> None:
        for buffer in buffers.inputs:
            buffer.zero_()  # A step of padding alone changes no cache.
        static_inputs = _with_buffers(inputs, buffers.inputs)
        key = work, len(buffers.result)
        try:
            self._capture = self._capture or self._new_capture()
            replay = self._capture(lambda: buffers.result.copy_(work(*static_inputs)))
            self._graphs[key] = Graph(buffers, replay)
        except Exception as error:
            log.warning("Running without CUDA graphs, which is slower: %s", one_line(error))
        if not self.on_all_ranks(key in self._graphs):
            self._has_failed = True
            self.clear()


def _arrays(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [part.device for part in value or () if isinstance(part, StagedArray)]


def _with_buffers(inputs: Sequence[Any], buffers: list[Tensor]) -> list[Any]:
    """Returns the inputs with buffers in place of their arrays."""
    unused = iter(buffers)

    def with_buffer(value: Any) -> Any:
        if isinstance(value, Tensor):
            return next(unused)
        if value is None:
            return None
        return value._make(
            part.at(next(unused)) if isinstance(part, StagedArray) else part for part in value
        )

    return [with_buffer(value) for value in inputs]


def _fill(buffers: list[Tensor], arrays: list[Tensor]) -> None:
    for buffer, array in zip(buffers, arrays, strict=True):
        buffer[: len(array)] = array
        if array.ndim > 1 and len(array) < len(buffer):
            buffer[len(array) :].zero_()
