"""Checks on an engine's accounting."""


def assert_holds_nothing(engine):
    for group in engine.caches.groups.values():
        assert (group.pool.held, group.pool.free) == (0, group.pool.size)
    assert engine.embeddings.pinned == 0
