"""Compiles every launch that real models make, in bfloat16, with no GPU and no driver.

    python compile_triton.py CAPABILITY

Prints each kernel's name and shared memory. The real launchers choose the tiles.
"""

import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime import JITFunction

from glisk.backends.ops import AttentionLayout, Rotary, StateRun
from glisk.backends.sources import Activation, DeltaShape, DeltaSource
from glisk.backends.torch.ops import TorchOps

# Query heads, KV heads, head size, rotary bands, position axes, norms on heads.
DECODERS = {
    "SmolVLM-256M": (9, 3, 64, 32, 1, False),
    "Qwen2.5-VL-7B": (28, 4, 128, 64, 3, False),
    "Qwen3-VL-2B": (16, 8, 128, 64, 3, True),
    "Qwen3.5-9B": (16, 4, 256, 32, 3, True),
    "Gemma-3-4B": (8, 4, 256, 128, 1, True),
    "Gemma-4-E2B": (8, 1, 512, 256, 1, True),
}
TOWERS = {
    "SmolVLM-256M": (12, 12, 64, 0, 0, False),
    "Gemma 3, Qwen3-VL-8B": (16, 16, 72, 36, 2, False),
    "Qwen2.5-VL": (16, 16, 80, 40, 2, False),
}
TYPES = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
seen = set()


def compile_only(kernel, *values, grid, warmup, **named):
    options = {name: named.pop(name) for name in ("num_warps", "num_stages") if name in named}
    signature, constants, aligned = {}, {}, {}
    given = dict(zip(kernel.arg_names, values, strict=False)) | named
    for index, name in enumerate(kernel.arg_names):
        value = given[name]
        if name in named or value is None:
            signature[name], constants[name] = "constexpr", value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:  # As at a launch, aligned pointers and strides allow wide, pipelined loads.
            signature[name] = "i32" if isinstance(value, int) else TYPES[value.dtype]
            if (value if isinstance(value, int) else value.data_ptr()) % 16 == 0:
                aligned[index,] = [["tt.divisibility", 16]]
    if (key := repr((kernel.__name__, signature, constants))) not in seen:
        seen.add(key)
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", int(sys.argv[1]), 32), options)
        assert compiled.asm["cubin"]
        assert "cos.approx" not in compiled.asm["ptx"], "large positions need an exact cosine"
        print(kernel.__name__, compiled.metadata.shared)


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


def main():
    JITFunction.run = compile_only
    ops = TorchOps("cpu", "bfloat16", "triton")
    for shape in TOWERS.values():
        attention(ops, shape, [0] * 256)
    for shape in DECODERS.values():
        attention(ops, shape, [0] * 256)
        attention(ops, shape, [0])
    attention(ops, DECODERS["Qwen3-VL-2B"], list(range(32)))
    attention(ops, (16, 1, 576, 32, 1, False), [0] * 256, latent=True)  # Kimi-VL
    attention(ops, DECODERS["SmolVLM-256M"], [0], ops.load_score_terms(np.ones(9), np.ones(9)))
    for width, layer_norm in [(1152, True), (2560, False), (8192, False)]:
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
        ops.kernels.gate(ops.empty(2, 2 * 18944), activation)


if __name__ == "__main__":
    main()
