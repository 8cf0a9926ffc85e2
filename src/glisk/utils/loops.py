"""An event loop for code on other threads."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future


@contextlib.contextmanager
def loop_thread(name: str) -> Iterator[asyncio.AbstractEventLoop]:
    """Runs a loop on a thread for the length of the block, and then cancels its tasks."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    left: Future[None] = Future()

    async def run() -> None:
        started.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(left)

    thread = threading.Thread(target=asyncio.run, args=[run()], name=name, daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        left.set_result(None)
        thread.join()
