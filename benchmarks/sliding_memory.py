"""The memory that a prompt of 32,000 tokens takes in a model with sliding layers.

The model has random weights and Gemma 3 4B's caches: 34 layers with 4 heads of 256, of which five
in six have a window of 1,024. It is otherwise thin, so that the prompt takes minutes, not hours.
Needs the `test` extra.
"""

import os
import random
import sys
import tempfile
from pathlib import Path

from tree_memory import watching

from glisk import LLM, SamplingParams

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tiny
from support.families import text_model

TOKENS = 32_000
SHAPE = {
    "num_hidden_layers": 34,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 32_768,
}

if __name__ == "__main__":
    ids = [random.randrange(256) for _ in range(TOKENS)]
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(text_model("gemma3_text", **SHAPE), Path(folder))
        with LLM(folder, device="cpu") as llm, watching(os.getpid()) as memory:
            for ending in (1, 2):
                prompt = {"prompt_token_ids": [*ids, ending]}
                (result,) = llm.generate(prompt, SamplingParams(max_tokens=1))
    grown = (memory.peak - memory.before) / 1e6
    print(f"{grown:.0f} MB; a second question finds {result.num_cached_tokens} tokens cached")
