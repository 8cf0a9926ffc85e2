"""A model's size, as far as it decides the memory that its weights take."""

from typing import NamedTuple


class Footprint(NamedTuple):
    parameters: int
    four_bit: int = 0  # Of them, those that are stored as 4-bit codes,
    looked_up: int = 0  # those of which only single rows are ever read,
    float8: int = 0  # and those that are stored as FP8.
