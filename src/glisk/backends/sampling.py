"""The rule for sampling one token, and the result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

# The largest vocabulary's tokens this far below the best hold under 1e-7 of the probability.
NEGLIGIBLE_LOGIT = -30.0


def pending_token(row: int) -> int:
    """Returns a placeholder id for a token that the device is still sampling, from its row in the
    latest `start_sampling`. It is negative, and `~` gives the row back.
    """
    return ~row


@dataclass(frozen=True, slots=True)
class SamplingRule:
    """How to sample one token. Its parts apply in this order: repetition penalty, offsets, bans,
    pooling, temperature, min-p, top-k, top-p.
    """

    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    draw: float = 0.0  # Uniform in [0, 1). The request owns its randomness, not the batch.
    repetition_penalty: float = 1.0
    repeated: Collection[int] = ()
    offsets: Mapping[int, float] = field(default_factory=dict)
    banned: Collection[int] = ()  # They are ignored if `allowed` leaves no other token.
    allowed: NDArray[np.uint8] | None = None  # One bit per token, lowest bit first.
    # Whisper's timestamp rule: if the tokens from this id on are together likelier than any other,
    # only they are allowed.
    pooled_from: int | None = None
    forced: int | None = None  # This token is chosen, whatever the rest of the rule prefers.
    logprobs: int | None = None  # How many alternatives to report.
    scores_adjusted: bool = False  # Whether logprobs include the parts before the temperature.


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability (by default before any rule). Rank 1 is likeliest."""

    token: int
    logprob: float
    rank: int


@dataclass(frozen=True, slots=True)
class SampledToken:
    token: int
    scores: tuple[TokenLogprob, ...] = ()  # If asked for: the chosen token, then the likeliest.
