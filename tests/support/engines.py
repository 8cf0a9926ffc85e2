"""Checks on an engine's accounting, and control over when its requests arrive."""

from unittest.mock import patch

from glisk.step import CacheKind


def runtime_of(llm):
    return llm._runtime


def block_sizes(llm):
    """The bytes of 16 tokens over all attention layers, and those of one recurrent state."""
    size = runtime_of(llm).runner.block_bytes
    return size(CacheKind.FULL) + size(CacheKind.SLIDING), size(CacheKind.STATE)


def chat_at_once(llm, conversations, params):
    """`llm.chat`, with all requests reaching the engine together. Left alone, a tiny model may
    finish one before the next has been prepared, and then nothing is batched or preempted.
    """
    thread = runtime_of(llm)._thread
    add = thread.add
    held = []

    def hold(sequences):
        held.append(sequences)
        if len(held) == len(conversations):
            add([sequence for request in held for sequence in request])

    with patch.object(thread, "add", hold):
        return llm.chat(conversations, params)


def assert_holds_nothing(engine):
    for group in engine.caches.groups.values():
        assert (group.pool.held, group.pool.free) == (0, group.pool.size)
    assert engine.embeddings.pinned == 0
