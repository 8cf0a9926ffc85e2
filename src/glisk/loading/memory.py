"""Decides how long a sequence may be, and how much memory the caches get."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from glisk.backends.defaults import BackendDefaults
from glisk.backends.names import is_gpu
from glisk.backends.ops import Backend
from glisk.backends.selector import resolve_device
from glisk.config.defaults import AUTO_LENGTH
from glisk.config.settings import Settings
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig
from glisk.models.runner import LocalModelRunner
from glisk.step import CacheKind

MAX_BIDIRECTIONAL_SPAN = 1120  # Gemma 4's.
MAX_EMBEDDING_WIDTH_FACTOR = 4  # In decoder widths: Qwen3-VL's, with its deepstack features.
SHARED_GPU_CACHE_BYTES = 2 << 30
DEFAULT_WINDOWS = 4  # Long sequences for which the sliding layers have room by default.
DEFAULT_AUDIO_WINDOWS = (4, 9)  # The minimum and maximum for which Whisper's cache has room.
# Of a transducer's batch: 82 s of sound. Each recording is decoded once, so its cache is small.
TRANSDUCER_ROWS = 1024
TRANSDUCER_CACHE_BATCHES = 4
# A dual encoder's picture is one token, and far more work than a token of another tower.
MIN_PICTURE_BATCH, PICTURE_BATCH_DIVISOR = 8, 64


@dataclass(frozen=True)
class Capacity:
    max_length: int
    cache_sizes: dict[CacheKind, int]  # The number of blocks of each kind that the model has.
    max_sequences: int  # How many of the longest sequences fit side by side.


@dataclass(frozen=True)
class KvShape:
    """A block's size over the full and the sliding layers, and the longest sequence's blocks."""

    full_bytes: int
    sliding_bytes: int
    sequence_blocks: int
    window_blocks: int

    def bytes_for(self, sliding_blocks: int) -> int:
        """Returns the room for the longest sequence, with up to so many blocks that slide."""
        blocks = min(self.sequence_blocks, max(sliding_blocks, self.window_blocks))
        return self.sequence_blocks * self.full_bytes + blocks * self.sliding_bytes

    def divide(self, total: int, sequences: int) -> dict[CacheKind, int]:
        """Gives both kinds as many blocks, unless that would shorten the context, or the sliding
        layers have no use for them.
        """
        equal = total // (self.full_bytes + self.sliding_bytes)
        if not (self.full_bytes and self.sliding_bytes):
            return {CacheKind.FULL if self.full_bytes else CacheKind.SLIDING: equal}
        spare = (total - self.sequence_blocks * self.full_bytes) // self.sliding_bytes
        useful = 2 * sequences * self.window_blocks
        sliding = min(equal, max(self.window_blocks, min(spare, useful)))
        full = (total - sliding * self.sliding_bytes) // self.full_bytes
        return {CacheKind.FULL: full, CacheKind.SLIDING: sliding}

    def max_length(self, sizes: Mapping[CacheKind, int]) -> int:
        """Returns the blocks of the longest sequence that fits."""
        full = sizes.get(CacheKind.FULL, self.sequence_blocks)
        sliding = sizes.get(CacheKind.SLIDING, self.window_blocks)
        return full if sliding >= self.window_blocks else min(full, sliding)


def sharing_device(settings: Settings) -> Settings:
    """Returns settings for one of several models. On a GPU its cache would take all the room."""
    if settings.kv_cache_memory_bytes or not is_gpu(
        resolve_device(settings.device, settings.dtype)
    ):
        return settings
    return replace(settings, kv_cache_memory_bytes=SHARED_GPU_CACHE_BYTES)


def wanted_length(settings: Settings, trained: int, defaults: BackendDefaults) -> int:
    """Returns the longest sequence that is to be served, if memory allows."""
    if (settings.chosen_length or 0) > trained:
        raise ModelError(
            f"max_model_len is {settings.max_model_len}, but the model's limit is {trained}"
        )
    if settings.max_model_len == AUTO_LENGTH:
        return trained
    return settings.chosen_length or min(trained, defaults.length or trained)


def step_tokens(settings: Settings, ops: Backend) -> int:
    return settings.max_num_batched_tokens or ops.defaults.step_tokens


def transducer_rows(settings: Settings, ops: Backend) -> int:
    """Returns how many rows a transducer's encoder and its loop each take at a time."""
    return settings.max_num_batched_tokens or max(TRANSDUCER_ROWS, ops.defaults.step_tokens)


def max_num_seqs(settings: Settings, ops: Backend) -> int:
    return settings.max_num_seqs or ops.defaults.sequences


def encoder_cache_bytes(settings: Settings, decoder: DecoderConfig, ops: Backend) -> int:
    """Returns the encoder cache's size. Whisper needs none, since its KV cache holds the audio."""
    if decoder.is_encoder_decoder:
        return 0
    if decoder.transducer:
        rows = TRANSDUCER_CACHE_BATCHES * transducer_rows(settings, ops)
        return settings.encoder_cache_bytes or rows * decoder.hidden_size * ops.value_bytes
    return settings.encoder_cache_bytes or ops.defaults.encoder_cache_bytes


def encoder_tokens(settings: Settings, runner: LocalModelRunner) -> int:
    """Returns the tokens of a batch of pieces: no more than the encoder cache can take at once."""
    ops = runner.ops
    decoder = runner.decoder.config
    if decoder.transducer:
        return transducer_rows(settings, ops)
    if decoder.is_dual_encoder:
        return max(MIN_PICTURE_BATCH, ops.defaults.encoder_tokens // PICTURE_BATCH_DIVISOR)
    token_bytes = MAX_EMBEDDING_WIDTH_FACTOR * decoder.hidden_size * ops.value_bytes
    cache_bytes = encoder_cache_bytes(settings, decoder, ops)
    return min(ops.defaults.encoder_tokens, cache_bytes // token_bytes)


def fit_caches(
    settings: Settings, decoder: DecoderConfig, ops: Backend, room: int, *, slides: bool = True
) -> Capacity:
    """Divides up to `room` bytes among the caches. Unless it `slides`, every layer keeps all."""
    length = wanted_length(settings, decoder.max_positions, ops.defaults)
    if not decoder.layers:
        return Capacity(length, {}, max_num_seqs(settings, ops))
    sequence_blocks = math.ceil((decoder.source_tokens + length) / ops.block_size)
    window = decoder.window if slides else length
    step = step_tokens(settings, ops)
    kv = KvShape(
        full_bytes=decoder.block_bytes(CacheKind.FULL, ops),
        sliding_bytes=decoder.block_bytes(CacheKind.SLIDING, ops),
        sequence_blocks=sequence_blocks,
        # A sequence holds at most its window and a chunk, each with ragged ends.
        window_blocks=math.ceil((window + max(step, MAX_BIDIRECTIONAL_SPAN)) / ops.block_size) + 1,
    )
    typical = kv.bytes_for(DEFAULT_WINDOWS * (window + step) // ops.block_size)
    state_bytes = decoder.block_bytes(CacheKind.STATE, ops)
    total = _cache_bytes(settings, max(room, 0), _default_bytes(ops.defaults, decoder, typical))
    sequences = max_num_seqs(settings, ops)
    sizes = {}
    kv_bytes = total
    if state_bytes:  # States get up to half of the memory. A running sequence needs two.
        sizes[CacheKind.STATE] = max(2, min(3 * sequences, total // 2 // state_bytes))
        kv_bytes -= sizes[CacheKind.STATE] * state_bytes
    sizes |= kv.divide(kv_bytes, sequences)
    max_length = kv.max_length(sizes)
    needs_all = settings.chosen_length or decoder.is_encoder_decoder
    if max_length < (sequence_blocks if needs_all else 1):
        is_gpu = ops.defaults.profiles_memory
        setting = "gpu_memory_utilization" if is_gpu else "kv_cache_memory_bytes"
        raise ModelError(
            f"{length} tokens need {kv.bytes_for(0):,} bytes of KV cache, and there is room "
            f"for {total:,}; lower max_model_len or raise {setting}"
        )
    return Capacity(min(length, max_length * ops.block_size), sizes, max_length // sequence_blocks)


def _default_bytes(defaults: BackendDefaults, decoder: DecoderConfig, sequence: int) -> int | None:
    """Returns all caches' default size, given a `sequence`'s bytes. None means all the room."""
    if defaults.kv_bytes is None:
        return None
    if decoder.is_encoder_decoder:  # A recording never returns to a window, so more is of no use.
        min_bytes, max_bytes = (count * sequence for count in DEFAULT_AUDIO_WINDOWS)
        return min(max(defaults.kv_bytes, min_bytes), max_bytes)
    if decoder.is_encoder_only:  # It caches no prefix, so it needs room only for a full batch.
        return min(max(defaults.kv_bytes, sequence), defaults.sequences * sequence)
    has_states = any(spec.cache is CacheKind.STATE for spec in decoder.layers)
    return max(defaults.kv_bytes, sequence) * (2 if has_states else 1)


def _cache_bytes(settings: Settings, room: int, default: int | None) -> int:
    """Returns the size of all caches together. A GPU's take all the room. A CPU's blocks cost
    memory only once they are used, but in time all of them are, so a quarter is left free.
    """
    if chosen := settings.kv_cache_memory_bytes:
        if chosen > room:
            raise ModelError(
                f"kv_cache_memory_bytes is {chosen:,}, but only {room:,} bytes are available"
            )
        return chosen
    return room if default is None else min(default, room * 3 // 4)
