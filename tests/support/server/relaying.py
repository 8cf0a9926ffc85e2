"""An app in this process, on a port of its own or behind the front that Ray would have."""

import asyncio
import contextlib
import socket
import threading

import uvicorn

from glisk.cluster.replica import call_app


class Handle:
    """Stands in for Ray Serve's handle of a replica. Ray itself is not started."""

    def __init__(self, app):
        self.app, self.call = app, self

    def options(self, stream):
        return self

    def remote(self, call):
        return Stream(self.app, call)


class Stream:
    """As in Ray, a task of its own runs the call, and its first item is empty."""

    def __init__(self, app, call):
        self.batches = asyncio.Queue()
        self.batches.put_nowait([])
        self.cancel = asyncio.create_task(self.run(app, call)).cancel

    async def run(self, app, call):
        async with contextlib.aclosing(call_app(app, call)) as batches:
            async for messages in batches:
                self.batches.put_nowait(messages)
        self.batches.put_nowait(None)

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (messages := await self.batches.get()) is None:
            raise StopAsyncIteration
        return messages


@contextlib.contextmanager
def listening(app):
    """Gives the app's URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(
            uvicorn.Config(
                app, log_config=None, lifespan="off", loop="asyncio", timeout_keep_alive=60
            )
        )
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()
