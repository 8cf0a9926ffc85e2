"""AWQ, GPTQ and compressed-tensors weights: integer codes in int32 words, with a scale and a zero
for each group of inputs. A weight is (code - zero) * scale.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.checkpoint.stored import ContiguousTensor, StoredTensor
from glisk.errors import ModelError
from glisk.utils.floats import CODE_BLOCK, QuantFormat
from glisk.utils.types import Floats

Words: TypeAlias = NDArray[np.int32]
Codes: TypeAlias = NDArray[np.uint8]

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Where in a word each of its eight columns is.
# By the name of a layer's words: the names of its zeros, scales, group indices and any shape.
PART_NAMES = {
    "qweight": ("qzeros", "scales", "g_idx"),
    "weight_packed": ("weight_zero_point", "weight_scale", "weight_g_idx", "weight_shape"),
}


def unpack(words: Words, bits: int) -> Codes:
    """Returns each word's codes from the low bits up, along the last axis."""
    data = np.ascontiguousarray(words, "<i4").view(np.uint8)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes: Codes = (data[..., None] >> shifts) & np.uint8(2**bits - 1)
    return codes.reshape(*words.shape[:-1], -1)


class QuantGroups(NamedTuple):
    """The scale and the zero of each group, and the group of each input."""

    scales: Floats  # [outputs, groups], like the zeros.
    zeros: Codes
    of_input: NDArray[np.intp]


@dataclass(frozen=True)
class PackedTensor(StoredTensor):
    """A matrix [outputs, inputs] of packed codes. Each subclass knows one format's layout."""

    bits: int
    words: ContiguousTensor
    zeros: ContiguousTensor | None  # None is the middle of the range.
    scales: ContiguousTensor
    group_indices: ContiguousTensor | None
    group_size: int

    @abstractmethod
    def _codes(self, words: Words, start: int, stop: int) -> Codes:
        """Returns the codes of the rows [start, stop), given all the words."""

    @abstractmethod
    def _zeros(self, words: Words) -> Codes:
        """Returns the zeros that these words hold, as [outputs, groups]."""

    def _scales(self) -> Floats:
        return self.scales.floats().T

    @functools.cached_property
    def quant_format(self) -> QuantFormat | None:
        """The format of its codes, if they have 4 bits and each block of them lies in one group."""
        if self.bits != 4 or self.shape[1] % CODE_BLOCK:
            return None
        blocks = self._groups_of_inputs().reshape(-1, CODE_BLOCK)
        if (blocks != blocks[:, :1]).any():
            return None
        is_centred = self.zeros is None or (self._zeros(self.zeros.integers()) == 8).all()
        return QuantFormat.INT4 if is_centred else QuantFormat.INT4_WITH_MINIMUMS

    def rows(self, start: int, stop: int) -> Floats:
        return self._floats(self.words.integers(), self._groups(), start, stop)

    def codes(self, start: int, stop: int) -> Floats:
        return self._with_factors(self.words.integers(), self._groups(), start, stop)

    def blocks_of(self, start: int, stop: int, codes: bool) -> Iterator[Floats]:
        """Reads the words once, since a row may have a part in every line of them."""
        read = self._with_factors if codes else self._floats
        words = self.words.integers()
        groups = self._groups()
        for first, last in self._steps(start, stop):
            yield read(words, groups, first, last)

    def _floats(self, words: Words, groups: QuantGroups, start: int, stop: int) -> Floats:
        values = self._codes(words, start, stop).astype(np.float32, order="C")
        values -= groups.zeros[start:stop, groups.of_input]
        values *= groups.scales[start:stop, groups.of_input]
        return values

    def _with_factors(self, words: Words, groups: QuantGroups, start: int, stop: int) -> Floats:
        of_block = groups.of_input[::CODE_BLOCK]
        scales = groups.scales[start:stop, of_block]
        factors = [scales]
        if self.quant_format is QuantFormat.INT4_WITH_MINIMUMS:
            factors.append(scales * groups.zeros[start:stop, of_block])
        joined = np.concatenate([self._codes(words, start, stop), *factors], 1, dtype=np.float32)
        return np.ascontiguousarray(joined)

    def _groups_of_inputs(self) -> NDArray[np.intp]:
        if self.group_indices is None:
            return np.arange(self.shape[1]) // self.group_size
        return self.group_indices.integers().astype(np.intp)

    def _groups(self) -> QuantGroups:
        scales = self._scales()
        zeros = np.full(scales.shape, 2 ** (self.bits - 1), np.uint8)
        if self.zeros is not None:
            zeros = self._zeros(self.zeros.integers())[: len(scales)]
        of_input = self._groups_of_inputs()
        fits = {scales.shape, zeros.shape} == {(self.shape[0], of_input.max() + 1)}
        if not fits or of_input.shape != self.shape[1:] or of_input.min() < 0:
            path = self.file.path
            raise ModelError(f"{path}: scales {self.scales.shape} do not fit {self.shape}")
        return QuantGroups(scales, zeros, of_input)


class AwqTensor(PackedTensor):
    """AWQ's layout, whose words are [inputs, outputs / 8]."""

    def _codes(self, words: Words, start: int, stop: int) -> Codes:
        columns = self._zeros(words[:, start // 8 : -(-stop // 8)])
        return columns[start % 8 :][: stop - start]

    def _zeros(self, words: Words) -> Codes:
        codes = unpack(words, 4).reshape(len(words), -1, 8)
        return codes[..., AWQ_ORDER].reshape(len(words), -1).T


class Gptq2Tensor(PackedTensor):
    """GPTQ's second layout, whose words are [inputs / codes in a word, outputs]."""

    def _codes(self, words: Words, start: int, stop: int) -> Codes:
        return unpack(words[:, start:stop].T, self.bits)

    def _zeros(self, words: Words) -> Codes:
        return unpack(words, self.bits).T


class GptqTensor(Gptq2Tensor):
    """GPTQ's first layout, which is the second with each zero stored less one."""

    def _zeros(self, words: Words) -> Codes:
        return (super()._zeros(words) + np.uint8(1)) & np.uint8(2**self.bits - 1)


class CompressedTensor(PackedTensor):
    """The layout of compressed-tensors, whose words are [outputs, inputs / codes in a word]."""

    def _codes(self, words: Words, start: int, stop: int) -> Codes:
        return unpack(words[start:stop], self.bits)[:, : self.shape[1]]

    def _zeros(self, words: Words) -> Codes:
        return unpack(words.T, self.bits).T[: self.shape[0]]

    def _scales(self) -> Floats:
        return self.scales.floats()


def gather(
    dense: Mapping[str, ContiguousTensor], settings: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    """Joins each packed layer's parts as its `weight`. `settings` is the `quantization_config`."""
    named: dict[str, StoredTensor] = dict(dense)
    for name in dense:
        module, _, leaf = name.rpartition(".")
        if leaf not in PART_NAMES:
            continue
        leaves = (leaf, *PART_NAMES[leaf])
        parts = [dense.get(f"{module}.{part}") for part in leaves]
        for part in leaves:
            named.pop(f"{module}.{part}", None)
        try:
            named[f"{module}.weight"] = _joined(parts, settings)
        except (ValueError, ZeroDivisionError) as error:
            path = dense[name].file.path
            raise ModelError(f"{path}: {module} is not laid out as its format says") from error
    return named


def _joined(parts: list[ContiguousTensor | None], settings: Mapping[str, Any]) -> PackedTensor:
    words, zeros, scales, indices, *more = parts
    if words is None or scales is None or words.dtype != "I32" or (more and more[0] is None):
        raise ValueError("a part is missing")
    kind: type[PackedTensor]
    if more and more[0]:
        kind = CompressedTensor
        outputs, inputs = more[0].integers().tolist()
        bits = 32 // -(-inputs // words.shape[1])
        _, groups = scales.shape
    else:
        groups, outputs = scales.shape
        if words.shape[1] != outputs:
            kind, bits, inputs = AwqTensor, 4, words.shape[0]
        else:
            is_v2 = "gptq_v2" in (settings.get("checkpoint_format"), settings.get("format"))
            kind = Gptq2Tensor if is_v2 else GptqTensor
            bits = 32 * zeros.shape[1] // outputs if zeros else settings.get("bits", 4)
            inputs = words.shape[0] * 32 // bits
    if bits not in (2, 4, 8):
        raise ModelError(f"{words.file.path}: weights of {bits} bits are not supported")
    # The last group may be short. Sizes are powers of two, unless one group has all.
    size = inputs // groups if inputs % groups == 0 else 1 << (inputs // groups).bit_length()
    shape = (outputs, inputs)
    return kind(words.file, f"I{bits}", shape, bits, words, zeros, scales, indices, size)
