"""Drives a `Runtime` from an event loop without ever blocking it."""

import asyncio
import contextlib
import functools
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

from glisk.errors import GliskError, drop_tracebacks
from glisk.inputs.conversation import Conversation, RawPrompt, fetch_links, links
from glisk.outputs.generation import Event
from glisk.outputs.results import RequestOutput
from glisk.runtime.request import PreparedRequest, Request, RequestProgress, RunningRequest
from glisk.runtime.runtime import Runtime
from glisk.utils.interrupts import POLL_SECONDS, Interrupt, interrupt_scope

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# Most of these only wait for a decoder's thread, and must not hold up requests that need none.
WAITING_THREADS = 512


def run_on_new_loop(work: Coroutine[Any, Any, Result]) -> Result:
    """Runs a coroutine on a thread of its own, since this one may have a loop, as in Jupyter."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


def _run_work(work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Runs work whose error nobody may be left to handle. Only a bug's keeps its traceback."""
    try:
        return work(*arguments)
    except (GliskError, CancelledError) as error:
        drop_tracebacks(error)
        raise


class Mailbox:
    """Carries events from the engine's thread to a loop, with one wake-up for a whole step's."""

    def __init__(self) -> None:
        self._pending: deque[tuple[asyncio.Queue[Event], Event]] = deque()
        self._wake_up_sent = False

    def post(self, loop: asyncio.AbstractEventLoop, to: asyncio.Queue[Event], event: Event) -> None:
        self._pending.append((to, event))
        if not self._wake_up_sent:
            self._wake_up_sent = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._wake_up_sent = False
        while self._pending:
            to, event = self._pending.popleft()
            to.put_nowait(event)


class AsyncRunningRequest:
    """A request in the engine. Iterating it yields what each token adds."""

    def __init__(self, request: RunningRequest, events: asyncio.Queue[Event]) -> None:
        self.request = request
        self._events = events

    async def progress(self) -> AsyncIterator[RequestProgress]:
        """Yields each change until there is an output to read."""
        latest = None
        while self._events.empty():
            if (progress := self.request.progress()) != latest:
                latest = progress
                yield progress
            await asyncio.sleep(POLL_SECONDS)

    async def __aiter__(self) -> AsyncIterator[RequestOutput]:
        while not self.request.finished:
            event = await self._events.get()
            if self.request.takes_long(event):
                yield await asyncio.to_thread(self.request.output, event)
            else:
                yield self.request.output(event)


class AsyncRuntime:
    """Submits requests to a `Runtime` from any event loop."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._threads = ThreadPoolExecutor(WAITING_THREADS, "glisk-request")
        self._mailboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Mailbox]
        self._mailboxes = weakref.WeakKeyDictionary()

    async def call(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        """Calls `work` on another thread."""
        self.runtime.require_own_process()
        job = self._threads.submit(functools.partial(_run_work, work, *arguments))
        return await asyncio.wrap_future(job)

    async def offload(
        self, work: Callable[[*Arguments, Interrupt], Result], *arguments: *Arguments
    ) -> Result:
        """As `call`, and passes last an `Interrupt` that raises if the caller is cancelled."""
        with interrupt_scope() as interrupt:
            return await self.call(work, *arguments, interrupt)

    async def fetch(
        self, request: Request, on_bytes: Callable[[int], None] = lambda _: None
    ) -> None:
        if links(request.given):
            began = time.perf_counter()
            await self.fetch_all([request.given], on_bytes)
            request.metrics.fetch_seconds = time.perf_counter() - began

    async def fetch_all(
        self,
        inputs: Sequence[Conversation | RawPrompt],
        on_bytes: Callable[[int], None] = lambda _: None,
    ) -> None:
        pending = []
        for given in filter(links, inputs):
            self.runtime.input_processor.check_counts(given.media)
            pending += links(given)
        if pending:
            await fetch_links(pending, self.runtime.settings, on_bytes)

    async def prepare(
        self, request: Request, on_bytes: Callable[[int], None] = lambda _: None
    ) -> PreparedRequest:
        await self.fetch(request, on_bytes)
        return await self.offload(self.runtime.prepare, request)

    @contextlib.contextmanager
    def running(self, prepared: PreparedRequest) -> Iterator[AsyncRunningRequest]:
        """Starts a request. Leaving the block cancels whatever has not finished."""
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event] = asyncio.Queue()
        mailbox = self._mailboxes.setdefault(loop, Mailbox())
        request = self.runtime.start(prepared, functools.partial(mailbox.post, loop, events))
        try:
            yield AsyncRunningRequest(request, events)
        finally:
            request.cancel()

    async def complete(self, request: Request) -> RequestOutput:
        with self.running(await self.prepare(request)) as stream:
            async for _ in stream:
                pass
            return stream.request.whole()
