"""Hands a checkpoint's tensors to a back end."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Self, TypeAlias

import numpy as np

from glisk.backends.ops import Backend, Norm
from glisk.backends.sources import (
    Activation,
    ActivationBits,
    EmbeddingSource,
    Linear,
    LinearSource,
    WeightSensitivity,
)
from glisk.checkpoint.stored import StoredTensor, TensorOrigin
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError
from glisk.utils.types import Floats

WeightsAndBiases: TypeAlias = tuple[list[StoredTensor], list[StoredTensor]]

ACTIVATION_ALIASES = {"gelu_new": "gelu_pytorch_tanh", "swish": "silu"}


def activation_named(name: str) -> Activation:
    try:
        return Activation(ACTIVATION_ALIASES.get(name, name))
    except ValueError:
        raise ModelError(f"the activation {name!r} is not supported") from None


def table_source(table: StoredTensor) -> EmbeddingSource:
    codes = partial(table.blocks, codes=True)
    check = table.file.require_unchanged
    rows, width = table.shape
    return EmbeddingSource(rows, width, table.blocks, table.take, check, table.quant_format, codes)


def _zero_bias(weight: StoredTensor) -> StoredTensor:
    return weight.derived(weight.shape[:1], lambda: np.zeros(weight.shape[0], np.float32))


@dataclass(frozen=True, eq=False)
class LoraTarget:
    """A loaded linear layer that an adapter may change."""

    layer: Linear
    parts: Sequence[tuple[TensorOrigin | None, int]]  # Each fused matrix, and its number of rows.
    encoder: str | None  # The tower that it belongs to, or None for the decoder.


@dataclass(frozen=True)
class WeightLoader:
    """Loads a checkpoint's tensors, named relative to `prefix`, as a back end's layers."""

    ops: Backend
    tensors: Tensors
    prefix: str = ""
    sensitivity: WeightSensitivity = WeightSensitivity.HIGH
    input_sizes: Callable[[], Floats] | None = None  # As in a `LinearSource`.
    lora_targets: list[LoraTarget] | None = None  # Collects the linear layers that may be adapted.
    encoder: str | None = None  # The tower that is being loaded.

    def unadapted(self) -> Self:
        """Returns a loader without LoRA, for layers that do not get all rows in order."""
        return replace(self, lora_targets=None)

    def at_least(self, sensitivity: WeightSensitivity) -> Self:
        return replace(self, sensitivity=max(self.sensitivity, sensitivity))

    def with_input_sizes(self, sizes: Callable[[], Floats]) -> Self:
        return replace(self, input_sizes=sizes)

    def after_gated(self, gate_up: Sequence[StoredTensor]) -> Self:
        """Returns a loader for the layer that reads a gated layer's result."""

        def sizes() -> Floats:
            blocks = (rows for weight in gate_up for rows in weight.blocks())
            norms = np.concatenate([np.sqrt(np.einsum("ij,ij->i", rows, rows)) for rows in blocks])
            products: Floats = norms.reshape(2, -1).prod(axis=0)
            return products

        return self.with_input_sizes(sizes)

    def under(self, name: str) -> Self:
        """Returns a loader for the submodule of this name."""
        return replace(self, prefix=f"{self.prefix}{name}.")

    def under_any(self, *prefixes: str, having: str) -> Self:
        """Goes under the first prefix that has this tensor: layouts differ between releases."""
        found = (prefix for prefix in prefixes if self.has(f"{prefix}.{having}"))
        return self.under(next(found, prefixes[0]))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def skip(self, prefix: str) -> None:
        """Allows the tensors under this prefix to go unused."""
        self.tensors.skip(self.prefix + prefix)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors.shape(self.prefix + name)

    def take(self, name: str, *shape: int) -> StoredTensor:
        """Checks a tensor's shape, and marks it as used."""
        tensor = self.tensors.take(self.prefix + name, *shape)
        if self.lora_targets is None:
            return tensor
        origin = replace(tensor.origin or TensorOrigin(name, shape), name=self.prefix + name)
        return replace(tensor, origin=origin)

    def peek(self, name: str, *shape: int) -> StoredTensor:
        """Checks a tensor's shape, and leaves it to be taken later."""
        return self.tensors.peek(self.prefix + name, *shape)

    def number(self, name: str) -> float:
        """Takes a scalar, which may be stored with one axis or with none."""
        stored = self.take(name, *self.shape(name))
        return float(replace(stored, shape=stored.shape or (1,)).floats().item())

    def rms_norm(self, name: str, size: int, eps: float, *, offset: float = 0) -> Norm:
        """Loads a norm that scales by its stored weight plus `offset`."""
        weight = self.take(f"{name}.weight", size).floats() + np.float32(offset)
        return self.ops.load_norm(weight, None, eps, layer_norm=False)

    def bare_norm(self, size: int, eps: float) -> Norm:
        """Returns an RMSNorm that has no weights."""
        return self.ops.load_norm(np.ones(size, np.float32), None, eps, layer_norm=False)

    def layer_norm(self, name: str, size: int, eps: float) -> Norm:
        weight = self.take(f"{name}.weight", size).floats()
        bias = self.take(f"{name}.bias", size).floats()
        return self.ops.load_norm(weight, bias, eps, layer_norm=True)

    def parts(
        self, parts: Mapping[str, int], inputs: int, *, bias: bool, unbiased: Collection[str] = ()
    ) -> WeightsAndBiases:
        """Takes the weights and biases of layers that share an input, given by name and outputs.
        The biases of the `unbiased` are zeros.
        """
        weights = [self.take(f"{name}.weight", rows, inputs) for name, rows in parts.items()]
        if not bias:
            return weights, []
        biases = [
            _zero_bias(weight) if name in unbiased else self.take(f"{name}.bias", rows)
            for weight, (name, rows) in zip(weights, parts.items(), strict=True)
        ]
        return weights, biases

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        unbiased: Collection[str] = (),
        gated: bool = False,
        activation_bits: ActivationBits = ActivationBits.SENSITIVE,
    ) -> Linear:
        """Loads modules that share an input, given by name and outputs, as one fused layer."""
        weights, biases = self.parts(parts, inputs, bias=bias, unbiased=unbiased)
        name = "+".join(parts)
        return self.layer(name, weights, biases, gated=gated, activation_bits=activation_bits)

    def layer(
        self,
        name: str,
        weights: Sequence[StoredTensor],
        biases: Sequence[StoredTensor] = (),
        *,
        gated: bool = False,
        activation_bits: ActivationBits = ActivationBits.SENSITIVE,
    ) -> Linear:
        """Loads the matrices' rows, in order, as one layer. `name` is unique under the prefix."""
        source = self._source(name, weights, gated, activation_bits)
        bias = np.concatenate([bias.floats() for bias in biases]) if biases else None
        # A fused layer whose matrices differ in format is also described run by run.
        runs = [list(run) for _, run in groupby(weights, lambda weight: weight.quant_format)]
        parts = []
        start = 0
        for run in runs if len(runs) > 1 and not gated else ():
            part = self._source(f"{name} from {start}", run, False, activation_bits)
            stop = start + part.outputs
            parts.append(replace(part, bias=None if bias is None else bias[start:stop]))
            start = stop
        layer = self.ops.load_linear(replace(source, bias=bias, parts=parts))
        if self.lora_targets is not None:
            origins = [(weight.origin, weight.shape[0]) for weight in weights]
            self.lora_targets.append(LoraTarget(layer, origins, self.encoder))
        return layer

    def _source(
        self, name: str, weights: Sequence[StoredTensor], gated: bool, bits: ActivationBits
    ) -> LinearSource:
        def blocks(codes: bool = False) -> Iterator[Floats]:
            for weight in weights:
                yield from weight.blocks(codes=codes)

        rows = sum(weight.shape[0] for weight in weights)
        formats = {weight.quant_format for weight in weights}
        return LinearSource(
            name=self.prefix + name,
            inputs=weights[0].shape[1],
            outputs=rows // 2 if gated else rows,
            gated=gated,
            blocks=blocks,
            bias=None,
            activation_bits=bits,
            sensitivity=self.sensitivity,
            coding=formats.pop() if len(formats) == 1 else None,
            codes=lambda: blocks(codes=True),
            input_sizes=self.input_sizes,
        )

    def convolution(
        self,
        outputs: int,
        channels: int,
        *kernel: int,
        is_flat: bool = False,
        activation_bits: ActivationBits = ActivationBits.SENSITIVE,
    ) -> Linear:
        """Loads the convolution under this prefix, as a linear layer on windows that have their
        channels last. With `is_flat`, a weight that is stored as a matrix already has that order.
        """
        shape = (outputs, channels, *kernel)
        flat = (outputs, math.prod(shape[1:]))
        stored_shape = flat if len(self.shape("weight")) == 2 else shape
        stored = self.take("weight", *stored_shape)
        weight: StoredTensor = stored.derived(
            flat, lambda: np.moveaxis(stored.floats().reshape(shape), 1, -1)
        )
        if is_flat and stored_shape == flat:
            weight = stored
        biases = [self.take("bias", outputs)] if self.has("bias") else []
        return self.layer("weight", [weight], biases, activation_bits=activation_bits)
