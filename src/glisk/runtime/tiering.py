"""Builds the tiers that the settings ask for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.tiers.folder import FolderStore
from glisk.tiers.tier import MemoryStore, RemoteEncoder, Store

PIECES_AHEAD = 4


@dataclass(frozen=True)
class EncoderWorkers:
    """Workers that encode pieces elsewhere. `connect` takes the identity that they must have."""

    count: int
    connect: Callable[[bytes], RemoteEncoder]


def pieces_ahead(workers: EncoderWorkers | None) -> int:
    """Returns enough pieces that no worker waits while the engine takes in a result."""
    return max(PIECES_AHEAD, 2 * workers.count) if workers else PIECES_AHEAD


def open_stores(settings: Settings) -> list[Store]:
    stores: list[Store] = []
    if settings.kv_offloading_size:
        stores.append(MemoryStore(int(settings.kv_offloading_size * 2**30)))
    if settings.cache_dir:
        folder = Path(settings.cache_dir).expanduser().absolute()
        try:
            stores.append(FolderStore(folder, settings.cache_dir_size))
        except OSError as error:
            message = f"cannot use cache_dir {settings.cache_dir}: {error.strerror}"
            raise InputError(message) from error
    return stores
