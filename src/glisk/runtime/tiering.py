"""Builds the tiers that the settings ask for."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.tiers.folder import FolderTier
from glisk.tiers.tier import MemoryTier, Tier

PIECES_AHEAD = 4


@dataclass(frozen=True)
class Encoders:
    """Workers that encode pieces elsewhere. `tier` takes the identity that theirs has to equal."""

    count: int
    tier: Callable[[bytes], Tier]


def pieces_ahead(encoders: Encoders | None) -> int:
    """Enough that no worker waits while the engine takes in the last one's result."""
    return max(PIECES_AHEAD, 2 * encoders.count if encoders else 0)


def stores(settings: Settings) -> list[Tier]:
    tiers: list[Tier] = []
    if settings.kv_offloading_size:
        tiers.append(MemoryTier(int(settings.kv_offloading_size * 2**30)))
    if settings.cache_dir:
        try:
            tiers.append(FolderTier(Path(settings.cache_dir).expanduser(), settings.cache_dir_size))
        except OSError as error:
            raise InputError(
                f"cannot use cache_dir {settings.cache_dir}: {error.strerror}"
            ) from error
    return tiers
