"""A small thread-safe cache."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class LruCache(Generic[Value]):
    """Keeps the most recently used values whose sizes add up to at most `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._entries: OrderedDict[Hashable, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def use(self, key: Hashable) -> Value | None:
        """Returns the value, if it is there, and marks it as the most recently used."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def entries(self) -> list[tuple[Hashable, Value, int]]:
        """Returns the arguments with which `put` would fill another cache alike."""
        with self._lock:
            return [(key, *entry) for key, entry in self._entries.items()]

    def remove(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self._free += self._entries.pop(key)[1]

    def put(self, key: Hashable, value: Value, size: int) -> None:
        with self._lock:
            if key in self._entries:
                _, old_size = self._entries.pop(key)
                self._free += old_size
            self._entries[key] = value, size
            self._free -= size
            while self._free < 0:
                _, (_, oldest_size) = self._entries.popitem(last=False)
                self._free += oldest_size
