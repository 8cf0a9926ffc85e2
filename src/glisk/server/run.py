"""Runs the app under uvicorn."""

import contextlib
import gc
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from glisk.errors import InputError
from glisk.server.connection import CONNECTIONS, BoundedConnection
from glisk.server.origins import OriginGuard, is_loopback

log = logging.getLogger(__name__)

# The engine needs the GIL a few times a step, and by default would wait 5 ms for it each time that
# another thread is busy. Much less than this would cut into the Python between two decode steps.
SWITCH_SECONDS = 0.001
EXIT_SECONDS = 5  # From the end of draining to the end of the process, whatever it is doing.
OTHER_FILES = 4096  # Beside connections: downloads, workers and weights.


@dataclass(frozen=True)
class Frontage:
    """Where the server listens, who may use it, and how long it drains."""

    listener: socket.socket
    api_keys: Sequence[str]
    allowed_origins: Sequence[str]
    shutdown_seconds: int


class Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        seconds = (self.config.timeout_graceful_shutdown or 0) + EXIT_SECONDS
        deadline = threading.Timer(seconds, os._exit, [0])
        deadline.daemon = True
        deadline.start()
        super().handle_exit(sig, frame)


def bind(host: str, port: int) -> socket.socket:
    """Takes the port. That is done before the model is loaded, so that a clash shows at once."""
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


def run(app: ASGIApp, frontage: Frontage) -> None:
    """On SIGTERM or SIGINT, stops accepting. Returns once the requests in hand have finished, or
    have been ended at the deadline.
    """
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # Or each full collection would walk everything that was imported.
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again after draining.
    _allow_open_files(CONNECTIONS + OTHER_FILES)
    listener = frontage.listener
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    trusts_loopback = is_loopback(host) and not frontage.api_keys
    config = uvicorn.Config(
        OriginGuard(app, frontage.allowed_origins, trusts_loopback=trusts_loopback),
        http=BoundedConnection,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=65,
        timeout_graceful_shutdown=frontage.shutdown_seconds,
    )
    Server(config).run([listener])


def _allow_open_files(count: int) -> None:
    """The usual limit of 1,024 would let idle connections keep all others out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            allowed = count if hard == resource.RLIM_INFINITY else min(count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
