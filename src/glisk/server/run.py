"""Runs the app under uvicorn."""

import gc
import logging
import signal
import socket
import sys

import uvicorn
from fastapi import FastAPI

from glisk.errors import InputError

log = logging.getLogger(__name__)

# The engine needs the GIL a few times a step, and by default would wait 5 ms for it each time that
# another thread is busy. Much less than this would cut into the Python between two decode steps.
SWITCH_SECONDS = 0.001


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


def run(app: FastAPI, listener: socket.socket) -> None:
    """On SIGTERM or SIGINT, stops accepting and returns once the requests in hand have finished."""
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()  # Or each full collection would walk everything that was imported.
    signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again after draining.
    listener.listen(2048)
    host, port = listener.getsockname()[:2]
    log.info("Listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    config = uvicorn.Config(
        app, log_level="warning", lifespan="off", ws="none", timeout_keep_alive=65
    )
    uvicorn.Server(config).run([listener])
