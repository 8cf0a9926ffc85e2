"""A checkpoint's named tensors, each to be used once and with its shape checked."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import xxhash

from glisk.checkpoint.stored import StoredTensor
from glisk.errors import ModelError

DERIVED = re.compile(r".*\.(rotary_emb\.inv_freq|position_ids)")  # Buffers in older checkpoints.


class Tensors:
    """`on_take` hears how many parameters each tensor has, as it is taken."""

    def __init__(
        self, origin: Path, files: Sequence[Path], named: Mapping[str, StoredTensor]
    ) -> None:
        self._origin, self._files, self._all = origin, files, named
        self._unused = {name for name in named if not DERIVED.fullmatch(name)}
        self.on_take: Callable[[int], None] = lambda _: None
        self.parameters = sum(math.prod(named[name].shape) for name in self._unused)
        self.four_bit_parameters = sum(math.prod(t.shape) for t in named.values() if t.code_factors)
        self.stamp = " ".join(
            f"{s.st_size}:{s.st_mtime_ns}:{s.st_ino}" for s in map(Path.stat, files)
        )

    def digest(self) -> bytes:
        """Of the files' contents, so it is the same for any copy on any machine."""
        total = xxhash.xxh3_128()
        for path in self._files:
            with path.open("rb") as file:
                while data := file.read(1 << 20):
                    total.update(data)
        return total.digest()

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._all:
            raise ModelError(f"{self._origin} has no tensor {name}")
        return self._all[name].shape

    def take(self, name: str, *shape: int) -> StoredTensor:
        found, tensor = self.shape(name), self._all[name]
        if found != shape:
            raise ModelError(f"{tensor.path}: {name} is {found}; the configuration says {shape}")
        if not tensor.readable:
            raise ModelError(
                f"{tensor.path}: {name} is {tensor.dtype}; use F32, F16, BF16, or FP8 with scales"
            )
        self._unused.remove(name)
        self.on_take(math.prod(shape))
        return tensor

    def rename(self, patterns: Mapping[str, str]) -> None:
        """Applies each regular expression in turn to every name."""

        def renamed(name: str) -> str:
            for pattern, replacement in patterns.items():
                name = re.sub(pattern, replacement, name)
            return name

        self._all = {renamed(name): tensor for name, tensor in self._all.items()}
        self._unused = set(map(renamed, self._unused))

    def skip(self, prefix: str) -> None:
        """Tensors that have no part in inference."""
        self._unused = {name for name in self._unused if not name.startswith(prefix)}

    def require_all_used(self) -> None:
        if self._unused:
            raise ModelError(
                f"{self._origin} has {len(self._unused)} tensors that its configuration does not "
                f"account for, such as {min(self._unused)}"
            )
