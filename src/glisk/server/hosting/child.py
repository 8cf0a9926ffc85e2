"""A process that describes models or serves one. Its stdin is a socket to the server."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import sys
import threading
from multiprocessing.connection import Connection

from glisk.api.dialect import ServedModel
from glisk.api.dialects import DIALECTS
from glisk.errors import GliskError, ModelError, one_line
from glisk.loading.load import describe
from glisk.loading.memory import sharing_device
from glisk.runtime.runtime import Runtime
from glisk.server.app import EngineHandler
from glisk.server.hosting.orders import DescribeOrder, ServeOrder
from glisk.server.routes import build_app
from glisk.server.run import run_privately

log = logging.getLogger("glisk")


def main() -> None:
    server = Connection(sys.stdin.fileno())
    order = server.recv()
    threading.Thread(target=_end_with, args=[server], daemon=True).start()
    with contextlib.suppress(BrokenPipeError):
        if isinstance(order, DescribeOrder):
            _describe(order, server)
        else:
            _serve(order, server)
    os._exit(0)  # Freeing a model piece by piece would only keep the next one waiting.


def _end_with(server: Connection) -> None:
    """Ends this process if the server has, however that came about."""
    server.poll(None)
    os.kill(os.getpid(), signal.SIGTERM)


def _describe(order: DescribeOrder, server: Connection) -> None:
    log.addHandler(logging.NullHandler())
    for settings in order.models:
        try:
            server.send(describe(sharing_device(settings)))
        except Exception as error:  # The cache may hold anything.
            server.send(ModelError(one_line(error)))


def _serve(order: ServeOrder, server: Connection) -> None:
    logging.basicConfig(format=f"{order.names[0].replace('%', '%%')}: %(message)s")
    log.setLevel(logging.INFO)
    try:
        runtime = Runtime(sharing_device(order.settings))
    except GliskError as error:
        server.send(ModelError(str(error)))
        return
    model = ServedModel(
        runtime,
        order.names,
        replica=order.number,
        was_chosen=True,
        may_swap=order.is_default_speech,
    )
    with contextlib.suppress(FileNotFoundError):
        for entry in pickle.loads(order.responses.read_bytes()):
            model.responses.put(*entry)
    app = build_app(EngineHandler(model, order.limits), DIALECTS, ())
    order.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, contextlib.suppress(GliskError):
        listener.bind(str(order.socket))
        listener.listen()
        server.send(runtime.description)
        run_privately(app, listener, runtime)
    with contextlib.suppress(OSError):
        order.responses.write_bytes(pickle.dumps(model.responses.entries()))
    runtime.close()  # Its tiers finish their writes.
