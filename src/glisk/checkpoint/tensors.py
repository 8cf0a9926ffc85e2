"""Named tensors in safetensors files, each to be used once and with its shape checked."""

import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from glisk.checkpoint.hub import weight_files
from glisk.errors import ModelError, one_line
from glisk.floats import BFLOAT16, as_float32

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": BFLOAT16}
BLOCK_VALUES = 1 << 19
DERIVED = re.compile(r".*\.(rotary_emb\.inv_freq|position_ids)")  # Buffers in older checkpoints.


@dataclass(frozen=True)
class Stored:
    """Read by offset: through the library's mapping, the whole file would become resident."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @functools.cached_property
    def _mapped(self) -> NDArray[Any]:
        return np.asarray(np.memmap(self.path, DTYPES[self.dtype], "r", self.offset, self.shape))

    def take(self, rows: Sequence[int]) -> NDArray[np.float32]:
        return as_float32(self._mapped.take(rows, axis=0))

    def floats(self) -> NDArray[np.float32]:
        values = np.fromfile(
            self.path, DTYPES[self.dtype], math.prod(self.shape), offset=self.offset
        )
        return as_float32(values).reshape(self.shape)

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """A matrix as float32, a couple of megabytes of rows at a time."""
        rows, width = self.shape
        step = max(1, BLOCK_VALUES // width)
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for first in range(0, rows, step):
                block = np.fromfile(file, DTYPES[self.dtype], min(step, rows - first) * width)
                yield as_float32(block).reshape(-1, width)


class Tensors:
    """`on_take` hears how many parameters each tensor has, as it is taken."""

    def __init__(self, folder: Path) -> None:
        paths = [folder / name for name in weight_files(folder)]
        self.folder = folder
        self.on_take: Callable[[int], None] = lambda _: None
        self._all = {name: tensor for path in paths for name, tensor in _index(path).items()}
        self._unused = {name for name in self._all if not DERIVED.fullmatch(name)}
        self.parameters = sum(math.prod(self._all[name].shape) for name in self._unused)
        self.stamp = " ".join(
            f"{s.st_size}:{s.st_mtime_ns}:{s.st_ino}" for s in map(Path.stat, paths)
        )

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def take(self, name: str, *shape: int) -> Stored:
        tensor = self._all.get(name)
        if tensor is None:
            raise ModelError(f"{self.folder} has no tensor {name}")
        if tensor.shape != shape:
            raise ModelError(f"{tensor.path}: {name} is {tensor.shape}, config.json says {shape}")
        if tensor.dtype not in DTYPES:
            raise ModelError(f"{tensor.path}: {name} is {tensor.dtype}; use F32, F16 or BF16")
        self._unused.remove(name)
        self.on_take(math.prod(shape))
        return tensor

    def require_all_used(self) -> None:
        if self._unused:
            raise ModelError(
                f"{self.folder} has {len(self._unused)} tensors that config.json does not account "
                f"for, such as {min(self._unused)}"
            )


def _index(path: Path) -> dict[str, Stored]:
    if not path.exists():
        raise ModelError(f"{path} is missing; Glisk reads weights from safetensors files")
    try:
        with safetensors.safe_open(path, "np"), path.open("rb") as file:  # The first validates.
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (safetensors.SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or unreadable: {one_line(error)}") from error
    header.pop("__metadata__", None)
    return {
        name: Stored(
            path, 8 + length + about["data_offsets"][0], about["dtype"], (*about["shape"],)
        )
        for name, about in header.items()
    }
