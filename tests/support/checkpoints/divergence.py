"""How far a rounded model is from its float32 oracle, and wrong masks to compare that with."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from glisk.backends.cpu.approximate import CpuApproximateOps
from glisk.backends.cpu.ops import CpuOps
from glisk.backends.ops import Approximation
from glisk.backends.torch.ops import TorchOps
from support.checkpoints.oracle import greedy

# A bound is this many times a measured figure. Runs that round differently, as kernel sets with
# exact byte products do, typically differ by a quarter.
MARGIN = 2.5


def kl_divergence(llm, conversations, references):
    """Returns KL(oracle || Glisk) over the whole vocabulary, in millinats: the mean over an
    answer's steps, in the worst conversation. The model is fed the oracle's tokens.
    """
    logits = [[] for _ in references]

    def teacher_forced(sample):
        def forced(ops, rows, rules):
            rules = list(rules)
            for index, row in enumerate(ops.numpy(rows)):
                case = rules[index].logprobs  # It tells the requests of a batch apart.
                token = references[case].token_ids[len(logits[case])]
                rules[index] = replace(rules[index], forced=token)
                logits[case].append(row.copy())
            return sample(ops, rows, rules)

        return forced

    params = [replace(greedy(len(r.token_ids)), logprobs=i) for i, r in enumerate(references)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CpuOps, "sample", teacher_forced(CpuOps.sample))
        patch.setattr(TorchOps, "sample", teacher_forced(TorchOps.sample))
        patch.setattr(TorchOps, "start_sampling", teacher_forced(TorchOps.start_sampling))
        llm.chat(conversations, params)
    means = []
    for rows, reference in zip(logits, references, strict=True):
        p, q = (
            torch.tensor(np.array(x)).double().log_softmax(1) for x in (reference.logprobs, rows)
        )
        means.append((p.exp() * (p - q)).sum(1).mean())
    return 1000 * float(torch.stack(means).max())


def force_w8a8(monkeypatch, approximations=Approximation.INT8_ATTENTION):
    """Gives 8-bit activations to tiny layers too, which would keep 14 bits. Towers are offered
    these approximations, by default those that every kernel set has.
    """
    monkeypatch.setattr(CpuApproximateOps, "available", lambda *_: approximations)
    monkeypatch.setattr("glisk.backends.cpu.weights.MIN_W8A8_INPUTS", 0)


def use_mask(monkeypatch, wrong):
    """Towers keep 16-bit attention, because the 8-bit kernel takes no mask."""
    monkeypatch.setattr(CpuApproximateOps, "available", lambda *_: Approximation.NONE)
    plan = CpuOps.plan_attention
    monkeypatch.setattr(CpuOps, "plan_attention", lambda ops, layout: plan(ops, wrong(layout)))


def without_the_last_key(layout):
    ends = [max(begin + 1, end - 1) for begin, end in zip(layout.begins, layout.ends, strict=True)]
    return replace(layout, ends=ends)


def without_causality(layout):
    last = dict(zip(layout.sequences, layout.token_indices, strict=True))
    return replace(layout, ends=[last[sequence] + 1 for sequence in layout.sequences])
