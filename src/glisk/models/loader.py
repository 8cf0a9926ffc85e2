"""Hands a checkpoint's tensors to a back end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from glisk.backends.ops import Activation, ActivationBits, Floats, Handle, LinearSource, Ops
from glisk.checkpoint.stored import StoredTensor
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError


@dataclass(frozen=True)
class BlockActivationBits:
    """Of a transformer block's four linear layers. Lower one only after measuring its KL cost."""

    qkv: ActivationBits = ActivationBits.SENSITIVE
    out: ActivationBits = ActivationBits.SENSITIVE
    up: ActivationBits = ActivationBits.SENSITIVE
    down: ActivationBits = ActivationBits.SENSITIVE


def activation_named(name: str) -> Activation:
    try:
        return Activation({"gelu_new": "gelu_pytorch_tanh", "swish": "silu"}.get(name, name))
    except ValueError:
        raise ModelError(f"the activation {name!r} is not supported") from None


@dataclass(frozen=True)
class Loader:
    """Names are relative to `prefix`."""

    ops: Ops
    tensors: Tensors
    prefix: str = ""
    decoding: bool = False  # Its layers are read for every token that is generated.
    tower_only: bool = False

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def wherever(self, probe: str, *prefixes: str) -> Self:
        """Under the first prefix that has the tensor `probe`: layouts differ between releases."""
        found = (p for p in prefixes if f"{self.prefix}{p}.{probe}" in self.tensors)
        return self.under(next(found, prefixes[0]))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return self.tensors.shape(self.prefix + name)

    def take(self, name: str, *shape: int) -> StoredTensor:
        return self.tensors.take(self.prefix + name, *shape)

    def norm(
        self, name: str, width: int, eps: float, *, layer_norm: bool, offset: float = 0
    ) -> Handle:
        weight = self.take(f"{name}.weight", width).floats() + np.float32(offset)
        bias = self.take(f"{name}.bias", width).floats() if layer_norm else None
        return self.ops.load_norm(weight, bias, eps, layer_norm)

    def parts(
        self, parts: Mapping[str, int], inputs: int, *, bias: bool
    ) -> tuple[list[StoredTensor], list[StoredTensor]]:
        """The weights and biases of layers that share an input, given by name and outputs."""
        weights = [self.take(f"{name}.weight", rows, inputs) for name, rows in parts.items()]
        return weights, [self.take(f"{name}.bias", rows) for name, rows in parts.items() if bias]

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        gated: bool = False,
        activation_bits: ActivationBits = ActivationBits.SENSITIVE,
    ) -> Handle:
        """One layer from several `parts`."""
        weights, biases = self.parts(parts, inputs, bias=bias)
        return self.layer(
            "+".join(parts), weights, biases, gated=gated, activation_bits=activation_bits
        )

    def layer(
        self,
        name: str,
        weights: Sequence[StoredTensor],
        biases: Sequence[StoredTensor] = (),
        *,
        gated: bool = False,
        activation_bits: ActivationBits = ActivationBits.SENSITIVE,
    ) -> Handle:
        """The matrices' rows, one after another. `name` has to be unique under the prefix."""

        def blocks(codes: bool = False) -> Iterator[Floats]:
            for weight in weights:
                yield from weight.blocks(codes=codes)

        factors = {weight.code_factors for weight in weights}
        source = LinearSource(
            name=self.prefix + name,
            inputs=weights[0].shape[1],
            outputs=sum(weight.shape[0] for weight in weights) >> gated,
            gated=gated,
            blocks=blocks,
            bias=np.concatenate([bias.floats() for bias in biases]) if biases else None,
            activation_bits=activation_bits,
            decoding=self.decoding,
            code_factors=factors.pop() if len(factors) == 1 else 0,
            codes=lambda: blocks(codes=True),
        )
        return self.ops.load_linear(source)

    def convolution(self, name: str, outputs: int, channels: int, *kernel: int) -> Handle:
        """One whose windows do not overlap, as a linear layer on windows with the channels last."""
        load, shape = self.under(name) if name else self, (outputs, channels, *kernel)
        flat = outputs, math.prod(shape[1:])
        stored = load.take("weight", *(flat if len(load.shape("weight")) == 2 else shape))
        weight = stored.derived(flat, lambda: np.moveaxis(stored.floats().reshape(shape), 1, -1))
        return load.layer(
            "weight", [weight], [load.take("bias", outputs)] if load.has("bias") else ()
        )
