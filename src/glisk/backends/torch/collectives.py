"""`Collectives` on torch.distributed: NCCL between GPUs, and gloo between CPUs.

The groups are made directly, and not by `init_process_group`, so that a process may have several
models, or a group of its own.
"""

import math
import os
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.nn import functional

from glisk.backends.collectives import ParallelRank
from glisk.backends.torch.handles import WeightMatrix
from glisk.backends.torch.ops import TorchOps
from glisk.backends.torch.weights import dequantise


def host_store(listener: socket.socket, seconds: float) -> Store:
    """Serves the store through which ranks find each other. Given only a port, torch would listen
    on every address of the machine.
    """
    host, port = listener.getsockname()[:2]
    return TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=seconds),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def join_store(host: str, port: int, seconds: float) -> Store:
    return TCPStore(host, port, timeout=timedelta(seconds=seconds))


class TorchCollectives:
    """Implements `Collectives`. Other ranks reach this one at `address`. GPU calls do not block."""

    def __init__(self, ops: TorchOps, place: ParallelRank, store: Store, address: str) -> None:
        self._ops = ops
        self._address = address
        self._store: Any = store  # Its stubs lack `timeout`.
        self._is_first = place.rank == 0
        self._all = self._group("all", place.rank, place.ranks)
        self._stage = self._all
        if place.stages > 1:
            self._stage = self._group(f"stage {place.stage}", place.index, place.width)
        if ops.graphs:
            ops.graphs.on_all_ranks = self._is_true_on_all_ranks

    def _group(self, name: str, rank: int, size: int) -> Any:
        store = PrefixStore(name, self._store)
        if self._ops.device.type == "cuda":
            # Or torch would abort the whole process over a lost rank, without telling its clients.
            os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            nccl: Any = torch.distributed.ProcessGroupNCCL
            options = nccl.Options()
            options._timeout = self._store.timeout
            return nccl(store, rank, size, options)
        gloo: Any = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = self._store.timeout
        options._devices = [gloo.create_device(hostname=self._address)]
        return gloo(store, rank, size, options)

    def _is_true_on_all_ranks(self, condition: bool) -> bool:
        failures = torch.tensor([not condition], dtype=torch.int32, device=self._ops.device)
        self._all.allreduce([failures]).wait()
        return not failures.item()

    def clear(self, x: Tensor) -> None:
        x.zero_()

    def sum(self, x: Tensor) -> None:
        self._stage.allreduce([x]).wait()

    def join_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        padded = functional.pad(x, (0, max(widths) - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in widths]
        self._stage.allgather([parts], [padded]).wait()
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def lookup(self, table: WeightMatrix, held: range, ids: Sequence[int], scale: float) -> Tensor:
        wanted = self._ops.token_ids(ids) - held.start
        nearest = wanted.clamp(0, len(held) - 1)
        rows = dequantise(table.rows(nearest), self._ops.dtype)
        rows.masked_fill_((wanted != nearest)[:, None], 0)
        self.sum(rows)
        return rows if scale == 1 else rows.mul_(scale)

    def send(self, x: Tensor, rank: int) -> None:
        self._all.send([x], rank, 0).wait()

    def receive(self, x: Tensor, rank: int) -> None:
        self._all.recv([x], rank, 0).wait()

    def share(self, tensors: Sequence[Tensor]) -> None:
        if tensors:
            self._broadcast(torch.cat([tensor.flatten() for tensor in tensors]))

    def take_shared(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        if not shapes:
            return []
        sizes = list(map(math.prod, shapes))
        values = self._ops.empty(1, sum(sizes))[0]
        self._broadcast(values)
        return list(map(Tensor.view, values.split_with_sizes(sizes), shapes))

    def share_tokens(self, count: int) -> None:
        ops = self._ops
        if not self._is_first:
            ops.chosen = torch.empty(count, dtype=torch.int64, device=ops.device)
        self._broadcast(ops.chosen)

    def _broadcast(self, x: Tensor) -> None:
        self._all.broadcast([x]).wait()  # From rank 0, by default.

    def abort(self) -> None:
        self._all.abort()
        if self._stage is not self._all:
            self._stage.abort()
