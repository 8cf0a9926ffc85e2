"""A checkpoint's named tensors, each to be used once and with its shape checked."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import xxhash

from glisk.checkpoint.stored import StoredTensor
from glisk.checkpoint.weight_file import WeightFile
from glisk.errors import ModelError
from glisk.utils.types import Footprint

BUFFERS = re.compile(r".*\.(rotary_emb\.inv_freq|position_ids)")  # Older checkpoints have them.
EMBEDDING_TABLES = "embed_tokens_per_layer"  # The table that is never an output layer as well.
DIGEST_BYTES = 1 << 20  # How much `digest` reads at a time.


class Tensors:
    """A checkpoint's tensors by name. It tracks which have been used, and `on_take` is called with
    each one's number of parameters as it is taken.
    """

    def __init__(
        self, origin: Path, files: Sequence[WeightFile], named: Mapping[str, StoredTensor]
    ) -> None:
        self._origin = origin
        self._files = files
        self._all = named
        self._unused = {name for name in named if not BUFFERS.fullmatch(name)}
        self.on_take: Callable[[int], None] = lambda _: None
        self.skipped: tuple[str, ...] = ()  # The prefixes of tensors that may go unused.
        self.stamp = " ".join(file.stamp for file in files)
        self.file_bytes = sum(file.size for file in files)
        self.parameters = sum(math.prod(tensor.shape) for tensor in named.values())

    def footprint(self) -> Footprint:
        """Returns the size of the tensors that have yet to be used."""
        parameters = four_bit = looked_up = float8 = 0
        for name in self._needed():
            tensor = self._all[name]
            size = math.prod(tensor.shape)
            parameters += size
            if EMBEDDING_TABLES in name:
                looked_up += size
            elif quant_format := tensor.quant_format:
                four_bit += size if quant_format.bits == 4 else 0
                float8 += size if quant_format.bits == 8 else 0
        return Footprint(parameters, four_bit, looked_up, float8)

    def digest(self) -> bytes:
        """Hashes the files' contents, so it is the same for any copy on any machine."""
        total = xxhash.xxh3_128()
        for file in self._files:
            for offset in range(0, file.size, DIGEST_BYTES):
                total.update(file.read(offset, min(DIGEST_BYTES, file.size - offset)).data)
        self.require_unchanged()
        return total.digest()

    def require_unchanged(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._all:
            raise ModelError(f"{self._origin} has no tensor {name}")
        return self._all[name].shape

    def peek(self, name: str, *shape: int) -> StoredTensor:
        """Returns a tensor, which must have this shape and a readable type."""
        found = self.shape(name)
        tensor = self._all[name]
        where = f"{tensor.file.path}: {name}"
        if found != shape:
            raise ModelError(f"{where} is {found}; the configuration says {shape}")
        if not tensor.readable:
            advice = "use F32, F16, BF16, or FP8 or I8 with scales"
            raise ModelError(f"{where} is {tensor.dtype}; {advice}")
        return tensor

    def take(self, name: str, *shape: int) -> StoredTensor:
        """Does what `peek` does, and marks the tensor as used."""
        tensor = self.peek(name, *shape)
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

    def filled_from(self, other: "Tensors", theirs: str, ours: str) -> "Tensors":
        """Adds what these lack of the other's tensors under `theirs`, which becomes `ours`."""
        names = [name for name in other._all if name.startswith(theirs)]
        borrowed = {ours + name.removeprefix(theirs): other._all[name] for name in names}
        return Tensors(self._origin, [*self._files, *other._files], borrowed | dict(self._all))

    def skip(self, prefix: str) -> None:
        """Allows the tensors under this prefix to go unused."""
        self.skipped += (prefix,)

    def require_all_used(self) -> None:
        if unused := self._needed():
            raise ModelError(
                f"{self._origin} has {len(unused)} tensors that its configuration does not "
                f"account for, such as {min(unused)}"
            )

    def _needed(self) -> set[str]:
        return {name for name in self._unused if not name.startswith(self.skipped)}
