"""Ends the server, on a signal or when its engine dies, and says what it is doing."""

import contextlib
import logging
import os
import signal
import socket
import threading
from collections.abc import Generator
from types import FrameType

import uvicorn

from glisk.errors import EngineError
from glisk.runtime.runtime import Runtime

log = logging.getLogger(__name__)

EXIT_SECONDS = 5  # From the end of draining to the end of the process, whatever it is doing.
EXIT_STATUSES: dict[int, int] = {signal.SIGTERM: 0, signal.SIGINT: 130}
FAULT_DRAIN_SECONDS = 1  # The engine has failed its own requests, which only need to be sent.


class DrainingServer(uvicorn.Server):
    """uvicorn's server, which also stops when the engine dies, and always exits by a deadline."""

    def __init__(self, config: uvicorn.Config, runtime: Runtime | None) -> None:
        super().__init__(config)
        self._runtime = runtime
        self._cause: BaseException | None = None

    def serve_until_stopped(self, listener: socket.socket) -> None:
        """Returns after SIGTERM. Raises `KeyboardInterrupt` after Ctrl-C, or else the fault."""
        self.run([listener])
        if self._cause:
            raise self._cause

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        """Handles signals, and then ignores them, so that a late Ctrl-C cannot disturb the exit."""
        for number in EXIT_STATUSES:
            signal.signal(number, self.handle_exit)
        try:
            yield
        finally:
            for number in EXIT_STATUSES:
                signal.signal(number, signal.SIG_IGN)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self.force_exit = self.should_exit
            self._cause = self._cause or KeyboardInterrupt()
        self.should_exit = True
        self._exit_after_draining(EXIT_STATUSES[sig])

    async def on_tick(self, counter: int) -> bool:
        if not self.should_exit and self._runtime and (fault := self._runtime.stopped):
            self._cause = EngineError(f"{fault}; the server has stopped")
            self.config.timeout_graceful_shutdown = FAULT_DRAIN_SECONDS
            self._exit_after_draining(1)
            return True
        stops = await super().on_tick(counter)
        if stops and (count := len(self.server_state.tasks)):
            log.info(
                "Finishing %s, for up to %d s. Press Ctrl-C to stop at once.",
                "1 request" if count == 1 else f"{count} requests",
                self.config.timeout_graceful_shutdown,
            )
        return stops

    def _exit_after_draining(self, status: int) -> None:
        draining = 0 if self.force_exit else self.config.timeout_graceful_shutdown or 0
        deadline = threading.Timer(draining + EXIT_SECONDS, _exit, [status, self._cause])
        deadline.daemon = True
        deadline.start()


def _exit(status: int, cause: BaseException | None) -> None:
    if isinstance(cause, EngineError):
        log.error("glisk: %s", cause)
    os._exit(status)
