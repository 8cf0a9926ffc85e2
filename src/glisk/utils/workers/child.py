"""The program of a worker process. Its stdin is a socket, which brings jobs and takes replies."""

import enum
import errno
import io
import math
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, cast

import psutil

from glisk.errors import GliskError, InputError, TransientError, TransientLimitError, one_line

IDLE_SECONDS = 60
STACK_BYTES = 32 << 20
GUARD_SECONDS = 0.1
OVER_MEMORY_STATUS = 86  # The exit status of a worker that has found itself too large.
MACHINE_ERRNOS = {errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.ESTALE}


class WorkerJob(NamedTuple):
    """A call of a generator function."""

    function: Callable[..., Iterator[Any]]
    arguments: tuple[Any, ...]
    seconds: float
    memory: int  # In bytes, beyond the worker's size when it starts.
    subject: str  # Like "the PDF".


class Signal(enum.Enum):
    """A job's replies are STARTED, its items, and then DONE or a `GliskError`."""

    STARTED = enum.auto()
    DONE = enum.auto()


def once(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Makes a plain function a job of one item."""
    yield function(*arguments)


def is_machine_fault(error: Exception) -> bool:
    """Returns whether the system raised the error. A decoder's subclass may borrow its number."""
    return type(error) is OSError and error.errno in MACHINE_ERRNOS


def _run(job: WorkerJob, replies: Connection) -> Signal | GliskError:
    try:
        for item in job.function(*job.arguments):
            replies.send(item)
    except GliskError as error:
        return type(error)(str(error))  # The original's traceback holds the job's memory.
    except MemoryError:
        return TransientLimitError(f"{job.subject} needs more memory than there is")
    except Exception as error:  # Damaged input makes libraries raise all kinds.
        if is_machine_fault(error):
            return TransientError(f"cannot read {job.subject}: {one_line(error)}")
        return InputError(f"{job.subject} is damaged: {one_line(error)}")
    return Signal.DONE


class Child:
    """Runs jobs on one thread, and on another ends the process if its parent cannot."""

    def __init__(self, parent_pid: int) -> None:
        self._parent_pid = parent_pid
        self._status = psutil.Process()
        self._max_memory = math.inf

    def serve(self) -> None:
        """Runs jobs. The alarm ends the process if it is idle, or a job holds the GIL for ever."""
        jobs = cast(io.BufferedReader, sys.stdin.buffer)
        replies = Connection(os.dup(jobs.fileno()))
        while jobs.peek(1):
            signal.alarm(0)
            job: WorkerJob = pickle.load(jobs)
            os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # A failed import has been shown.
            signal.alarm(math.ceil(job.seconds) + IDLE_SECONDS)
            self._max_memory = self._status.memory_info().rss + job.memory
            replies.send(Signal.STARTED)
            outcome = _run(job, replies)
            self._max_memory = math.inf
            del job
            signal.alarm(IDLE_SECONDS)
            replies.send(outcome)

    def guard(self, serving: threading.Thread) -> None:
        """Exits once the parent has ended, or a job outgrows its memory while that is stopped."""
        while serving.is_alive():
            if os.getppid() != self._parent_pid:
                os._exit(0)
            if self._status.memory_info().rss > self._max_memory:
                os._exit(OVER_MEMORY_STATUS)
            serving.join(GUARD_SECONDS)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent may be told too, and still drain.
    child = Child(parent_pid=int(sys.argv[1]))
    threading.stack_size(STACK_BYTES)
    serving = threading.Thread(target=child.serve)
    serving.start()
    child.guard(serving)
