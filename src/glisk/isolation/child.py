"""The program of a worker process. It reads jobs from stdin, and answers on stdout."""

import enum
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

from glisk.errors import GliskError, InputError, LimitError, one_line

IDLE_SECONDS = 60
STACK_BYTES = 32 << 20


class Job(NamedTuple):
    """A call of a generator function."""

    function: Callable[..., Iterator[Any]]
    arguments: tuple[Any, ...]
    seconds: float
    subject: str  # Like "the PDF".


class Signal(enum.Enum):
    """A job's replies are STARTED, its items, and then DONE or a `GliskError`."""

    STARTED = enum.auto()
    DONE = enum.auto()


def once(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Makes a plain function a job of one item."""
    yield function(*arguments)


def _run(job: Job, replies: Connection) -> Signal | GliskError:
    try:
        for item in job.function(*job.arguments):
            replies.send(item)
    except GliskError as error:
        return type(error)(str(error))  # The original's traceback holds the job's memory.
    except MemoryError:
        return LimitError(f"{job.subject} needs more memory than there is")
    except Exception as error:  # Damaged input makes libraries raise all kinds.
        return InputError(f"{job.subject} is damaged: {one_line(error)}")
    return Signal.DONE


def _serve(replies: Connection) -> None:
    """The alarm ends this process if it is left idle, or if its parent dies during a job."""
    jobs = cast(io.BufferedReader, sys.stdin.buffer)
    while jobs.peek(1):
        signal.alarm(0)
        job: Job = pickle.load(jobs)
        os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # An import that failed has been shown.
        signal.alarm(math.ceil(job.seconds) + IDLE_SECONDS)
        replies.send(Signal.STARTED)
        outcome = _run(job, replies)
        del job
        signal.alarm(IDLE_SECONDS)
        replies.send(outcome)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The parent may be told too, and still drain.
    replies = Connection(os.dup(sys.stdout.fileno()))
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    threading.stack_size(STACK_BYTES)
    thread = threading.Thread(target=_serve, args=[replies])
    thread.start()
    thread.join()
