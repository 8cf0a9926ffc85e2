"""Repeats work that a worker has survived, on a stack that is larger than the worker's."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from glisk.utils.workers.child import STACK_BYTES

Result = TypeVar("Result")

_SETTING = threading.Lock()  # The size of new threads' stacks is one setting for the process.


def on_deep_stack(work: Callable[[], Result]) -> Result:
    with ThreadPoolExecutor(1, "glisk-deep") as thread:
        with _SETTING:
            previous = threading.stack_size(2 * STACK_BYTES)
            try:
                future = thread.submit(work)
            finally:
                threading.stack_size(previous)
        return future.result()
