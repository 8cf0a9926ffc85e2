"""Checks on an engine's accounting."""

from glisk.step import CacheKind


def block_sizes(llm):
    """The bytes of 16 tokens over all attention layers, and those of one recurrent state."""
    size = llm._runtime.network.block_bytes
    return size(CacheKind.FULL) + size(CacheKind.SLIDING), size(CacheKind.STATE)


def assert_holds_nothing(engine):
    for group in engine.caches.groups.values():
        assert (group.pool.held, group.pool.free) == (0, group.pool.size)
    assert engine.embeddings.pinned == 0
