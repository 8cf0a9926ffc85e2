"""Hands a checkpoint's tensors to a back end."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from glisk.backends.ops import Activation, Floats, Handle, LinearSource, Ops, Tolerance
from glisk.checkpoint.tensors import Stored, Tensors
from glisk.errors import ModelError


@dataclass(frozen=True)
class Tolerances:
    """Of a transformer block's four linear layers. Lower one only after measuring its KL cost."""

    qkv: Tolerance = Tolerance.SENSITIVE
    out: Tolerance = Tolerance.SENSITIVE
    up: Tolerance = Tolerance.SENSITIVE
    down: Tolerance = Tolerance.SENSITIVE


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

    def under(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def wherever(self, probe: str, *prefixes: str) -> Self:
        """Under the first prefix that has the tensor `probe`: layouts differ between releases."""
        found = (p for p in prefixes if f"{self.prefix}{p}.{probe}" in self.tensors)
        return self.under(next(found, prefixes[0]))

    def has(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def take(self, name: str, *shape: int) -> Stored:
        return self.tensors.take(self.prefix + name, *shape)

    def norm(
        self, name: str, width: int, eps: float, *, centred: bool, offset: float = 0
    ) -> Handle:
        weight = self.take(f"{name}.weight", width).floats() + np.float32(offset)
        bias = self.take(f"{name}.bias", width).floats() if centred else None
        return self.ops.load_norm(weight, bias, eps, centred)

    def linear(
        self,
        parts: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        gated: bool = False,
        tolerance: Tolerance = Tolerance.SENSITIVE,
    ) -> Handle:
        """One layer from several that share an input. `parts` has each one's name and outputs."""
        weights = [self.take(f"{name}.weight", rows, inputs) for name, rows in parts.items()]
        biases = [self.take(f"{name}.bias", rows).floats() for name, rows in parts.items() if bias]

        def blocks() -> Iterator[Floats]:
            for weight in weights:
                yield from weight.blocks()

        name, outputs = self.prefix + "+".join(parts), sum(parts.values()) // (1 + gated)
        joined = np.concatenate(biases) if bias else None
        return self.ops.load_linear(
            LinearSource(name, inputs, outputs, gated, blocks, joined, tolerance)
        )

    def matrix(self, name: str, weight: Floats, bias: Floats | None) -> Handle:
        """A linear layer whose [outputs, inputs] weights had to be rearranged first."""
        outputs, inputs = weight.shape

        def blocks() -> Iterator[Floats]:
            yield np.ascontiguousarray(weight)

        return self.ops.load_linear(
            LinearSource(
                self.prefix + name, inputs, outputs, False, blocks, bias, Tolerance.SENSITIVE
            )
        )
