"""Hands a window's features to the engine's encoder."""

from concurrent.futures import Future

from glisk.inputs.items import piece_key
from glisk.inputs.lazy_data import Decoded
from glisk.prompt.prompt import AUDIO, Piece
from glisk.utils.types import Floats


class HeldFeatures:
    """A `PieceSource` of one piece that is always at hand."""

    def __init__(self, features: Floats) -> None:
        self._data: Decoded = Future()
        self._data.set_result([features])

    def request(self) -> Decoded:
        return self._data

    def request_if_room(self) -> Decoded:
        return self._data

    def release(self) -> None:
        pass


def piece_of(features: Floats) -> Piece:
    return Piece(piece_key(features, b""), AUDIO, HeldFeatures(features), 0)
