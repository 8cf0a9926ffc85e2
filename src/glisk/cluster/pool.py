"""Spreads a job's calls over replicas that may be slow, die, or come late.

A call goes to the least busy replica that has room. One that is overdue is also given to an idle
replica, and the first reply counts. Ray Data can do neither that, nor take inputs as they are made.
"""

import asyncio
import contextlib
import logging
import pickle
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from glisk.cluster.parcels import Parcel, pack
from glisk.cluster.placement import Placement
from glisk.cluster.workers import ReplicaLostError, WorkerReplica
from glisk.errors import EngineError, GliskError, ModelError
from glisk.tasks.replicas import MakeWorker, Own
from glisk.utils.interrupts import Interrupt
from glisk.utils.loops import loop_thread

log = logging.getLogger(__name__)
Result = TypeVar("Result")

MAX_DEATHS = 5  # In a row, of one call or one start. A file that kills every replica ends the job.
TICK_SECONDS = 0.25
OVERDUE = 3  # Times the usual duration.
LEAST_OVERDUE_SECONDS = 2
LOOKAHEAD = OVERDUE + 1  # Rounds of calls, so that there is other work until one is overdue.
GATHERING_SECONDS = 10  # The most that the first replica waits for others that are loading.
RESUMING = "running this again will resume"


class Pool(Generic[Own]):
    """The `Replicas` on Ray. All but `submit` and `capacity` belongs to `loop`."""

    def __init__(
        self,
        placement: Placement,
        count: int,
        make: MakeWorker[Own],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._placement = placement
        self._count = count
        self._make = make
        self._loop = loop
        self._replicas: set[WorkerReplica] = set()
        self._turn = asyncio.Lock()  # Calls wait for room in the order in which they came.
        self._changed = asyncio.Event()
        self._durations: defaultdict[object, deque[float]] = defaultdict(lambda: deque(maxlen=64))
        self._refusal: GliskError | None = None  # Why the latest replica was given up.
        self._untold: list[GliskError] = []
        self._last_placed = time.monotonic()
        self.capacity = 0

    def submit(
        self, method: Callable[[Own, Any, Interrupt], Result], argument: object
    ) -> Future[Result]:
        parcel = pack((method, argument), shares_files=self._placement.is_local)
        return asyncio.run_coroutine_threadsafe(self._result(method, parcel), self._loop)

    async def start(self) -> None:
        self._keepers = [asyncio.create_task(self._keep_one()) for _ in range(self._count)]
        await asyncio.sleep(0)
        first = await self._with_room()
        self.capacity = LOOKAHEAD * self._count * first.capacity
        until = time.monotonic() + GATHERING_SECONDS
        while time.monotonic() < until and any(r.node and not r.capacity for r in self._replicas):
            await self._change()

    async def _keep_one(self) -> None:
        """Keeps a replica running, until it proves that it cannot."""
        failed_starts = 0
        while failed_starts < MAX_DEATHS:
            replica = WorkerReplica(self._placement)
            reason = await self._lifetime(replica)
            node = replica.node or "a node"
            if isinstance(reason, GliskError):
                is_local = self._placement.is_local
                self._give_up(reason if is_local else ModelError(f"on {node}: {reason}"))
                return
            log.warning("A replica on %s has ended, so others do its work: %s", node, reason)
            failed_starts = 0 if replica.capacity else failed_starts + 1
        self._give_up(EngineError(f"a replica on {node} keeps dying as it starts: {reason}"))

    async def _lifetime(self, replica: WorkerReplica) -> Exception:
        self._replicas.add(replica)
        try:
            await replica.load(self._make)
            self._announce_change()
            return await replica.ended
        finally:
            self._replicas.remove(replica)
            self._last_placed = time.monotonic()
            replica.kill()

    def _give_up(self, reason: GliskError) -> None:
        self._refusal = reason
        self._untold.append(reason)
        self._announce_change()

    def _announce_change(self) -> None:
        """Wakes the first call that waits. A refusal is told once the job can go on despite it."""
        self._changed.set()
        while self._untold and any(replica.capacity for replica in self._replicas):
            log.warning("Going on with one replica less: %s", self._untold.pop())

    async def _change(self) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), TICK_SECONDS)

    async def _with_room(self) -> WorkerReplica:
        async with self._turn:
            while not (free := [each for each in self._replicas if each.has_room]):
                self._require_hope()
                await self._change()
            return min(free, key=lambda replica: len(replica.calls) / replica.capacity)

    def _require_hope(self) -> None:
        """Raises if no replica is running or loading, and none is to be expected."""
        if any(replica.node for replica in self._replicas):
            return
        patience = self._placement.settings.distributed_timeout_seconds
        waited = time.monotonic() - self._last_placed
        if self._refusal and (not self._replicas or waited > GATHERING_SECONDS):
            raise self._refusal
        if waited > patience:
            raise EngineError(
                f"no node has had room for a replica for {patience:g} s "
                f"(--distributed-timeout-seconds); {RESUMING}"
            )

    async def _result(self, kind: object, parcel: Parcel) -> Any:
        for _ in range(MAX_DEATHS):
            try:
                return pickle.loads(await self._first_reply(kind, parcel))
            except ReplicaLostError as error:
                cause = error
        raise EngineError(f"{MAX_DEATHS} replicas failed on one input ({cause}); {RESUMING}")

    async def _first_reply(self, kind: object, parcel: Parcel) -> bytes:
        first = await self._with_room()
        copies = {first.begin(parcel): first}
        began = time.monotonic()
        try:
            while True:
                done, _ = await asyncio.wait(
                    copies, timeout=TICK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    del copies[task]
                    if not task.exception():
                        self._durations[kind].append(time.monotonic() - began)
                    if not (copies and isinstance(task.exception(), ReplicaLostError)):
                        return task.result()
                is_overdue = len(copies) == 1 and time.monotonic() - began > self._due(kind)
                if is_overdue and (idle := self._idle_replica(copies.values())):
                    copies[idle.begin(parcel, is_spare=True)] = idle
        finally:
            for task in copies:
                task.cancel()
            self._changed.set()

    def _due(self, kind: object) -> float:
        usual = statistics.median(self._durations[kind] or [float("inf")])
        return max(LEAST_OVERDUE_SECONDS, OVERDUE * usual)

    def _idle_replica(self, tried: Collection[WorkerReplica]) -> WorkerReplica | None:
        """Returns one that has nothing to do but other overdue calls."""
        able = (each for each in self._replicas if each.has_room and each not in tried)
        idle = (each for each in able if len(each.calls) == len(each.spare_calls))
        return min(idle, key=lambda replica: len(replica.calls), default=None)


@contextlib.contextmanager
def open_pool(placement: Placement, count: int, make: MakeWorker[Own]) -> Iterator[Pool[Own]]:
    with loop_thread("glisk-pool") as loop:
        pool = Pool(placement, count, make, loop)
        asyncio.run_coroutine_threadsafe(pool.start(), loop).result()
        yield pool
