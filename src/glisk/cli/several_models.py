"""Turns `glisk serve`'s arguments into the models that it offers, and serves those."""

import argparse
import logging
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from glisk.api.dialects import DIALECTS
from glisk.cli.arguments import settings_of
from glisk.config.defaults import KEEP_ALIVE_SECONDS
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.server import run as serving
from glisk.server.admission import ServerLimits
from glisk.server.hosting.handler import Hosting, HostingHandler
from glisk.server.hosting.offers import DEFAULTS, Offer
from glisk.server.routes import build_app

log = logging.getLogger(__name__)

# Beside those of the device, these flags reach the models that were not named.
SHARED_SETTINGS = ("allowed_local_media_path", "cache_dir", "cache_dir_size")


def names_of(arguments: argparse.Namespace, settings: Settings) -> list[str]:
    names = [*(arguments.served_model_name or [settings.model]), *(arguments.aliases or ())]
    if taken := set(names) & settings.adapter_paths.keys():
        raise InputError(f"{min(taken)} is the name of the model and of an adapter")
    return names


def hosting_of(arguments: argparse.Namespace, named: Sequence[str]) -> Hosting:
    first = _offer(arguments)
    shared = {name: getattr(first.settings, name) for name in SHARED_SETTINGS}
    plain = replace(first.settings.for_companion(first.settings.model), **shared)
    own = [argparse.Namespace(**vars(arguments) | {"model": name}) for name in named]
    chosen = [_offer(each) for each in [*own, *arguments.models]]
    offers_cache = not chosen
    if offers_cache:
        others = [Offer(replace(plain, model=name), [name], first.keep_alive) for name in DEFAULTS]
        chosen = [replace(offer, is_default=True) for offer in [first, *others[1:]]]
    _require_distinct_names(chosen)
    listed = (
        ", ".join(offer.name for offer in chosen) + ", and those of `glisk list`" * offers_cache
    )
    log.info("Serving %s, each on request", listed)
    template = Offer(plain, [], first.keep_alive)
    return Hosting(
        chosen, template, offers_cache, arguments.max_memory, bool(arguments.allow_pulls)
    )


def serve_several(
    hosting: Hosting, limits: ServerLimits, listen_config: serving.ListenConfig
) -> None:
    with tempfile.TemporaryDirectory(prefix="glisk-") as folder:
        handler = HostingHandler(hosting, limits, Path(folder))
        app = build_app(handler, DIALECTS, listen_config.api_keys)
        serving.run(app, listen_config, background=handler.running())


def _offer(arguments: argparse.Namespace) -> Offer:
    settings = settings_of(arguments)
    keep_alive = KEEP_ALIVE_SECONDS if arguments.keep_alive is None else arguments.keep_alive
    return Offer(settings, names_of(arguments, settings), keep_alive)


def _require_distinct_names(offers: Sequence[Offer]) -> None:
    names = Counter(name for each in offers for name in (*each.names, *each.settings.adapter_paths))
    if twice := [name for name, count in names.items() if count > 1]:
        raise InputError(
            f"two models would be called {twice[0]}; name each under models in --config"
        )
