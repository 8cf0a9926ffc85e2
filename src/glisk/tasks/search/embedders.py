"""The two models of a search, each of which is loaded only if there is work for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from glisk.config.params import PoolingParams
from glisk.config.settings import Settings
from glisk.errors import ModelError
from glisk.inputs.media import Media
from glisk.loading.memory import sharing_device
from glisk.runtime.runtime import Runtime
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.search.entries import Space
from glisk.utils.interrupts import Interrupt, never_interrupt
from glisk.utils.lazy import Lazy
from glisk.utils.types import Floats

# Queries that have nothing to do with most files. They show what a model gives by chance.
PROBES = [
    "a red tractor in a muddy field", "two children on a swing", "a bowl of noodle soup",
    "a lighthouse at dusk", "an old man playing chess", "a crowded railway platform",
    "a parrot on a branch", "snow on a mountain hut", "a wedding cake", "a violin in its case",
    "a bedroom with a blue carpet", "divers above a coral reef", "how to repot an orchid",
    "the fall of the roman empire", "terms for cancelling a gym membership", "symptoms of the flu",
]  # fmt: skip
SCANS = [
    "a scanned page of printed text",
    "a receipt",
    "a screenshot with text",
    "a form or a table",
]
PHOTOS = [
    "a photo",
    *(f"a photo of {each}" for each in ("a place", "people", "an animal", "an object")),
]
MAX_CAPTION_CHARACTERS = 2000  # Far more than a dual encoder reads.


class Embedders:
    """`settings` are the picture model's, which takes no texts but the `query` and those above."""

    def __init__(self, settings: Settings, text_model: str, query: str = "") -> None:
        self.pictures = settings
        captions = (as_caption(query), *PROBES, *SCANS, *PHOTOS)
        self._runtimes = {
            Space.PICTURES: Lazy(partial(_load_for_pictures, settings, captions)),
            Space.TEXTS: Lazy(partial(_load, settings.for_companion(text_model))),
        }

    def close(self) -> None:
        for runtime in filter(None, (each.made for each in self._runtimes.values())):
            runtime.close()

    def embed(
        self, space: Space, contents: Sequence[str | Media], interrupt: Interrupt = never_interrupt
    ) -> Floats:
        """Returns vectors of length 1. A text is cut to the model's length."""
        params = PoolingParams(truncate_prompt_tokens=-1)
        pooler = Pooler(self._runtimes[space].get(), params, interrupt=interrupt)
        return pooler.unit_vectors(contents)

    def embed_queries(self, space: Space, queries: Sequence[str]) -> Floats:
        return self.embed(
            space, list(map(as_caption, queries)) if space is Space.PICTURES else queries
        )


def as_caption(query: str) -> str:
    """Returns a query as the captions were on which dual encoders were trained."""
    return " ".join(query.lower().split())[:MAX_CAPTION_CHARACTERS]


def _load(settings: Settings, only_texts: tuple[str, ...] = ()) -> Runtime:
    settings = replace(sharing_device(settings.for_single_pass()), runner="pooling")
    return Runtime(settings, only_texts=only_texts)


def _load_for_pictures(settings: Settings, captions: tuple[str, ...]) -> Runtime:
    runtime = _load(settings, captions)
    if "image" not in runtime.input_processor.processor.placeholders:
        runtime.close()
        raise ModelError(f"{settings.model} takes no pictures; for texts, name it as --text-model")
    return runtime


def are_alike(first: Floats, second: Floats) -> bool:
    """Returns whether two vectors of one text can be from the same weights."""
    return first.shape == second.shape and float(np.vdot(first, second)) > 0.95
