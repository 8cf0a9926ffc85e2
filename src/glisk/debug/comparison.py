"""Compares Glisk's answers with transformers', and prints how near they are."""

import contextlib
import gc
import importlib.util
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from glisk.config.settings import Settings
from glisk.debug import verification
from glisk.debug.sample import draw_ticket
from glisk.debug.verification import FPS, Answer, CasePart, VideoCase, answer_along, divergences
from glisk.errors import InputError, ModelError, error_context, one_line
from glisk.loading.load import load_input_processor_alone
from glisk.runtime.runtime import Runtime
from glisk.utils.extras import install_command

Cases: TypeAlias = dict[str, list[CasePart]]
Answers: TypeAlias = dict[str, Answer]

LOGPROB_TOLERANCE = 0.02
COMPARED_LOGPROBS = 5


def verify(settings: Settings, files: list[str], reference: str | None, steps: int) -> bool:
    """Returns whether they match in float32. `reference` is another checkpoint for transformers."""
    if not all(map(importlib.util.find_spec, ("transformers", "torch", "torchvision"))):
        raise InputError(f"verify needs an extra: {install_command('verify')}")
    if steps < 1:
        raise InputError("--steps must be at least 1")
    if settings.max_image_tokens:
        print("The reference has no --max-image-tokens, so a picture that it shrinks will differ.")
    cases = _cases(files, settings)
    references = _references(settings, reference, cases, steps)
    gc.collect()  # Only one copy of the model is in memory at a time.

    backend, answers = _answers(replace(settings, dtype="float32"), cases, references)
    print(f"{backend}, along transformers' own {steps} greedy tokens:")
    matches = [_compare(name, answers[name], references[name]) for name in cases]

    backend, answers = _answers(settings, cases, references)
    print(f"{backend}:")
    for name, answer in answers.items():
        mean = statistics.mean(divergences(references[name].logprobs, answer.logprobs))
        print(f"  {name}: mean KL divergence {mean:.4f}")

    verdict = "matches" if all(matches) else "does NOT match"
    print(f"In float32 Glisk {verdict} the reference (tolerance {LOGPROB_TOLERANCE}).")
    return all(matches)


def _cases(files: list[str], settings: Settings) -> Cases:
    """Returns a text, and a question about each file or else about a drawn image and a tone."""
    processor = load_input_processor_alone(settings).processor
    kinds = processor.placeholders
    media: dict[str, CasePart] = {}
    for name in files:
        with error_context(name):
            media[name] = verification.read(Path(name), takes_audio="audio" in kinds)
    for name, part in media.items():
        kind = verification.kind_of(part)
        if kind not in kinds:
            raise InputError(f"{name}: this model takes no {kind}s")
    if not files and "image" in kinds:
        media["a drawn ticket"] = draw_ticket()
    if not files and "audio" in kinds:
        media["a rising tone"] = verification.chirp(3)
    if processor.asr_prompt and not processor.asr_prompt.instruction:  # It takes no questions.
        return {name: [part] for name, part in media.items()}
    cases: Cases = {name: [part, "Describe this."] for name, part in media.items()}
    return {"text": ["Why is the sky blue?"], **cases}


def _references(settings: Settings, checkpoint: str | None, cases: Cases, steps: int) -> Answers:
    from glisk.debug.reference import Reference

    model = checkpoint or settings.model
    answers = {}
    try:
        reference = Reference(model, None if checkpoint else settings.revision)
        for name, parts in cases.items():
            options = _match_video(parts[0], reference.model.config)
            answers[name] = reference.answer(parts, steps, **options)
    except Exception as error:  # transformers raises every kind.
        advice = "" if checkpoint else "; --reference names another checkpoint for it"
        raise ModelError(f"transformers cannot run {model}: {one_line(error)}{advice}") from error
    return answers


def _match_video(part: CasePart, config: Any) -> dict[str, Any]:
    """Returns the options with which the reference sees a video as Glisk does. May resize it."""
    if not isinstance(part, VideoCase):
        return {}
    if config.model_type == "smolvlm":
        # Its processor resizes frames twice, so both sides get them at their final size.
        side = config.vision_config.image_size
        part.frames = [frame.resize((side, side)) for frame in part.frames]
        return {"do_resize": False}
    return {"fps": FPS} if config.model_type.startswith("qwen") else {}


def _answers(settings: Settings, cases: Cases, references: Answers) -> tuple[str, Answers]:
    """Returns the back end's description, and Glisk's answers along the reference's tokens."""
    answers = {}
    with contextlib.closing(Runtime(settings)) as runtime:
        for name, parts in cases.items():
            tokens = references[name].token_ids
            answers[name] = answer_along(runtime, parts, len(tokens), forced=tokens)
        return runtime.runner.ops.description, answers


def _compare(name: str, ours: Answer, theirs: Answer) -> bool:
    """Prints how near the two are. Returns whether they match."""
    if ours.prompt_ids != theirs.prompt_ids:
        lengths = (len(ours.prompt_ids), len(theirs.prompt_ids))
        pairs = zip(ours.prompt_ids, theirs.prompt_ids, strict=False)
        first = next((index for index, (a, b) in enumerate(pairs) if a != b), min(lengths))
        print(f"  {name}: prompt ids DIFFER from token {first}, of {lengths[0]} and {lengths[1]}")
        return False
    reference = theirs.logprobs[:, : ours.logprobs.shape[1]]
    best = np.argsort(-reference, axis=1)[:, :COMPARED_LOGPROBS]
    worst = np.take_along_axis(abs(ours.logprobs - reference), best, 1).max()
    print(
        f"  {name}: {len(ours.prompt_ids)} equal prompt ids; "
        f"top-{COMPARED_LOGPROBS} logprobs within {worst:.4f}"
    )
    return bool(worst <= LOGPROB_TOLERANCE)
