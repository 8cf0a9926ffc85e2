"""Keeps some rows of an embedding table, which is otherwise read from its file a row at a time."""

from collections.abc import Sequence

import numpy as np

from glisk.backends.sources import EmbeddingSource
from glisk.utils.types import Floats

MANY_IDS = 128  # Fewer are read from the file: see `WeightFile.gather`.
CACHE_BYTES = 8 << 20


class RecentRows:
    """A direct-mapped cache. A few thousand tokens make up most of any text."""

    def __init__(self, table: EmbeddingSource) -> None:
        slots = max(1, CACHE_BYTES // (4 * table.columns))
        self._table = table
        self._ids = np.full(slots, -1)
        self._rows = np.empty((slots, table.columns), np.float32)

    def take(self, ids: Sequence[int]) -> Floats:
        if len(ids) < MANY_IDS:
            return self._table.take(ids)
        wanted = np.asarray(ids)
        slots = wanted % len(self._ids)
        rows: Floats = self._rows[slots]
        if len(missing := np.flatnonzero(self._ids[slots] != wanted)):
            rows[missing] = self._table.take(wanted[missing].tolist())
            free, first = np.unique(slots[missing], return_index=True)
            self._ids[free] = wanted[missing[first]]
            self._rows[free] = rows[missing[first]]
        return rows
