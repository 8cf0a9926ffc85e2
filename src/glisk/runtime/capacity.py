"""Decides how long a sequence may be, and how much memory the caches get."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from PIL import Image

from glisk.backends.ops import Defaults, Ops
from glisk.backends.sampling import SamplingRule
from glisk.config.params import MOST_LOGPROBS
from glisk.config.settings import Settings
from glisk.errors import ModelError
from glisk.inputs.prompter import Prompter
from glisk.models.config import DecoderConfig
from glisk.models.family import Network
from glisk.step import Chunk

LARGEST_SIDE = 8192  # Past every family's own limit.


@dataclass(frozen=True)
class Capacity:
    length: int
    blocks: int
    states: int


def wanted_length(settings: Settings, trained: int, defaults: Defaults) -> int:
    if (settings.max_model_len or 0) > trained:
        raise ModelError(
            f"max_model_len is {settings.max_model_len}, but the model's limit is {trained}"
        )
    return settings.max_model_len or min(trained, defaults.length or trained)


def step_tokens(settings: Settings, ops: Ops) -> int:
    return settings.max_num_batched_tokens or ops.defaults.step_tokens


def fit(settings: Settings, decoder: DecoderConfig, ops: Ops, room: int) -> Capacity:
    """On a CPU, blocks cost memory only once they are used, but in time all of them are."""
    length = wanted_length(settings, decoder.max_positions, ops.defaults)
    block_bytes, for_one = decoder.block_bytes(ops), -(-length // ops.block_size)
    size = room = max(room, 0)
    if ops.defaults.kv_bytes:
        size = min(max(ops.defaults.kv_bytes, for_one * block_bytes), room * 3 // 4)
        size = min(2 * size, room * 3 // 4) if decoder.state_bytes else size
    size = settings.kv_cache_memory_bytes or size
    if size > room:
        raise ModelError(
            f"kv_cache_memory_bytes is {size:,}, but only {room:,} bytes are available"
        )
    states = 0
    if decoder.state_bytes:  # Up to half of the memory. A running sequence needs two.
        states = max(2, min(3 * settings.max_num_seqs, size // 2 // decoder.state_bytes))
    blocks = (size - states * decoder.state_bytes) // block_bytes
    if blocks < (for_one if settings.max_model_len else 1):
        larger = "kv_cache_memory_bytes" if ops.defaults.kv_bytes else "gpu_memory_utilization"
        raise ModelError(
            f"{length} tokens need {for_one * block_bytes:,} bytes of KV cache, and there is room "
            f"for {size:,}; lower max_model_len or raise {larger}"
        )
    return Capacity(min(length, blocks * ops.block_size), blocks, states)


def profile_run(network: Network, prompter: Prompter, settings: Settings) -> None:
    """Does the work that needs the most memory: the largest piece and the fullest step, beside a
    full encoder cache. A piece counts by its embeddings, not by the text that surrounds them.
    """
    ops, held = network.ops, []
    if network.tower:
        held.append(ops.empty(settings.encoder_cache_bytes // ops.value_bytes, 1))
        blank = Image.new("RGB", (LARGEST_SIDE, LARGEST_SIDE))
        pieces = prompter.processor.image(blank, prompter.largest_sizing).pixels
        deque(network.encode(max(pieces, key=lambda pixels: pixels.size)), maxlen=0)
    tokens = step_tokens(settings, ops)
    count = min(settings.max_num_seqs, tokens)
    table = range(-(-tokens // ops.block_size))
    network.decoder.allocate(len(table), 1)
    chunks = [
        Chunk(0, [0] * size, prompter.text_positions(size), (), table, True)
        for size in map(len, np.array_split(range(tokens), count))
    ]
    network.forward(chunks, [SamplingRule(1, top_p=0.9, logprobs=MOST_LOGPROBS)] * count)
    network.decoder.release()
