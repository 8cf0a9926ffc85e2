"""Pools of worker processes, whose jobs are bounded in time and memory."""

import atexit
import contextlib
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, ParamSpec, TypeVar

import psutil

from glisk.errors import EngineError, GliskError, InputError, LimitError
from glisk.interrupts import POLL_SECONDS, Interrupt, never
from glisk.isolation.child import IDLE_SECONDS, Job, Signal, once

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")

# Not multiprocessing's own start: that would run the user's script again in each child.
COMMAND = ["-P", "-c", "from glisk.isolation.child import main; main()"]
WATCH_SECONDS = 0.01
REUSE_SECONDS = IDLE_SECONDS - 10  # Later, the worker may be just about to end itself.
KEPT_BYTES = 192 << 20  # A worker that a job has left larger than this is replaced.


@dataclass
class Allowance:
    """What the jobs on one input may use. Their time adds up."""

    subject: str  # Like "the PDF".
    seconds: float
    memory: int  # In bytes, beyond the worker's size when a job starts.
    interrupt: Interrupt = never
    spent_seconds: float = 0

    def check(self, job_seconds: float, job_memory: int) -> None:
        self.interrupt()
        if self.spent_seconds + job_seconds > self.seconds:
            raise LimitError(f"reading {self.subject} is over the limit of {self.seconds:g} s")
        if job_memory > self.memory:
            limit = f"{self.memory:,} bytes of memory"
            raise LimitError(f"reading {self.subject} is over the limit of {limit}")


class Worker:
    """One child process. Its memory is watched from outside: under a limit of the kernel's, a
    library whose allocation fails may leave out part of a page, and say nothing.
    """

    def __init__(self) -> None:
        self.is_between_jobs = True
        self._last_used = time.monotonic()
        self._replies, theirs = Pipe()
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *COMMAND],
                stdin=subprocess.PIPE,
                stdout=theirs.fileno(),
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        self._status = psutil.Process(self._process.pid)

    @property
    def is_reusable(self) -> bool:
        is_fresh = time.monotonic() - self._last_used < REUSE_SECONDS
        is_alive = self._process.poll() is None
        return self.is_between_jobs and is_fresh and is_alive and self._memory() < KEPT_BYTES

    def run(self, job: Job, allowance: Allowance) -> Iterator[Any]:
        self.is_between_jobs = False
        self._start(job, allowance.interrupt)
        began = time.monotonic()
        size = self._memory()
        while True:
            allowance.check(time.monotonic() - began, self._memory() - size)
            if not self._replies.poll(WATCH_SECONDS):
                continue
            reply = self._receive(job)
            if reply is Signal.DONE or isinstance(reply, GliskError):
                break
            yield reply
        self.is_between_jobs = True
        self._last_used = time.monotonic()
        allowance.spent_seconds += self._last_used - began
        if isinstance(reply, GliskError):
            raise reply

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def _start(self, job: Job, interrupt: Interrupt) -> None:
        """Returns once the worker has the job, and has imported its function."""
        assert self._process.stdin
        try:
            pickle.dump(job, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
            while not self._replies.poll(POLL_SECONDS):
                interrupt()
            self._replies.recv()
        except (EOFError, OSError) as error:
            raise EngineError(f"the process that was to read {job.subject} has ended") from error

    def _receive(self, job: Job) -> Any:
        try:
            return self._replies.recv()
        except (EOFError, OSError) as error:
            raise InputError(
                f"{job.subject} is damaged or too complex: its reader crashed"
            ) from error

    def _memory(self) -> int:
        try:
            return int(self._status.memory_info().rss)
        except psutil.NoSuchProcess:
            return 0


class Workers:
    """At most `count` processes, started when they are needed. Thread-safe.

    Functions, their arguments and their results are pickled.
    """

    def __init__(self, count: int) -> None:
        self._count = count
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._kill_idle)

    def call(
        self,
        allowance: Allowance,
        function: Callable[Arguments, Item],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Item:
        """Returns the function's result."""
        (result,) = self._run(allowance, once, (function, *arguments))
        return result  # type: ignore[no-any-return]

    def stream(
        self,
        allowance: Allowance,
        function: Callable[Arguments, Iterator[Item]],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> contextlib.closing[Generator[Item, None, None]]:
        """Yields the generator's items within a block. Leaving it early kills the worker."""
        return contextlib.closing(self._run(allowance, function, arguments))

    def _run(
        self, allowance: Allowance, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Generator[Any, None, None]:
        job = Job(function, arguments, allowance.seconds, allowance.subject)
        with self._turn(allowance.interrupt):
            worker = self._take()
            try:
                yield from worker.run(job, allowance)
            finally:
                self._put_back(worker)

    @contextlib.contextmanager
    def _turn(self, interrupt: Interrupt) -> Iterator[None]:
        while not self._turns.acquire(timeout=POLL_SECONDS):
            interrupt()
        try:
            yield
        finally:
            self._turns.release()

    def _take(self) -> Worker:
        with self._lock:
            for stale in [worker for worker in self._idle if not worker.is_reusable]:
                self._idle.remove(stale)
                stale.kill()
            if self._idle:
                return self._idle.pop()
        try:
            return Worker()
        except OSError as error:
            raise EngineError(f"cannot start a process: {error.strerror}") from error

    def _put_back(self, worker: Worker) -> None:
        if worker.is_reusable:
            with self._lock:
                self._idle.append(worker)
        else:
            worker.kill()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._turns = threading.Semaphore(self._count)
        self._idle: list[Worker] = []

    def _kill_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().kill()
