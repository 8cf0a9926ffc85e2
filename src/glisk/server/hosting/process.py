"""Starts, hears and ends the processes that describe and serve models."""

import asyncio
import subprocess
import sys
from collections.abc import AsyncIterator, Sequence
from multiprocessing import Pipe

from glisk.config.settings import Settings
from glisk.errors import GliskError, ModelError, ResourceError
from glisk.loading.description import Description
from glisk.server.hosting.orders import DescribeOrder, ServeOrder
from glisk.utils.workers.environment import child_environment

COMMAND = ["-P", "-c", "from glisk.server.hosting.child import main; main()"]
POLL_SECONDS = 0.005
STOP_SECONDS = 30  # For tiers to finish their writes.


class Child:
    """A process that carries out one order. Unless it `may_download`, the hub is closed to it."""

    def __init__(self, order: DescribeOrder | ServeOrder, *, may_download: bool) -> None:
        environment = child_environment() | {"OPENBLAS_NUM_THREADS": "1"}
        if not may_download:
            environment["HF_HUB_OFFLINE"] = "1"
        self._connection, theirs = Pipe()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, *COMMAND],
                    stdin=theirs.fileno(),
                    env=environment,
                    start_new_session=True,  # Ctrl-C is the server's to handle.
                )
            self._connection.send(order)
        except OSError as error:
            raise ResourceError(f"cannot start a process: {error.strerror}") from error

    async def reply(self) -> Description:
        """Returns the next reply. Raises its error, or at the process's end, that."""
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        loop.add_reader(self._connection, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._connection)
        try:
            reply: Description | GliskError = self._connection.recv()
        except (EOFError, OSError):
            raise ModelError("its process has ended") from None
        if isinstance(reply, GliskError):
            raise reply
        return reply

    async def stop(self) -> None:
        """Returns once the process has ended, and so has freed its memory."""
        self._process.terminate()
        try:
            for _ in range(round(STOP_SECONDS / POLL_SECONDS)):
                if self._process.poll() is not None:
                    break
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            self._connection.close()


async def descriptions(
    models: Sequence[Settings], *, may_download: bool
) -> AsyncIterator[Description | GliskError]:
    """Yields each model's description, or the reason why it cannot be loaded."""
    child = Child(DescribeOrder(models), may_download=may_download)
    try:
        for _ in models:
            try:
                yield await child.reply()
            except GliskError as error:
                yield error
    finally:
        await child.stop()
