"""What a rank-16 adapter on every linear layer of the decoder costs.

    python benchmarks/adapters.py [MODEL] [--rounds N]

Its values are random. Drafts are off, and each round has new prompts.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from glisk import LLM, LoRARequest, SamplingParams

RANK = 16
TOKENS = 64


def write_adapter(llm, folder, random):
    lora_targets = llm._runtime.adapters._lora_targets.layers
    origins = [origin for each in lora_targets if not each.encoder for origin, _ in each.parts]
    tensors = {}
    for origin in (origin for origin in origins if origin and "_proj" in origin.name):
        outputs, inputs = origin.shape
        name = f"base_model.model.{origin.name.removesuffix('.weight')}"
        for side, shape in {"A": (RANK, inputs), "B": (outputs, RANK)}.items():
            tensors[f"{name}.lora_{side}.weight"] = random.normal(0, 0.01, shape).astype("f4")
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
    return LoRARequest(folder.name, 1, folder)


def main(args, folder):
    random = np.random.default_rng(0)
    options = {"device": "cpu", "speculation": False, "dtype": args.dtype}
    enabled = LLM(args.model, enable_lora=True, **options)
    lora = write_adapter(enabled, folder, random)
    cases = {
        "adapters off": (LLM(args.model, **options), None),
        "enabled, but no adapter": (enabled, None),
        "with the adapter": (enabled, lora),
    }
    params = SamplingParams(temperature=0, max_tokens=TOKENS + 1, ignore_eos=True)
    rates = defaultdict(list)
    for _ in range(args.rounds):
        for name in random.permutation(list(cases)):
            llm, own = cases[name]
            prompt = {"prompt_token_ids": random.integers(100, 20_000, 256).tolist()}
            metrics = llm.generate(prompt, params, lora_request=own)[0].metrics
            rates["one stream", name].append(TOKENS / metrics.generate_seconds)
            rates["prefill", name].append(256 / metrics.prefill_seconds)
    for work in ("one stream", "prefill"):
        for name in cases:
            ratio = statistics.median(np.divide(rates[work, name], rates[work, "adapters off"]))
            print(f"{work}, {name}: {statistics.median(rates[work, name]):.0f}/s, {ratio:.3f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--dtype", default="auto")
    with tempfile.TemporaryDirectory() as temporary:
        main(parser.parse_args(), Path(temporary))
