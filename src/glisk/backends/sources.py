"""A model's weights, as they are handed to a back end."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple, NewType

from glisk.utils.floats import QuantFormat
from glisk.utils.types import Floats

Linear = NewType("Linear", object)  # Only the back end that made it looks inside.


class Activation(Enum):
    IDENTITY = "identity"
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_pytorch_tanh"
    QUICK_GELU = "quick_gelu"
    TANH = "tanh"


class ActivationBits(IntEnum):
    """The fewest bits of operands with which a layer stays accurate."""

    MODERATE = 8
    SENSITIVE = 14
    EXACT = 32  # A router, whose small errors would change which experts run.


class WeightSensitivity(IntEnum):
    """What fewer than 8 bits cost a layer, for the time that they save. By the Fisher information
    of SmolVLM-256M's decoder, a weight of MEDIUM costs twice one of LOW, and HIGH five times.
    """

    LOW = 0
    MEDIUM = 1  # Queries, keys and values.
    HIGH = 2  # The last MLP, and all that a decode step does not read.


@dataclass(frozen=True)
class EmbeddingSource:
    """An embedding table, unread until a back end asks for all of it or for some rows."""

    rows: int
    columns: int
    blocks: Callable[[], Iterator[Floats]]
    take: Callable[[Sequence[int]], Floats]
    require_unchanged: Callable[[], None]  # Raises if the rows that it gave may be wrong.
    coding: QuantFormat | None = None  # These two are as in a `LinearSource`.
    codes: Callable[[], Iterator[Floats]] | None = None


@dataclass(frozen=True)
class LinearSource:
    """A linear layer's weights, unread until a back end asks for them."""

    name: str
    inputs: int
    outputs: int
    gated: bool  # Then there are 2 * outputs rows, gate first, and the result is act(gate) * up.
    blocks: Callable[[], Iterator[Floats]]  # The rows in order, a few at a time.
    bias: Floats | None
    activation_bits: ActivationBits
    sensitivity: WeightSensitivity = WeightSensitivity.HIGH
    # If it is stored as codes, `codes` is like `blocks`, with each row's codes, then a scale for
    # each block of them, then any minimums.
    coding: QuantFormat | None = None
    codes: Callable[[], Iterator[Floats]] | None = None
    # Estimates how large each input is beside the others, from the weights that made it.
    input_sizes: Callable[[], Floats] | None = None
    # If only some of its rows are stored as codes: the same rows, in runs of one kind.
    parts: Sequence["LinearSource"] = ()


class LoraSource(NamedTuple):
    """What an adapter adds to a layer's weights: up @ down."""

    layer: Linear
    down: Floats  # [rank, inputs]
    up: Floats  # [the rows of its `LinearSource`, rank]


class MlpWeights(NamedTuple):
    gate_up: Linear
    down: Linear


class Routing(NamedTuple):
    """How a router's logits become probabilities, and those the chosen experts' weights."""

    sigmoid: bool = False  # Of each logit, or else a softmax of them all.
    normalises: bool = True  # The weights are the chosen probabilities over their sum.
    scales_input: bool = False  # A weight multiplies its expert's input, not its result.
    groups: int = 1  # Equal runs of experts. Each scores the sum of its two likeliest.
    top_groups: int = 1  # The experts are chosen from this many.


@dataclass(frozen=True)
class ExpertsSource:
    """Gated MLPs of one shape, of which a token takes the `top_k` likeliest."""

    mlps: Sequence[MlpWeights]
    activation: Activation
    top_k: int
    biases: Floats  # Added to the probabilities to select experts, but not to their weights.
    gains: Floats  # They multiply the weights.
    routing: Routing
    # `mlps` may be only a run of the experts, from this number on. A token still chooses among
    # all, which `biases` and `gains` cover, and gets the results of those that are here.
    first: int = 0


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int  # Of the causal convolution.

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_values(self) -> int:
        history = (self.kernel_size - 1) * self.channels
        return history + self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class DeltaSource:
    """A gated DeltaNet layer's weights, apart from its projections and its norm."""

    shape: DeltaShape
    convolution: Floats  # [kernel_size, channels]
    rates: Floats  # A head's state decays by exp(-rate * softplus(time step + bias)).
    biases: Floats
