"""Each Triton kernel against a dense reference: interpreted, or on a GPU with --gpu.

The interpreter's bfloat16 arithmetic is wrong, so that type is run only on a GPU.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.checkpoints.oracle import assert_matches, greedy, oracle_for
from support.engines import runtime_of
from support.kernels import delta
from support.kernels.triton_checks import TOLERANCES, assert_close, each_dtype, noise, triton_ops
from support.media.visual import picture, user
from support.paths import SUPPORT

from glisk.backends.ops import AttentionLayout, Rotary
from glisk.backends.sources import Activation
from glisk.backends.torch import plain
from glisk.backends.torch.graphs import GraphRunner
from glisk.models.layers.rotary import chunked, interleaved

attention = pytest.importorskip("glisk.backends.torch.kernels.attention")
pytest_generate_tests = each_dtype


@pytest.fixture
def ops(torch_device, dtype):
    return triton_ops(torch_device, dtype)


def rms(ops, width, eps=1e-5):
    return ops.load_norm(1 + torch.randn(width).numpy() / 4, None, eps, False)


def causal(start, stop, window=10**6, bidirectional=range(0)):
    """(place, begin, end) for each query."""
    return [
        (t, min(max(0, t + 1 - window), bidirectional.start), bidirectional.stop)
        if t in bidirectional
        else (t, max(0, t + 1 - window), t + 1)
        for t in range(start, stop)
    ]


BATCHES = {
    "prefill beside decode": [causal(0, 37), causal(140, 141), causal(50, 53), causal(0, 1)],
    "window": [causal(100, 170, 20), causal(200, 201, 33)],
    "range longer than a tile": [causal(3, 160, bidirectional=range(10, 150)), causal(9, 10)],
    "range longer than the window": [causal(60, 130, 16, range(70, 120))],
    "long decodes": [causal(700, 701), causal(0, 1), causal(400, 401, 150)],
    "tower windows": [[(t, t // 36 * 36, min(t // 36 * 36 + 36, 150)) for t in range(150)]],
}


def check_attention(
    ops, batch, query_heads, heads, size, *, sinks=False, slopes=False, latent=False
):
    given = [
        np.linspace(0.1, most, query_heads) if on else None
        for on, most in [(sinks, 5), (slopes, 0.3)]
    ]
    terms = ops.load_score_terms(*given)
    lengths = [max(end for *_, end in queries) for queries in batch]
    free = np.random.default_rng(0).permutation(sum(lengths) // 16 + len(batch) + 2).tolist()
    cache = ops.kv_cache(heads, size, len(free), keys_are_values=latent).fill_(torch.nan)
    tables = [[free.pop() for _ in range(-(-length // 16))] for length in lengths]
    qkv = noise(ops, sum(map(len, batch)), query_heads * size + 8)[:, :-8]
    expected, rows = [], iter(qkv.double())
    for queries, table, length in zip(batch, tables, lengths, strict=True):
        stored = noise(ops, len(cache), length, heads, size)
        cache.flatten(1, 2)[:, [table[t // 16] * 16 + t % 16 for t in range(length)]] = stored
        keys, values = stored[[0, -1]].double().repeat_interleave(query_heads // heads, 2)
        for _, begin, end in queries:
            query = next(rows).view(-1, size)[:query_heads]
            scores = torch.einsum("hd,khd->hk", query, keys[begin:end]) * 0.25
            if slopes:
                scores += terms.slopes[:, None] * torch.arange(
                    begin - end + 1, 1, device=ops.device
                )
            if sinks:
                scores = torch.cat([scores, terms.sinks[:, None]], 1)
            weights = scores.softmax(1)[:, : end - begin]
            expected.append(torch.einsum("hk,khd->hd", weights, values[begin:end]))
    sequences = [number for number, queries in enumerate(batch) for _ in queries]
    columns = zip(*(query for queries in batch for query in queries), strict=True)
    plan = ops.plan_attention(AttentionLayout(tables, sequences, *columns))
    ours = ops.attend(qkv, cache, plan, 0.25, terms)
    assert_close(ops, ours, torch.stack(expected).flatten(1))


@pytest.mark.parametrize("batch", BATCHES)
def test_attention(ops, batch):
    check_attention(ops, BATCHES[batch], 3, 1, 32)


@pytest.mark.parametrize("term", ["sinks", "slopes"])
@pytest.mark.parametrize("batch", ["window", "long decodes"])
def test_sinks_and_alibi(ops, batch, term):
    check_attention(ops, BATCHES[batch], 4, 2, 16, **{term: True})


def test_a_latent_head(ops):
    check_attention(ops, [causal(30, 34), causal(9, 10)], 4, 1, 576, latent=True)


def test_the_card_decides_how_keys_are_split(monkeypatch):
    cards = [SimpleNamespace(multi_processor_count=count) for count in (132, 304)]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: cards[device.index])
    monkeypatch.setattr(attention, "busy_programs", attention.busy_programs.__wrapped__)
    h100, mi300 = torch.device("cuda:0"), torch.device("cuda:1")
    assert [attention.splits_for(runs, 8, h100) for runs in (1, 8, 32)] == [32, 4, 1]
    assert [attention.splits_for(runs, 8, mi300) for runs in (1, 8, 32)] == [32, 9, 2]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernels", ["triton", "plain"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["key", "value", "latent"])
def test_what_is_not_finite_reaches_only_the_rows_that_see_it(
    torch_device, dtype, kernels, poison, where
):
    ops, size = triton_ops(torch_device, dtype, kernels), 24
    places, begins, ends = zip(*causal(0, 9, window=3), strict=True)
    plan = ops.plan_attention(AttentionLayout([[0]], [0] * 9, places, begins, ends))
    clean = noise(ops, 9, 3 * size)
    spoilt = clean.clone()
    spoilt.view(9, 3, size)[4, 2 if where == "value" else 1] = poison
    results = []
    for qkv in (clean, spoilt):
        cache = ops.kv_cache(1, size, 1, keys_are_values=where == "latent")
        ops.store_kv(qkv, cache, plan, None)
        results.append(ops.attend(qkv[:, :size], cache, plan, 0.2))
    expected, ours = results
    assert ours[4:7].isnan().all()
    assert torch.equal(ours[[0, 1, 2, 3, 7, 8]], expected[[0, 1, 2, 3, 7, 8]])


@pytest.mark.parametrize("size", [24, 64, 72, 80, 128, 256, 512])
def test_head_sizes(ops, size):
    check_attention(ops, [[(t, 0, n) for t in range(n)] for n in (70, 9)], 2, 2, size)


@pytest.mark.parametrize(
    ("axes", "adjacent", "norms", "before_norm"),
    [
        (None, False, False, False),
        (chunked([20]), False, True, False),
        (interleaved([8, 6, 6]), False, True, False),
        (chunked([2, 3, 4]), True, False, False),
        (interleaved([3, 2, 2]), False, True, False),
        (chunked([5, 5, 5, 5]), False, True, True),
    ],
)
def test_rotary_and_the_write(ops, axes, adjacent, norms, before_norm):
    size, token_indices, table = 40, [14, 15, 16, 17, 40], [2, 0, 3]
    qkv, positions = noise(ops, 5, 20 * size), np.random.default_rng(0).integers(0, 300, (4, 5))
    both = [rms(ops, size) if norms else None for _ in "qk"]
    expected = qkv.double().view(5, 20, size).cpu().clone()

    def normalise():
        for x, how in zip((expected[:, :14], expected[:, 14:17]), both * norms, strict=norms):
            x *= how.weight.cpu() / (x.square().mean(2, keepdim=True) + how.eps).sqrt()

    rotation = None
    if not before_norm:
        normalise()
    if axes is not None:
        frequencies = 0.7 ** np.arange(len(axes), dtype=np.float32)
        rotation = ops.rotation(Rotary(frequencies, axes, adjacent, 1.1, before_norm), positions)
        for band, axis in enumerate(axes):
            pair = [2 * band, 2 * band + 1] if adjacent else [band, band + len(axes)]
            turn = 1.1 * torch.tensor(np.exp(1j * positions[axis] * frequencies[band]))
            turned = torch.view_as_complex(expected[:, :17, pair].contiguous()) * turn[:, None]
            expected[:, :17, pair] = torch.view_as_real(turned)
    if before_norm:
        normalise()
    if norms:
        alone = qkv.clone()[:, : 14 * size]
        ops.norm_heads(alone, both[0], rotation)
        assert_close(ops, alone.cpu(), expected[:, :14].flatten(1))
    cache = ops.kv_cache(3, size, 4).zero_()
    plan = ops.plan_attention(AttentionLayout([table], [0] * 5, token_indices, [0] * 5, [1] * 5))
    ops.store_kv(qkv, cache, plan, rotation, *both)
    written = torch.zeros(2, 64, 3, size, dtype=torch.double)
    written[:, [46, 47, 0, 1, 56]] = torch.stack([expected[:, 14:17], expected[:, 17:]])
    assert_close(ops, qkv.view(5, 20, size)[:, :14].cpu(), expected[:, :14])
    assert_close(ops, cache.flatten(1, 2).cpu(), written)


def test_rotary_at_a_far_position(ops):
    """A card's fast cosine is right only for small angles. The reference takes float32's angles."""
    positions = np.array([[99_999, 100_000, 1_000_000]])
    frequencies = 1e6 ** -(np.arange(64, dtype=np.float32) / 64)
    rotation = ops.rotation(Rotary(frequencies, chunked([64])), positions)
    x = noise(ops, 3, 128)
    normed = x.double().cpu() / x.double().cpu().square().mean(1, keepdim=True).sqrt()
    angles = torch.tensor(positions.T.astype(np.float32) * frequencies).double()
    turned = torch.complex(*normed.chunk(2, 1)) * torch.exp(1j * angles)
    ops.norm_heads(x, ops.load_norm(np.ones(128), None, 1e-12, False), rotation)
    assert_close(ops, x.cpu(), torch.cat([turned.real, turned.imag], 1))


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("width", [7, 64, 1152])
def test_norm_with_residual(ops, width, layer_norm):
    x, residual = noise(ops, 3, width + 5)[:, 5:] + 1, noise(ops, 3, 2 * width)[:, :width]
    weight, bias = torch.randn(2, width)
    how = ops.load_norm(weight.numpy(), bias.numpy() if layer_norm else None, 1e-3, layer_norm)
    y = x.double().cpu() - layer_norm * x.double().mean(1, keepdim=True).cpu()
    y = y / (y.square().mean(1, keepdim=True) + 1e-3).sqrt() * weight + layer_norm * bias
    assert_close(ops, ops.norm(x, how).cpu(), y)
    y += residual.cpu()
    ops.norm(x, how, add_to=residual)
    assert_close(ops, residual.cpu(), y)


@pytest.mark.parametrize("activation", Activation)
def test_gated_activation(ops, activation):
    x = 3 * noise(ops, 3, 2 * 1100)
    expected = plain.ACTIVATIONS[activation](x[:, :1100].double()) * x[:, 1100:]
    assert_close(ops, ops.kernels.act_and_mul(x, activation), expected)


@pytest.mark.parametrize("seed", range(2))
def test_delta_rule(ops, seed):
    assert delta.error(ops, np.random.default_rng(seed)) < TOLERANCES[ops.dtype]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3", "qwen3_5", "ernie4_5_vl_moe"])
def test_a_model_end_to_end_with_replayed_steps(load, tiny, torch_device, monkeypatch, family):
    """Without a GPU, a replay calls the step again on the graph's own padded buffers."""
    monkeypatch.setenv("GLISK_KERNELS", "triton")
    llm = load(family, device=torch_device, dtype="float32", max_num_batched_tokens=32)
    ops = runtime_of(llm).runner.ops
    if torch_device != "cuda":
        ops.graphs = GraphRunner(lambda: lambda step: step)
        monkeypatch.setattr("glisk.backends.torch.kernels.attention.MAX_SPLITS", 2)
    cases = [([picture(90, 60), "?"], 3), (["a"], 5), (["b"], 5)]
    if family in ("qwen3_5", "ernie4_5_vl_moe"):  # Their kernels go token by token.
        cases = [(["a"], 3)]
    outputs = llm.chat([user(*parts) for parts, _ in cases], [greedy(n) for _, n in cases])
    for output, (parts, steps) in zip(outputs, cases, strict=True):
        assert_matches(output, oracle_for(tiny(family)).answer(parts, steps), 0.002)
    assert ops.graphs._graphs


def compile_kernels(cache, *words):
    """In a process of its own, because the interpreter is chosen when Triton is imported."""
    environment = {"TRITON_CACHE_DIR": str(cache), **os.environ, "TRITON_INTERPRET": "0"}
    script = SUPPORT / "kernels/compile_triton.py"
    done = subprocess.run(
        [sys.executable, script, *words], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return [line.split() for line in done.stdout.splitlines()]


def test_the_widest_heads_fit_a_consumer_card_in_float32(tmp_path):
    compiled = compile_kernels(tmp_path, "sm_89", "float32", "widest")
    assert max(int(shared) for name, shared in compiled if name == "_attend") <= 99 * 1024


# Compute capability 8.6 and 8.9 give a program 99 KiB, and 8.0 gives 163.
@pytest.mark.parametrize(("target", "kibibytes"), [("sm_80", 99), ("sm_90", 227), ("gfx942", 64)])
def test_every_kernel_compiles_for_real_shapes(target, kibibytes, tmp_path):
    compiled = compile_kernels(tmp_path, target, "bfloat16")
    sources = "".join(p.read_text() for p in Path(plain.__file__).parent.glob("kernels/*.py"))
    launched = re.findall(r"@triton\.jit.*\ndef (\w+)\([^)]*\) -> None", sources)
    assert {name for name, _ in compiled} == set(launched)
    assert max(int(shared) for _, shared in compiled) <= kibibytes * 1024
