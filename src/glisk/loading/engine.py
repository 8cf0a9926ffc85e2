"""Builds an engine and its offload stores around a loaded model, and starts its thread."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from glisk.config.settings import Settings
from glisk.engine.drafts.speculator import Speculator
from glisk.engine.engine import Engine, EngineConfig
from glisk.engine.offload.folder import FolderStore
from glisk.engine.offload.stack import TierStack
from glisk.engine.offload.store import MemoryStore, RemoteEncoder, TierStore
from glisk.engine.thread import EngineThread
from glisk.errors import InputError
from glisk.loading.identity import model_fingerprint, parallel_fingerprint
from glisk.loading.load import LoadedModel
from glisk.loading.memory import (
    encoder_cache_bytes,
    encoder_tokens,
    max_num_seqs,
    step_tokens,
    transducer_rows,
)
from glisk.loading.warmup import warm_up

PIECES_AHEAD = 4


@dataclass(frozen=True)
class EncoderWorkers:
    """Workers that encode pieces elsewhere. `connect` takes the identity that they must have."""

    count: int
    connect: Callable[[bytes], RemoteEncoder]


def open_stores(settings: Settings) -> list[TierStore]:
    stores: list[TierStore] = []
    if settings.kv_offloading_size:
        stores.append(MemoryStore(int(settings.kv_offloading_size * 2**30)))
    if settings.cache_dir:
        folder = Path(settings.cache_dir).expanduser().absolute()
        try:
            stores.append(FolderStore(folder, settings.cache_dir_size))
        except OSError as error:
            message = f"cannot use cache_dir {settings.cache_dir}: {error.strerror}"
            raise InputError(message) from error
    return stores


def start_engine(
    settings: Settings,
    model: LoadedModel,
    speculator: Speculator | None,
    stores: list[TierStore],
    workers: EncoderWorkers | None,
) -> EngineThread:
    ops = model.runner.ops
    decoder = model.runner.decoder.config
    has_prefixes = not (decoder.is_encoder_only or decoder.transducer)
    config = EngineConfig(
        block_size=ops.block_size,
        cache_sizes=model.capacity.cache_sizes,
        token_budget=(transducer_rows if decoder.transducer else step_tokens)(settings, ops),
        max_sequences=max_num_seqs(settings, ops),
        encoder_cache_bytes=encoder_cache_bytes(settings, decoder, ops),
        prefix_caching=settings.enable_prefix_caching is not False and has_prefixes,
        prefill_budget=None if settings.max_num_batched_tokens else ops.defaults.prefill_tokens,
        window=decoder.window,
        # There are enough that no worker waits while the engine takes in a result.
        pieces_ahead=max(PIECES_AHEAD, 2 * workers.count) if workers else PIECES_AHEAD,
        encoder_tokens=encoder_tokens(settings, model.runner),
        overlaps=ops.defaults.overlaps and model.runner.decoder.takes_pending_tokens,
    )
    tiers = None
    if stores or workers:
        own_identity = model_fingerprint(model.checkpoint, model.tensors, ops)
        remote = workers.connect(own_identity) if workers else None
        tiers = TierStack(own_identity + parallel_fingerprint(settings), stores, remote)
    engine = Engine(model.runner, config, tiers, speculator)
    return EngineThread(engine, lambda: warm_up(engine.model, model))
