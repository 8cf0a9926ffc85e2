"""Pools of worker processes, whose jobs are bounded in time and memory."""

import atexit
import contextlib
import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from typing import Any, ParamSpec, TypeVar

import psutil

from glisk.errors import (
    GliskError,
    InputError,
    LimitError,
    ResourceError,
    TransientError,
    TransientLimitError,
)
from glisk.utils.interrupts import POLL_SECONDS, Interrupt, never_interrupt
from glisk.utils.workers.child import IDLE_SECONDS, OVER_MEMORY_STATUS, Signal, WorkerJob, once
from glisk.utils.workers.environment import child_environment

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")

# Not multiprocessing's own start: that would run the user's script again in each child.
COMMAND = ["-P", "-c", "from glisk.utils.workers.child import main; main()"]
WATCH_SECONDS = 0.01
MAX_GAP_SECONDS = 0.25  # Between two checks of a job. The rest of a gap is a pause, as by Ctrl-Z.
REUSE_SECONDS = IDLE_SECONDS - 10  # Later, the worker may be just about to end itself.
MAX_IDLE_BYTES = 192 << 20  # A worker that a job has left larger than this is replaced.
CRASHES = {signal.Signals[f"SIG{name}"] for name in ("SEGV", "BUS", "ABRT", "FPE", "ILL", "TRAP")}


class KilledError(TransientError):
    """A worker was ended from outside, as by a user or by the kernel when memory is short."""


@dataclass
class JobLimits:
    """What the jobs on one input may use. Their time adds up."""

    subject: str  # Like "the PDF".
    seconds: float
    memory: int  # In bytes, beyond the worker's size when a job starts.
    interrupt: Interrupt = never_interrupt
    spent_seconds: float = 0

    def check(self, job_memory: int) -> None:
        self.interrupt()
        if self.spent_seconds > self.seconds:
            limit = f"{self.seconds:g} s"
            raise TransientLimitError(f"reading {self.subject} is over the limit of {limit}")
        if job_memory > self.memory:
            raise self.memory_error()

    def memory_error(self) -> LimitError:
        limit = f"{self.memory:,} bytes of memory"
        return LimitError(f"reading {self.subject} is over the limit of {limit}")


class Worker:
    """One child process, whose memory is watched from outside.

    Under a limit of the kernel's, a library whose allocation fails may leave out part of a page,
    and say nothing.
    """

    def __init__(self) -> None:
        self.is_between_jobs = True
        self._last_used = time.monotonic()
        self._replies, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *COMMAND, str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,  # A library or a sitecustomize may print.
                env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is the parent's to handle.
            )
        self._status = psutil.Process(self._process.pid)

    @property
    def is_reusable(self) -> bool:
        is_fresh = time.monotonic() - self._last_used < REUSE_SECONDS
        is_alive = self._process.poll() is None
        return self.is_between_jobs and is_fresh and is_alive and self._memory() < MAX_IDLE_BYTES

    def run(self, job: WorkerJob, job_limits: JobLimits) -> Iterator[Any]:
        """Yields the job's items. Its time counts only while it is being waited for."""
        self.is_between_jobs = False
        self._start(job, job_limits.interrupt)
        last_check = time.monotonic()
        size = self._memory()
        while True:
            job_limits.check(self._memory() - size)
            has_reply = self._replies.poll(WATCH_SECONDS)
            now = time.monotonic()
            job_limits.spent_seconds += min(now - last_check, MAX_GAP_SECONDS)
            last_check = now
            if not has_reply:
                continue
            reply = self._receive(job_limits)
            if reply is Signal.DONE or isinstance(reply, GliskError):
                break
            yield reply
        self.is_between_jobs = True
        self._last_used = time.monotonic()
        if isinstance(reply, GliskError):
            raise type(reply)(str(reply))  # Raising `reply` would tie this frame into a cycle.

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._replies.close()

    def _start(self, job: WorkerJob, interrupt: Interrupt) -> None:
        """Returns once the worker has the job, and has imported its function."""
        try:
            with open(self._replies.fileno(), "wb", closefd=False) as jobs:
                pickle.dump(job, jobs, pickle.HIGHEST_PROTOCOL)
            while not self._replies.poll(POLL_SECONDS):
                interrupt()
            self._replies.recv()
        except (EOFError, OSError) as error:
            self._raise_if_killed(job.subject)
            raise ResourceError(f"the process that was to read {job.subject} has ended") from error

    def _receive(self, job_limits: JobLimits) -> Any:
        try:
            return self._replies.recv()
        except (EOFError, OSError) as error:
            self._raise_if_killed(job_limits.subject)
            if self._process.returncode == OVER_MEMORY_STATUS:
                raise job_limits.memory_error() from error
            raise InputError(
                f"{job_limits.subject} is damaged or too complex: its reader crashed"
            ) from error

    def _raise_if_killed(self, subject: str) -> None:
        """Waits for a worker whose socket has closed."""
        number = -self._process.wait()
        if number > 0 and number not in CRASHES:
            raise KilledError(f"the process that read {subject} was killed (signal {number})")

    def _memory(self) -> int:
        try:
            return int(self._status.memory_info().rss)
        except psutil.NoSuchProcess:
            return 0


class WorkerPool:
    """A thread-safe pool of at most `count` processes, which are started on demand.

    Functions, their arguments and their results are pickled. If jobs are `repeatable`, so that they
    yield the same items each time, one whose worker is killed is run once more.
    """

    def __init__(self, count: int, *, repeatable: bool = False) -> None:
        self._count = count
        self._repeatable = repeatable
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self._kill_idle)

    def call(
        self,
        job_limits: JobLimits,
        function: Callable[Arguments, Item],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Item:
        """Calls the function in a worker, and returns its result."""
        (result,) = self._run(job_limits, once, (function, *arguments))
        return result  # type: ignore[no-any-return]

    def stream(
        self,
        job_limits: JobLimits,
        function: Callable[Arguments, Iterator[Item]],
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> contextlib.closing[Generator[Item, None, None]]:
        """Yields the generator's items within a block. Leaving it early kills the worker."""
        return contextlib.closing(self._run(job_limits, function, arguments))

    def _run(
        self, job_limits: JobLimits, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> Generator[Any, None, None]:
        job = WorkerJob(
            function, arguments, job_limits.seconds, job_limits.memory, job_limits.subject
        )
        spent_before = job_limits.spent_seconds
        delivered = 0
        while not self._slots.acquire(timeout=POLL_SECONDS):
            job_limits.interrupt()
        try:
            with self._borrowed() as worker:
                for item in worker.run(job, job_limits):
                    delivered += 1
                    yield item
        except KilledError:
            if not self._repeatable:
                raise
            job_limits.spent_seconds = spent_before
            with self._borrowed() as worker:
                yield from itertools.islice(worker.run(job, job_limits), delivered, None)
        finally:
            self._slots.release()

    @contextlib.contextmanager
    def _borrowed(self) -> Iterator[Worker]:
        worker = self._take()
        try:
            yield worker
        finally:
            if worker.is_reusable:
                with self._lock:
                    self._idle.append(worker)
            else:
                worker.kill()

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
            raise ResourceError(f"cannot start a process: {error.strerror}") from error

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(self._count)
        self._idle: list[Worker] = []

    def _kill_idle(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().kill()
