"""Scores a request's videos for pruning, one piece at a time, before it is scheduled."""

from collections.abc import Generator
from itertools import pairwise

from glisk.engine.encoder.cache import EncoderCache
from glisk.engine.protocols import ModelRunner
from glisk.prompt.prompt import Piece, Prompt
from glisk.prompt.pruning import dissimilarity, prune, select_tokens
from glisk.utils.lru import LruCache
from glisk.utils.types import Floats, Ints

SCORE_CACHE_BYTES = 16 << 20
ENTRY_OVERHEAD_BYTES = 400


class PruningScorer:
    """Scores each piece of a video against the one before, for EVS pruning.

    It holds no more than two pieces' embeddings, so a video may be larger than the encoder cache.
    Scores are cached, so a repeated video reaches the prefix cache without any encoding.
    """

    def __init__(self, model: ModelRunner, embeddings: EncoderCache) -> None:
        self._model = model
        self._embeddings = embeddings
        self._scores: LruCache[Floats] = LruCache(SCORE_CACHE_BYTES)

    def pruned(self, prompt: Prompt) -> Generator[Piece, None, Prompt]:
        """Returns the pruned prompt. Until then, yields each piece that it needs in the cache."""
        kept_rows: dict[int, Ints] = {}
        for pruning in prompt.prunings:
            groups: list[list[int]] = []  # The spans of each piece.
            for index in pruning.spans:
                if not prompt.spans[index].resumes:
                    groups.append([])
                groups[-1].append(index)
            pieces = [prompt.spans[first].piece for first, *_ in groups]
            scores = yield from self._dissimilarities(pieces)
            for group, rows in zip(groups[1:], select_tokens(scores, pruning.keep), strict=True):
                kept_rows |= dict.fromkeys(group, rows)
        return prune(prompt, kept_rows)

    def _dissimilarities(self, pieces: list[Piece]) -> Generator[Piece, None, list[Floats]]:
        """Returns, for each piece but the first, how far each row is from the piece before."""
        scores = []
        previous_features: Floats | None = None
        for previous, piece in pairwise(pieces):
            pair = (previous.key, piece.key)
            score = self._scores.use(pair)
            features = None
            if score is None:
                if previous_features is None:
                    previous_features = yield from self._features(previous)
                features = yield from self._features(piece)
                score = dissimilarity(previous_features, features)
                self._scores.put(pair, score, score.nbytes + ENTRY_OVERHEAD_BYTES)
            scores.append(score)
            previous_features = features
        return scores

    def _features(self, piece: Piece) -> Generator[Piece, None, Floats]:
        while piece.key not in self._embeddings:
            yield piece
        return self._model.features(self._embeddings[piece.key])
