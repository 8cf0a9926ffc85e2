"""Scores a request's clips for pruning, one piece at a time, before it is scheduled."""

from collections.abc import Generator
from itertools import pairwise

from glisk.backends.ops import Floats
from glisk.engine.encoder_cache import EncoderCache
from glisk.engine.protocols import Model
from glisk.lru import Lru
from glisk.prompt.prompt import Ints, Piece, Prompt
from glisk.prompt.pruning import most_novel, novelty, prune

SCORE_BYTES = 16 << 20


class Scorer:
    """Holds no more than two pieces' embeddings, so a clip may be larger than the encoder cache.
    Scores are remembered, so a repeated clip reaches the prefix cache without any encoding.
    """

    def __init__(self, model: Model, embeddings: EncoderCache) -> None:
        self._model = model
        self._embeddings = embeddings
        self._scores: Lru[Floats] = Lru(SCORE_BYTES)

    def pruned(self, prompt: Prompt) -> Generator[Piece, None, Prompt]:
        """Yields a piece for as long as it needs that piece to be encoded."""
        rows: dict[int, Ints] = {}
        for pruning in prompt.prunings:
            scores = yield from self._novelties([prompt.spans[i].piece for i in pruning.spans])
            rows.update(zip(pruning.spans[1:], most_novel(scores, pruning.keep), strict=True))
        return prune(prompt, rows)

    def _novelties(self, pieces: list[Piece]) -> Generator[Piece, None, list[Floats]]:
        scores = []
        previous: Floats | None = None
        for before, piece in pairwise(pieces):
            score, current = self._scores.use((before.key, piece.key)), None
            if score is None:
                if previous is None:
                    previous = yield from self._features(before)
                current = yield from self._features(piece)
                score = novelty(previous, current)
                self._scores.put((before.key, piece.key), score, score.nbytes + 400)
            scores.append(score)
            previous = current
        return scores

    def _features(self, piece: Piece) -> Generator[Piece, None, Floats]:
        while piece.key not in self._embeddings:
            yield piece
        return self._model.features(self._embeddings[piece.key])
