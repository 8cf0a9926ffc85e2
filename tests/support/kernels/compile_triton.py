"""Compiles every launch that real models make, with no GPU and no driver.

    python compile_triton.py sm_80 | sm_89 | sm_90 | gfx942  bfloat16 | float32  [widest]

Prints each kernel's name and shared memory. The real launchers choose the tiles.
"""

import sys
from types import SimpleNamespace

import numpy as np
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from glisk.backends.ops import AttentionLayout, Rotary, StateRun
from glisk.backends.sources import Activation, DeltaShape, DeltaSource, Routing
from glisk.backends.torch.handles import TorchExperts, WeightMatrix
from glisk.backends.torch.ops import TorchOps
from glisk.utils.floats import QuantFormat

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# Query heads, KV heads, head size, rotary bands, position axes, norms on heads.
DECODERS = {
    "SmolVLM-256M": (9, 3, 64, 32, 1, False),
    "Qwen2.5-VL-7B": (28, 4, 128, 64, 3, False),
    "Qwen3-VL-2B": (16, 8, 128, 64, 3, True),
    "Qwen3.5-9B": (16, 4, 256, 32, 3, True),
    "Gemma-3-4B": (8, 4, 256, 128, 1, True),
}
TOWERS = {
    "SmolVLM-256M": (12, 12, 64, 0, 0, False),
    "Gemma 3, Qwen3-VL-8B": (16, 16, 72, 36, 2, False),
    "Qwen2.5-VL": (16, 16, 80, 40, 2, False),
}
TARGET, DTYPE, *ONLY_WIDEST = sys.argv[1:]
run, seen = JITFunction.run, set()


def compile_only(kernel, *values, grid, warmup, **named):
    compiled = run(kernel, *values, grid=grid, warmup=True, **named)
    if compiled.hash in seen:
        return
    seen.add(compiled.hash)
    if "ptx" in compiled.asm:
        assert compiled.asm["cubin"]
        assert "cos.approx" not in compiled.asm["ptx"], "large positions need an exact cosine"
    else:
        assert compiled.asm["hsaco"]
        assert "v_cos_f32" not in compiled.asm["amdgcn"], "large positions need an exact cosine"
    print(kernel.__name__, compiled.metadata.shared)


def weights(outputs, inputs, coding=None, group=32, bias=False):
    """Its memory is never touched."""
    offsets = torch.empty(outputs, dtype=getattr(torch, DTYPE)) if bias else None
    if coding is None:
        return WeightMatrix(torch.empty(outputs, inputs, dtype=getattr(torch, DTYPE)), offsets)
    values = torch.empty(outputs, inputs * coding.bits // 8, dtype=torch.uint8)
    kind = torch.float16 if coding.bits == 4 else torch.float32
    scales = torch.empty(outputs, inputs // group, dtype=kind)
    return WeightMatrix(values, offsets, scales, scales if coding.factors == 2 else None, coding)


def mixture(ops, tokens, count, top_k, routing, coding=None):
    gate_up, down = (weights(count * 1536, inputs, coding, 128) for inputs in (1536, 768))
    each = torch.empty(count)
    experts = TorchExperts(gate_up, down, range(count), Activation.SILU, top_k, routing, each, each)
    x = ops.empty(tokens, 1536)
    ops.add_experts(x, torch.empty(tokens, count), experts, x)


def attention(ops, shape, sequences, terms=None, *, latent=False):
    query_heads, heads, size, bands, axes, norms = shape
    count, cache = len(sequences), ops.kv_cache(heads, size, 1, keys_are_values=latent)
    zeros, qkv = [0] * count, ops.empty(count, (query_heads + 2 * heads) * size)
    plan = ops.plan_attention(AttentionLayout([[0]] * count, sequences, zeros, zeros, zeros))
    rotary = Rotary(np.ones(bands, np.float32), np.zeros(bands, np.int32))
    rotation = ops.rotation(rotary, np.zeros((axes, count))) if bands else None
    norm = ops.load_norm(np.ones(size), None, 1e-6, False) if norms else None
    ops.store_kv(qkv, cache, plan, rotation, norm, norm)
    if norm:
        ops.norm_heads(qkv, norm, rotation)
    ops.attend(qkv[:, : query_heads * size], cache, plan, 0.1, terms)


def widest_heads(ops):
    """Gemma 4's and Kimi-VL's, which come nearest to the limit of shared memory."""
    for sequences in ([0] * 256, [0]):
        attention(ops, (8, 1, 512, 256, 1, True), sequences)
        attention(ops, (16, 1, 576, 32, 1, False), sequences, latent=True)


def main():
    JITFunction.run = compile_only
    driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: TARGETS[TARGET],
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    ops = TorchOps("cpu", DTYPE, "triton")
    widest_heads(ops)
    if ONLY_WIDEST:
        return
    for shape in TOWERS.values():
        attention(ops, shape, [0] * 256)
    for shape in DECODERS.values():
        attention(ops, shape, [0] * 256)
        attention(ops, shape, [0])
    attention(ops, DECODERS["Qwen3-VL-2B"], list(range(32)))
    attention(ops, DECODERS["SmolVLM-256M"], [0], ops.load_score_terms(np.ones(9), np.ones(9)))
    for width, layer_norm in [(1152, True), (2560, False), (6912, True), (8192, False)]:
        x = ops.empty(2, width)
        norm = ops.load_norm(
            np.ones(width), np.ones(width) if layer_norm else None, 1e-6, layer_norm
        )
        ops.norm(x, norm, add_to=x if width == 2560 else None)
    shape = DeltaShape(16, 32, 128, 128, 4)  # Qwen3.5-9B
    norm, heads = ops.load_norm(np.ones(128), None, 1e-6, False), np.ones(32)
    layer = ops.load_delta(DeltaSource(shape, np.ones((4, shape.channels)), heads, heads), norm)
    x, states = ops.empty(2, shape.channels + 32 * 130), ops.state_cache(shape.state_values, 1)
    ops.delta_rule(x, layer, states, ops.plan_states([StateRun(2, None, 0)]))
    for activation in Activation:
        ops.kernels.act_and_mul(ops.empty(2, 2 * 18944), activation)
    for tokens, matrix in [
        (
            1,
            weights(4608, 3584, QuantFormat.INT4_WITH_MINIMUMS, 128, bias=True),
        ),  # Qwen2.5-VL's AWQ
        (256, weights(2048, 6144, QuantFormat.INT4_WITH_MINIMUMS)),  # Qwen3-VL's Q4_K
        (1, weights(2560, 2048, QuantFormat.INT4)),  # Gemma 3's Q4_0
        (256, weights(4096, 2048, QuantFormat.E4M3, 128)),
        (1, weights(4096, 2048, QuantFormat.E5M2, 2048)),
    ]:
        ops.kernels.linear(ops.empty(tokens, matrix.inputs), matrix)
    mixture(ops, 1, 128, 8, Routing())
    mixture(ops, 512, 128, 8, Routing())
    everything = Routing(sigmoid=True, scales_input=True, groups=8, top_groups=4)
    mixture(ops, 1, 64, 6, everything, QuantFormat.E4M3)


if __name__ == "__main__":
    main()
