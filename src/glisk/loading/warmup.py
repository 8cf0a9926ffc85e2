"""Runs each kind of step once before serving, so that no request waits for a kernel to be compiled
or a graph to be recorded.

A kernel's variant depends on whether a step is small or large, so the extremes reach them all.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from glisk.backends.ops import Tensor
from glisk.backends.sampling import SamplingRule
from glisk.config.params import MAX_LOGPROBS
from glisk.engine.protocols import ModelRunner
from glisk.loading.dummy_steps import DummySteps, with_embeddings
from glisk.loading.load import LoadedModel
from glisk.loading.memory import encoder_tokens
from glisk.media.audio import SAMPLE_RATE
from glisk.models.encoder import run_to_end
from glisk.prompt.prompt import AUDIO, VISION, PieceData
from glisk.step import Chunk, ChunkResult, SampleRequest

log = logging.getLogger(__name__)

IMAGE_SIDES = (32, 1024)
AUDIO_SECONDS = (0.02, 0.1, 0.3, 30)
TRANSDUCER_FRAMES = (8, 3000)
BATCHED_PIECES = 64  # Even with a token each, they make a large step of a tower.
RULES = (SamplingRule(), SamplingRule(temperature=1, top_k=2, top_p=0.9, logprobs=MAX_LOGPROBS))


def warm_up(runner: ModelRunner, model: LoadedModel) -> None:
    """Runs the steps that `model` allows through `runner`, which may stand for several ranks. Those
    of an MTP head go through the head itself.
    """
    if not model.runner.ops.needs_warm_up:
        return
    log.info("Compiling kernels and recording steps.")
    if model.runner.decoder.config.transducer:
        bands = model.checkpoint.config["encoder_config"]["num_mel_bins"]
        for frames in TRANSDUCER_FRAMES:
            _encode(runner, AUDIO, np.zeros((frames, bands), np.float32), model)
        return
    steps = DummySteps(model.runner, model.input_processor, model.settings)
    for chunks in steps.decodes():
        _step(runner, chunks)
    fullest, *_ = [_step(runner, chunks) for chunks in steps.prefills()]
    if model.mtp_head:
        assert fullest.states is not None
        _warm_up_head(model.mtp_head, steps, fullest.states)
    for encoder in model.runner.encoders:
        for piece in _pieces(model, encoder):
            embeddings = _encode(runner, encoder, piece, model)
            if model.runner.decoder.config.is_encoder_decoder:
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
        _step(head, [with_embeddings(chunk, states) for chunk in reading])


def _encode(runner: ModelRunner, encoder: str, piece: PieceData, model: LoadedModel) -> Tensor:
    """Encodes a piece alone, and in a batch if there is room for one."""
    (embeddings,) = run_to_end(runner.encode(encoder, [piece]))
    room = encoder_tokens(model.settings, model.runner) // max(1, embeddings.shape[0])
    if room > 1:
        run_to_end(runner.encode(encoder, [piece] * min(room, BATCHED_PIECES)))
    return embeddings


def _pieces(model: LoadedModel, encoder: str) -> list[PieceData]:
    """Returns blank pieces of several shapes, from the smallest that a request can have."""
    processor = model.input_processor.processor
    pieces: list[PieceData] = []
    if model.runner.decoder.config.is_encoder_decoder:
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
