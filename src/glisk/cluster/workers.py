"""One replica of a job's worker: the Ray actor that holds it, and the command's end of that."""

import asyncio
import contextlib
import os
import pickle
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from glisk.cluster.parcels import Inbox, Outbox, Parcel, Receipt
from glisk.cluster.placement import Placement, node_name
from glisk.cluster.ranks import RayLauncher
from glisk.errors import GliskError, InputError, ModelError, one_line
from glisk.tasks.replicas import MakeWorker, Worker
from glisk.utils.interrupts import interrupt_scope

MAX_CALLS = 4096  # Ray's own limit. The command sends no more than a worker's capacity.


class ReplicaLostError(Exception):
    """A replica has died or failed, through no known fault of the call's."""


class WorkerActor:
    """Returns Glisk's own errors as values, which Ray would wrap in a report."""

    def __init__(self) -> None:
        os.dup2(2, 1)  # Ray copies a worker's stdout to the command's, which has the results.
        self._inbox = Inbox()

    async def node(self) -> str:
        return node_name()

    async def load(self, placement: Placement, make: MakeWorker[Worker]) -> int | GliskError:
        """Returns the worker's capacity."""
        try:
            self._worker = await asyncio.to_thread(make, placement.enter(), RayLauncher(placement))
        except GliskError as error:
            return error
        self._threads = ThreadPoolExecutor(self._worker.capacity, "glisk-call")
        return self._worker.capacity

    async def append(self, number: int, chunk: bytes) -> GliskError | None:
        return self._inbox.append(number, chunk)

    async def drop(self, number: int) -> None:
        self._inbox.drop(number)

    async def call(self, message: bytes, receipts: Sequence[Receipt]) -> bytes | GliskError:
        method, argument = self._inbox.unpack(message, receipts)
        with interrupt_scope() as interrupt:
            running = self._threads.submit(method, self._worker, argument, interrupt)
            try:
                return pickle.dumps(await asyncio.wrap_future(running), pickle.HIGHEST_PROTOCOL)
            except (InputError, ModelError) as error:
                return error


class WorkerReplica:
    """Asks Ray for an actor. It takes calls once `load` has returned, until it has `ended`."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._group = None
        options: dict[str, Any] = placement.resources | {"max_concurrency": MAX_CALLS}
        if placement.settings.ranks > 1:  # It needs room for the ranks that it will start.
            self._group = ray.util.placement_group(placement.bundles, "PACK")
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(
                self._group, placement_group_capture_child_tasks=True
            )
        actor: Any = ray.remote(**options)(WorkerActor)
        self._actor = actor.remote()
        self._outbox = Outbox(self._actor)
        self.node: str | None = None  # Once it has been placed.
        self.capacity = 0
        self.calls: set[asyncio.Task[bytes]] = set()
        self.spare_calls: set[asyncio.Task[bytes]] = set()  # Those that another replica has too.
        self.ended: asyncio.Future[Exception] = asyncio.Future()

    @property
    def has_room(self) -> bool:
        return len(self.calls) < self.capacity and not self.ended.done()

    async def load(self, make: MakeWorker[Worker]) -> None:
        try:
            self.node = await self._actor.node.remote()
            reply = await self._actor.load.remote(self._placement, make)
        except RayError as error:
            reply = _lost(error)
        if isinstance(reply, Exception):
            self._end(reply)
        else:
            self.capacity = reply

    def begin(self, parcel: Parcel, *, is_spare: bool = False) -> asyncio.Task[bytes]:
        """Returns a task, which gives a pickle or raises InputError or ReplicaLostError."""
        task = asyncio.create_task(self._call(parcel))
        for calls in (self.calls, self.spare_calls) if is_spare else (self.calls,):
            calls.add(task)
            task.add_done_callback(calls.discard)
        return task

    def kill(self) -> None:
        ray.kill(self._actor)
        if self._group:
            ray.util.remove_placement_group(self._group)

    async def _call(self, parcel: Parcel) -> bytes:
        try:
            reply = await self._reply_to(parcel)
        except RayError as error:
            reply = _lost(error)
        if isinstance(reply, bytes):
            return reply
        if isinstance(reply, InputError):
            raise reply
        self._end(reply)
        raise ReplicaLostError(str(reply))

    async def _reply_to(self, parcel: Parcel) -> bytes | Exception:
        async with contextlib.AsyncExitStack() as held:
            deliveries = map(self._outbox.delivered, parcel.files)
            receipts = [await held.enter_async_context(each) for each in deliveries]
            running = self._actor.call.remote(parcel.message, receipts)
            try:
                reply: bytes | GliskError = await running
            except asyncio.CancelledError:
                ray.cancel(running)
                raise
            return reply

    def _end(self, reason: Exception) -> None:
        if not self.ended.done():
            self.ended.set_result(reason)


def _lost(error: RayError) -> ReplicaLostError:
    cause = getattr(error, "cause", None)
    return ReplicaLostError(one_line(cause) if cause else "its process or its node has gone")
