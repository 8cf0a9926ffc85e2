"""Measures which approximations each block of a tower tolerates, when it is first loaded.

A made-up piece goes through the tower without any. Each block is also run with one approximation at
a time, from the same input, and the difference in its output is that approximation's error there.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import numpy as np

from glisk.backends.ops import Approximation, KvCache
from glisk.models.loader import WeightLoader
from glisk.models.vision.blocks import Block, BlockConfig
from glisk.models.vision.slices import BlockRunner, Slice, cache_for
from glisk.utils.types import Floats

# Errors are shares of a channel's variance. In the real towers that were measured, most blocks have
# about 0.0005 for each approximation, and a tower that spends the budget adds a KL of about 0.001.
MAX_ERROR = 0.002
ERROR_BUDGET = 0.012  # For all of a tower's blocks.

# Returns the slices of a made-up piece for each block. They all share their rows.
Probe: TypeAlias = Callable[[], Sequence[Sequence[Slice]]]


class Trial(NamedTuple):
    error: float
    block: int
    approximation: Approximation


def measured_runners(
    load: WeightLoader, config: BlockConfig, blocks: Sequence[Block], probe: Probe
) -> list[BlockRunner]:
    """Returns a runner for each block. `load`'s prefix tells this tower from any other."""
    runners = [BlockRunner(load.ops, config, block) for block in blocks]
    approximate = load.ops.approximate
    if approximate is None:
        return runners

    def measure() -> list[Approximation]:
        available = approximate.available(config.head_size)
        return choose(run_trials(runners, probe(), available), len(runners))

    chosen = zip(runners, approximate.measured(load.prefix, measure), strict=True)
    return [replace(runner, approximation=own) for runner, own in chosen]


def run_trials(
    runners: Sequence[BlockRunner], slices: Sequence[Sequence[Slice]], available: Approximation
) -> list[Trial]:
    """Returns the error of each approximation in each block."""
    ops = runners[0].ops
    x = np.concatenate([ops.numpy(part.x) for part in slices[0]])
    cache = cache_for(ops, runners[0].config, len(x))
    trials = []
    for index, (runner, own) in enumerate(zip(runners, slices, strict=True)):
        reference = _output(runner, x, own, cache)
        for approximation in available:
            output = _output(replace(runner, approximation=approximation), x, own, cache)
            trials.append(Trial(_error(output, reference), index, approximation))
        x = reference
    return trials


def _output(runner: BlockRunner, x: Floats, slices: Sequence[Slice], cache: KvCache) -> Floats:
    """Runs a block on a copy of x, which is cut up like the slices."""
    rows = runner.ops.tensor(x.copy())
    parts = []
    start = 0
    for part in slices:
        stop = start + part.x.shape[0]
        parts.append(part._replace(x=rows[start:stop]))
        start = stop
    for _ in runner.run(parts, cache):
        pass
    return runner.ops.numpy(rows)


def _error(output: Floats, reference: Floats) -> float:
    """Measures each channel against its own variance, so that a few large ones hide no other."""
    with np.errstate(all="ignore"):
        variances = np.maximum(reference.var(axis=0), np.finfo(np.float32).tiny)
        error = float(np.mean(np.square(output - reference) / variances))
    return math.inf if math.isnan(error) else error


def choose(trials: Sequence[Trial], blocks: int) -> list[Approximation]:
    """Returns each block's approximations: those of least error, while the budget lasts."""
    chosen = [Approximation.NONE] * blocks
    spent = 0.0
    for error, block, approximation in sorted(trials):
        spent += error
        if error <= MAX_ERROR and spent <= ERROR_BUDGET:
            chosen[block] |= approximation
    return chosen
