"""The engine over a fake model whose every token depends on all that it should have seen."""

import contextlib
import random
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest
from support.engines import assert_holds_nothing

from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.engine.caches.blocks import BlockPool
from glisk.engine.encoder.cache import EncoderCache
from glisk.engine.engine import Engine, EngineConfig
from glisk.engine.offload.stack import TierStack
from glisk.engine.offload.store import MemoryStore
from glisk.engine.sequence import Sequence
from glisk.engine.thread import EngineThread
from glisk.errors import EngineError, InputError
from glisk.prompt.prompt import Piece, Prompt, Pruning, Span
from glisk.step import CacheKind, ChunkResult, Readout

BLOCK, POISON, ROW_BYTES, WINDOW = 4, 999, 8, 6


class FakeModel:
    """Its KV cache is a dictionary of hashes. A piece's data is (seed, rows). A row of logits is
    one hash of all that came before, and a token depends on that and on its rule's draw.
    """

    def __init__(self):
        self.caches, self.states = {CacheKind.FULL: {}, CacheKind.SLIDING: {}}, {}
        self.encoded, self.batches, self.steps = [], [], []

    def encode(self, encoder, pieces, adapter):
        yield from [None] * 3
        self.encoded += pieces
        self.batches.append(len(pieces))
        return [
            np.random.default_rng(seed).standard_normal((rows, 2), np.float32)
            for seed, rows in pieces
        ]

    def features(self, embeddings):
        return embeddings

    def serialize(self, embeddings):
        return embeddings.tobytes()

    def deserialize(self, value):
        return np.frombuffer(value, np.float32).reshape(-1, 2)

    def block_bytes(self, kind):
        return 8

    def read_blocks(self, kind, blocks):
        if kind is CacheKind.STATE:
            rows = [[self.states[block]] for block in blocks]
        else:
            rows = [[self.caches[kind][block, i] for i in range(BLOCK)] for block in blocks]
        return lambda: [np.array(row).tobytes() for row in rows]

    def write_blocks(self, kind, blocks, values):
        for block, value in zip(blocks, values, strict=True):
            row = np.frombuffer(value, int).tolist()
            if kind is CacheKind.STATE:
                self.states[block] = row[0]
            else:
                self.caches[kind] |= {(block, i): entry for i, entry in enumerate(row)}

    def forward(self, chunks):
        self.steps.append(chunks)
        self.logits, results = [], []
        for chunk in chunks:
            history = self._compute(chunk)
            first = len(self.logits)
            lengths = range(len(history) - chunk.readout.rows + 1, len(history) + 1)
            self.logits += [hash(history[:length]) for length in lengths]
            on_host = np.array(self.logits[first:])[:, None] if chunk.readout.logits else None
            results.append(ChunkResult(range(first, len(self.logits)), on_host))
        return results

    def _compute(self, chunk):
        """Caches the chunk, and returns what the cache holds of its whole sequence."""
        if POISON in chunk.token_ids:
            raise RuntimeError("poison")
        values = [self.chosen[~token] if token < 0 else token for token in chunk.token_ids]
        for span in chunk.embedding_rows:
            rows = span.embeddings[span.rows]
            own = [(row.tobytes(), span.bidirectional and rows.tobytes()) for row in rows]
            values[span.offset : span.offset + len(rows)] = own
        entries = [hash((value, *chunk.positions[:, i].tolist())) for i, value in enumerate(values)]
        history = self._store(CacheKind.FULL, chunk, entries, 0)
        if CacheKind.SLIDING in chunk.tables:
            first = max(0, chunk.start + 1 - WINDOW)
            assert self._store(CacheKind.SLIDING, chunk, entries, first) == history[first:]
        if CacheKind.STATE in chunk.tables:
            *source, target = chunk.tables[CacheKind.STATE]
            assert target not in source and len(source) == min(chunk.start, 1)
            assert not source or self.states[source[0]] == hash(history[: chunk.start])
            self.states[target] = hash(history)
        return history

    def _store(self, kind, chunk, entries, first):
        """Returns the entries from number `first` on, as the cache then has them."""
        slots = [(block, i) for block in chunk.tables[kind] for i in range(BLOCK)]
        stop = chunk.start + len(entries)
        self.caches[kind] |= dict(zip(slots[chunk.start : stop], entries, strict=True))
        return tuple(self.caches[kind][slot] for slot in slots[first:stop])

    def sample(self, picks):
        return [
            EngineError("no token")
            if rule.top_k
            else SampledToken(hash((self.logits[row], rule.draw)) % 900)
            for row, rule in picks
        ]

    def start_sampling(self, picks):
        samples = self.sample(picks)
        self.chosen = [getattr(sampled, "token", 0) for sampled in samples]
        return samples.copy

    on_device = contextlib.nullcontext

    def require_working(self):
        pass

    def close(self):
        pass


class Source:
    """Ready only after it has been asked `delay` times."""

    def __init__(self, pixels, delay=0):
        self.pixels, self.delay = pixels, delay

    def request(self):
        future, self.delay = Future(), self.delay - 1
        if isinstance(self.pixels, Exception):
            future.set_exception(self.pixels)
        elif self.delay < 0:
            future.set_result([self.pixels])
        return future

    request_if_room = request

    def release(self):
        pass


class Client:
    """Each of its rules has another draw. `guess` gives a draft from the tokens so far."""

    def __init__(self, length):
        self.length, self.tokens, self.error = length, [], None
        self.rules, self.guess = 0, lambda tokens: []

    def begin(self, prompt):
        self.prompt = prompt

    def rule(self):
        self.rules += 1
        return SamplingRule(draw=self.rules / 1024)

    def accept(self, sampled):
        self.tokens.append(sampled.token)
        self.sequence.draft = self.guess(self.tokens)
        return len(self.tokens) < self.length

    def fail(self, error):
        self.error = error


def piece(seed, rows, delay=0):
    return Piece(f"{seed} {rows}".encode(), "vision", Source((seed, rows), delay), 0), rows


def prompt_of(*parts, bidirectional=False, stride=1, salt=b"", prunings=()):
    """Parts are lists of token ids, and (piece, rows)."""
    ids, spans = [], []
    for part in parts:
        if isinstance(part, tuple):
            spans.append(Span(len(ids), part[0], range(part[1]), bidirectional))
        ids += [0] * part[1] if isinstance(part, tuple) else part
    positions = np.arange(len(ids), dtype=np.int32) * np.array([[1], [stride]], np.int32)
    return Prompt(
        np.array(ids, np.int32), positions, len(ids) + stride, tuple(spans), prunings, salt
    )


def random_prompt(rng):
    """From few ingredients, so that prompts often share prefixes and pieces."""
    parts = [[rng.randrange(2)] * rng.choice([0, 1, 4, 9])]
    clip = rng.random() < 0.25
    for _ in range(rng.randrange(2 * clip, 4)):
        rows = 6 if clip else rng.choice([1, 6, 13])
        parts += [piece(rng.randrange(3), rows, rng.choice([0, 0, 5])), [7] * rng.randrange(3)]
    count = len(parts) // 2
    prunings = (Pruning(range(count), rng.randint(6, 6 * count)),) if clip else ()
    bidirectional = not clip and rng.random() < 0.3
    return prompt_of(
        *parts,
        [rng.randrange(3)],
        bidirectional=bidirectional,
        stride=rng.choice([1, 1, 2]),
        prunings=prunings,
    )


def engine_with(
    blocks=1000,
    budget=1000,
    sequences=8,
    caching=True,
    cache_bytes=10**6,
    states=0,
    tier=None,
    sliding=0,
    **more,
):
    sizes = {CacheKind.FULL: blocks} | ({CacheKind.STATE: states} if states else {})
    sizes |= {CacheKind.SLIDING: sliding} if sliding else {}
    config = EngineConfig(
        BLOCK,
        sizes,
        budget,
        sequences,
        cache_bytes,
        caching,
        WINDOW,
        pieces_ahead=3,
        slice_seconds=0,
        **more,
    )
    return Engine(FakeModel(), config, tier and TierStack(b"", [tier]))


def submit(engine, prompt, length=3, priority=0, **more):
    sequence = Sequence(prompt, Client(length), priority, **more)
    sequence.listener.sequence = sequence
    engine.add(sequence)
    return sequence


def drain(engine):
    for _ in range(20_000):
        if not engine.step() and engine.tiers:
            time.sleep(1e-4)
        if not engine.sequences:
            break
    assert not engine.sequences
    assert_holds_nothing(engine)


def undisturbed(prompt, length):
    engine = engine_with(caching=False)
    sequence = submit(engine, prompt, length)
    drain(engine)
    return sequence.listener.tokens


def guesser(rng, answer):
    """Guesses the right tokens, up to a wrong one now and then."""

    def guess(tokens):
        right = answer[len(tokens) :][: rng.randrange(7)]
        return [token if rng.random() < 0.8 else 900 for token in right]

    return guess


def run_workload(seed, states=0, tier=None, drafts=False, groups=0, sliding=0):
    rng = random.Random(seed)
    budget, capacity = rng.choice([1, 2, 7, 32]), ROW_BYTES * rng.choice([1, 10, 20, 1000])
    engine = engine_with(
        rng.choice([21, 25, 200]),
        budget,
        rng.choice([1, 3, 8]),
        rng.random() < 0.8,
        capacity,
        states,
        tier,
        sliding,
        overlaps=seed % 2 == 1,
        encoder_tokens=[0, 15, 100][seed % 3],
    )
    submitted, cancelled = {}, set()
    for _ in range(rng.randrange(1, 14)):
        prompt = random_prompt(rng)
        while states and any(span.bidirectional for span in prompt.spans):  # No model has both.
            prompt = random_prompt(rng)
        more = {"group": rng.randrange(1, groups + 1)} if groups else {}
        sequence = submit(engine, prompt, rng.randint(1, 28), rng.choice([0, 0, -1]), **more)
        submitted[sequence] = prompt
        if drafts and rng.random() < 0.7:
            sequence.listener.guess = guesser(rng, undisturbed(prompt, 28))
        for _ in range(rng.choice([0, 0, 1, 10, 40])):
            engine.step()
            assert engine.embeddings.bytes <= max(capacity, 13 * ROW_BYTES)
        if rng.random() < 0.15:
            victim = rng.choice(list(submitted))
            cancelled.add(victim)
            engine.remove(victim)
    drain(engine)
    for sequence, prompt in submitted.items():
        client = sequence.listener
        expected = undisturbed(prompt, client.length)
        assert client.error is None
        assert 0 <= client.rules - len(client.tokens) <= (sequence in cancelled)
        assert client.tokens == (
            expected[: len(client.tokens)] if sequence in cancelled else expected
        )
    for chunks in engine.model.steps:
        within = (
            chunks[:-1] if any(fill.bidirectional for fill in chunks[-1].embedding_rows) else chunks
        )
        assert sum(len(chunk.token_ids) for chunk in within) <= budget
    if tier:
        engine.tiers.close()
    return engine.stats


@pytest.mark.parametrize("states", [2, 7, 40])
def test_recurrent_state_survives_chunking_sharing_and_preemption(states):
    runs = [run_workload(seed, states) for seed in range(80)]
    if states > 2:  # Two slots are one sequence at a time, and no snapshot.
        assert any(s.prefix_hits for s in runs) and any(s.preemptions for s in runs)


@pytest.mark.parametrize(("sliding", "tier"), [(15, None), (40, None), (18, MemoryStore(30_000))])
def test_sliding_layers_always_have_their_window(sliding, tier):
    runs = [run_workload(seed, tier=tier, drafts=True, sliding=sliding) for seed in range(120)]
    assert any(s.prefix_hits for s in runs) and any(s.preemptions for s in runs)
    assert any(s.blocks_loaded for s in runs) == bool(tier)


def test_sliding_layers_hold_only_a_window_and_still_give_prefix_hits():
    engine = engine_with(budget=8, sliding=6)
    submit(engine, prompt_of(list(range(200))))
    drain(engine)
    longer = prompt_of([*range(200), 5, 6])
    second = submit(engine, longer)
    drain(engine)
    assert engine.stats.prefix_hits == 200
    assert second.listener.tokens == undisturbed(longer, 3)


@pytest.mark.parametrize("states", [0, 12])
def test_engines_that_share_a_tier_give_undisturbed_answers(states):
    tier = MemoryStore(30_000)
    runs = [run_workload(seed, states, tier) for seed in range(100)]
    for name in ("blocks_loaded", "pieces_loaded", "preemptions"):
        assert sum(getattr(stats, name) > 0 for stats in runs) > 2


def test_a_tier_that_never_answers_holds_up_no_other_request():
    class Slow(MemoryStore):
        def get(self, *_):
            release.wait()

        put = get

    release, engine = threading.Event(), engine_with(tier=Slow(1))
    try:
        stuck, free = submit(engine, prompt_of([1] * 9)), submit(engine, prompt_of([2]), 30)
        for _ in range(30):
            engine.step()
        assert (len(stuck.listener.tokens), len(free.listener.tokens)) == (0, 30)
    finally:
        release.set()
    drain(engine)
    assert stuck.listener.tokens == undisturbed(stuck.prompt, 3)


def test_random_workloads_give_undisturbed_answers():
    runs = [run_workload(seed) for seed in range(400)]
    assert sum(stats.preemptions > 0 for stats in runs) > 20
    assert sum(stats.prefix_hits > 0 for stats in runs) > 100


@pytest.mark.parametrize(("states", "tier"), [(0, None), (12, None), (12, MemoryStore(30_000))])
def test_places_that_are_lent_and_taken_back_change_no_answer(states, tier):
    runs = [run_workload(seed, states, tier, drafts=True, groups=2) for seed in range(100)]
    assert any(stats.preemptions for stats in runs)


def test_a_request_with_many_answers_yields_places_to_a_later_one():
    engine = engine_with(sequences=8)
    many = [submit(engine, prompt_of([1, 2]), 50, group="many") for _ in range(20)]
    for _ in range(5):
        engine.step()
    assert sum(bool(sequence.listener.tokens) for sequence in many) == 8
    late = submit(engine, prompt_of([3]), 1)
    for _ in range(3):
        engine.step()
    assert len(late.listener.tokens) == 1
    drain(engine)
    assert all(len(sequence.listener.tokens) == 50 for sequence in many)


@pytest.mark.parametrize(("states", "tier"), [(0, None), (12, None), (12, MemoryStore(30_000))])
def test_drafts_change_no_answer(states, tier):
    runs = [run_workload(seed, states, tier, drafts=True) for seed in range(150)]
    assert any(stats.preemptions for stats in runs) and any(stats.prefix_hits for stats in runs)


@pytest.mark.parametrize(("states", "lengths"), [(0, [2, 5, 1, 1]), (4, [2, 5, 4, 1])])
def test_a_draft_is_kept_up_to_its_first_wrong_guess(states, lengths):
    """A recurrent state cannot be cut back, so there the kept tokens are computed again."""
    engine, prompt = engine_with(states=states), prompt_of([1, 2])
    answer = undisturbed(prompt, 6)
    seen = {}

    def receive(tokens, result):
        seen.update(enumerate(result.logits, tokens.stop - len(result.logits)))

    reader = SimpleNamespace(start=1, readout=lambda *_: Readout(logits=True), receive=receive)
    sequence = submit(engine, prompt, 6, prompt_reader=reader)
    sequence.listener.guess = lambda tokens: [*answer[1:3], 900, 900] if len(tokens) == 1 else []
    drain(engine)
    assert sequence.listener.tokens == answer
    assert [len(chunk.token_ids) for (chunk,) in engine.model.steps] == lengths
    assert [hash((int(seen[i][0]), i / 1024)) % 900 for i in range(1, 7)] == answer


def test_no_block_of_rejected_guesses_is_shared():
    engine, prompt = engine_with(), prompt_of([1, 2])
    first = submit(engine, prompt, 2)
    first.listener.guess = lambda tokens: [900] * 9
    drain(engine)
    assert not engine.caches.groups[CacheKind.FULL].pool._by_key


def test_a_row_that_cannot_be_sampled_fails_alone():
    engine = engine_with()
    bad, good = (submit(engine, prompt_of([token])).listener for token in (1, 2))
    bad.rule = lambda: SamplingRule(top_k=1)
    drain(engine)
    assert str(bad.error) == "no token" and good.tokens == undisturbed(prompt_of([2]), 3)
    assert len(engine.model.steps) == 3


def test_equal_pieces_are_encoded_once_and_covered_pieces_never():
    engine = engine_with(cache_bytes=8 * ROW_BYTES)
    prompt = prompt_of([1], piece(0, 8), piece(0, 8), [2] * 4)
    submit(engine, prompt), submit(engine, prompt_of([5], piece(0, 8)))
    drain(engine)
    submit(engine, prompt_of(piece(1, 8)))  # Evicts the first.
    drain(engine)
    again = submit(engine, prompt)
    drain(engine)
    assert engine.model.encoded == [(0, 8), (1, 8)]
    assert again.usage.cached_tokens == 20


def test_a_hit_that_ends_inside_an_evicted_piece_encodes_it_again():
    engine = engine_with(cache_bytes=1)
    prompts = [prompt_of(piece(0, 10), [1]), prompt_of(piece(1, 10)), prompt_of(piece(0, 10), [2])]
    for prompt in prompts:
        last = submit(engine, prompt)
        drain(engine)
    assert (last.usage.cached_tokens, last.usage.pieces_encoded) == (8, 1)
    assert last.listener.tokens == undisturbed(prompts[-1], 3)


def test_streams_move_in_every_step_while_others_encode_and_prefill():
    engine = engine_with(budget=8)
    heavy = submit(engine, prompt_of(piece(0, 30), piece(1, 30), [1] * 100), 1)
    stream = submit(engine, prompt_of([5]), 1000)
    steps = 0
    while not heavy.listener.tokens:
        engine.step()
        steps += 1
        assert len(stream.listener.tokens) == steps


def test_a_prompt_gets_small_chunks_only_while_somebody_generates():
    engine = engine_with(budget=32)
    engine.scheduler.prefill_budget = 8
    submit(engine, prompt_of([5]), 4)
    engine.step()
    submit(engine, prompt_of([1] * 88), 1)
    drain(engine)
    sizes = [sum(len(chunk.token_ids) for chunk in step) for step in engine.model.steps]
    assert sizes == [1, 9, 9, 9, 32, 32]


def text_of(seed, size):
    return prompt_of([seed] * 8 * size)


def pieces_of(seed, size):
    return prompt_of(*(piece(100 * seed + i, 8) for i in range(size)))


@pytest.mark.parametrize("make", [text_of, pieces_of])
def test_short_prompts_overtake_a_long_one_but_cannot_starve_it(make):
    engine = engine_with(budget=8)
    long = submit(engine, make(1, 10), 1)
    engine.step()
    shorts = [submit(engine, make(seed, 2), 1) for seed in (2, 3)]
    while not long.listener.tokens:
        engine.step()
        if shorts[-2].listener.tokens:  # So a short one always waits.
            shorts.append(submit(engine, make(len(shorts) + 2, 2), 1))
        assert len(shorts) < 12
    assert all(short.listener.tokens for short in shorts[:3])


def test_equal_prompts_end_in_the_order_of_their_arrival():
    engine = engine_with()
    for seed in (1, 2):
        submit(engine, pieces_of(seed, 3), 1)
        engine.step()
    drain(engine)
    assert [seed for seed, _ in engine.model.encoded] == [100, 101, 102, 200, 201, 202]


def test_a_cancelled_piece_is_dropped_unless_another_wants_it():
    engine = engine_with()
    first, second = (submit(engine, prompt_of([i], piece(0, 6))) for i in (1, 2))
    third = submit(engine, prompt_of(piece(1, 6)))
    engine.step()
    engine.remove(first)
    while not second.listener.tokens:
        engine.step()
    engine.remove(third)
    drain(engine)
    assert engine.model.encoded == [(0, 6)]


def test_equal_prompts_share_one_prefill_unless_salted():
    engine = engine_with(budget=16)
    sequences = [submit(engine, prompt_of([1] * 41, salt=salt)) for salt in (b"", b"", b"x")]
    drain(engine)
    assert [sequence.usage.cached_tokens for sequence in sequences] == [0, 40, 0]


def test_priority_goes_first():
    engine = engine_with(sequences=1)
    usual, urgent = (submit(engine, prompt_of([p + 2]), priority=p) for p in (0, -1))
    engine.step()
    assert (len(usual.listener.tokens), len(urgent.listener.tokens)) == (0, 1)


def test_a_failure_fails_only_its_own_request():
    engine, good = engine_with(), prompt_of([1, 2], piece(0, 5))
    lost = Piece(b"lost", "vision", Source(InputError("the file is gone")), 0), 5
    prompts = [prompt_of([1, POISON]), prompt_of(lost), good]
    poisoned, unreadable, fine = (submit(engine, prompt).listener for prompt in prompts)
    drain(engine)
    assert isinstance(poisoned.error, EngineError) and "poison" in str(poisoned.error)
    assert isinstance(unreadable.error, InputError)
    assert fine.tokens == undisturbed(good, 3)


def test_when_the_engine_dies_waiting_clients_hear_of_it():
    engine = engine_with()
    sequence = submit(engine, prompt_of([1]))
    started = threading.Event()  # A death before this would be the constructor's error.
    engine.scheduler.plan = lambda: started.wait(10) / 0
    thread = EngineThread(engine)
    started.set()
    thread._thread.join(10)
    assert "died" in str(sequence.listener.error)
    with pytest.raises(EngineError, match="died"):
        thread.add([Sequence(prompt_of([1]), Client(1))])


def test_a_scored_clip_is_not_encoded_again():
    engine = engine_with(cache_bytes=1)
    clip = [piece(seed, 6) for seed in range(5)]
    prompt = prompt_of(*clip, [1] * 5, prunings=(Pruning(range(5), 12),))
    first = submit(engine, prompt)
    drain(engine)
    second = submit(engine, prompt)
    drain(engine)
    assert len(first.listener.prompt) == 17
    assert second.usage.pieces_encoded == 0
    assert second.listener.tokens == first.listener.tokens


def test_blocks_are_reused_before_new_ones_are_touched_and_cached_ones_go_last():
    pool = BlockPool(4)
    blocks = pool.take((), 3)
    pool.publish(blocks[0], b"head"), pool.publish(blocks[1], b"tail")
    pool.release(blocks)
    assert pool.take((), 3) == [2, 3, 1]
    assert (pool.find(b"head"), pool.find(b"tail")) == (0, None)


def test_the_encoder_cache_evicts_the_oldest_that_is_not_pinned():
    cache = EncoderCache(30)
    for key in (b"a", b"b", b"c"):
        cache.add(key, np.zeros(10, np.uint8))
    cache.pin(b"a")
    cache.add(b"d", np.zeros(10, np.uint8))
    assert [key in cache for key in (b"a", b"b", b"c", b"d")] == [True, False, True, True]
    assert not cache.can_add(21)
