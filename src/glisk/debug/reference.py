"""The reference: transformers in float32, made to resize with Pillow as Glisk does."""

import functools
import importlib
import os
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

from glisk.debug.verification import Answer, AudioCase, CasePart, VideoCase, kind_of
from glisk.media.audio import SAMPLE_RATE

transformers: Any = importlib.import_module("transformers")  # Its auto classes are untyped.


def _resize_with_pillow(
    _: object, image: torch.Tensor, size: Any, resample: int, **__: Any
) -> torch.Tensor:
    frames = image.reshape(-1, *image.shape[-3:]).permute(0, 2, 3, 1).numpy()
    resized = [Image.fromarray(f).resize((size.width, size.height), int(resample)) for f in frames]
    stacked = torch.from_numpy(np.array(resized)).permute(0, 3, 1, 2)
    return stacked.reshape(*image.shape[:-2], size.height, size.width)


def _resize_video_with_pillow(
    video: torch.Tensor, size: list[int], interpolation: int, **_: Any
) -> torch.Tensor:
    """Stands in for torchvision's own function, which Gemma 4's video processor calls."""
    height, width = size
    return _resize_with_pillow(
        None, video, SimpleNamespace(height=height, width=width), interpolation
    )


def _bands_by_axis(sections: list[int], angles: torch.Tensor) -> torch.Tensor:
    """Corrects XD-RoPE. transformers 5.27.1 gives each axis a run of a head's channels, so the two
    channels of a pair take different axes, and the result is not a rotation. Like vLLM and the
    model's original code, this gives each axis a run of bands.
    """
    runs = torch.split(angles, sections, dim=-1)
    bands = torch.cat([run[axis] for axis, run in enumerate(runs)], dim=-1)
    return torch.cat([bands, bands], dim=-1)


def _restore_reading_order(tower: Any) -> None:
    """Corrects Ovis2.5. transformers 5.27.1 projects the last layer's rows while they are still
    sorted by window. Like the model's original code, this takes them once they are put back.
    """
    tower.post_layernorm = torch.nn.Identity()
    tower.config.tie_last_hidden_states = True


def _with_tracks_apart(parts: Sequence[CasePart]) -> list[CasePart]:
    """Puts each video's audio after it, as transformers does for models that do not interleave."""
    apart: list[CasePart] = []
    for part in parts:
        if isinstance(part, VideoCase) and part.audio is not None:
            apart += [VideoCase(part.frames, part.fps), AudioCase(part.audio)]
        else:
            apart.append(part)
    return apart


def _audio_options(parts: Sequence[CasePart]) -> dict[str, Any]:
    """Returns the processor's arguments for recordings, and for the audio of videos."""
    audios = []
    owners: list[int | None] = []  # Each audio item's video, if it has one.
    videos = 0
    for part in parts:
        if isinstance(part, AudioCase):
            audios.append(part.samples)
            owners.append(None)
        elif isinstance(part, VideoCase):
            if part.audio is not None:
                audios.append(part.audio)
                owners.append(videos)
            videos += 1
    options: dict[str, Any] = {"audio": audios, "sampling_rate": SAMPLE_RATE} if audios else {}
    if any(owner is not None for owner in owners):
        options |= {"load_audio_from_video": True, "audio_from_video_indices": owners}
    return options


class Reference:
    """A checkpoint as transformers loads it, with corrections where that is known to be wrong."""

    def __init__(self, checkpoint: str | os.PathLike[str], revision: str | None = None) -> None:
        def load(kind: Any, **options: Any) -> Any:
            return kind.from_pretrained(checkpoint, revision=revision, **options)

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        config = load(transformers.AutoConfig)
        config = getattr(config, "thinker_config", config)
        self.takes_images = getattr(config, "vision_config", None) is not None
        self.takes_audio = getattr(config, "audio_config", None) is not None
        kind = "AutoModelForMultimodalLM" if self.takes_audio else "AutoModelForCausalLM"
        kind = "AutoModelForImageTextToText" if self.takes_images else kind
        self.model = load(getattr(transformers, kind), config=config, dtype=torch.float32).eval()
        if config.model_type == "hunyuan_vl":
            rotary = self.model.model.language_model.rotary_emb
            rotary.recomposition_frequencies = functools.partial(
                _bands_by_axis, rotary.mrope_section
            )
        if config.model_type == "ovis2_5":
            _restore_reading_order(self.model.model.vision_tower)
        # Without the checkpoint's sampling defaults, and without its end of sequence.
        self.model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        if config.model_type == "gemma4_unified":
            # With any other cache transformers 5.27.1 makes images bidirectional in the full
            # layers too. With this one they are causal, as in Google's code, vLLM and llama.cpp.
            self.model.generation_config.cache_implementation = "static"
        self.processor = load(
            transformers.AutoProcessor
            if self.takes_images or self.takes_audio
            else transformers.AutoTokenizer
        )
        if self.takes_images:
            auto = importlib.import_module("transformers.models.auto.image_processing_auto")
            self.processor.image_processor = load(auto.AutoImageProcessor, backend="pil")

    def inputs(self, parts: Sequence[CasePart], **options: Any) -> Any:
        """Returns the model's inputs for one user turn."""
        if not (self.takes_images or self.takes_audio):
            messages = [{"role": "user", "content": "".join(map(str, parts))}]
            return self.processor.apply_chat_template(
                messages, add_generation_prompt=True, return_tensors="pt"
            )
        rate = getattr(self.model.config, "position_id_per_seconds", None)
        if rate is None:
            parts = _with_tracks_apart(parts)
        else:  # The processor would not look at the config.
            options["position_id_per_seconds"] = rate
        options |= _audio_options(parts)
        content = [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": kind_of(p)}
            for p in parts
        ]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        if images := [part for part in parts if isinstance(part, Image.Image)]:
            options["images"] = [images]
        if videos := [part for part in parts if isinstance(part, VideoCase)]:
            about = transformers.video_utils.VideoMetadata
            options["videos"] = [np.stack([np.asarray(f) for f in m.frames]) for m in videos]
            options["video_metadata"] = [
                about(len(m.frames), m.fps, duration=len(m.frames) / m.fps) for m in videos
            ]
            options.setdefault("do_sample_frames", True)
        resize = "transformers.image_processing_backends.TorchvisionBackend.resize"
        resize_video = "torchvision.transforms.v2.functional.resize"
        with (
            mock.patch(resize, _resize_with_pillow),
            mock.patch(resize_video, _resize_video_with_pillow),
        ):
            inputs = self.processor(
                text=[text], add_special_tokens=False, return_tensors="pt", **options
            )
        inputs = inputs.to(torch.float32)  # Llama 4's pixels come in bfloat16.
        if options.get("load_audio_from_video"):
            inputs["use_audio_in_video"] = True
        return inputs

    def answer(self, parts: Sequence[CasePart], steps: int, **options: Any) -> Answer:
        return self.answer_inputs(self.inputs(parts, **options), steps)

    def answer_inputs(self, inputs: Any, steps: int) -> Answer:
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
