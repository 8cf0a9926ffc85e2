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
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType

from glisk.checkpoint.gguf.blocks import QUANTISED, Quantised
from glisk.checkpoint.stored import DTYPES, DenseTensor, StoredTensor
from glisk.errors import ModelError, one_line

STRING, ARRAY = 8, 9
SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # `struct` codes.
SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


@dataclass(frozen=True)
class GgufFile:
    paths: list[Path]  # Its shards.
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at = data, 0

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

    def value(self, kind: int) -> Any:
        if kind != ARRAY:
            return self.string() if kind == STRING else self.numbers(SCALARS[kind])[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind in SCALARS:
            return list(self.numbers(SCALARS[kind], count))
        return [self.value(kind) for _ in range(count)]

    def tensor(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset. The file lists the fastest axis first."""
        name, shape = self.string(), self.numbers("Q", *self.numbers("I"))[::-1]
        return name, shape, self.numbers("I")[0], self.numbers("Q")[0]


def shard_names(name: str) -> list[str]:
    total = int(match[2]) if (match := SHARD.search(name)) else 1
    return [SHARD.sub(f"-{number:05}-of-{total:05}", name) for number in range(1, total + 1)]


def read(path: Path) -> GgufFile:
    """With its other shards, if it has any."""
    parts = [_read_one(path.with_name(name)) for name in shard_names(path.name)]
    if (count := parts[0].metadata.get("split.count") or 1) != len(parts):
        raise ModelError(f"{path} is one of {count} shards; give them their original names")
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    return GgufFile([part.paths[0] for part in parts], parts[0].metadata, tensors)


def _read_one(path: Path) -> GgufFile:
    if not path.is_file():
        raise ModelError(f"{path} is missing")
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _parse(path, _Cursor(data))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (struct.error, KeyError, TypeError, ArithmeticError, RecursionError) as error:
        raise ModelError(
            f"{path} is truncated or damaged in its header: {one_line(error)}"
        ) from error


def _parse(path: Path, cursor: _Cursor) -> GgufFile:
    if (version := cursor.numbers("I", 2)[1]) not in (2, 3):
        raise ModelError(f"{path} is GGUF version {version}; Glisk reads 2 and 3, little-endian")
    tensor_count, key_count = cursor.numbers("Q", 2)
    metadata = {cursor.string(): cursor.value(*cursor.numbers("I")) for _ in range(key_count)}
    entries = [cursor.tensor() for _ in range(tensor_count)]
    start = cursor.at + -cursor.at % metadata.get("general.alignment", 32)
    types = {kind.value: kind.name for kind in GGMLQuantizationType}
    tensors: dict[str, StoredTensor] = {}
    for name, shape, kind, offset in entries:
        dtype = types.get(kind, f"number {kind}")
        if dtype not in (known := [*DTYPES, *QUANTISED]):
            raise ModelError(
                f"{path}: {name} has the type {dtype}, which is not supported; these are: "
                + ", ".join(known)
            )
        values, size = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
        if (end := start + offset + math.prod(shape) // values * size) > len(cursor.data):
            raise ModelError(
                f"{path} is truncated: {name} ends at byte {end:,} of {len(cursor.data):,}"
            )
        tensors[name] = (DenseTensor if dtype in DTYPES else Quantised)(
            path, dtype, shape, start + offset
        )
    return GgufFile([path], metadata, tensors)
