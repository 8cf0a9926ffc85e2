"""transformers in float32, resizing with Pillow as Glisk does."""

import functools
import json
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_processing_backends import TorchvisionBackend
from transformers.models.auto.image_processing_auto import AutoImageProcessor
from transformers.video_utils import VideoMetadata

from glisk import SamplingParams
from support.media import Movie

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@dataclass
class Answer:
    prompt_ids: list
    token_ids: list
    logprobs: np.ndarray  # [steps, vocabulary]


def greedy(steps):
    return SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, logprobs=5)


def distance(output, answer):
    """The largest difference among the top five logprobs, until the greedy tokens part."""
    worst = 0.0
    ours = output.outputs[0]
    steps = zip(ours.token_ids, ours.logprobs, answer.token_ids, answer.logprobs, strict=True)
    for token, scores, expected, reference in steps:
        best = np.sort(reference)[::-1]
        for candidate, score in scores.items():
            worst = max(
                worst, *abs(score.logprob - np.array([reference[candidate], best[score.rank - 1]]))
            )
        if token != expected:
            break
    return worst


def assert_matches(output, answer, tolerance):
    assert output.prompt_token_ids == answer.prompt_ids
    assert distance(output, answer) <= tolerance
    assert output.outputs[0].token_ids == answer.token_ids


def _resize_with_pillow(self, image, size, resample=None, **_):
    frames = image.reshape(-1, *image.shape[-3:]).permute(0, 2, 3, 1).numpy()
    resized = [Image.fromarray(f).resize((size.width, size.height), int(resample)) for f in frames]
    stacked = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2)
    return stacked.reshape(*image.shape[:-2], size.height, size.width)


class Oracle:
    def __init__(self, checkpoint):
        config = transformers.AutoConfig.from_pretrained(checkpoint)
        self.sees = hasattr(config, "vision_config")
        kind = (
            transformers.AutoModelForImageTextToText
            if self.sees
            else transformers.AutoModelForCausalLM
        )
        self.model = kind.from_pretrained(checkpoint, dtype=torch.float32).eval()
        # Without the checkpoint's sampling defaults, and without its end of sequence.
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        if self.sees:
            self.processor = transformers.AutoProcessor.from_pretrained(checkpoint)
            self.processor.image_processor = AutoImageProcessor.from_pretrained(
                checkpoint, backend="pil"
            )
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(checkpoint)

    def inputs(self, parts, **options):
        """For one user turn of strings, PIL images and `Movie`s."""
        if not self.sees:
            messages = [{"role": "user", "content": "".join(parts)}]
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        content = [
            {"type": "text", "text": p}
            if isinstance(p, str)
            else {"type": "video" if isinstance(p, Movie) else "image"}
            for p in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        if images := [part for part in parts if isinstance(part, Image.Image)]:
            options["images"] = [images]
        if movies := [part for part in parts if isinstance(part, Movie)]:
            options["videos"] = [np.stack(movie.frames) for movie in movies]
            options["video_metadata"] = [
                VideoMetadata(len(m.frames), m.fps, duration=len(m.frames) / m.fps) for m in movies
            ]
            options.setdefault("do_sample_frames", True)
        with mock.patch.object(TorchvisionBackend, "resize", _resize_with_pillow):
            return self.processor(
                text=[text], add_special_tokens=False, return_tensors="pt", **options
            )

    def answer(self, parts, steps, **options):
        return self.answer_inputs(self.inputs(parts, **options), steps)

    def answer_inputs(self, inputs, steps):
        output = self.model.generate(
            **inputs,
            max_new_tokens=steps,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        ids = inputs["input_ids"][0].tolist()
        logprobs = torch.cat(output.logits).log_softmax(-1).numpy()
        return Answer(ids, output.sequences[0, len(ids) :].tolist(), logprobs)


oracle_for = functools.cache(Oracle)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
