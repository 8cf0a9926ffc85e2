"""Builds an engine around a loaded model, and starts its thread."""

from glisk.config.settings import Settings
from glisk.engine.drafts.speculator import Speculator
from glisk.engine.engine import Engine, EngineConfig
from glisk.engine.thread import EngineThread
from glisk.runtime.capacity import encoder_cache_bytes, encoder_tokens, max_num_seqs, step_tokens
from glisk.runtime.identity import division, identity
from glisk.runtime.loading import LoadedModel
from glisk.runtime.tiering import EncoderWorkers, pieces_ahead
from glisk.runtime.warmup import warm_up
from glisk.tiers.stack import TierStack
from glisk.tiers.tier import Store


def start_engine(
    settings: Settings,
    model: LoadedModel,
    speculator: Speculator | None,
    stores: list[Store],
    workers: EncoderWorkers | None,
) -> EngineThread:
    ops = model.network.ops
    decoder = model.network.decoder.config
    config = EngineConfig(
        block_size=ops.block_size,
        cache_sizes=model.capacity.cache_sizes,
        token_budget=step_tokens(settings, ops),
        max_sequences=max_num_seqs(settings, ops),
        encoder_cache_bytes=encoder_cache_bytes(settings, decoder, ops),
        prefix_caching=settings.enable_prefix_caching is not False and not decoder.two_way,
        window=decoder.window,
        pieces_ahead=pieces_ahead(workers),
        encoder_tokens=encoder_tokens(settings, model.network),
        overlaps=ops.defaults.overlaps and model.network.decoder.takes_pending_tokens,
    )
    tiers = None
    if stores or workers:
        own_identity = identity(model.checkpoint, model.tensors, ops)
        remote = workers.connect(own_identity) if workers else None
        tiers = TierStack(own_identity + division(settings), stores, remote)
    engine = Engine(model.network, config, tiers, speculator)
    return EngineThread(engine, lambda: warm_up(engine.model, model))
