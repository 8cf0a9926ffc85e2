"""Asks several questions about one clip. Only the first waits for the frames to be encoded.

python examples/clip_questions.py CLIP [--model M]
"""

import argparse
from pathlib import Path

from glisk import LLM, SamplingParams

QUESTIONS = ["What happens in this video?", "Where does it take place?", "Are there any people?"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("clip", type=Path)
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
args = parser.parse_args()

with LLM(args.model, media_io_kwargs={"video": {"num_frames": 8}}) as llm:
    for question in QUESTIONS:
        messages = [{"role": "user", "content": [args.clip, question]}]
        (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=64))
        print(question, result.outputs[0].text.strip(), sep="\n")
        print(
            f"({result.metrics.first_token_seconds:.2f} s, "
            f"{result.num_cached_tokens} cached tokens)\n"
        )
