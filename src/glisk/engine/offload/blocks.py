"""Copies cache blocks to the tiers and back. Nothing here blocks the engine's thread."""

import logging
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

from glisk.engine.offload.stack import TierStack
from glisk.engine.protocols import ModelRunner
from glisk.errors import one_line
from glisk.step import CacheKind

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class CacheOffload:
    """Stores and loads the blocks of the KV cache and of recurrent states."""

    def __init__(self, tiers: TierStack, model: ModelRunner) -> None:
        self._tiers = tiers
        self._model = model

    def store(self, kind: CacheKind, blocks: Mapping[bytes, int]) -> None:
        """Starts to store the blocks under their keys, unless the tiers are too far behind."""
        if not self._tiers.has_room():
            return
        try:
            values = self._model.read_blocks(kind, list(blocks.values()))
        except Exception as error:  # As when a GPU has no memory for the copy.
            log.warning("Blocks could not be cached: %s", one_line(error))
            return
        size = len(blocks) * self._model.block_bytes(kind)
        self._tiers.store(_tier_keys(kind, list(blocks)), values, size)

    def load_run(
        self, kind: CacheKind, keys: Sequence[bytes], blocks: Sequence[int]
    ) -> Generator[None, None, int]:
        """Fills each block from its key, up to the first miss. Returns how many it filled."""
        tier_keys = _tier_keys(kind, keys)
        filled = 0
        while values := (yield from _result(self._tiers.load_run(tier_keys[filled:]))):
            self._model.write_blocks(kind, blocks[filled : filled + len(values)], values)
            filled += len(values)
        return filled

    def load_first(
        self, kind: CacheKind, keys: Sequence[bytes], block: int
    ) -> Generator[None, None, int | None]:
        """Fills the block from the first key that a tier has. Returns that key's index."""
        found = yield from _result(self._tiers.load_first(_tier_keys(kind, keys)))
        if found is None:
            return None
        index, value = found
        self._model.write_blocks(kind, [block], [value])
        return index


def _tier_keys(kind: CacheKind, keys: Sequence[bytes]) -> list[bytes]:
    """Returns the keys with their kind, since a block and the snapshot at its end have one key."""
    return [kind.encode() + key for key in keys]


def _result(future: Future[Result]) -> Generator[None, None, Result]:
    """Yields until the future is done, and returns its result."""
    while not future.done():
        yield
    return future.result()
