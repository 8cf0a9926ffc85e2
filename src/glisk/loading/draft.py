"""Loads any draft model, and builds the speculator that uses it or an MTP head."""

from dataclasses import replace
from typing import Any

from glisk.config.settings import Settings
from glisk.engine.drafts.draft_model import DraftModelConfig, DraftModelProposer
from glisk.engine.drafts.mtp import MtpProposer
from glisk.engine.drafts.proposer import ModelProposer
from glisk.engine.drafts.speculator import Speculator
from glisk.errors import ModelError
from glisk.loading.load import LoadedModel, load_decoder
from glisk.loading.memory import step_tokens
from glisk.loading.warmup import warm_up
from glisk.models.runner import LocalModelRunner
from glisk.step import CacheKind

DRAFT_CACHE_BYTES = 512 << 20
LAYER_WIDTHS = 16  # A layer has about so many times the square of its width in weights.
SAMPLE_TEXT = "Both models must read this alike: 12,345 naïve_tokens(夢) 🙂\n\t  and so on."


def load_draft(settings: Settings) -> LoadedModel | None:
    """Loads any draft model's decoder. Call it before the main model's cache takes what is left."""
    config = settings.speculative
    if config.model is None:
        return None
    cache_bytes = min(settings.kv_cache_memory_bytes or DRAFT_CACHE_BYTES, DRAFT_CACHE_BYTES)
    own = replace(
        settings.for_companion(config.model),
        revision=config.revision,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
        kv_cache_memory_bytes=cache_bytes,
    )
    draft = load_decoder(own)
    if CacheKind.STATE in draft.capacity.cache_sizes:
        raise ModelError(f"{config.model} has recurrent layers, so it cannot be a draft model")
    with draft.runner.on_device():  # Now, because its graphs take memory too.
        warm_up(draft.runner, draft)
    return draft


def speculator_for(
    settings: Settings, model: LoadedModel, draft: LoadedModel | None
) -> Speculator | None:
    if not settings.speculation:
        return None
    drafts: ModelProposer[Any] | None = None
    if draft:
        drafts = _draft_model(settings, model, draft)
    elif model.mtp_head:
        drafts = _mtp_head(model, model.mtp_head)
    step_cost = model.runner.ops.defaults.step_cost
    return Speculator(step_cost, settings.speculative.num_speculative_tokens, drafts)


def _mtp_head(model: LoadedModel, head: LocalModelRunner) -> MtpProposer:
    config = model.runner.decoder.config
    layer = LAYER_WIDTHS * config.hidden_size  # Like `vocab_size`, in rows of weights.
    cost = (layer + config.vocab_size) / (len(config.layers) * layer + config.vocab_size)
    return MtpProposer(head, model.capacity.cache_sizes[CacheKind.FULL], head.ops.block_size, cost)


def _draft_model(settings: Settings, model: LoadedModel, draft: LoadedModel) -> DraftModelProposer:
    ours, theirs = (
        loaded.input_processor.tokenizer.encode_marked(SAMPLE_TEXT, (), add_bos=False)
        for loaded in (model, draft)
    )
    if ours != theirs:
        name = settings.speculative.model
        raise ModelError(f"the draft model {name} has another tokenizer than {settings.model}")
    ops = draft.runner.ops
    vocab_size = draft.runner.decoder.config.vocab_size
    config = DraftModelConfig(
        blocks=min(draft.capacity.cache_sizes.values()),
        block_size=ops.block_size,
        max_length=draft.capacity.max_length,
        token_budget=step_tokens(settings, ops),
        relative_cost=_size(draft) / _size(model),
        positions=draft.input_processor.text_positions,
        banned=range(model.runner.decoder.config.vocab_size, vocab_size),
        vocab_size=vocab_size,
    )
    return DraftModelProposer(draft.runner, config)


def _size(model: LoadedModel) -> int:
    """Returns a number that grows as the weights that a token meets do."""
    config = model.runner.decoder.config
    return len(config.layers) * config.hidden_size**2
