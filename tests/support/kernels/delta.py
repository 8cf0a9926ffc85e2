"""Gated DeltaNet written out plainly, to check any back end's `delta_rule` against."""

import numpy as np

from glisk.backends.ops import StateRun
from glisk.backends.sources import DeltaShape, DeltaSource


def silu(x):
    return x / (1 + np.exp(-x))


def whole_sequence(x, source, gain):
    shape, heads = source.shape, source.shape.value_heads
    inputs, gates = x[:, : shape.channels], x[:, shape.channels : -2 * heads]
    padded = np.pad(inputs, [(shape.kernel_size - 1, 0), (0, 0)])
    state, out = np.zeros((heads, shape.key_size, shape.value_size)), []
    for t, row in enumerate(x):
        mixed = silu((padded[t : t + shape.kernel_size] * source.convolution).sum(0))
        both = mixed[: -gates.shape[1]].reshape(2, shape.key_heads, -1)
        both = both / np.sqrt((both**2).sum(2, keepdims=True) + 1e-6)
        query, key = both.repeat(heads // shape.key_heads, 1)
        value, beta = (
            mixed[-gates.shape[1] :].reshape(heads, -1),
            1 / (1 + np.exp(-row[-2 * heads : -heads])),
        )
        state *= np.exp(-source.rates * np.logaddexp(0, row[-heads:] + source.biases))[
            :, None, None
        ]
        change = (value - np.einsum("hk,hkv->hv", key, state)) * beta[:, None]
        state += np.einsum("hk,hv->hkv", key, change)
        read = np.einsum("hk,hkv->hv", query, state) / shape.key_size**0.5
        read *= gain / np.sqrt((read**2).mean(1, keepdims=True) + 1e-5)
        out.append(read.flatten() * silu(gates[t]))
    return np.array(out)


def error(ops, rng):
    """The relative error on three sequences that go through together, each in two ragged chunks."""

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    key_heads, group, *sizes = rng.integers(1, [3, 3, 4, 4]).tolist()
    shape, heads = (
        DeltaShape(key_heads, key_heads * group, *(16 * n for n in sizes), 4),
        key_heads * group,
    )
    gain = normal(shape.value_size)
    weights = normal(4, shape.channels), np.exp(normal(heads) - 2), normal(heads)
    source = DeltaSource(shape, *weights)
    layer = ops.load_delta(source, ops.load_norm(gain, None, 1e-5, False))
    states = ops.state_cache(shape.state_values, 6)
    states[:] = np.nan
    width = shape.channels + heads * (shape.value_size + 2)
    lengths = [[1, 2, int(rng.integers(3, 20))], [int(rng.integers(1, 5)), 1, 2]]
    steps, results = (
        [[ops.numpy(ops.tensor(normal(n, width))) for n in step] for step in lengths],
        [],
    )
    for number, step in enumerate(steps):
        runs = [StateRun(len(x), i if number else None, i + 3 * number) for i, x in enumerate(step)]
        out = ops.delta_rule(ops.tensor(np.concatenate(step)), layer, states, ops.plan_states(runs))
        results.append(np.split(ops.numpy(out), np.cumsum(lengths[number])[:-1]))
    got = np.concatenate([part for pair in zip(*results, strict=True) for part in pair])
    sequences = (np.concatenate(pair, dtype=float) for pair in zip(*steps, strict=True))
    wanted = np.concatenate([whole_sequence(x, source, gain) for x in sequences])
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
