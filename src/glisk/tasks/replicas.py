"""How a job hands its work to models in other processes. `glisk.cluster` provides those."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

from glisk.config.settings import Settings
from glisk.loading.distributed.launch import Launcher
from glisk.utils.interrupts import Interrupt

Result = TypeVar("Result")


class Worker(Protocol):
    """What each replica holds: loaded models, with methods that several threads may call."""

    @property
    def capacity(self) -> int:
        """How many calls at once keep it busy."""

    def close(self) -> None: ...


Own = TypeVar("Own", bound=Worker)
Held = TypeVar("Held", bound=Worker, covariant=True)


class Replicas(Protocol[Held]):
    @property
    def capacity(self) -> int:
        """How many calls to keep in flight, so that a slow replica holds no other back."""

    def submit(
        self, method: Callable[[Held, Any, Interrupt], Result], argument: object
    ) -> Future[Result]:
        """Calls a worker's method, perhaps on more than one. Any `Blob` in `argument` goes too."""


MakeWorker: TypeAlias = Callable[[Settings, Launcher], Own]


class Cluster(Protocol):
    def start(
        self, settings: Settings, make: MakeWorker[Own]
    ) -> AbstractContextManager[Replicas[Own]]:
        """Runs replicas for the length of a block, which begins once the first is ready."""
