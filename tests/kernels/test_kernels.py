"""Each kernel, in each set that this processor runs, against a plain reference."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import delta

from glisk.backends.cpu import _kernels
from glisk.backends.cpu.ops import CpuOps
from glisk.backends.ops import AttentionLayout, LoraRows, Rotary
from glisk.backends.sources import (
    Activation,
    ActivationBits,
    LinearSource,
    LoraSource,
    WeightSensitivity,
)
from glisk.utils.floats import QuantFormat

pytestmark = pytest.mark.parametrize("kernel_set", _kernels.runnable_sets())
ragged = settings(max_examples=40, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)

# The dtype, tolerance, and the relative error allowed: about twice the rounding noise.
RECIPES = {
    "float": ("float32", ActivationBits.SENSITIVE, 3e-6),
    "W8A14": ("int8", ActivationBits.SENSITIVE, 0.02),
    "W8A8": ("int8", ActivationBits.MODERATE, 0.03),
    "W6A8": ("int6", ActivationBits.SENSITIVE, 0.06),
    "W5A8": ("int4", ActivationBits.SENSITIVE, 0.11),
}
ACTIVATIONS = {
    Activation.IDENTITY: lambda x: x,
    Activation.TANH: np.tanh,
    Activation.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    Activation.QUICK_GELU: lambda x: x * (1 + np.tanh(1.702 * x / 2)) / 2,
    Activation.GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    Activation.GELU_TANH: lambda x: (
        x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    ),
}


@pytest.fixture(autouse=True, scope="module")
def w8a8_at_any_width():
    with mock.patch("glisk.backends.cpu.weights.MIN_W8A8_INPUTS", 0):
        yield


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def plain_norm(x, weight, bias=None):
    x = x.astype(float) - (0 if bias is None else x.mean(-1, keepdims=True, dtype=float))
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight + (
        0 if bias is None else bias
    )


def layer(ops, weight, tolerance, bias=None, gated=False):
    def blocks():
        return iter(np.array_split(weight, min(3, len(weight))))

    outputs = len(weight) // (1 + gated)
    return ops.load_linear(
        LinearSource(
            "", weight.shape[1], outputs, gated, blocks, bias, tolerance, WeightSensitivity.LOW
        )
    )


def relative_error(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("recipe", RECIPES)
@ragged
@given(seed=seeds, activation=st.sampled_from(Activation), gated=st.booleans())
def test_linear(kernel_set, recipe, seed, activation, gated):
    rng = np.random.default_rng(seed)
    dtype, tolerance, allowed = RECIPES[recipe]
    tokens, outputs = rng.integers(1, 70), rng.integers(20, 200)
    inputs = rng.choice([rng.integers(2, 300), 64, 896, 960, 2049, 4304])
    ops = CpuOps(dtype, int(rng.integers(1, 5)), kernel_set)
    weight = normal(rng, outputs * (1 + gated), inputs) / np.float32(inputs**0.5)
    bias, gain, shift = normal(rng, len(weight)), normal(rng, inputs), normal(rng, inputs)
    x = normal(rng, tokens, inputs + 3)[:, 3:]
    norm = [None, (gain, None), (gain, shift)][rng.integers(3)]
    wanted = (plain_norm(x, *norm) if norm else x.astype(float)) @ weight.T.astype(float) + bias
    wanted = ACTIVATIONS[activation](wanted[:, :outputs]) * (wanted[:, outputs:] if gated else 1)

    weights = layer(ops, weight, tolerance, bias, gated)
    how = {
        "norm": norm and ops.load_norm(*norm, 1e-5, norm[1] is not None),
        "activation": activation,
    }
    got = ops.numpy(ops.linear(x, weights, **how))
    assert relative_error(got, wanted) < allowed

    wider = normal(rng, tokens, outputs + 2)
    expected = wider + np.pad(got, [(0, 0), (1, 1)])
    ops.numpy(ops.linear(x, weights, add_to=wider[:, 1:-1], **how))
    np.testing.assert_array_equal(wider, expected)
    row = rng.integers(tokens)
    np.testing.assert_array_equal(
        ops.numpy(ops.linear(x[row : row + 1], weights, **how))[0], got[row]
    )


@pytest.mark.parametrize("recipe", RECIPES)
@settings(ragged, max_examples=10)
@given(seed=seeds, gated=st.booleans())
def test_each_row_takes_its_own_adapter(kernel_set, recipe, seed, gated):
    """The weights are zeros, so that only the adapters' rounding shows."""
    rng = np.random.default_rng(seed)
    dtype, tolerance, _ = RECIPES[recipe]
    tokens, inputs, outputs = rng.integers([3, 2, 20], [50, 300, 200])
    ops = CpuOps(dtype, int(rng.integers(1, 5)), kernel_set)
    rows = outputs * (1 + gated)
    x, gain, bias = normal(rng, tokens, inputs), normal(rng, inputs), normal(rng, rows)
    weights = layer(ops, np.zeros((rows, inputs), np.float32), tolerance, bias, gated)
    wanted = np.tile(bias.astype(float), (tokens, 1))
    adapted = []
    for own in (slice(0, 1), slice(2, None)):
        rank = rng.integers(2, 40)
        down, up = normal(rng, rank, inputs) / np.float32(inputs**0.5), normal(rng, rows, rank)
        up[: rng.integers(rows), : rank // 2] = 0  # As in a fused layer.
        wanted[own] += plain_norm(x[own], gain) @ down.T @ up.T
        adapted.append(LoraRows(ops.load_lora([LoraSource(weights, down, up)]), own))
    silu = ACTIVATIONS[Activation.SILU]
    wanted = silu(wanted[:, :outputs]) * (wanted[:, outputs:] if gated else 1)
    how = {"norm": ops.load_norm(gain, None, 1e-5, False), "activation": Activation.SILU}
    ops.use_adapters(adapted)
    got = ops.numpy(ops.linear(x, weights, **how))
    assert relative_error(got, wanted) < (3e-6 if recipe == "float" else 0.01)
    ops.use_adapters([adapted[1]._replace(rows=slice(None))])
    np.testing.assert_array_equal(ops.numpy(ops.linear(x[-1:], weights, **how)), got[-1:])


@pytest.mark.parametrize("long_sums", [False, True])
@pytest.mark.parametrize("recipe", ["W8A14", "W8A8", "W6A8", "W5A8"])
def test_integer_sums_cannot_overflow(kernel_set, recipe, long_sums):
    """The worst case is a token that equals a weight row, whether rotation makes it flat or not."""
    dtype, tolerance, allowed = RECIPES[recipe]
    weight = np.vstack([np.eye(64, 8192, dtype="f4"), normal(np.random.default_rng(0), 16, 8192)])
    weight /= np.linalg.norm(weight, axis=1, keepdims=True)
    ops = CpuOps(dtype, 2, kernel_set)
    ops.stream.long_sums = long_sums
    x = np.concatenate([weight, -weight])
    got = ops.numpy(ops.linear(x, layer(ops, weight, tolerance)))
    assert np.abs(got - x @ weight.T).max() < allowed


@pytest.mark.parametrize("inputs", [576, 1536])
@pytest.mark.parametrize(
    ("dtype", "long_sums", "variance"),
    [("int8", False, 14e-5), ("int8", True, 26e-5), ("int6", False, 11e-4), ("int4", False, 38e-4)],
)
def test_the_rounding_noise_of_each_recipe(kernel_set, inputs, dtype, long_sums, variance):
    """Short sums are as good as exact ones. Few bits do as well as the best uniform grid."""
    rng = np.random.default_rng(0)
    weight, x = normal(rng, 1024, inputs), normal(rng, 31, inputs)
    ops = CpuOps(dtype, 2, kernel_set)
    ops.stream.long_sums = long_sums
    weights = layer(ops, weight, ActivationBits.MODERATE)
    got = ops.numpy(ops.linear(x, weights))
    assert relative_error(got, x @ weight.T) ** 2 < variance
    for count in range(1, 20):
        np.testing.assert_array_equal(ops.numpy(ops.linear(x[-count:], weights)), got[-count:])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_token_that_is_not_finite_spoils_only_its_own_row(kernel_set, recipe, poison):
    dtype, tolerance, _ = RECIPES[recipe]
    rng = np.random.default_rng(0)
    ops, x = CpuOps(dtype, 1, kernel_set), normal(rng, 7, 320)
    weights = layer(ops, normal(rng, 40, 320), tolerance)
    clean = ops.numpy(ops.linear(x, weights, activation=Activation.SILU))
    x[2, 100] = poison
    got = ops.numpy(ops.linear(x, weights, activation=Activation.SILU))
    assert not np.isfinite(got[2]).any()
    np.testing.assert_array_equal(np.delete(got, 2, 0), np.delete(clean, 2, 0))


def test_an_input_that_is_known_to_be_large_hides_no_other(kernel_set):
    rng = np.random.default_rng(0)
    weight, x, sizes = normal(rng, 256, 576), normal(rng, 8, 576), np.ones(576, np.float32)
    sizes[7] = 100
    ops = CpuOps("int8", 1, kernel_set)
    source = LinearSource("", 576, 256, False, lambda: [weight], None, ActivationBits.MODERATE)

    def error(source):
        got = ops.numpy(ops.linear(x * sizes, ops.load_linear(source)))
        return relative_error(got, x * sizes @ weight.T)

    assert error(replace(source, input_sizes=lambda: sizes)) < error(source) / 2


@pytest.mark.parametrize("factors", [1, 2])
@ragged
@given(seed=seeds)
def test_a_files_own_codes_are_multiplied_as_they_are(kernel_set, factors, seed):
    """Activations that are exact in 8 bits leave only the rounding of scales to 16."""
    rng = np.random.default_rng(seed)
    tokens, blocks, outputs = rng.integers(1, 20), rng.integers(1, 9), rng.integers(1, 90)
    codes, x = (
        rng.integers(0, 16, (outputs, blocks, 32)),
        rng.integers(-127, 128, (tokens, blocks, 32)),
    )
    codes[0], x[0], x[:, :, 0] = 15, 127, 127  # The largest sums.
    scales, minimums = normal(rng, 2, outputs, blocks, 1)
    weight = scales * (codes - 8) if factors == 1 else scales * codes - minimums
    parts = [part.reshape(outputs, -1) for part in (codes, scales, minimums)[: 1 + factors]]
    rows, x = np.concatenate(parts, 1, dtype=np.float32), x.reshape(tokens, -1).astype(np.float32)
    ops, shape = CpuOps("auto", 3, kernel_set), (32 * blocks, outputs, False)
    coding = QuantFormat.INT4 if factors == 1 else QuantFormat.INT4_WITH_MINIMUMS
    source = LinearSource(
        "",
        *shape,
        None,
        None,
        ActivationBits.SENSITIVE,
        WeightSensitivity.LOW,
        coding,
        lambda: [rows],
    )
    got = ops.numpy(ops.linear(x, ops.load_linear(source)))
    assert relative_error(got, x @ weight.reshape(outputs, -1).T) < 2e-4


@ragged
@given(seed=seeds)
def test_delta_rule(kernel_set, seed):
    ops = CpuOps("float32", 3, kernel_set)
    assert delta.error(ops, np.random.default_rng(seed)) < 1e-4


@pytest.mark.parametrize("width", [3, 64, 77])
def test_gates_and_activations_alone(kernel_set, width):
    ops, (x, gates) = (
        CpuOps("int8", 2, kernel_set),
        3 * normal(np.random.default_rng(0), 2, 5, width),
    )
    for activation, plain in ACTIVATIONS.items():
        assert relative_error(ops.numpy(ops.activate(x, activation)), plain(x)) < 1e-6
    wanted = x / (1 + np.exp(-gates))
    ops.gate(x, gates)
    assert relative_error(ops.numpy(x), wanted) < 1e-6
    wanted = (wanted / (1 + np.exp(-gates[:, :1])) * gates * 0.3).clip(-0.2, 0.1)
    ops.gate(x, gates[:, :1])
    ops.multiply(x, gates)
    ops.scale(x, 0.3)
    assert relative_error(ops.numpy(ops.clamp(x, -0.2, 0.1)), wanted) < 1e-6


@pytest.mark.parametrize("width", [1, 7, 37])
def test_assign_and_zeros_are_exact_when_replayed(kernel_set, width):
    ops = CpuOps("int8", 2, kernel_set)
    recordings = []

    def work(x):
        recordings.append(x.shape)
        out = ops.zeros(3, 3 * width)
        ops.assign(out[:, :width], x)
        for _ in range(2):
            ops.assign(out[:, width : 2 * width], x, add=True)
        return out

    for x in normal(np.random.default_rng(0), 3, 3, width):
        x[0, 0], x[1, -1] = np.nan, -np.inf
        got = ops.numpy(ops.run_replayable(work, x.copy()))
        np.testing.assert_array_equal(got, np.hstack([x, 2 * x, np.zeros_like(x)]))
    assert len(recordings) == 1


def test_w8a14_keeps_small_inputs_beside_a_massive_one(kernel_set):
    rng = np.random.default_rng(0)
    weight, x = normal(rng, 64, 576), normal(rng, 8, 576)
    weight[:, :64], x[:, 7] = 0, 300
    ops = CpuOps("int8", 1, kernel_set)
    got = ops.numpy(ops.linear(x, layer(ops, weight, ActivationBits.SENSITIVE)))
    assert relative_error(got, x @ weight.T) < 0.012


@pytest.mark.parametrize("inputs", [576, 896, 2048, 4304])
@pytest.mark.parametrize("size", [30, 300])
def test_outlier_channels_cost_8_bit_activations_little(kernel_set, inputs, size):
    """Three inputs grow and their weights shrink, which leaves the exact result as it was."""
    rng = np.random.default_rng(0)
    weight, x = normal(rng, 64, inputs), normal(rng, 8, inputs)
    wanted = x @ weight.T
    weight[:, [7, 8, 500]] /= size
    x[:, [7, 8, 500]] *= size
    ops = CpuOps("int8", 1, kernel_set)
    got = ops.numpy(ops.linear(x, layer(ops, weight, ActivationBits.MODERATE)))
    assert relative_error(got, wanted) < 0.02


@pytest.mark.parametrize("inputs", [576, 896, 960, 2048, 3072, 4304])
def test_a_massive_input_is_spread_over_the_whole_row(kernel_set, inputs):
    """The other inputs, with a twentieth of the length, are not rounded away. Short sums bound a
    row's norm, so they gain nothing from its being flat.
    """
    rng = np.random.default_rng(0)
    weight, x = normal(rng, 256, inputs), normal(rng, 8, inputs) / np.float32(inputs**0.5)
    ops = CpuOps("int8", 1, kernel_set)
    weights = layer(ops, weight, ActivationBits.MODERATE)
    massive = np.zeros_like(x)
    massive[:, 70] = 20
    both, alone = (ops.numpy(ops.linear(v, weights)) for v in (x + massive, massive))
    assert relative_error(both - alone, x @ weight.T) < (0.3 if ops.stream.has_short_sums else 0.2)


@pytest.mark.parametrize("activation", Activation)
def test_activations_over_their_whole_range(kernel_set, activation):
    x = np.concatenate([np.linspace(-30, 30, 2001), [-1e6, -200, 0, 200, 1e6]], dtype=np.float32)[
        :, None
    ]
    ops = CpuOps("float32", 1, kernel_set)
    identity = layer(ops, np.ones((1, 1), np.float32), ActivationBits.SENSITIVE)
    got = ops.numpy(ops.linear(x, identity, activation=activation))
    np.testing.assert_allclose(got, ACTIVATIONS[activation](x.astype(float)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("activation", Activation)
def test_activations_of_integer_layers_over_their_whole_range(kernel_set, activation):
    x = np.concatenate([np.linspace(-30, 30, 2001), [-1e6, -200, 0, 200, 1e6]], dtype=np.float32)
    ops = CpuOps("int8", 1, kernel_set)
    biases = layer(ops, np.zeros((len(x), 1), np.float32), ActivationBits.SENSITIVE, x)
    got = ops.numpy(ops.linear(np.zeros((1, 1), np.float32), biases, activation=activation))
    np.testing.assert_allclose(
        got[0], ACTIVATIONS[activation](x.astype(float)), atol=1e-4, rtol=2e-5
    )


@ragged
@given(seed=seeds, width=st.integers(2, 700), layer_norm=st.booleans())
def test_norm(kernel_set, seed, width, layer_norm):
    rng = np.random.default_rng(seed)
    x, weight = normal(rng, rng.integers(1, 40), width) + 3, normal(rng, width)
    bias = normal(rng, width) if layer_norm else None
    ops = CpuOps("float32", 3, kernel_set)
    norm = ops.load_norm(weight, bias, 1e-5, layer_norm)
    wanted = plain_norm(x, weight, bias)
    np.testing.assert_allclose(ops.numpy(ops.norm(x, norm)), wanted, atol=1e-4)
    np.testing.assert_allclose(ops.numpy(ops.norm(x, norm, add_to=x.copy())), wanted + x, atol=1e-4)


def plain_rotary(x, rotary, positions):
    """x is [tokens, heads, size]."""
    bands = np.arange(len(rotary.axes))
    first, second = (2 * bands, 2 * bands + 1) if rotary.adjacent else (bands, bands + len(bands))
    angles = positions[rotary.axes].T.astype(np.float32) * rotary.frequencies
    turned = (
        (x[..., first] + 1j * x[..., second])
        * rotary.gain
        * np.exp(1j * angles.astype(float))[:, None]
    )
    out = x.astype(float)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


@pytest.mark.parametrize("exact", [True, False])
@ragged
@given(
    seed=seeds,
    size=st.sampled_from([8, 24, 64, 72, 80, 128, 256, 576]),
    group=st.sampled_from([1, 2, 3, 7]),
)
def test_rotary_and_paged_attention(kernel_set, exact, seed, size, group):
    rng = np.random.default_rng(seed)
    heads, lengths = (
        int(rng.integers(1, 3)),
        rng.choice([1, 5, 16, 33, 255, 257, 600], rng.integers(1, 4)),
    )
    ops = CpuOps("float32" if exact else "int8", int(rng.choice([1, 2, 16])), kernel_set)
    pages = rng.permutation(120).tolist()
    tables = [[pages.pop() for _ in range(-(-length // 16))] for length in lengths]
    sequences = np.repeat(np.arange(len(lengths)), lengths)
    token_indices = np.concatenate([np.arange(length) for length in lengths])
    begins, ends = (
        np.maximum(0, token_indices + 1 - rng.choice([1, 7, 300, 9999])),
        token_indices + 1,
    )
    low, high = np.sort(rng.integers(0, lengths[0] + 1, 2))  # A two-way range.
    begins[low:high], ends[low:high] = np.minimum(begins[low:high], low), high
    bands = int(rng.choice([size // 2, size // 4]))
    axes = rng.integers(0, 4, bands).astype(np.int32)
    rotary = Rotary(rng.random(bands, np.float32), axes, bool(rng.integers(2)), 1.1)
    positions = rng.integers(0, 50_000, (4, len(token_indices))).astype(np.int32)
    gains = [normal(rng, size) if rng.integers(2) else None for _ in "qk"]
    qkv = normal(rng, len(token_indices), (group + 2) * heads * size)

    q, k, v = np.split(qkv.reshape(len(qkv), -1, size), [group * heads, (group + 1) * heads], 1)
    q, k = (
        plain_rotary(x if gain is None else plain_norm(x, gain), rotary, positions)
        for x, gain in zip((q, k), gains, strict=True)
    )
    seen = (
        (sequences[:, None] == sequences)
        & (begins[:, None] <= token_indices)
        & (token_indices < ends[:, None])
    )
    scores = q.swapaxes(0, 1) @ k.repeat(group, 1).transpose(1, 2, 0) * size**-0.5
    sinks, slopes = (
        most * rng.random(group * heads, np.float32) if rng.integers(2) else None
        for most in (6, 0.5)
    )
    terms = ops.load_score_terms(sinks, slopes)
    if slopes is not None:
        scores = scores + slopes[:, None, None] * (token_indices + 1 - ends[:, None])
    scores = np.where(seen, scores, -np.inf)
    tops = scores.max(-1, keepdims=True)
    weights = np.exp(scores - tops)
    totals = weights.sum(-1, keepdims=True)
    if sinks is not None:
        totals += np.exp(sinks[:, None, None] - tops)
    wanted = (weights / totals @ v.repeat(group, 1).swapaxes(0, 1)).swapaxes(0, 1)

    def plan(rows):
        columns = (column[rows].tolist() for column in (sequences, token_indices, begins, ends))
        return ops.plan_attention(AttentionLayout(tables, *columns))

    cache, everything = ops.kv_cache(heads, size, 120), plan(slice(None))
    stale = AttentionLayout([range(120)], [0] * 1920, range(1920), [0] * 1920, [1] * 1920)
    ops.store_kv(
        np.full((1920, qkv.shape[1]), 1e6, np.float32), cache, ops.plan_attention(stale), None
    )
    norms = [None if gain is None else ops.load_norm(gain, None, 1e-5, False) for gain in gains]
    ops.store_kv(qkv, cache, everything, ops.rotation(rotary, positions), *norms)
    queries = qkv[:, : -2 * heads * size]
    got = ops.numpy(ops.attend(queries, cache, everything, size**-0.5, terms))
    assert relative_error(got, wanted.reshape(got.shape)) < (3e-6 if exact else 1e-3)
    for rows in (
        [len(qkv) - 1],
        np.sort(rng.integers(0, len(qkv), 4)),
    ):  # Few rows split their keys.
        alone = ops.numpy(ops.attend(queries[rows], cache, plan(rows), size**-0.5, terms))
        np.testing.assert_array_equal(alone, got[rows])


@pytest.mark.parametrize(
    ("dtype", "poison"), [("float32", np.nan), ("float32", -np.inf), ("int8", np.inf)]
)
def test_a_value_that_is_not_finite_reaches_only_the_rows_that_see_it(kernel_set, dtype, poison):
    """Token 21 shares a page and a tile of rows with tokens before and after its window."""
    ops, count, window = CpuOps(dtype, 2, kernel_set), 40, 4
    begins = [max(0, index + 1 - window) for index in range(count)]
    layout = AttentionLayout([range(3)], [0] * count, range(count), begins, range(1, count + 1))
    plan, cache = ops.plan_attention(layout), ops.kv_cache(1, 24, 3)

    def attend(value):
        qkv = normal(np.random.default_rng(0), count, 3 * 24)
        qkv[21, -1] = value
        ops.store_kv(qkv, cache, plan, None)
        return ops.numpy(ops.attend(qkv[:, :24], cache, plan, 0.2))

    clean, poisoned = attend(0), attend(poison)
    takes_images = (np.arange(count) >= 21) & (np.arange(count) < 21 + window)
    assert np.isnan(poisoned[takes_images]).all()
    np.testing.assert_array_equal(poisoned[~takes_images], clean[~takes_images])
    np.testing.assert_array_equal(attend(0), clean)


def test_flat_attention_on_the_largest_values_does_not_overflow(kernel_set):
    ops, count = CpuOps("int8", 2, kernel_set), 512
    qkv, cache = np.full((count, 3 * 256), -7, np.float32), ops.kv_cache(1, 256, 32)
    layout = AttentionLayout([range(32)], [0] * count, range(count), [0] * count, [count] * count)
    plan = ops.plan_attention(layout)
    ops.store_kv(qkv, cache, plan, None)
    np.testing.assert_allclose(
        ops.numpy(ops.attend(qkv[:, :256], cache, plan, 0.01)), -7, rtol=1e-3
    )


def attend_in_int8(ops, qkv, heads, slices=1):
    """Every token sees every key."""
    size = qkv.shape[1] // (3 * heads)
    parts = [part for part in np.array_split(qkv, slices) if len(part)]
    (cache,) = ops.approximate.quantise_kv([parts], heads)
    results = [
        ops.approximate.attend(part[:, : heads * size], [(cache, len(part))], size**-0.5)
        for part in parts
    ]
    return np.vstack(list(map(ops.numpy, results)))


@ragged
@given(
    seed=seeds,
    size=st.sampled_from([6, 24, 64, 72, 80, 256]),
    count=st.sampled_from([1, 17, 64, 100, 256, 257, 600]),
)
def test_int8_attention(kernel_set, seed, size, count):
    rng = np.random.default_rng(seed)
    qkv = normal(rng, count, 3, 2, size)
    qkv[:, 1:] += 20 * normal(rng, 2, 2, size)  # Offsets of keys and values cost no precision.
    queries, keys, values = qkv.astype(float).transpose(1, 2, 0, 3)
    scores = queries @ keys.swapaxes(1, 2) * size**-0.5
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    wanted = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1).reshape(count, -1)
    qkv = qkv.reshape(count, -1)
    got = attend_in_int8(CpuOps("int8", 1, kernel_set), qkv, 2)
    np.testing.assert_allclose(got, wanted, atol=0.12)
    assert np.abs(got - wanted).mean() < 0.012
    np.testing.assert_array_equal(attend_in_int8(CpuOps("int8", 3, kernel_set), qkv, 2, 7), got)


@pytest.mark.parametrize("sharpness", [0, 30, 3000])
def test_int8_attention_from_flat_to_one_hot(kernel_set, sharpness):
    keys, values = normal(np.random.default_rng(0), 2, 300, 64)
    qkv = np.hstack([keys * sharpness, keys, values])
    wanted = values if sharpness else np.broadcast_to(values.mean(0), values.shape)
    ops = CpuOps("int8", 2, kernel_set)
    half_a_step = 0.033 if ops.stream.has_short_sums else 0.02
    np.testing.assert_allclose(attend_in_int8(ops, qkv, 1), wanted, atol=half_a_step)


def test_int8_attention_counts_weights_that_round_to_zero(kernel_set):
    """One key has a thousand times the weight of each of the 255 others."""
    qkv = np.zeros((256, 3, 64), np.float32)
    qkv[:, 0, 0], qkv[0, 1, 0], qkv[0, 2] = 8, math.log(1000), 1
    got = attend_in_int8(CpuOps("int8", 1, kernel_set), qkv.reshape(256, -1), 1)
    np.testing.assert_allclose(got, 1000 / 1255, atol=0.02)


def test_int8_attention_keeps_the_sequences_of_a_batch_apart(kernel_set):
    rng = np.random.default_rng(0)
    ops, pieces = CpuOps("int8", 3, kernel_set), [normal(rng, n, 3 * 48) for n in (300, 1, 77)]
    caches = ops.approximate.quantise_kv([[piece] for piece in pieces], 2)
    runs = list(zip(caches, map(len, pieces), strict=True))
    got = ops.numpy(ops.approximate.attend(np.vstack(pieces)[:, :48], runs, 24**-0.5))
    np.testing.assert_array_equal(got, np.vstack([attend_in_int8(ops, p, 2) for p in pieces]))
    with pytest.raises(ValueError, match="do not cover"):
        ops.approximate.attend(np.vstack(pieces)[:, :48], runs[:2], 1)


@ragged
@given(
    seeds,
    st.lists(st.integers(1, 90), min_size=1, max_size=3),
    st.integers(1, 3),
    st.integers(1, 70),
)
def test_relative_attention(kernel_set, seed, lengths, heads, size):
    rng = np.random.default_rng(seed)
    ops, longest = CpuOps("float32", 2, kernel_set), max(lengths)
    qkv = normal(rng, sum(lengths), 3 * heads * size)
    positions, biases = normal(rng, 2 * longest - 1, heads * size), normal(rng, 1, heads * size)
    got = ops.numpy(ops.attend_relative(qkv, positions, biases, lengths, heads))
    wanted = []
    for own in np.split(qkv.astype(float), np.cumsum(lengths)[:-1]):
        queries, keys, values = own.reshape(-1, 3, heads, size).swapaxes(0, 1)
        distances = np.subtract.outer(range(len(own)), range(len(own)))
        table = positions[longest - 1 - distances].reshape(len(own), len(own), heads, size)
        scores = np.einsum("qhs,khs->qhk", queries, keys)
        scores += np.einsum("qhs,qkhs->qhk", queries + biases.reshape(heads, size), table)
        weights = np.exp(scores / size**0.5)
        wanted.append(np.einsum("qhk,khs->qhs", weights / weights.sum(2, keepdims=True), values))
    np.testing.assert_allclose(got, np.vstack(wanted).reshape(got.shape), atol=1e-4)


@ragged
@given(seeds, st.integers(1, 70), st.integers(1, 9), st.sampled_from(list(ACTIVATIONS)))
def test_depthwise(kernel_set, seed, width, taps, activation):
    rng = np.random.default_rng(seed)
    ops, x, weights = (
        CpuOps("float32", 2, kernel_set),
        normal(rng, 9, width),
        normal(rng, taps + 1, width),
    )
    sources = rng.integers(-1, 9, (13, taps), np.int32)
    sums = (x[sources] * weights[:-1] * (sources >= 0)[..., None]).sum(1, float) + weights[-1]
    got = ops.numpy(ops.depthwise(x, weights, sources, activation))
    np.testing.assert_allclose(got, ACTIVATIONS[activation](sums), atol=1e-4)


def test_wrong_shapes_and_indices_are_refused(kernel_set):
    ops, x = CpuOps("int8", 1, kernel_set), np.zeros((1, 48), np.float32)
    cache = ops.kv_cache(1, 16, 2)
    with pytest.raises(ValueError, match="wrong width"):
        ops.linear(x, layer(ops, np.ones((4, 47), np.float32), ActivationBits.MODERATE))
    with pytest.raises(ValueError, match="wrong type"):
        ops.linear(
            x.astype(float), layer(ops, np.ones((4, 48), np.float32), ActivationBits.MODERATE)
        )
    with pytest.raises(ValueError, match="outside the cache"):
        ops.store_kv(x, cache, ops.plan_attention(AttentionLayout([[2]], [0], [0], [0], [1])), None)
        ops.synchronize()
    with pytest.raises(ValueError, match="outside the page table"):
        ops.attend(x, cache, ops.plan_attention(AttentionLayout([[1]], [0], [0], [0], [33])), 1)
        ops.synchronize()


def test_the_self_check_passes(kernel_set):
    assert _kernels.self_check(kernel_set, 100) == ""
