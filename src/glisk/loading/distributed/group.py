"""Rank 0's connections to the other ranks, and its watch over them.

A collective does not notice that a rank has died or stopped, and may wait for ever. So a rank's
connection has to stay open and bring a heartbeat, and a call has to end in time. At the first
failure all the ranks are ended, because they could never again be in the same collective.
"""

import contextlib
import pickle
import queue
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError, connection
from typing import Any, NamedTuple

from glisk.errors import EngineError, one_line
from glisk.loading.distributed.launch import Launcher, RankProcess, Rendezvous

START_SECONDS = 300  # The least that a rank is given to start, or to join a group.
WATCH_SECONDS = 0.1
# A rank that dies or fails breaks the others' collectives, and their errors may arrive first.
# So a death counts at once, another rank's error after the first delay, and rank 0's after both.
FOLLOWER_DELAY = 1
LEADER_DELAY = 4


class Heartbeat:
    pass


class Failed(NamedTuple):
    """A rank's last message."""

    reason: str


class RankConnection:
    def __init__(self, rank: int, caller: socket.socket) -> None:
        self.rank = rank
        self.socket = caller
        self.connection = connection.Connection(caller.dup().detach())
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.last_seen = time.monotonic()


class RankGroup:
    """Sends calls to the other ranks, and ends them all at the first failure. It is thread-safe.

    `timeout` is how long a rank may be silent, or a call may take, in seconds.
    """

    def __init__(self) -> None:
        self.timeout: float = START_SECONDS
        self.failure: str | None = None
        self._processes: list[RankProcess] = []
        self._followers: list[RankConnection] = []
        self._reactions: list[Callable[[str], None]] = []
        self._call_began: float | None = None
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._ended = threading.Event()

    def start(self, launcher: Launcher, ranks: int) -> None:
        """Returns once every other rank has called."""
        secret = secrets.token_bytes(32)
        with socket.create_server((launcher.address, 0)) as listener:
            listener.settimeout(WATCH_SECONDS)
            for rank in range(1, ranks):
                rendezvous = Rendezvous(rank, listener.getsockname(), secret)
                self._processes.append(launcher.launch(rendezvous))
            deadline = time.monotonic() + self.timeout
            while len(self._followers) < ranks - 1:
                self._require_starting(deadline)
                with contextlib.suppress(OSError, EOFError, AuthenticationError):
                    self._admit(listener.accept()[0], secret)
        self._followers.sort(key=lambda follower: follower.rank)
        for follower in self._followers:
            threading.Thread(target=self._listen, args=[follower], daemon=True).start()
        threading.Thread(target=self._watch, name="glisk-ranks", daemon=True).start()

    def on_failure(self, react: Callable[[str], None]) -> None:
        """Has `react` called with the reason, on any thread, when the ranks end."""
        with self._lock:
            self._reactions.append(react)
            failure = self.failure
        if failure:
            react(failure)

    def tell(self, message: object, rank: int | None = None) -> None:
        """Sends a message to one rank, or to all."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            for follower in self._followers:
                if rank in (None, follower.rank):
                    follower.connection.send_bytes(data)

    def replies(self) -> list[Any]:
        """Waits for the next reply of each rank."""
        replies = [follower.replies.get() for follower in self._followers]
        self.require_whole()
        return replies

    def require_whole(self) -> None:
        if self.failure:
            raise EngineError(self.failure)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """Ends the ranks if the block takes too long. One thread at a time may use it."""
        self.require_whole()
        self._call_began = time.monotonic()
        try:
            yield
        finally:
            self._call_began = None
        self.require_whole()  # An aborted collective returns as if it had worked.

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Ends the ranks if the block raises."""
        try:
            yield
        except Exception as error:
            raise EngineError(self.cause_of(error)) from error

    def cause_of(self, error: Exception) -> str:
        """Ends the ranks after an error on this one. Returns the first failure."""
        self._ended.wait(FOLLOWER_DELAY + LEADER_DELAY)
        self.end(f"rank 0 failed: {one_line(error)}")
        return str(self.failure)

    def end(self, reason: str) -> None:
        """Returns when no other rank is left."""
        with self._lock:
            is_first = self.failure is None
            self.failure = self.failure or reason
        if not is_first:
            self._ended.wait()
            return
        try:
            for process in self._processes:
                process.kill()
            for follower in self._followers:
                follower.replies.put(None)
                with contextlib.suppress(OSError), follower.socket:
                    follower.socket.shutdown(socket.SHUT_RDWR)
        finally:
            self._ended.set()
        while self._reactions:  # NCCL's may block until the engine has dropped its graphs.
            self._reactions.pop()(reason)

    def _require_starting(self, deadline: float) -> None:
        for rank, process in enumerate(self._processes, 1):
            if process.has_ended():
                raise EngineError(f"rank {rank} ended as it started")
        if time.monotonic() > deadline:
            raise EngineError(f"the ranks did not start within {self.timeout:g} s")

    def _admit(self, caller: socket.socket, secret: bytes) -> None:
        """Accepts a rank's connection. Nothing is unpickled before it has shown the secret."""
        caller.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        follower = RankConnection(0, caller)
        connection.deliver_challenge(follower.connection, secret)
        connection.answer_challenge(follower.connection, secret)
        follower.rank = follower.connection.recv()
        self._followers.append(follower)

    def _listen(self, follower: RankConnection) -> None:
        reason = f"rank {follower.rank} died"
        with contextlib.suppress(EOFError, OSError):
            while not isinstance(message := follower.connection.recv(), Failed):
                follower.last_seen = time.monotonic()
                if not isinstance(message, Heartbeat):
                    follower.replies.put(message)
            reason = f"rank {follower.rank} failed: {message.reason}"
            self._ended.wait(FOLLOWER_DELAY)
        self.end(reason)

    def _watch(self) -> None:
        """Ends the ranks if one is overdue. A pause of this process is not counted."""
        awake_since = last_check = time.monotonic()
        while not self._ended.wait(WATCH_SECONDS):
            now = time.monotonic()
            if now - last_check > self.timeout / 2 + WATCH_SECONDS:
                awake_since = now
            last_check = now
            if now - awake_since > self.timeout and (reason := self._overdue(now)):
                self.end(reason)

    def _overdue(self, now: float) -> str | None:
        quietest = min(self._followers, key=lambda follower: follower.last_seen)
        silence = now - quietest.last_seen
        if max(silence, now - (self._call_began or now)) <= self.timeout:
            return None
        limit = f"{self.timeout:g} s (distributed_timeout_seconds)"
        if silence > self.timeout / 2:
            return f"rank {quietest.rank} is stuck: it has not answered in {limit}"
        return f"the ranks are stuck: a step has not ended in {limit}"
