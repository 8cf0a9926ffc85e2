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
FIRST_POLL_SECONDS = 0.001
LAST_POLL_SECONDS = 0.1
POLL_GROWTH = 1.1


class EngineThread:
    """Owns the engine, and lets go of it on stopping, which frees the weights and caches."""

    def __init__(self, engine: Engine, warm_up: Callable[[], None] = lambda: None) -> None:
        """Starts the thread and waits for `warm_up`, whose failure closes the engine and raises."""
        self.stopped: EngineError | None = None  # Why it no longer takes requests.
        self._engine: Engine | None = engine
        self._added: list[Sequence] = []
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        if engine.tiers:
            engine.tiers.on_loaded = self._wake
        self._warm_up: Callable[[], None] | None = warm_up  # It refers to the model, so it goes.
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._run, name="glisk-engine", daemon=True)
        self._thread.start()
        try:
            self._started.wait()
            if self.stopped:
                raise EngineError(str(self.stopped))
        except BaseException:
            self.close()
            raise

    @property
    def engine(self) -> Engine:
        """The engine, of which other threads may only read the counters. Raises once it is gone."""
        engine = self._engine
        if engine is None:
            raise EngineError(str(self.stopped))
        return engine

    def add(self, sequences: Iterable[Sequence]) -> None:
        with self._lock:
            if self.stopped:
                raise EngineError(str(self.stopped))
            self._added += sequences
        self._commands.put(self._take_added)

    def cancel(self, sequence: Sequence) -> None:
        """Ends a sequence. Its listener is not called again after the step in progress."""
        self._commands.put(lambda: self.engine.remove(sequence))

    def close(self) -> None:
        """Fails whatever is unfinished, and waits for the step in progress and any writes."""
        self._stop("the engine was closed")
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def abort(self, cause: str) -> None:
        """Stops the engine for a cause that it has not noticed itself, without waiting."""
        self._stop(f"the engine died: {cause}")
        self._wake()

    def _wake(self) -> None:
        self._commands.put(lambda: None)

    def _stop(self, reason: str) -> None:
        with self._lock:
            self.stopped = self.stopped or EngineError(reason)

    def _take_added(self) -> None:
        with self._lock:
            while self._added:
                self.engine.add(self._added[0])
                del self._added[0]

    def _run(self) -> None:
        engine = self.engine
        try:
            with engine.model.on_device():
                self._start()
                self._serve(engine)
        except BaseException as error:
            log.critical("The engine died", exc_info=error)
            outcome = "died" if self._started.is_set() else "could not start"
            self._stop(f"the engine {outcome}: {one_line(error)}")
        self._started.set()
        unfinished = [*engine.sequences, *self._added]
        for sequence in unfinished:
            sequence.listener.fail(EngineError(str(self.stopped)))
        if engine.tiers:
            engine.tiers.close()
        self._engine = None
        self._added = []
        for sequence in unfinished:
            engine.remove(sequence)
        engine.close()

    def _start(self) -> None:
        warm_up = self._warm_up
        self._warm_up = None
        assert warm_up
        warm_up()
        self._started.set()

    def _serve(self, engine: Engine) -> None:
        poll_seconds = FIRST_POLL_SECONDS
        while not self.stopped:
            if engine.step():
                poll_seconds = FIRST_POLL_SECONDS
            else:
                self._wait(poll_seconds if engine.sequences else None)
                poll_seconds = min(poll_seconds * POLL_GROWTH, LAST_POLL_SECONDS)
            while not self._commands.empty():
                command = self._commands.get()
                command()

    def _wait(self, timeout: float | None) -> None:
        try:
            command = self._commands.get(timeout=timeout)
        except queue.Empty:
            return
        command()
