"""The race's workloads on transformers or OpenVINO, which have no server: `generate` in process.

    python benchmarks/in_process.py transformers
    python benchmarks/in_process.py openvino FOLDER      # exports the model to FOLDER if need be

OpenVINO needs optimum-intel and nncf, in an environment of their own. Its weights are int8 and its
tower is statically quantised. Neither peer can serve a photo while it streams, or keeps a cache
between requests, so those rows are missing or equal the new photo's.
"""

import json
import os
import random
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
from race import WORDS, new_photo, story
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ROUNDS = int(os.environ.get("ROUNDS", "3"))


def inputs_for(processor, texts, image=None):
    picture = [{"type": "image"}] if image else []
    conversations = [
        [{"role": "user", "content": [*picture, {"type": "text", "text": t}]}] for t in texts
    ]
    prompts = [processor.apply_chat_template(c, add_generation_prompt=True) for c in conversations]
    images = [[image]] if image else None
    return processor(text=prompts, images=images, return_tensors="pt", padding=True)


def load_openvino(processor, folder):
    import nncf
    import openvino
    from optimum.intel import OVModelForVisualCausalLM

    if not folder.exists():
        model = OVModelForVisualCausalLM.from_pretrained(
            MODEL, export=True, load_in_8bit=True, compile=False
        )
        model.save_pretrained(folder)
        exact = OVModelForVisualCausalLM.from_pretrained(
            MODEL, export=True, load_in_8bit=False, compile=False
        )
        tower, tiles = (
            exact.vision_embeddings.model,
            inputs_for(processor, [""], new_photo(0))["pixel_values"][0],
        )
        fixed = {
            "patch_attention_mask": torch.ones(1, 32, 32, dtype=bool),
            "patch_position_ids": torch.arange(1024)[None],
        }
        samples = nncf.Dataset([fixed | {"pixel_values": tile[None]} for tile in tiles[::4]])
        tower = nncf.quantize(tower, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=4)
        openvino.save_model(tower, folder / "openvino_vision_embeddings_model.xml")
        sys.exit("Exported. Run this again to measure, with a fresh peak of memory.")
    return OVModelForVisualCausalLM.from_pretrained(folder)


def main(peer, folder=None):
    processor = AutoProcessor.from_pretrained(MODEL, padding_side="left")
    if peer == "openvino":
        model = load_openvino(processor, Path(folder))
    else:
        model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).eval()

    def run(texts, tokens, image=None):
        """Seconds, and prompt tokens."""
        began, inputs = time.perf_counter(), inputs_for(processor, texts, image)
        model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return time.perf_counter() - began, inputs["input_ids"].shape[1]

    def one_round(seed):
        photo = run(["Describe this picture."], 1, new_photo(seed))[0]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
        seconds, tokens = run([" ".join(random.Random(seed).choices(WORDS, k=1000))], 1)
        return {
            "photo_first_token_s": photo,
            "peak_memory_mb": peak,
            "prefill_tokens_per_s": tokens / seconds,
            "decode_tokens_per_s": 255 / (run([story(seed)], 256)[0] - run([story(seed)], 1)[0]),
            "crowd_tokens_per_s": 16 * 128 / run([story(seed + i) for i in range(16)], 128)[0],
        }

    run(["Hello."], 8, new_photo(0).resize((512, 64)))
    rounds = [one_round(random.randrange(10**9)) for _ in range(ROUNDS)]
    figures = {name: round(statistics.median(r[name] for r in rounds), 2) for name in rounds[0]}
    print(json.dumps(figures | {"peak_memory_mb": rounds[0]["peak_memory_mb"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
