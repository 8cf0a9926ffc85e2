"""The models that the server offers, and what is known of each before it is loaded."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from glisk.checkpoint.cache import cached_models
from glisk.config import defaults
from glisk.config.settings import Settings
from glisk.errors import GliskError, ModelError
from glisk.loading.description import Description
from glisk.loading.tasks import Task
from glisk.server.hosting.process import descriptions

log = logging.getLogger(__name__)

HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(:[\w.-]{1,40})?")
GENERATES = frozenset({Task.GENERATE})
# The default for each job, with what is said of it until it has been downloaded.
DEFAULTS = {
    defaults.DEFAULT_MODEL: Description(GENERATES, ("image", "video"), 8192),
    defaults.SPEECH_MODEL: Description(frozenset({Task.TRANSCRIBE}), (), 5000),
    defaults.DOCUMENT_MODEL: Description(GENERATES, ("image",), 8192, reads_pages=True),
    defaults.TEXT_EMBEDDING_MODEL: Description(frozenset({Task.EMBED, Task.SCORE}), (), 256),
    defaults.RERANKING_MODEL: Description(frozenset({Task.SCORE}), (), 512),
}


@dataclass(eq=False)
class Offer:
    settings: Settings
    names: Sequence[str]
    keep_alive: float
    may_download: bool = True  # Otherwise it is offered only because it is in the hub's cache.
    is_default: bool = False
    number: int = 0
    description: Description | None = None  # None until its files have been looked at.
    looking: asyncio.Future[GliskError | None] | None = None  # Gives any error of the latest look.
    is_downloading: bool = False  # Whether that look may take long.

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def as_known(self) -> Description:
        return self.description or (
            DEFAULTS[self.settings.model] if self.is_default else Description()
        )


class Offers:
    """The models that were chosen. With a `template` for their options, also those in the cache.

    They are numbered from `numbers`, which differ between a server's replicas.
    """

    def __init__(
        self, chosen: Sequence[Offer], template: Offer, offers_cache: bool, numbers: Iterator[int]
    ) -> None:
        self._template = template
        self._offers_cache = offers_cache
        self._numbers = numbers
        self._offers: dict[str, Offer] = {}
        self._snapshots: dict[str, Path] = {}  # Those of the cache that have been looked at.
        self._tasks: set[asyncio.Task[None]] = set()
        for offer in chosen:
            self._add(replace(offer))

    @property
    def all(self) -> list[Offer]:
        """Those of the cache count once they have proved to be models that Glisk runs."""
        return [each for each in self._offers.values() if each.may_download or each.description]

    async def start(self) -> None:
        """Looks at every model, and downloads those that were chosen by name."""
        await self.refresh()
        for offer in self.all:
            if not offer.is_default:
                with contextlib.suppress(GliskError):
                    await self.described(offer)

    async def refresh(self) -> None:
        """Takes note of what has come to the cache or left it. It downloads nothing."""
        cached = await asyncio.to_thread(cached_models)
        changed = [name for name, folder in cached.items() if self._snapshots.get(name) != folder]
        self._snapshots = cached
        for name, offer in list(self._offers.items()):
            if not offer.may_download and name not in cached:
                del self._offers[name]
        served = {
            name for each in self._offers.values() for name in (each.settings.model, *each.names)
        }
        for name in changed if self._offers_cache else ():
            if name not in served and not Path(name).exists():
                self._add(self._like_template(name, may_download=False))
        unseen = [
            each
            for each in self._offers.values()
            if not each.looking or (each.looking.done() and each.settings.model in changed)
        ]
        self._look_at(unseen, may_download=False)
        await asyncio.gather(*(asyncio.shield(each) for each in self._offline_looks()))

    async def described(self, offer: Offer) -> Description:
        """Returns a model's description, once it has been downloaded if need be, or raises."""
        if offer.description is None and offer.looking:
            await asyncio.shield(offer.looking)
        if offer.description is None:
            if not offer.looking or offer.looking.done():
                self._look_at([offer], may_download=offer.may_download)
            assert offer.looking
            if error := await asyncio.shield(offer.looking):
                raise ModelError(f"{offer.name} cannot be loaded: {error}")
        assert offer.description
        return offer.description

    async def pull(self, name: str) -> None:
        """Downloads and offers a model of the hub. A path is never taken for one."""
        if not HUB_NAME.fullmatch(name) or Path(name).exists():
            return
        offer = self._offers.get(name) or self._add(self._like_template(name, may_download=True))
        offer.may_download = True
        try:
            await self.described(offer)
        except GliskError:
            self._offers.pop(name, None)
            raise

    def _like_template(self, name: str, may_download: bool) -> Offer:
        settings = replace(self._template.settings, model=name)
        return Offer(settings, [name], self._template.keep_alive, may_download)

    def _add(self, offer: Offer) -> Offer:
        offer.number = next(self._numbers)
        self._offers[offer.name] = offer
        return offer

    def _offline_looks(self) -> list[asyncio.Future[GliskError | None]]:
        return [
            each.looking
            for each in self._offers.values()
            if each.looking and not each.is_downloading
        ]

    def _look_at(self, offers: Sequence[Offer], *, may_download: bool) -> None:
        for offer in offers:
            offer.looking = asyncio.Future()
            offer.is_downloading = may_download
        if offers:
            task = asyncio.create_task(self._describe(offers, may_download))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _describe(self, offers: Sequence[Offer], may_download: bool) -> None:
        remaining = iter(offers)
        async for result in descriptions(
            [each.settings for each in offers], may_download=may_download
        ):
            offer = next(remaining)
            assert offer.looking
            if isinstance(result, Description):
                offer.description = result
            elif may_download:
                log.warning("%s cannot be loaded: %s", offer.name, result)
            offer.looking.set_result(None if isinstance(result, Description) else result)
