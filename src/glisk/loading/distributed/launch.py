"""Starts the processes of the ranks after the first."""

import pickle
import subprocess
import sys
from typing import NamedTuple, Protocol

from glisk.backends.names import gpu_index
from glisk.utils.workers.environment import child_environment

# Not multiprocessing's own start: that would run the user's script again in each child.
COMMAND = ["-P", "-c", "from glisk.loading.distributed.follower import main; main()"]


class Rendezvous(NamedTuple):
    """All that a rank needs in order to call rank 0."""

    rank: int
    address: tuple[str, int]
    secret: bytes


class RankProcess(Protocol):
    def has_ended(self) -> bool: ...

    def kill(self) -> None:
        """Ends it, even if it is stuck. It may have ended already."""


class Launcher(Protocol):
    @property
    def address(self) -> str:
        """Where the ranks that it starts can reach this process."""

    def device(self, first: str, rank: int) -> str:
        """Returns a rank's device, as its own process knows it, given that of rank 0."""

    def launch(self, rendezvous: Rendezvous) -> RankProcess:
        """Starts a process that runs `follow`."""


class LocalProcess:
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._process = subprocess.Popen(
            [sys.executable, *COMMAND],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=child_environment(),
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        assert self._process.stdin
        with self._process.stdin as pipe:
            pickle.dump(rendezvous, pipe)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class LocalLauncher:
    """A `Launcher` of child processes, on the GPUs that follow rank 0's."""

    address = "127.0.0.1"

    def device(self, first: str, rank: int) -> str:
        index = gpu_index(first)
        return first if index is None else f"cuda:{index + rank}"

    def launch(self, rendezvous: Rendezvous) -> LocalProcess:
        return LocalProcess(rendezvous)
