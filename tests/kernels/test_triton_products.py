"""Products by 4-bit and FP8 weights, and mixtures of experts, against dense references in float64.

Each runs in Triton (interpreted, or on a GPU with --gpu) and as its plain twin.
"""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.kernels.triton_checks import assert_close, each_dtype, noise, triton_ops

from glisk.backends.sources import (
    Activation,
    ActivationBits,
    EmbeddingSource,
    ExpertsSource,
    LinearSource,
    MlpWeights,
    Routing,
)
from glisk.utils.floats import QuantFormat, from_float8

pytest.importorskip("triton")
# The interpreter warns of infinities, and rows that nobody writes may hold them.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
pytest_generate_tests = each_dtype
EXPONENT_BITS = {QuantFormat.E4M3: 4, QuantFormat.E5M2: 5}


@pytest.fixture(params=["triton", "plain"])
def ops(request, torch_device, dtype):
    return triton_ops(torch_device, dtype, request.param)


def source_of(weights, bias=None, coding=None, rows=None, gated=False):
    outputs, inputs = weights.shape
    return LinearSource(
        *("", inputs, outputs // (1 + gated), gated, lambda: [weights.astype(np.float32)], bias),
        ActivationBits.SENSITIVE,
        coding=coding,
        codes=lambda: np.array_split(rows.astype(np.float32), 2),
    )


def random_layer(rng, coding, outputs, inputs, group=32, bias=False, gated=False):
    """Returns a source, with its weights and bias in float64. Its results are near 1 in size."""
    offsets = rng.standard_normal(outputs, np.float32) if bias else None
    rows = None
    if coding is None:
        weights = rng.standard_normal((outputs, inputs)) / inputs**0.5
    else:
        if coding.bits == 4:
            codes = rng.integers(16, size=(outputs, inputs))
            numbers = codes - 8 * (coding is QuantFormat.INT4)
        else:
            codes = rng.integers(120, size=(outputs, inputs)) + 128 * rng.integers(2, size=inputs)
            numbers = from_float8(codes, EXPONENT_BITS[coding]).astype(np.float64)
        scales = rng.uniform(0.5, 1.5, (outputs, inputs // group)) / numbers.std() / inputs**0.5
        factors = [scales, scales * rng.uniform(6, 9, scales.shape)][: coding.factors]
        weights = numbers * scales.repeat(group, 1) - sum(m.repeat(group, 1) for m in factors[1:])
        rows = np.concatenate([codes, *(kind.repeat(group // 32, 1) for kind in factors)], 1)
    source = source_of(weights, offsets, coding, rows, gated)
    return source, torch.tensor(weights), torch.tensor(offsets if bias else 0.0).double()


@pytest.mark.parametrize("coding", QuantFormat)
@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "group", "bias"),
    [(1, 40, 352, 32, False), (17, 8, 1024, 512, True), (70, 130, 96, 32, True)],
)
def test_a_product_by_codes(ops, coding, tokens, outputs, inputs, group, bias):
    rng = np.random.default_rng(0)
    source, weights, offsets = random_layer(rng, coding, outputs, inputs, group, bias)
    layer, x = ops.load_linear(source), noise(ops, tokens, inputs + 3)[:, 3:]
    expected = x.double().cpu() @ weights.T + offsets
    assert_close(ops, ops.linear(x, layer).cpu(), expected)
    residual = noise(ops, tokens, outputs)
    expected += residual.cpu()
    ops.linear(x, layer, add_to=residual)
    assert_close(ops, residual.cpu(), expected)
    (held,) = layer.parts
    assert held.values.nbytes == outputs * inputs * coding.bits // 8
    assert held.scales.shape == (outputs, inputs // group)


@pytest.mark.parametrize("coding", EXPONENT_BITS)
def test_every_float8_code(ops, coding):
    """Each output has one code, so the results are exact."""
    codes = np.zeros((256, 32), np.uint8)
    codes[:, 0] = range(256)
    numbers = from_float8(codes, EXPONENT_BITS[coding])
    source = source_of(numbers, None, coding, np.concatenate([codes, np.ones((256, 1))], 1))
    ours = ops.linear(ops.tensor(np.ones((1, 32))), ops.load_linear(source))
    np.testing.assert_array_equal(ops.numpy(ours)[0], numbers[:, 0])


def test_a_layer_whose_parts_differ(ops):
    rng = np.random.default_rng(0)
    made = [random_layer(rng, coding, 24, 64, bias=True) for coding in (QuantFormat.INT4, None)]
    parts, weights, biases = zip(*made, strict=True)
    layer = ops.load_linear(replace(source_of(torch.cat(weights).numpy()), parts=parts))
    x = noise(ops, 3, 64)
    expected = x.double().cpu() @ torch.cat(weights).T + torch.cat(biases)
    assert_close(ops, ops.linear(x, layer).cpu(), expected)
    assert [part.coding for part in layer.parts] == [QuantFormat.INT4, None]


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_of_codes(ops, tied):
    source, weights, _ = random_layer(
        np.random.default_rng(0), QuantFormat.INT4_WITH_MINIMUMS, 9, 64
    )
    stored = EmbeddingSource(9, 64, source.blocks, None, None, source.coding, source.codes)
    table = ops.load_table(stored, ops.load_linear(source) if tied else None)
    assert table.values.nbytes == 9 * 32
    assert_close(ops, ops.lookup(table, [8, 0, 8], 3).cpu(), 3 * weights[[8, 0, 8]])


class Mixture:
    """Random experts, and what they give when each token is worked out alone."""

    WIDTH, INNER = 64, 32

    def __init__(self, count, top_k, routing, codings=(None,), bias=False):
        rng = np.random.default_rng(0)
        self.top_k, self.routing = top_k, routing
        self.biases = rng.uniform(0, 0.1, count).astype(np.float32)
        self.gains = rng.uniform(0.5, 1, count).astype(np.float32)
        self.layers = [
            (
                random_layer(rng, coding, 2 * self.INNER, self.WIDTH, 32 << i % 2, bias, True),
                random_layer(rng, coding, self.WIDTH, self.INNER, 32, bias),
            )
            for i, coding in enumerate((codings * count)[:count])
        ]

    def source(self, ops, held):
        mlps = [MlpWeights(*(ops.load_linear(s) for s, *_ in self.layers[i])) for i in held]
        given = (Activation.SILU, self.top_k, self.biases, self.gains, self.routing, held.start)
        return ExpertsSource(mlps, *given)

    def choose(self, logits):
        routing = self.routing
        probabilities = (logits.sigmoid() if routing.sigmoid else logits.softmax(0)).numpy()
        scores = probabilities + self.biases
        groups = np.split(np.arange(len(scores)), routing.groups)
        groups.sort(key=lambda group: -sum(sorted(scores[group])[-2:]))
        open_to_it = sorted(np.concatenate(groups[: routing.top_groups]))
        chosen = sorted(open_to_it, key=lambda number: -scores[number])[: self.top_k]
        total = probabilities[chosen].sum() if routing.normalises else 1
        return {number: probabilities[number] / total * self.gains[number] for number in chosen}

    def result(self, x, logits, held):
        total = torch.zeros_like(x)
        for number, weight in self.choose(logits).items():
            (_, first, first_bias), (_, second, second_bias) = self.layers[number]
            before, after = (weight, 1) if self.routing.scales_input else (1, weight)
            gate, up = (first @ (x * before) + first_bias).chunk(2)
            total += (
                (number in held) * after * (second @ (gate * gate.sigmoid() * up) + second_bias)
            )
        return total

    def check(self, ops, logits, held=None):
        """Rows whose logits are not finite may give anything, but must not touch the others."""
        held = held or range(len(self.layers))
        experts = ops.load_experts(self.source(ops, held))
        x = noise(ops, len(logits), self.WIDTH)
        residual = noise(ops, len(logits), self.WIDTH + 8)[:, 8:]
        audio = logits.isfinite().all(1)
        rows = zip(x.double().cpu()[audio], logits.double()[audio], strict=True)
        expected = residual.cpu()[audio] + torch.stack([self.result(*row, held) for row in rows])
        ops.add_experts(x, logits.to(ops.device), experts, residual)
        assert_close(ops, residual.cpu()[audio], expected)
        return experts


@pytest.mark.parametrize(
    ("count", "top_k", "routing"),
    [
        (6, 2, Routing()),
        (5, 5, Routing(normalises=False)),
        (4, 1, Routing(sigmoid=True, normalises=False, scales_input=True)),
        (12, 3, Routing(sigmoid=True, groups=4, top_groups=2)),
        (3, 2, Routing(groups=3, top_groups=2)),
    ],
)
def test_each_way_of_routing(ops, count, top_k, routing):
    Mixture(count, top_k, routing, bias=True).check(ops, torch.randn(4, count))


@pytest.mark.parametrize("tokens", [20, 67])
def test_an_expert_with_more_than_a_tile_of_rows(ops, monkeypatch, tokens):
    monkeypatch.setattr("glisk.backends.torch.kernels.experts.BLOCK_CHOICES", 16)
    logits = torch.randn(tokens, 4) + torch.tensor([0, -9, 9, 0])
    Mixture(4, 2, Routing()).check(ops, logits)


def test_of_equal_experts_the_first_are_chosen(ops):
    mixture = Mixture(6, 2, Routing(groups=3, top_groups=2))
    mixture.biases[:] = 0
    mixture.check(ops, torch.zeros(1, 6))


@pytest.mark.parametrize("held", [range(3), range(3, 5), range(5, 6)])
def test_a_run_of_the_experts(ops, held):
    Mixture(6, 2, Routing()).check(ops, torch.randn(4, 6), held)


def test_logits_that_are_not_finite_spoil_only_their_token(ops):
    logits = torch.randn(5, 6)
    logits[0], logits[2, 1], logits[3] = torch.nan, torch.inf, -torch.inf
    Mixture(6, 3, Routing(groups=3, top_groups=2)).check(ops, logits)


@pytest.mark.parametrize(
    "codings", [*((coding,) for coding in QuantFormat), (QuantFormat.INT4, None)]
)
def test_experts_of_codes(ops, codings):
    experts = Mixture(3, 2, Routing(), codings).check(ops, torch.randn(2, 3))
    assert experts.gate_up.coding == experts.down.coding == codings[-1]


def test_stacked_experts_keep_none_of_their_matrices(torch_device):
    ops = triton_ops(torch_device, "float32")
    source = Mixture(3, 2, Routing()).source(ops, range(3))
    matrices = [weakref.ref(layer.parts[0].values) for mlp in source.mlps for layer in mlp]
    experts = ops.load_experts(source)
    del source
    assert experts.down.values.shape == (3 * Mixture.WIDTH, Mixture.INNER)
    assert not any(matrix() is not None for matrix in matrices)
