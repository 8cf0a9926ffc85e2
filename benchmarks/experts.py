"""A mixture of experts beside llama.cpp, both on the same GGUF file.

    python benchmarks/experts.py FOLDER LLAMA_BENCH

It writes random weights into FOLDER, in Qwen3-30B-A3B's shape but with a twelfth of its layers and
of its vocabulary. The target is 1.3 times llama.cpp's rate for one stream, and twice its prefill.
Medians of five rounds, taking turns.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
from few_bits import compare, ours, peer

from glisk import LLM

LAYERS, VOCABULARY, WIDTH = 4, 12_672, 2048
HEADS, KV_HEADS, HEAD_SIZE = 32, 4, 128
EXPERTS, CHOSEN, EXPERT_WIDTH = 128, 8, 768
PROMPT, ROUNDS = 512, 5
# The float16 values that begin a block of each type. They make weights of about 0.01.
FACTORS = {"Q8_0": [1.5e-4], "Q4_0": [2e-3], "Q4_K": [6e-5, 4.5e-4]}
MATRICES = {
    "attn_q": (HEADS * HEAD_SIZE, WIDTH),
    "attn_k": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_v": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_output": (WIDTH, HEADS * HEAD_SIZE),
    "ffn_gate_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
    "ffn_up_exps": (EXPERTS, EXPERT_WIDTH, WIDTH),
    "ffn_down_exps": (EXPERTS, WIDTH, EXPERT_WIDTH),
}
NORMS = {"attn_norm": WIDTH, "ffn_norm": WIDTH, "attn_q_norm": HEAD_SIZE, "attn_k_norm": HEAD_SIZE}


def describe(writer):
    writer.add_block_count(LAYERS)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(CHOSEN * EXPERT_WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(CHOSEN)
    writer.add_expert_feed_forward_length(EXPERT_WIDTH)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(["a", "b", "ab", *(f"w{i}" for i in range(3, VOCABULARY))])
    writer.add_token_types([gguf.TokenType.NORMAL] * VOCABULARY)
    writer.add_token_merges(["a b"])


def write(path, kind):
    """Embeddings dominate the residual, so that each token chooses other experts."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen3moe")
    describe(writer)
    quantisation = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[quantisation]
    factors = np.array(FACTORS[kind], np.float16).view(np.uint8)

    def add_matrix(name, *shape):
        blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
        blocks[..., : len(factors)] = factors
        writer.add_tensor(name, blocks.reshape(*shape[:-1], -1), raw_dtype=quantisation)

    writer.add_tensor("token_embd.weight", 20 * rng.standard_normal((VOCABULARY, WIDTH), "f"))
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, "f"))
    add_matrix("output.weight", VOCABULARY, WIDTH)
    for layer in range(LAYERS):
        router = 0.02 * rng.standard_normal((EXPERTS, WIDTH), "f")
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
        for name, width in NORMS.items():
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, "f"))
        for name, shape in MATRICES.items():
            add_matrix(f"blk.{layer}.{name}.weight", *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    folder, program = sys.argv[1:]
    for kind in FACTORS:
        path = Path(folder) / f"{kind}.gguf"
        if not path.exists():
            write(path, kind)
        with LLM(path, device="cpu", speculation=False) as llm:
            sides = {
                f"Glisk, {kind}": ours(llm, PROMPT, temperature=1),
                f"llama.cpp, {kind}": peer(program, path, PROMPT),
            }
            compare(sides, ROUNDS)
