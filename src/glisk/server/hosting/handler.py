"""The `RequestHandler` that gives each request to the process of its model."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import httpx
from fastapi import Response
from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest

from glisk.api.bodies import body_type, call_catalog_endpoint, is_about_models, routing_fields
from glisk.api.catalog import Catalog, Listing
from glisk.api.dialect import Dialect, Endpoint
from glisk.api.errors import UnknownModelError
from glisk.config.checks import duration
from glisk.config.defaults import SPEECH_MODEL
from glisk.config.settings import Settings
from glisk.errors import EngineError, GliskError, InputError, ModelError
from glisk.loading.description import Job
from glisk.server.admission import Admission, Admissions, ServerLimits
from glisk.server.exchange import Exchange, json_response
from glisk.server.hosting.offers import Offer, Offers
from glisk.server.hosting.orders import ServeOrder
from glisk.server.hosting.process import Child
from glisk.server.hosting.relay import Relay
from glisk.server.hosting.residency import Claim, Residency, Stay
from glisk.server.metrics import MergedMetrics, public_name
from glisk.utils.types import Json

log = logging.getLogger(__name__)

# For the Whispers that Parakeet's process may load: the one that names languages, and the fallback.
NAMER_BYTES, FALLBACK_BYTES = 200 << 20, 800 << 20
SMALL_BODY_BYTES = 1 << 16  # A larger one is parsed on another thread.
BUDGET_SHARE = 0.8  # Of the memory that is spare before any model is loaded, by default.


class Hosting(NamedTuple):
    """What a server with several models offers, and within which bounds."""

    chosen: Sequence[Offer]
    template: Offer  # For those that are in the hub's cache, or are pulled.
    offers_cache: bool
    max_memory: int | None  # Without it, a model that needs more than the budget is loaded alone.
    allows_pulls: bool

    def with_settings(self, change: Callable[[Settings], Settings]) -> "Hosting":
        offers = [*self.chosen, self.template]
        *chosen, template = (replace(each, settings=change(each.settings)) for each in offers)
        return self._replace(chosen=chosen, template=template)


class HostingHandler:
    """`folder` is private, and is for the models' sockets and stored responses."""

    def __init__(
        self,
        hosting: Hosting,
        limits: ServerLimits,
        folder: Path,
        replica: int = 0,
        replicas: int = 1,
    ) -> None:
        numbers = itertools.count(replica, replicas)
        self._offers = Offers(hosting.chosen, hosting.template, hosting.offers_cache, numbers)
        self._hosting = hosting
        self._limits = limits
        self._folder = folder
        self._admissions = Admissions(limits)
        self._residency = Residency(hosting.max_memory or 0)
        self._created = int(time.time())
        self._loads: Counter[Offer] = Counter()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        starting = asyncio.create_task(self._offers.start())
        try:
            yield
        finally:
            starting.cancel()
            await self._residency.close()

    def admission_for(self, method: str) -> Admission:
        return self._admissions.for_method(method)

    def fault(self) -> str | None:
        return None

    async def answer(
        self, dialect: Dialect, endpoint: Endpoint, exchange: Exchange
    ) -> Response | None:
        http = exchange.http
        kind = body_type(endpoint)
        fields = await routing_fields_of(exchange) if kind else {}
        name = fields.get("model") if isinstance(fields.get("model"), str) else None
        job = kind.job if kind else Job.CHAT
        if is_about_models(endpoint):
            if kind and kind.downloads:
                await self._offers.described(await self._offer_for(name, job))
            return json_response(call_catalog_endpoint(endpoint, await self.catalog(), http))
        keep_alive = keep_alive_of(fields)
        if keep_alive == 0 and (reply := dialect.unloaded(fields)):
            self._residency.dismiss(self._find(name, job))
            return json_response(reply)
        del fields  # It may be large, and the wait long.
        home = None if name else dialect.home_replica(http)
        keeper = next((each for each in self._offers.all if each.number == home), None)
        offer = keeper or await self._offer_for(name, job)
        async with self._residency.use(await self._claim(offer), keep_alive):
            try:
                await Relay(self._socket(offer)).forward(exchange)
            except httpx.TransportError as error:
                raise EngineError(f"{offer.name} has died; the next request loads it") from error
        return None

    async def catalog(self) -> Catalog:
        await self._offers.refresh()
        return self._catalog()

    def _listing(self, offer: Offer) -> Listing:
        stay = self._residency.stays.get(offer)
        adapters = list(offer.settings.adapter_paths)
        if not (stay and _is_up(stay)):
            return Listing(offer.names, adapters, offer.as_known, is_loaded=False)
        leaves_at = time.time() + stay.seconds_left if math.isfinite(stay.keep_alive) else None
        return Listing(offer.names, adapters, offer.as_known, leaves_at=leaves_at)

    def _catalog(self) -> Catalog:
        return Catalog(list(map(self._listing, self._offers.all)), self._created, has_defaults=True)

    def _find(self, name: str | None, job: Job) -> Offer:
        names = self._catalog().find(name, job).names
        return next(offer for offer in self._offers.all if offer.names is names)

    async def _offer_for(self, name: str | None, job: Job) -> Offer:
        """Finds a request's model. It waits only for what it has to know of the others."""
        if name and self._catalog().named(name):
            return self._find(name, job)
        if not self._offers.all[0].is_default:
            await self._offers.refresh()
        with contextlib.suppress(InputError):
            return self._find(name, job)
        await self._offers.refresh()
        try:
            return self._find(name, job)
        except UnknownModelError:
            if name and self._hosting.allows_pulls:
                await self._offers.pull(name.removesuffix(":latest"))
        except InputError:
            await self._offers.start()  # The one for this job may still be on its way.
        return self._find(name, job)

    async def _claim(self, offer: Offer) -> Claim:
        description = await self._offers.described(offer)
        self._residency.budget = self._residency.budget or int(
            BUDGET_SHARE * description.spare_bytes
        )
        size = description.memory_bytes
        if description.model_type == "parakeet_tdt":
            size += NAMER_BYTES + FALLBACK_BYTES * offer.is_default
        if size > (self._hosting.max_memory or math.inf):
            raise ModelError(
                f"{offer.name} needs {size:,} bytes, which is over --max-memory; raise that, or "
                "lower the model's --kv-cache-memory-bytes"
            )
        return Claim(offer, size, offer.keep_alive, partial(self._host, offer))

    def _socket(self, offer: Offer) -> Path:
        return self._folder / str(offer.number)

    async def _host(self, offer: Offer, stay: Stay) -> None:
        began = time.monotonic()
        socket = self._socket(offer)
        order = ServeOrder(
            offer.settings,
            offer.names,
            self._limits,
            offer.number,
            offer.is_default and offer.settings.model == SPEECH_MODEL,
            socket,
            socket.with_suffix(".responses"),
        )
        child = Child(order, may_download=offer.may_download)
        told = asyncio.ensure_future(stay.told_to_leave.wait())
        try:
            if not await _before(child.reply(), told):
                raise ModelError("the server is shutting down")
            stay.loaded.set_result(None)
            self._loads[offer] += 1
            log.info("Loaded %s in %.1f s.", offer.name, time.monotonic() - began)
            await _before(child.reply(), told)  # It says no more, until it ends.
            log.info("Unloaded %s.", offer.name)
        except GliskError as error:
            outcome = "has died" if stay.loaded.done() else "cannot be loaded"
            log.warning("%s %s: %s", offer.name, outcome, error)
            raise ModelError(f"{offer.name} {outcome}: {error}") from None
        finally:
            stay.told_to_leave.set()
            await child.stop()

    async def metrics(self) -> bytes:
        """Returns the loaded models' own metrics, and the server's."""
        stays = self._residency.stays
        loaded = [offer for offer in self._loads if offer in stays and _is_up(stays[offer])]
        scrapes = (Relay(self._socket(offer)).metrics() for offer in loaded)
        texts = zip(loaded, await asyncio.gather(*scrapes, return_exceptions=True), strict=True)
        own = CollectorRegistry()
        ProcessCollector(registry=own)
        queue = self._admissions.queued
        for name, about, value in [
            ("queued_requests", "Unfinished HTTP requests.", queue.requests),
            ("queued_bytes", "Their bodies and downloads.", queue.bytes),
            ("memory_budget_bytes", "For all models together.", self._residency.budget),
        ]:
            Gauge(f"glisk:{name}", about, registry=own).set(value)
        gauge = partial(Gauge, labelnames=["model_name"], registry=own)
        reserved = gauge("glisk:model_reserved_bytes", "Of the budget. 0 if it is not loaded.")
        loads = gauge("glisk:model_loads", "How often it has been loaded.")
        for offer, count in self._loads.items():
            reserved.labels(public_name(offer.name)).set(stays[offer].size if offer in stays else 0)
            loads.labels(public_name(offer.name)).set(count)
        labelled: list[tuple[dict[str, str], str]] = [({}, generate_latest(own).decode())]
        labelled += [
            ({"model_name": public_name(offer.name)}, text)
            for offer, text in texts
            if isinstance(text, str)
        ]
        return MergedMetrics(labelled).text()


async def routing_fields_of(exchange: Exchange) -> Json:
    read = partial(routing_fields, exchange.http, exchange.charge)
    return read() if len(exchange.http.body) < SMALL_BODY_BYTES else await asyncio.to_thread(read)


def _is_up(stay: Stay) -> bool:
    return stay.loaded.done() and not stay.is_leaving


async def _before(work: Coroutine[Any, Any, object], event: asyncio.Future[Any]) -> bool:
    """Awaits the work, or cancels it at the event. Returns whether it was finished."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.wait([task, event], return_when=asyncio.FIRST_COMPLETED)
    finally:
        task.cancel()
    await asyncio.wait([task])
    return not task.cancelled() and bool(task.result())


def keep_alive_of(fields: Json) -> float | None:
    if (given := fields.get("keep_alive")) is None:
        return None
    try:
        return duration(str(given))
    except ValueError:
        raise InputError("keep_alive must be seconds, or a time like 10m or 1h30m") from None
