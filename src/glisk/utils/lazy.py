"""A value that is costly to make, such as a model, and may never be wanted."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lazy(Generic[Value]):
    """Makes the value once, however many threads ask for it. An error is not kept."""

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self.made: Value | None = None

    def get(self) -> Value:
        with self._lock:
            if self.made is None:
                self.made = self._make()
            return self.made
