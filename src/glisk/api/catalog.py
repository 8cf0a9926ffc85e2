"""The models that a server offers, as its clients are told of them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from glisk.api.errors import UnknownModelError
from glisk.errors import InputError
from glisk.loading.description import Description, Job

# The names of hosted models, which many clients send unless they are told otherwise.
STOCK_NAME = re.compile(
    r"whisper-1|default|(?:gpt|chatgpt|claude|text-embedding|rerank)-[^/]*|o\d(?:-[^/]*)?"
)
MAX_NAMED = 20  # In a message.


def spelling_among(name: str, known: Sequence[str]) -> str | None:
    """Finds a name with or without the tag that Ollama's clients add and remove."""
    bare = name.removesuffix(":latest")
    return next((each for each in known if each.removesuffix(":latest") == bare), None)


def unknown_model(name: str, served: Sequence[str]) -> UnknownModelError:
    listed = ", ".join([*served[:MAX_NAMED], *["others"] * (len(served) > MAX_NAMED)])
    verb = "is" if len(served) == 1 else "are"
    return UnknownModelError(f"the model {name:.200} is not served; {listed} {verb}")


@dataclass(frozen=True)
class Listing:
    names: Sequence[str]  # The first is its own.
    adapters: Sequence[str]
    description: Description
    is_loaded: bool = True
    leaves_at: float | None = None  # In seconds since 1970, if it stays idle.

    @property
    def all_names(self) -> list[str]:
        return [*self.names, *self.adapters]


@dataclass(frozen=True)
class Catalog:
    listings: Sequence[Listing]  # In the order in which they are preferred for a job.
    created: int = 0  # When the server started.
    has_defaults: bool = False  # Otherwise it has one model, which has no other names than its own.

    def by_name(self) -> Iterator[tuple[str, Listing]]:
        return ((name, listing) for listing in self.listings for name in listing.all_names)

    def named(self, name: str) -> Listing | None:
        return next((each for each in self.listings if spelling_among(name, each.all_names)), None)

    def default(self, job: Job) -> Listing | None:
        """Returns the first model that was made for a job, or else the first that can do it."""
        able = [each for each in self.listings if job in each.description.jobs]
        return min(able, key=lambda each: each.description.jobs[0] is not job, default=None)

    def find(self, name: str | None, job: Job = Job.CHAT) -> Listing:
        """Returns the model that a request names, or for a stock name or none, that for its job."""
        if name and (found := self.named(name)):
            return found
        if name and not (STOCK_NAME.fullmatch(name.removesuffix(":latest")) and self.has_defaults):
            raise unknown_model(name, [each for each, _ in self.by_name()])
        if found := self.default(job) if self.has_defaults else self.listings[0]:
            return found
        raise InputError(f"none of the models that are served is for {job.value}")
