"""The cache of an embedding table's rows."""

from types import SimpleNamespace

import numpy as np

from glisk.backends.cpu import recent_rows


def test_ids_that_share_a_slot_get_their_own_rows(monkeypatch):
    monkeypatch.setattr(recent_rows, "CACHE_BYTES", 7 * 4 * 3)
    monkeypatch.setattr(recent_rows, "MANY_IDS", 1)
    random = np.random.default_rng(0)
    values = random.normal(size=(50, 3)).astype(np.float32)
    read = []

    def take(ids):
        read.extend(ids)
        return values[ids]

    cache = recent_rows.RecentRows(SimpleNamespace(columns=3, take=take))
    for ids in random.integers(0, 50, (20, 30)).tolist():
        assert np.array_equal(cache.take(ids), values[ids])
    cache.take([1, 2])
    read.clear()
    assert np.array_equal(cache.take([2, 1, 2]), values[[2, 1, 2]]) and not read
