"""Glisk beside transformers on one GPU, with random weights of Qwen3-VL-2B's shape. No network.

    python benchmarks/gpu.py [--dry-run]

--dry-run takes the same steps on a tiny model and the CPU, and its figures mean nothing.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
import triton
from support.checkpoints import families, tiny
from support.checkpoints.oracle import Oracle, distance, greedy
from support.media.visual import picture, user

from glisk import LLM, SamplingParams

ROUNDS, STREAMS = 3, 32


def real_size(family):
    config, pixels = family.files["config"], family.files["preprocessor_config"]
    text, vision = config["text_config"], config["vision_config"]
    text |= {"vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
    text |= {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
    text["rope_scaling"]["mrope_section"] = [24, 20, 20]
    vision |= {"hidden_size": 1024, "intermediate_size": 4096, "depth": 24, "num_heads": 16}
    vision |= {"out_hidden_size": 2048, "deepstack_visual_indexes": [5, 11, 17]}
    vision["num_position_embeddings"], pixels["size"]["longest_edge"] = 2304, 16_777_216


def glisk_side(llm):
    def answer(parts, copies, steps):
        params = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True)
        llm.chat([user(*parts, f"{i:02}") for i in range(copies)], params)

    return answer


def transformers_side(oracle):
    def answer(parts, copies, steps):
        rows = [oracle.inputs([*parts, f"{i:02}"]) for i in range(copies)]
        batch = {key: torch.cat([r[key] for r in rows]).to(oracle.model.device) for key in rows[0]}
        oracle.model.generate(**batch, min_new_tokens=steps, max_new_tokens=steps).cpu()

    return answer


def measure(sides, size, steps):
    """Medians, after a round that warms both sides up. The sides take turns on new inputs."""
    figures = {name: {} for name in sides}
    for number in range(ROUNDS + 1):
        workloads = {
            "photo_first_token_s": ([picture(*size, number), "What is it?"], 1, 1),
            "one_stream_tokens_per_s": ([f"{number} Go on."], 1, steps),
            "many_streams_tokens_per_s": ([f"{number} All go on."], STREAMS, steps),
        }
        for workload, (parts, copies, length) in workloads.items():
            for name, answer in sides.items():
                began = time.perf_counter()
                answer(parts, copies, length)
                seconds = time.perf_counter() - began
                figure = seconds if length == 1 else copies * length / seconds
                figures[name].setdefault(workload, []).append(figure)
    return {
        name: {key: round(statistics.median(values[1:]), 3) for key, values in own.items()}
        for name, own in figures.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dry-run", action="store_true")
    dry, family = parser.parse_args().dry_run, families.FAMILIES["qwen3_vl"]()
    if not dry:
        real_size(family)
    with tempfile.TemporaryDirectory() as folder:
        tiny.write(family, Path(folder))
        oracle, parts = Oracle(folder), [picture(200, 130, 99), "Why?"]
        exact = oracle.answer(parts, 4)
        oracle.model.to("cpu" if dry else "cuda", torch.float32 if dry else torch.bfloat16)
        began = time.perf_counter()
        llm = LLM(folder, device="torch-cpu" if dry else "cuda", gpu_memory_utilization=0.8)
        start_seconds, compiled = time.perf_counter() - began, []
        triton.knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["repr"])
        sides = {"glisk": glisk_side(llm), "transformers": transformers_side(oracle)}
        report = {
            "back_end": llm._runtime.runner.ops.description,
            "dry_run": dry,
            "start_s": round(start_seconds, 1),
            "logprob_distance": float(distance(llm.chat(user(*parts), greedy(4))[0], exact)),
            **measure(sides, *(((64, 64), 3) if dry else ((1024, 768), 128))),
            "compiled_while_serving": compiled,
        }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
