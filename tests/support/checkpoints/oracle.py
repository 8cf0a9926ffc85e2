"""Comparisons with transformers, which `glisk verify` also uses as its reference."""

import functools
import json

import numpy as np

from glisk import SamplingParams
from glisk.debug.reference import Reference as Oracle
from support.checkpoints.composed import COMPOSED, ComposedOracle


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


@functools.cache
def oracle_for(folder):
    family = json.loads((folder / "config.json").read_text())["model_type"]
    return ComposedOracle(family, folder) if family in COMPOSED else Oracle(folder)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
