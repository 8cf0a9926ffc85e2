"""Runs each kind of step once before serving, so that no request waits for a kernel to be compiled
or a graph to be recorded.

A kernel's variant depends on whether a step is small or large, so the extremes reach them all.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from glisk.backends.batch_sizes import batch_sizes
from glisk.backends.ops import Tensor
from glisk.backends.sampling import SamplingRule
from glisk.config.params import MAX_LOGPROBS
from glisk.engine.protocols import ModelRunner
from glisk.loading.load import LoadedModel
from glisk.loading.memory import encoder_tokens, max_num_seqs, step_tokens
from glisk.media.audio import SAMPLE_RATE
from glisk.models.runner import SCORED_ROWS, run_to_end
from glisk.prompt.prompt import AUDIO, VISION, PieceData
from glisk.step import CacheKind, Chunk, ChunkResult, EmbeddingRows, Readout, SampleRequest

log = logging.getLogger(__name__)

IMAGE_SIDES = (32, 1024)
AUDIO_SECONDS = (0.02, 0.1, 0.3, 30)
BATCHED_PIECES = 64  # Even with a token each, they make a large step of a tower.
RULES = (SamplingRule(), SamplingRule(temperature=1, top_k=2, top_p=0.9, logprobs=MAX_LOGPROBS))


class DummySteps:
    """Makes up steps that are as large as the model's limits allow. Their tokens all go to the
    caches' first block, so they have to run before any request does.
    """

    def __init__(self, model: LoadedModel) -> None:
        self._config = model.network.decoder.config
        self._block_size = model.network.ops.block_size
        self._input_processor = model.input_processor
        self.tokens = step_tokens(model.settings, model.network.ops)
        self.sequences = min(max_num_seqs(model.settings, model.network.ops), self.tokens)
        self.max_length = min(model.capacity.max_length, self.tokens)

    def text(self, length: int, rows: int = 1, *, states: bool = False) -> Chunk:
        generates = self._config.generates
        readout = Readout(min(rows, length) if generates else 0, states=states or not generates)
        return self._chunk(self._config.source_tokens, length, readout)

    def source(self, embeddings: Tensor, length: int) -> Chunk:
        """Returns the first tokens of what cross-attention reads."""
        length = min(length, self._config.source_tokens)
        return _with_rows(self._chunk(0, length, Readout()), embeddings)

    def prefills(self) -> Iterator[list[Chunk]]:
        """The fullest step, with every row going through every layer, and the smallest."""
        others = [self.text(self.max_length, 0)] * (self.tokens // self.max_length - 1)
        if rest := self.tokens % self.max_length:
            others.append(self.text(rest, 0))
        fullest = [self.text(self.max_length, SCORED_ROWS, states=True), *others]
        yield fullest
        yield [self.text(min(2, self.max_length))]
        if rerouted := self._config.rerouted_tokens:
            for chunks in (fullest, [self.text(1)]):
                yield [replace(c, token_ids=[min(rerouted)] * len(c.token_ids)) for c in chunks]

    def decodes(self) -> Iterator[list[Chunk]]:
        """The largest comes first, so that the others' recordings fit in its memory."""
        for count in batch_sizes(self.sequences):
            yield [self.text(1)] * count

    def _chunk(self, start: int, length: int, readout: Readout) -> Chunk:
        blocks = [0] * math.ceil((start + length) / self._block_size)
        tables = {CacheKind.FULL: blocks, CacheKind.SLIDING: blocks, CacheKind.STATE: [0]}
        return Chunk(
            start, [0] * length, self._input_processor.text_positions(length), (), tables, readout
        )


def warm_up(runner: ModelRunner, model: LoadedModel) -> None:
    """`model` only describes the steps. They all go through `runner`, which may stand for several
    ranks, and those of any draft head through that.
    """
    if not model.network.ops.needs_warm_up:
        return
    log.info("Compiling kernels and recording steps.")
    steps = DummySteps(model)
    for chunks in steps.decodes():
        _step(runner, chunks)
    fullest, *_ = [_step(runner, chunks) for chunks in steps.prefills()]
    if model.draft_head:
        assert fullest.states is not None
        _warm_up_head(model.draft_head, steps, fullest.states)
    for encoder in model.network.encoders:
        for piece in _pieces(model, encoder):
            embeddings = _encode(runner, encoder, piece, model)
            if model.network.decoder.config.source_tokens:
                for length in (1, steps.tokens):
                    runner.forward([steps.source(embeddings, length)])


def _step(runner: ModelRunner, chunks: Sequence[Chunk]) -> ChunkResult:
    """Samples too, which loads those kernels and waits for the step. The tokens mean nothing."""
    first, *_ = runner.forward(chunks)
    if first.rows:
        runner.sample([SampleRequest(first.rows[0], rule) for rule in RULES])
    return first


def _warm_up_head(head: ModelRunner, steps: DummySteps, states: Tensor) -> None:
    """A head returns its states whenever it guesses, so none of its steps is recorded."""
    decodes = [[steps.text(1)] * count for count in (steps.sequences, 1)]
    for chunks in (*decodes, *steps.prefills()):
        reading = [replace(chunk, readout=replace(chunk.readout, states=True)) for chunk in chunks]
        _step(head, [_with_rows(chunk, states) for chunk in reading])


def _with_rows(chunk: Chunk, embeddings: Tensor) -> Chunk:
    rows = EmbeddingRows(0, embeddings, range(len(chunk.token_ids)), bidirectional=False)
    return replace(chunk, embedding_rows=[rows])


def _encode(runner: ModelRunner, encoder: str, piece: PieceData, model: LoadedModel) -> Tensor:
    """Encodes a piece alone, and in a batch if there is room for one."""
    (embeddings,) = run_to_end(runner.encode(encoder, [piece]))
    room = encoder_tokens(model.settings, model.network) // max(1, embeddings.shape[0])
    if room > 1:
        run_to_end(runner.encode(encoder, [piece] * min(room, BATCHED_PIECES)))
    return embeddings


def _pieces(model: LoadedModel, encoder: str) -> list[PieceData]:
    """Returns blank pieces of several shapes, from the smallest that a request can have."""
    processor = model.input_processor.processor
    pieces: list[PieceData] = []
    if model.network.decoder.config.source_tokens:
        config = model.checkpoint.config
        frames = 2 * config["max_source_positions"]
        pieces.append(np.zeros((frames, config["num_mel_bins"]), np.float32))
    elif encoder == VISION:
        largest = model.input_processor.max_sizing
        sizings = replace(largest, max_tokens=processor.min_image_tokens), largest
        for side, sizing in zip(IMAGE_SIDES, sizings, strict=True):
            pieces += processor.image(Image.new("RGB", (side, side)), sizing).pixels
    elif encoder == AUDIO:
        for seconds in AUDIO_SECONDS:
            pieces += processor.audio(np.zeros(round(seconds * SAMPLE_RATE), np.float32)).features
    return list({piece.shape: piece for piece in pieces}.values())
