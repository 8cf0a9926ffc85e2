"""Runs an engine on its own thread, which sleeps while there is nothing to do."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable

from glisk.engine.engine import Engine
from glisk.engine.sequence import Sequence
from glisk.errors import EngineError, one_line

log = logging.getLogger(__name__)
# While sequences wait for pixels, they are looked for at growing intervals. Tiers wake the thread.
FIRST_POLL_SECONDS, POLL_GROWTH, LAST_POLL_SECONDS = 0.001, 1.1, 0.1


class EngineThread:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.stopped: EngineError | None = None  # Why it no longer takes requests.
        self._added: list[Sequence] = []
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        if engine.tiers:
            engine.tiers.on_loaded = lambda: self._orders.put(lambda: None)
        self._thread = threading.Thread(target=self._run, name="glisk-engine", daemon=True)
        self._thread.start()

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._lock:
            if self.stopped:
                raise EngineError(*self.stopped.args)
            self._added += sequences
        self._orders.put(self._take_added)

    def cancel(self, sequence: Sequence) -> None:
        """Its client hears nothing more after the step in progress."""
        self._orders.put(lambda: self.engine.remove(sequence))

    def close(self) -> None:
        """Fails whatever is unfinished, and waits for the step in progress and any writes."""
        self._stop(EngineError("the engine was closed"))
        self._orders.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _stop(self, reason: EngineError) -> EngineError:
        with self._lock:
            self.stopped = self.stopped or reason
            return self.stopped

    def _take_added(self) -> None:
        with self._lock:
            while self._added:
                self.engine.add(self._added[0])
                del self._added[0]

    def _run(self) -> None:
        reason = EngineError("the engine has stopped")
        try:
            poll = FIRST_POLL_SECONDS
            while not self.stopped:
                if self.engine.step():
                    poll = FIRST_POLL_SECONDS
                else:
                    self._wait(poll if self.engine.sequences else None)
                    poll = min(poll * POLL_GROWTH, LAST_POLL_SECONDS)
                while not self._orders.empty():
                    self._orders.get()()
        except BaseException as error:
            log.critical("The engine died", exc_info=error)
            reason = EngineError(f"the engine died: {one_line(error)}")
        reason = self._stop(reason)
        for sequence in [*self.engine.sequences, *self._added]:
            sequence.listener.fail(EngineError(*reason.args))
        if self.engine.tiers:
            self.engine.tiers.close()

    def _wait(self, timeout: float | None) -> None:
        try:
            order = self._orders.get(timeout=timeout)
        except queue.Empty:
            return
        order()
