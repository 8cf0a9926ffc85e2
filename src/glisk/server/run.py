"""Runs the app under uvicorn, until a signal or the death of its engine."""

import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import ssl
import sys
import threading
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeAlias

import uvicorn
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from glisk.errors import EngineError, InputError, one_line
from glisk.runtime.runtime import Runtime
from glisk.server.connection import MAX_CONNECTIONS, BoundedConnection
from glisk.server.origins import OriginGuard, is_loopback
from glisk.server.realtime import MAX_MESSAGE_BYTES

log = logging.getLogger(__name__)

Background: TypeAlias = contextlib.AbstractAsyncContextManager[None]

# The engine needs the GIL a few times a step, and by default would wait 5 ms for it each time that
# another thread is busy. Much less than this would cut into the Python between two decode steps.
SWITCH_SECONDS = 0.001
OTHER_FILES = 4096  # Beside connections: downloads, workers and weights.

EXIT_SECONDS = 5  # From the end of draining to the end of the process, whatever it is doing.
EXIT_STATUSES: dict[int, int] = {signal.SIGTERM: 0, signal.SIGINT: 130}
FAULT_DRAIN_SECONDS = 1  # The engine has failed its own requests, which only need to be sent.


@dataclass(frozen=True)
class ListenConfig:
    """Where the server listens, who may use it, and how long it drains."""

    listener: socket.socket
    api_keys: Sequence[str]
    allowed_origins: Sequence[str]
    shutdown_seconds: int
    root_path: str = ""
    tls: Mapping[str, Any] = field(default_factory=dict)  # uvicorn's options, from `tls_options`.
    host: str = "localhost"  # As it was given.


def bind(host: str, port: int) -> socket.socket:
    """Binds the port. This comes before the model is loaded, so that a clash shows at once."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = addresses[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, OverflowError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot listen on {host}:{port}: {reason}") from error
    return listener


def tls_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `ssl_` flags that were given, once their files have proved usable."""
    options = {name: value for name, value in given.items() if name.startswith("ssl_") and value}
    if options and "ssl_certfile" not in options:
        raise InputError("the --ssl flags need --ssl-certfile")
    try:
        if options:
            uvicorn.Config(lambda: None, log_config=None, **options).load()
    except (OSError, ssl.SSLError) as error:
        raise InputError(f"the --ssl flags cannot be used: {one_line(error)}") from error
    return options


def _with_root_path(root_path: str, app: ASGIApp) -> ASGIApp:
    """Serves each route with and without the prefix, since only some proxies remove it."""
    prefix = "/" + root_path.strip("/")

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == prefix != "/":  # The page's links are relative.
            await RedirectResponse(prefix + "/")(scope, receive, send)
            return
        if scope["path"].startswith(prefix + "/"):
            scope = {**scope, "path": scope["path"].removeprefix(prefix)}
        await app(scope, receive, send)

    return serve if root_path else app


def run(
    app: ASGIApp,
    listen_config: ListenConfig,
    runtime: Runtime | None = None,
    background: Background | None = None,
) -> None:
    """Serves the app until SIGTERM, SIGINT or the death of `runtime`'s engine.

    It then stops accepting, and returns once the requests in flight have finished or have been
    ended at the deadline. `background` is entered on the server's loop, for all that time.
    """
    listener = listen_config.listener
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    scheme = "https" if listen_config.tls else "http"
    log.info("Listening on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
    trusts_loopback = is_loopback(host) and not listen_config.api_keys
    config = uvicorn.Config(
        OriginGuard(
            _with_root_path(listen_config.root_path, app),
            listen_config.allowed_origins,
            trusts_loopback=trusts_loopback,
            own_name=listen_config.host,
        ),
        http=BoundedConnection,
        log_level="warning",
        lifespan="off",
        ws="websockets-sansio",
        ws_max_size=MAX_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        timeout_keep_alive=65,
        timeout_graceful_shutdown=listen_config.shutdown_seconds,
        **listen_config.tls,
    )
    DrainingServer(config, runtime, background).serve_until_stopped(listener)


def run_privately(app: ASGIApp, listener: socket.socket, runtime: Runtime) -> None:
    """Serves the app, as `run` does, to a server in front of it that has dealt with the clients."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=FAULT_DRAIN_SECONDS,
    )
    DrainingServer(config, runtime).serve_until_stopped(listener)


class DrainingServer(uvicorn.Server):
    """uvicorn's server, which also stops when the engine dies, and always exits by a deadline."""

    def __init__(
        self, config: uvicorn.Config, runtime: Runtime | None, background: Background | None = None
    ) -> None:
        super().__init__(config)
        self._background = background or contextlib.nullcontext()
        self._runtime = runtime
        self._cause: BaseException | None = None

    def serve_until_stopped(self, listener: socket.socket) -> None:
        """Returns after SIGTERM. Raises `KeyboardInterrupt` after Ctrl-C, or else the fault."""
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()  # Or each full collection would walk everything that was imported.
        _allow_open_files(MAX_CONNECTIONS + OTHER_FILES)
        self.run([listener])
        if self._cause:
            raise self._cause

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._background:
            await super().serve(sockets)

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


def _allow_open_files(count: int) -> None:
    """Raises the limit on open files. At 1,024, idle connections could keep all others out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
