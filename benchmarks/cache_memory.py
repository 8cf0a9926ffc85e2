"""The memory that a long prompt takes in a model with sliding layers, or with latent attention.

    python benchmarks/cache_memory.py sliding|latent

The models have random weights and a real model's caches. They are otherwise thin, so that a prompt
takes minutes, not hours. Needs the `test` extra.
"""

import os
import random
import sys
import tempfile
from pathlib import Path

from tree_memory import watching

from glisk import LLM, SamplingParams

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.checkpoints import tiny
from support.checkpoints.families import deepseek, text_model

GEMMA_3_4B = {
    "num_hidden_layers": 34,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 32_768,
}
KIMI_VL = {
    "num_hidden_layers": 27,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "num_attention_heads": 2,  # It has 16, and the cache is the same for any number.
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}
MODELS = {
    "sliding": (text_model("gemma3_text", **GEMMA_3_4B), 32_000),
    "latent": (deepseek(**KIMI_VL), 8_000),
}

if __name__ == "__main__":
    family, tokens = MODELS[sys.argv[1]]
    ids = [random.randrange(256) for _ in range(tokens)]
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(family, Path(folder))
        with LLM(folder, device="cpu") as llm, watching(os.getpid()) as memory:
            for ending in (1, 2):
                prompt = {"prompt_token_ids": [*ids, ending]}
                (result,) = llm.generate(prompt, SamplingParams(max_tokens=1))
    grown = (memory.peak - memory.before) / 1e6
    print(f"{grown:.0f} MB; a second question finds {result.num_cached_tokens} tokens cached")
