"""Steps without a request, with which a model is profiled and warmed up."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from PIL import Image

from glisk.backends.batch_sizes import batch_sizes
from glisk.backends.ops import Tensor
from glisk.backends.sampling import SamplingRule
from glisk.config.params import MAX_LOGPROBS
from glisk.config.settings import Settings
from glisk.engine.drafts.speculator import MAX_STEP_DRAFT_TOKENS
from glisk.inputs.processor import InputProcessor
from glisk.loading.memory import encoder_cache_bytes, encoder_tokens, max_num_seqs, step_tokens
from glisk.models.encoder import run_to_end
from glisk.models.runner import SCORED_ROWS, LocalModelRunner
from glisk.prompt.prompt import VISION
from glisk.step import CacheKind, Chunk, EmbeddingRows, Readout, SampleRequest

MAX_IMAGE_SIDE = 8192  # Past every family's own limit.


class DummySteps:
    """Makes up steps that are as large as the model's limits allow. Their tokens all go to the
    caches' first block, so they have to run before any request does.
    """

    def __init__(
        self, runner: LocalModelRunner, inputs: InputProcessor, settings: Settings
    ) -> None:
        self._config = runner.decoder.config
        self._block_size = runner.ops.block_size
        self._input_processor = inputs
        self.tokens = step_tokens(settings, runner.ops)
        self.sequences = min(max_num_seqs(settings, runner.ops), self.tokens)
        self.max_length = min(inputs.max_length, self.tokens)

    def text(self, length: int, rows: int = 1, *, states: bool = False) -> Chunk:
        generates = self._config.generates
        readout = Readout(min(rows, length) if generates else 0, states=states or not generates)
        return self._chunk(self._config.source_tokens, length, readout)

    def source(self, embeddings: Tensor, length: int) -> Chunk:
        """Returns the first tokens of what cross-attention reads."""
        length = min(length, self._config.source_tokens)
        return with_embeddings(self._chunk(0, length, Readout()), embeddings)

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
        """The largest comes first, so that the others' graphs fit in its memory."""
        for count in batch_sizes(self.sequences):
            yield [self.text(1)] * count

    def _chunk(self, start: int, length: int, readout: Readout) -> Chunk:
        blocks = [0] * math.ceil((start + length) / self._block_size)
        tables = {CacheKind.FULL: blocks, CacheKind.SLIDING: blocks, CacheKind.STATE: [0]}
        positions = self._input_processor.text_positions(length)
        return Chunk(start, [0] * length, positions, (), tables, readout)


def with_embeddings(chunk: Chunk, embeddings: Tensor) -> Chunk:
    rows = EmbeddingRows(0, embeddings, range(len(chunk.token_ids)), bidirectional=False)
    return replace(chunk, embedding_rows=[rows])


def profile_run(runner: LocalModelRunner, inputs: InputProcessor, settings: Settings) -> None:
    """Does the work that needs the most memory: the largest piece, the fullest batch of them and
    the fullest step, beside a full encoder cache.
    """
    ops = runner.ops
    config = runner.decoder.config
    encoder_cache = []
    if VISION in runner.encoders:
        values = encoder_cache_bytes(settings, config, ops) // ops.value_bytes
        encoder_cache.append(ops.empty(values, 1))
        blank = Image.new("RGB", (MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
        pieces = inputs.processor.image(blank, inputs.max_sizing).pixels
        largest = max(pieces, key=np.size)
        tokens = run_to_end(runner.encode(VISION, [largest]))[0].shape[0]
        if (count := encoder_tokens(settings, runner) // tokens) > 1:
            run_to_end(runner.encode(VISION, [largest] * count))
    steps = DummySteps(runner, inputs, settings)
    runner.decoder.allocate(dict.fromkeys(CacheKind, 1))
    rows = 1 + math.ceil(MAX_STEP_DRAFT_TOKENS / steps.sequences)
    shares = np.array_split(range(steps.tokens), steps.sequences)
    chunks = [steps.text(min(len(share), config.max_positions), rows) for share in shares]
    results = runner.forward(chunks)
    rule = SamplingRule(temperature=1, top_p=0.9, logprobs=MAX_LOGPROBS)
    runner.sample([SampleRequest(result.rows[0], rule) for result in results if result.rows])
    if config.generates:  # A GPU records this step, and keeps memory for it.
        runner.forward([steps.text(1)] * steps.sequences)
    runner.decoder.free_caches()
