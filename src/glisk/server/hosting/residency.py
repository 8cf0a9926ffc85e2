"""Decides which models are loaded, within one budget of memory.

Requests are let through in their order. The first one whose model has no room names those that have
to leave for it, and later requests for these wait behind it, so it cannot be starved.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias


@dataclass(eq=False)
class Stay:
    """One model's time in memory, from the start of its loading until its memory is free."""

    size: int
    keep_alive: float  # Seconds for which it stays while it is idle.
    loaded: asyncio.Future[None] = field(default_factory=asyncio.Future)
    told_to_leave: asyncio.Event = field(default_factory=asyncio.Event)
    users: int = 0
    last_used: float = 0
    timer: asyncio.TimerHandle | None = None

    @property
    def is_leaving(self) -> bool:
        return self.told_to_leave.is_set()

    @property
    def seconds_left(self) -> float:
        return self.keep_alive - (0 if self.users else time.monotonic() - self.last_used)


# Loads a model and sets `loaded`. It returns when the model is gone, having been told or not.
Host: TypeAlias = Callable[[Stay], Coroutine[Any, Any, None]]


class Claim(NamedTuple):
    key: Hashable
    size: int
    keep_alive: float
    host: Host


class Residency:
    """Only the event loop may use it. A model that is larger than the budget is loaded alone."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.stays: dict[Hashable, Stay] = {}
        self._waiting: dict[asyncio.Future[Stay], Claim] = {}
        self._hosts: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def use(self, claim: Claim, keep_alive: float | None = None) -> AsyncIterator[None]:
        """Holds a model in memory for a block. `keep_alive` replaces the claim's for its stay."""
        turn: asyncio.Future[Stay] = asyncio.Future()
        self._waiting[turn] = claim
        try:
            self._schedule()
            stay = await asyncio.shield(turn)
            if keep_alive is not None:
                stay.keep_alive = keep_alive
            await asyncio.shield(stay.loaded)
            yield
        finally:
            if self._waiting.pop(turn, None) is None:
                self._release(turn.result())
            self._schedule()

    def dismiss(self, key: Hashable) -> None:
        """Has a model leave as soon as it is idle."""
        if stay := self.stays.get(key):
            stay.keep_alive = 0
            if not stay.users:
                stay.told_to_leave.set()

    async def close(self) -> None:
        for stay in self.stays.values():
            stay.told_to_leave.set()
        await asyncio.gather(*self._hosts)

    def _schedule(self) -> None:
        wanted_gone: list[Stay] | None = None  # For the first request that lacks room.
        for turn, claim in list(self._waiting.items()):
            stay = self.stays.get(claim.key)
            if turn.done():
                continue
            if stay and not stay.is_leaving:
                if stay not in (wanted_gone or ()):
                    self._admit(turn, stay)
            elif wanted_gone is None:
                wanted_gone = [stay] if stay else self._in_the_way(claim.size)
                if not wanted_gone:
                    self._load(claim)
                    wanted_gone = None
        if wanted_gone and not any(stay.users for stay in wanted_gone):
            for stay in wanted_gone:
                stay.told_to_leave.set()

    def _in_the_way(self, size: int) -> list[Stay]:
        """Returns the models that must leave to make room: the idle first, and the least recent."""
        excess = sum(stay.size for stay in self.stays.values()) + size - self.budget
        chosen = []
        for stay in sorted(self.stays.values(), key=_eviction_order):
            if excess > 0:
                chosen.append(stay)
                excess -= stay.size
        return chosen

    def _load(self, claim: Claim) -> None:
        """Starts a model, and lets all who wait for it through, so that one load serves many."""
        stay = self.stays[claim.key] = Stay(claim.size, claim.keep_alive)
        task = asyncio.create_task(self._host(claim, stay))
        self._hosts.add(task)
        task.add_done_callback(self._hosts.discard)
        for turn, other in list(self._waiting.items()):
            if other.key == claim.key:
                self._admit(turn, stay)

    async def _host(self, claim: Claim, stay: Stay) -> None:
        try:
            await claim.host(stay)
        except Exception as error:
            if not stay.loaded.done():
                stay.loaded.set_exception(error)
                stay.loaded.exception()  # Its requests may all have gone.
        finally:
            del self.stays[claim.key]
            self._schedule()

    def _admit(self, turn: asyncio.Future[Stay], stay: Stay) -> None:
        del self._waiting[turn]
        stay.users += 1
        stay.last_used = time.monotonic()
        if stay.timer:
            stay.timer.cancel()
        turn.set_result(stay)

    def _release(self, stay: Stay) -> None:
        stay.users -= 1
        stay.last_used = time.monotonic()
        if not stay.users and math.isfinite(stay.keep_alive):
            loop = asyncio.get_running_loop()
            stay.timer = loop.call_later(stay.keep_alive, stay.told_to_leave.set)


def _eviction_order(stay: Stay) -> tuple[bool, bool, float]:
    return not stay.is_leaving, bool(stay.users), stay.last_used
