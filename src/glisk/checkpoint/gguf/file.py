"""Reads a GGUF file's metadata and its table of tensors.

The `gguf` package's own reader makes several arrays of each string, and so takes many seconds over
a large vocabulary.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from glisk.checkpoint.gguf.blocks import QUANTISED, QuantisedTensor
from glisk.checkpoint.scaled import scaled_by
from glisk.checkpoint.stored import DTYPES, ContiguousTensor, StoredTensor
from glisk.checkpoint.weight_file import WeightFile
from glisk.errors import ModelError, one_line
from glisk.utils.types import Json

MAGIC = b"GGUF"
TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}
# The types of metadata.
STRING = 8
ARRAY = 9
SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # `struct` codes.
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


@dataclass(frozen=True)
class GgufFile:
    """The metadata and tensors of a GGUF file, or of all its shards."""

    shards: list[WeightFile]
    metadata: Json
    tensors: dict[str, StoredTensor]

    @property
    def path(self) -> Path:
        return self.shards[0].path

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def section(self, name: str) -> Json:
        """Returns the metadata whose keys begin with this name and a dot, without that prefix."""
        prefix = f"{name}."
        keys = (key for key in self.metadata if key.startswith(prefix))
        return {key.removeprefix(prefix): self.metadata[key] for key in keys}


class _TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: int
    offset: int


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self.data, self.at)
        self.at += count * struct.calcsize(f"<{code}")
        return values

    def string(self) -> str:
        (length,) = struct.unpack_from("<Q", self.data, self.at)
        self.at += 8 + length
        if self.at > len(self.data):
            raise struct.error("a string runs past the end")
        return self.data[self.at - length : self.at].decode(errors="replace")

    def number(self, code: str) -> Any:
        return self.numbers(code)[0]

    def value(self, kind: int) -> Any:
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            return self.number(SCALARS[kind])
        item_kind = self.number("I")
        count = self.number("Q")
        if item_kind in SCALARS:
            return list(self.numbers(SCALARS[item_kind], count))
        return [self.value(item_kind) for _ in range(count)]

    def key_and_value(self) -> tuple[str, Any]:
        key = self.string()
        return key, self.value(self.number("I"))

    def tensor(self) -> _TensorEntry:
        name = self.string()
        axes = self.number("I")
        shape = self.numbers("Q", axes)[::-1]  # The file lists the fastest axis first.
        kind = self.number("I")
        return _TensorEntry(name, shape, kind, self.number("Q"))


def shard_names(name: str) -> list[str]:
    """Returns the names of all the shards of a file, or its own name if it has none."""
    match = SHARD.search(name)
    total = int(match[2]) if match else 1
    return [SHARD.sub(f"-{number:05}-of-{total:05}", name) for number in range(1, total + 1)]


def read_gguf(path: Path) -> GgufFile:
    """Reads a file, together with its other shards if it has any."""
    parts = [_read_shard(path.with_name(name)) for name in shard_names(path.name)]
    count = parts[0].metadata.get("split.count") or 1
    if count != len(parts):
        raise ModelError(f"{path} is one of {count} shards; give them their original names")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile([part.shards[0] for part in parts], parts[0].metadata, _scaled(tensors))


def _scaled(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Applies the second scale that an NVFP4 tensor may have."""
    for name, tensor in list(tensors.items()):
        module = name.removesuffix(".weight")
        if tensor.dtype == "NVFP4" and (scale := tensors.pop(f"{module}.scale", None)):
            tensors[name] = scaled_by(tensor, scale)
            tensors.pop(f"{module}.input_scale", None)
    return tensors


def _read_shard(path: Path) -> GgufFile:
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    try:
        file = WeightFile(path)
        if file.read(0, min(file.size, len(MAGIC))).tobytes() != MAGIC:
            raise ModelError(f"{path} is not a GGUF file")
        with mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ) as data:
            return _parse(file, _Cursor(data))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (struct.error, KeyError, TypeError, ArithmeticError, RecursionError) as error:
        cause = one_line(error)
        raise ModelError(f"{path} is truncated or damaged in its header: {cause}") from error


def _parse(file: WeightFile, cursor: _Cursor) -> GgufFile:
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        supported = "Glisk reads 2 and 3, little-endian"
        raise ModelError(f"{file.path} is GGUF version {version}; {supported}")
    tensor_count, key_count = cursor.numbers("Q", 2)
    metadata = dict(cursor.key_and_value() for _ in range(key_count))
    entries = [cursor.tensor() for _ in range(tensor_count)]
    padding = -cursor.at % metadata.get("general.alignment", 32)
    tensors = {entry.name: _tensor(file, entry, cursor.at + padding) for entry in entries}
    return GgufFile([file], metadata, tensors)


def _tensor(file: WeightFile, entry: _TensorEntry, data_start: int) -> StoredTensor:
    dtype = TYPE_NAMES.get(entry.type, f"number {entry.type}")
    known = [*DTYPES, *QUANTISED]
    if dtype not in known:
        raise ModelError(
            f"{file.path}: {entry.name} has the type {dtype}, which is not supported; these are: "
            + ", ".join(known)
        )
    block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(entry.type)]
    start = data_start + entry.offset
    end = start + math.prod(entry.shape) // block_values * block_bytes
    if end > file.size:
        place = f"byte {end:,} of {file.size:,}"
        raise ModelError(f"{file.path} is truncated: {entry.name} ends at {place}")
    tensor_type = ContiguousTensor if dtype in DTYPES else QuantisedTensor
    return tensor_type(file, dtype, entry.shape, start)
