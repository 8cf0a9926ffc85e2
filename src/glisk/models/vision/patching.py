"""The order in which a tower takes the patches of a batch of images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from glisk.models.vision.blocks import VitConfig
from glisk.prompt.prompt import Pixels
from glisk.utils.types import Ints


class PatchOrder:
    """The order of an image's patches: by window, then by token, so that both are runs of rows."""

    def __init__(self, pixels: Pixels, config: VitConfig) -> None:
        self.height, self.width = (size // config.patch_size for size in pixels.shape[1:3])
        self._merge_size = config.merge_size
        self._per_token = config.patches_per_token
        down = self.height // config.merge_size
        across = self.width // config.merge_size
        window = config.window or max(down, across)
        window_y, window_x = np.indices((down, across), np.int32).reshape(2, -1) // window
        windows = window_y * across + window_x
        # The tokens' numbers in reading order, and each one's window, which ascends.
        self.tokens: Ints = np.argsort(windows, kind="stable").astype(np.int32)
        self._windows = windows[self.tokens]

    def __len__(self) -> int:
        return len(self.tokens) * self._per_token

    def positions(self, rows: range) -> Ints:
        """Returns [(y, x), rows] in the grid of patches."""
        tokens, within_token = np.divmod(np.arange(rows.start, rows.stop), self._per_token)
        across = self.width // self._merge_size
        corners = np.array(np.divmod(self.tokens[tokens], across)) * self._merge_size
        positions: Ints = (corners + np.divmod(within_token, self._merge_size)).astype(np.int32)
        return positions

    def windows(self, rows: range) -> tuple[list[int], list[int]]:
        """Returns the rows at which each row's window begins and ends."""
        own = self._windows[np.arange(rows.start, rows.stop) // self._per_token]
        begins = self._windows.searchsorted(own, "left") * self._per_token
        ends = self._windows.searchsorted(own, "right") * self._per_token
        return begins.tolist(), ends.tolist()


class PatchRun(NamedTuple):
    """Consecutive rows of one image of a batch."""

    image: int
    rows: range


def runs_within(orders: Sequence[PatchOrder], rows: range) -> Iterator[PatchRun]:
    """Splits rows of a batch, in which the images' patches follow one another, by image."""
    first = 0
    for number, order in enumerate(orders):
        if own := range(max(rows.start - first, 0), min(rows.stop - first, len(order))):
            yield PatchRun(number, own)
        first += len(order)
