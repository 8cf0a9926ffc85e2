"""Positions for a 100,000-token video prompt, beside transformers' get_rope_index.

The target is a fifth of its time. Needs the `test` extra.
"""

import timeit

import numpy as np
import torch
from transformers import AutoConfig, AutoModel

from glisk.prompt.layout import Placeholder
from glisk.prompt.positions import grids

GROUPS, ROWS, COLUMNS = 384, 12, 22


def race(model_type, between):
    """`between` text tokens stand before each group of frames: Qwen3-VL's timestamps."""
    slots, kinds = [], [0] * 20
    for group in range(GROUPS):
        kinds += [0] * between
        slots.append(
            (
                len(kinds),
                Placeholder(ROWS, COLUMNS, "", time=4 * group if group and not between else None),
            )
        )
        kinds += [2] * (ROWS * COLUMNS)
    kinds = torch.tensor([kinds + [0] * 20])
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(model_type))
    grid = torch.tensor([[GROUPS, 2 * ROWS, 2 * COLUMNS]])

    def theirs():
        return model.get_rope_index(kinds, mm_token_type_ids=kinds, video_grid_thw=grid)[0][:, 0]

    def ours():
        return grids(kinds.shape[1], slots)[0]

    np.testing.assert_array_equal(ours(), theirs())
    mine, other = (1000 * np.median(timeit.repeat(f, number=1, repeat=21)) for f in (ours, theirs))
    print(
        f"{model_type}, {kinds.shape[1]} tokens: "
        f"{mine:.2f} ms against {other:.2f} ms, {other / mine:.1f}x"
    )


if __name__ == "__main__":
    race("qwen2_5_vl", 0)
    race("qwen3_vl", 9)
