from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from glisk.utils.types import Floats, Ints

MAX_INT8_HEAD: int
PAGE_TOKENS: int
RANK_GROUP: int

class Recipe(Enum):
    FLOAT = 0
    W8A14 = 1
    W8A8 = 2
    W6A8 = 3
    W5A8 = 4
    CODES = 5
    CODES_WITH_MINIMUMS = 6

class Activation(Enum):
    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4
    TANH = 5

class Elementwise(Enum):
    GATE = 0
    MULTIPLY = 1
    SCALE = 2
    CLAMP = 3
    ADD = 4
    COPY = 5
    FILL = 6

class Norm:
    size: int
    def __init__(
        self, weight: Floats, bias: Floats | None, eps: float, layer_norm: bool
    ) -> None: ...

class Weights:
    def __init__(
        self, packed: NDArray[np.uint8], inputs: int, outputs: int, gated: bool, recipe: Recipe, /
    ) -> None: ...

class LoraFactors:
    def __init__(
        self,
        down: NDArray[np.uint8],
        up: NDArray[np.uint8],
        first_pairs: Ints,
        rank: int,
        pairs: int,
        exact: bool,
        /,
    ) -> None: ...

class Routing:
    def __init__(
        self, sigmoid: bool, normalises: bool, scales_input: bool, groups: int, top_groups: int, /
    ) -> None: ...

class Experts:
    def __init__(
        self,
        layers: tuple[Weights, ...],
        biases: Floats,
        gains: Floats,
        top_k: int,
        routing: Routing,
        activation: Activation,
        /,
    ) -> None: ...

class KvCache:
    def __init__(
        self, memory: NDArray[np.uint8], heads: int, head_size: int, pages: int, exact: bool, /
    ) -> None: ...

class Int8KvCache:
    def __init__(
        self, memory: NDArray[np.uint8], heads: int, head_size: int, tokens: int, /
    ) -> None: ...

class DeltaLayer:
    outputs: int
    def __init__(
        self,
        key_heads: int,
        key_size: int,
        convolution: Floats,
        rates: Floats,
        biases: Floats,
        norm: Norm,
        /,
    ) -> None: ...

class Program: ...

class Stream:
    has_short_sums: bool
    long_sums: bool
    auto_flush: bool
    def __init__(
        self, kernel_set: str, threads: int, decode_threads: int, decode_cpus: Sequence[int], /
    ) -> None: ...
    def packed_bytes(self, inputs: int, outputs: int, gated: bool, recipe: Recipe, /) -> int: ...
    def pack(
        self,
        weights: Weights,
        first: int,
        rows: Floats,
        bias: Floats | None,
        balance: Floats | None,
    ) -> None: ...
    def linear(
        self,
        x: Floats,
        weights: Weights,
        norm: Norm | None,
        activation: Activation,
        out: Floats,
        add: bool,
        lora: list[tuple[LoraFactors, int, int]] | None = None,
    ) -> None: ...
    def norm(self, x: Floats, norm: Norm, out: Floats, add: bool, /) -> None: ...
    def store(
        self,
        qkv: Floats,
        cache: KvCache,
        slots: Ints,
        rotation: Floats | None,
        adjacent: bool,
        query_norm: Norm | None,
        key_norm: Norm | None,
        norm_last: bool,
    ) -> None: ...
    def norm_heads(
        self,
        x: Floats,
        size: int,
        norm: Norm | None,
        rotation: Floats | None,
        adjacent: bool,
        norm_last: bool,
    ) -> None: ...
    def attend(
        self,
        queries: Floats,
        cache: KvCache,
        key_ranges: Ints,
        table: Ints,
        scale: float,
        out: Floats,
        sinks: Floats | None = None,
        slopes: Floats | None = None,
    ) -> None: ...
    def quantise_kv(self, sequences: Sequence[tuple[Int8KvCache, Sequence[Floats]]], /) -> None: ...
    def attend_int8(
        self, queries: Floats, runs: Sequence[tuple[Int8KvCache, int]], scale: float, out: Floats, /
    ) -> None: ...
    def attend_relative(
        self,
        qkv: Floats,
        positions: Floats,
        biases: Floats,
        starts: Ints,
        heads: int,
        out: Floats,
        /,
    ) -> None: ...
    def depthwise(
        self, x: Floats, weights: Floats, sources: Ints, activation: Activation, out: Floats, /
    ) -> None: ...
    def delta_rule(
        self, x: Floats, layer: DeltaLayer, states: Floats, runs: Ints, out: Floats, /
    ) -> None: ...
    def add_experts(self, x: Floats, logits: Floats, experts: Experts, out: Floats, /) -> None: ...
    def elementwise(
        self,
        kind: Elementwise,
        x: Floats,
        other: Floats,
        out: Floats,
        first: float,
        second: float,
        /,
    ) -> None: ...
    def activate(self, x: Floats, activation: Activation, out: Floats, /) -> None: ...
    def flush(self) -> None: ...
    def take(self) -> Program: ...
    def run(self, program: Program, /) -> None: ...
    def run_decoding(self, program: Program, /) -> None: ...
    def trace(self) -> list[tuple[int, float]]: ...

def rotation(
    positions: Ints, axes: Ints, frequencies: Floats, gain: float, out: Floats, /
) -> None: ...
def page_bytes(head_size: int, exact: bool, /) -> int: ...
def int8_head_bytes(head_size: int, tokens: int, /) -> int: ...
def self_check(kernel_set: str, rounds: int, /) -> str: ...
def runnable_sets() -> list[str]: ...
