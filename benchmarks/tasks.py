"""How many tasks each kernel offers to 16 threads, at SmolVLM-256M's and Qwen3-VL-2B's shapes.

Tasks of one loop are equal but for the last, so `even` is the share of 16 threads that they keep
busy. A kernel with two loops shows the one that does the arithmetic.
"""

import numpy as np

from glisk.backends.cpu.ops import CpuOps
from glisk.backends.ops import AttentionLayout
from glisk.backends.sources import ActivationBits, LinearSource

THREADS = 16
# Width, MLP width, heads, KV heads, head size, gated.
DECODERS = {"256M": (576, 1536, 9, 3, 64, True), "2B": (2048, 6144, 16, 8, 128, True)}
TOWERS = {"256M": (768, 3072, 12, 12, 64, False), "2B": (1024, 4096, 16, 16, 64, False)}


def counts(ops, shape, sequences, tokens, keys):
    width, mlp, heads, kv_heads, size, gated = shape
    rows, qkv, found = sequences * tokens, (heads + 2 * kv_heads) * size, {}
    layers = {
        "qkv": (width, qkv),
        "out": (heads * size, width),
        "up": (width, mlp),
        "down": (mlp, width),
    }
    for name, (inputs, outputs) in layers.items():
        source = LinearSource(
            name, inputs, outputs, gated and name == "up", tuple, None, ActivationBits.SENSITIVE
        )
        ops.linear(np.zeros((rows, inputs), np.float32), ops.load_linear(source))
        found[name] = ops.stream.trace()[-1]
    token_indices = list(range(keys - tokens, keys)) * sequences
    numbers = np.arange(sequences).repeat(tokens).tolist()
    layout = AttentionLayout(
        [range(256)] * sequences, numbers, token_indices, [0] * rows, [keys] * rows
    )
    cache = ops.kv_cache(kv_heads, size, 256)
    ops.attend(
        np.zeros((rows, qkv - 2 * kv_heads * size), np.float32),
        cache,
        ops.plan_attention(layout),
        1,
    )
    return found | {"attention": ops.stream.trace()[0]}


if __name__ == "__main__":
    ops = CpuOps("int8", THREADS)
    ops.stream.auto_flush = False
    for model, patches in (("256M", 1024), ("2B", 3072)):
        for work, arguments in {
            "one stream, 1,000 keys": (DECODERS[model], 1, 1, 1000),
            "16 streams, 1,000 keys": (DECODERS[model], 16, 1, 1000),
            "prefill, 256 tokens": (DECODERS[model], 1, 256, 1000),
            "tower, 1,024 rows": (TOWERS[model], 1, 1024, patches),
        }.items():
            cells = (
                f"{name} {n} ({n / (-(-n // THREADS) * THREADS):.0%} even)"
                for name, n in counts(ops, *arguments).items()
            )
            print(f"{model}, {work}: {', '.join(cells)}")
