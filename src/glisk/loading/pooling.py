"""Decides whether a model generates, pools, or both."""

from dataclasses import replace

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.sentence_modules import SentenceModules, read_modules
from glisk.checkpoint.tensors import Tensors
from glisk.config.settings import Settings
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig
from glisk.models.family import HEAD_PREFIXES, Family


def pooling_modules(
    settings: Settings, checkpoint: Checkpoint, family: Family, config: DecoderConfig
) -> SentenceModules | None:
    """Returns how the model pools, or None if it does not. Marks a Qwen reranker by its name."""
    if settings.runner == "generate" and config.is_encoder_only:
        raise ModelError(f"{settings.model} cannot generate; leave out --runner generate")
    if settings.runner == "pooling" and config.is_encoder_decoder:
        raise ModelError(f"{settings.model} only transcribes; leave out --runner pooling")
    if settings.runner == "generate" or config.is_encoder_decoder:
        return None
    if family.retrieval.pair and "rerank" in settings.model.rstrip("/").rpartition("/")[2].lower():
        checkpoint.config.setdefault("classifier_from_token", ["no", "yes"])
    is_made_for_it = (
        config.is_encoder_only
        or checkpoint.text("modules.json")
        or checkpoint.config.get("classifier_from_token")
    )
    return read_modules(checkpoint) if is_made_for_it or settings.runner == "pooling" else None


def for_pooling(settings: Settings, config: DecoderConfig, tensors: Tensors) -> DecoderConfig:
    """Leaves the head out, unless the runner is free to choose and the checkpoint has one."""
    has_head = config.tied_embeddings or any(f"{head}.weight" in tensors for head in HEAD_PREFIXES)
    return replace(config, generates=config.generates and has_head and settings.runner == "auto")


def with_trained_length(
    settings: Settings, config: DecoderConfig, modules: SentenceModules
) -> Settings:
    """Limits a BERT embedder to its trained length, which may be under its positions."""
    length = modules.settings.get("max_seq_length")
    if not (length and config.is_encoder_only) or settings.max_model_len is not None:
        return settings
    return replace(settings, max_model_len=min(length, config.max_positions))
