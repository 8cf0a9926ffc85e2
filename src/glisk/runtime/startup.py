"""Builds an engine around a loaded model, and starts its thread."""

from glisk.config.settings import Settings
from glisk.engine.engine import Engine
from glisk.engine.scheduler import SchedulerConfig
from glisk.engine.thread import EngineThread
from glisk.runtime import tiering
from glisk.runtime.capacity import step_tokens
from glisk.runtime.identity import identity
from glisk.runtime.loading import Loaded
from glisk.tiers.stack import TierStack
from glisk.tiers.tier import Tier


def start_engine(
    settings: Settings, loaded: Loaded, stores: list[Tier], encoders: tiering.Encoders | None
) -> EngineThread:
    config = SchedulerConfig(
        block_size=loaded.network.ops.block_size,
        blocks=loaded.fitted.blocks,
        states=loaded.fitted.states,
        token_budget=step_tokens(settings, loaded.network.ops),
        max_sequences=settings.max_num_seqs,
        prefix_caching=settings.enable_prefix_caching,
        restores=bool(stores) and settings.enable_prefix_caching,
    )
    tiers, ahead = None, tiering.pieces_ahead(encoders)
    if stores or encoders:
        own = identity(loaded.checkpoint, loaded.network)
        tiers = TierStack(own, stores, [encoders.tier(own)] if encoders else ())
    cache_bytes = settings.encoder_cache_bytes
    return EngineThread(
        Engine(loaded.network, config, cache_bytes, tiers=tiers, pieces_ahead=ahead)
    )
