"""glisk verify"""

import argparse
import gc
import importlib.util
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from glisk.cli.answering import load
from glisk.cli.arguments import settings_of
from glisk.cli.sample import draw_ticket
from glisk.errors import InputError, ModelError, one_line
from glisk.inputs.messages import naming
from glisk.runtime.loading import load_prompter, open_checkpoint
from glisk.verification.cases import FPS, Answer, Movie, Part, answer_along, divergences, read

LOGPROB_TOLERANCE = 0.02


def _references(arguments: argparse.Namespace, cases: dict[str, list[Part]]) -> dict[str, Answer]:
    from glisk.verification.reference import Reference

    name = arguments.reference or arguments.model
    try:
        reference = Reference(name, None if arguments.reference else arguments.revision)
        kind, answers = reference.model.config.model_type, {}
        for case, parts in cases.items():
            options: dict[str, Any] = {}
            if isinstance(clip := parts[0], Movie) and kind == "smolvlm":
                # Its processor resizes frames twice, so both sides get them at their final size.
                side = reference.model.config.vision_config.image_size
                clip.frames, options = (
                    [f.resize((side, side)) for f in clip.frames],
                    {"do_resize": False},
                )
            elif isinstance(clip, Movie) and kind.startswith("qwen"):
                options = {"fps": FPS}
            answers[case] = reference.answer(parts, arguments.steps, **options)
    except Exception as error:  # transformers raises every kind.
        advice = "" if arguments.reference else "; --reference names another checkpoint for it"
        raise ModelError(f"transformers cannot run {name}: {one_line(error)}{advice}") from error
    return answers


def _cases(arguments: argparse.Namespace) -> dict[str, list[Part]]:
    settings, media = settings_of(arguments), dict[str, Image.Image | Movie]()
    for name in arguments.files:
        with naming(name):
            media[name] = read(Path(name))
    kinds = load_prompter(open_checkpoint(settings), settings).processor.placeholders
    for name, part in media.items():
        if (kind := "video" if isinstance(part, Movie) else "image") not in kinds:
            raise InputError(f"{name}: this model takes no {kind}s")
    if not media and "image" in kinds:
        media["a drawn ticket"] = draw_ticket(4217)
    cases: dict[str, list[Part]] = {name: [part, "Describe this."] for name, part in media.items()}
    return {"text": ["Why is the sky blue?"], **cases}


def _ours(
    arguments: argparse.Namespace, cases: dict[str, list[Part]], exact: dict[str, Answer]
) -> tuple[str, dict[str, Answer]]:
    gc.collect()  # Only one copy of the model is in memory at a time.
    with load(arguments) as llm:
        answers = {
            c: answer_along(llm, cases[c], arguments.steps, exact[c].token_ids) for c in cases
        }
        return llm._runtime.network.ops.description, answers


def run(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("transformers", "torch", "torchvision"))):
        raise InputError("verify needs transformers; install Glisk with its verify extra")
    if arguments.steps < 1:
        raise InputError("--steps must be at least 1")
    arguments.model = arguments.verified
    cases = _cases(arguments)
    exact, passed = _references(arguments, cases), True
    about, answers = _ours(
        argparse.Namespace(**vars(arguments) | {"dtype": "float32"}), cases, exact
    )
    print(f"{about}, along transformers' own {arguments.steps} greedy tokens:")
    for case, ours in answers.items():
        theirs = exact[case]
        if ours.prompt_ids != theirs.prompt_ids:
            pairs = enumerate(zip(ours.prompt_ids, theirs.prompt_ids, strict=False))
            lengths = len(ours.prompt_ids), len(theirs.prompt_ids)
            place = next((i for i, (a, b) in pairs if a != b), min(lengths))
            print(
                f"  {case}: prompt ids DIFFER from token {place}, of {lengths[0]} and {lengths[1]}"
            )
            passed = False
            continue
        reference = theirs.logprobs[:, : ours.logprobs.shape[1]]
        best = np.argsort(-reference, axis=1)[:, :5]
        worst = np.take_along_axis(abs(ours.logprobs - reference), best, 1).max()
        passed &= bool(worst <= LOGPROB_TOLERANCE)
        print(
            f"  {case}: {len(ours.prompt_ids)} equal prompt ids; top-5 logprobs within {worst:.4f}"
        )
    about, answers = _ours(arguments, cases, exact)
    print(f"{about}:")
    for case, ours in answers.items():
        mean = statistics.mean(divergences(exact[case].logprobs, ours.logprobs))
        print(f"  {case}: mean KL divergence {mean:.4f}")
    verdict = "matches" if passed else "does NOT match"
    print(f"In float32 Glisk {verdict} the reference (tolerance {LOGPROB_TOLERANCE}).")
    return 0 if passed else 1
