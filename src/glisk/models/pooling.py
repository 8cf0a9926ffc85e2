"""Turns a prompt's last states into an embedding or a score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.sentence_modules import Dense, SentenceModules
from glisk.checkpoint.tensors import Tensors
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig
from glisk.models.family import DECODER_PREFIXES, HEAD_PREFIXES
from glisk.models.loader import WeightLoader
from glisk.prompt.tokenizer import Tokenizer
from glisk.utils.types import Floats

MODES = ("cls", "lasttoken", "mean", "max", "mean_sqrt_len_tokens")
VLLM_MODES = {"CLS": "cls", "LAST": "lasttoken", "MEAN": "mean"}


@dataclass(frozen=True)
class Pooling:
    """A model's pooling, and the small dense layers after it, which NumPy runs in float32."""

    mode: str
    layers: Sequence[Dense] = ()
    is_reranker: bool = False  # It gives one score for a pair of texts.
    activates: bool = True  # An embedding gets length 1, and a score goes through a sigmoid.
    prefix: str = ""  # It is put before each text.
    lower_case: bool = False

    def rows(self, length: int) -> range:
        """Returns the tokens whose states are pooled."""
        only = {"cls": range(1), "lasttoken": range(length - 1, length)}
        return only.get(self.mode, range(length))

    def add(self, total: Floats | None, states: Floats) -> Floats:
        """Adds rows to the running total one by one, so that chunking makes no difference."""
        rows = states if total is None else np.concatenate([total[None], states])
        return np.asarray(rows.max(axis=0) if self.mode == "max" else np.add.reduce(rows, axis=0))

    def finish(self, total: Floats, length: int) -> Floats:
        """Returns the result before any activation."""
        divisors = {"mean": length, "mean_sqrt_len_tokens": length**0.5}
        vector = total / np.float32(divisors.get(self.mode, 1))
        for weight, bias, has_tanh in self.layers:
            # Not a matrix product: the threads of BLAS would spin beside the kernels' own.
            vector = np.einsum("oi,i->o", weight, vector) + bias
            vector = np.tanh(vector) if has_tanh else vector
        return vector


def load_pooling(
    checkpoint: Checkpoint,
    modules: SentenceModules,
    config: DecoderConfig,
    load: WeightLoader,
    tokenizer: Tokenizer,
    chosen: Mapping[str, Any],
) -> Pooling:
    """Reads a model's pooling from its files. vLLM's `pooler_config` overrides them."""
    default_mode = "cls" if config.is_encoder_only else "lasttoken"
    modes = [VLLM_MODES[chosen["pooling_type"]]] if "pooling_type" in chosen else modules.modes
    if config.is_dual_encoder:  # Each side has pooled in its own way already.
        modes = ["mean"]
    if len(modes) > 1 or not set(modes) <= set(MODES):
        raise ModelError(f"pooling by {' and '.join(modes)} is not supported")
    scorer = _classifier(load, config)
    scorer = scorer or _token_scorer(checkpoint, modules, config, load, tokenizer)
    if scorer:
        activates = _has_sigmoid(checkpoint, modules)
    else:
        activates = not modules.configs or modules.config("Normalize") is not None
    return Pooling(
        mode=modes[0] if modes else default_mode,
        layers=scorer or modules.dense_layers(checkpoint),
        is_reranker=bool(scorer),
        activates=chosen.get("use_activation", chosen.get("normalize", activates)),
        prefix=modules.default_prompt,
        lower_case=bool(modules.settings.get("do_lower_case")),
    )


def is_reranker(checkpoint: Checkpoint, modules: SentenceModules, tensors: Tensors) -> bool:
    """Returns whether `load_pooling` will find a way to score."""
    by_token = checkpoint.config.get("classifier_from_token") or modules.config("LogitScore")
    return "score.weight" in tensors or bool(by_token)


def _classifier(load: WeightLoader, config: DecoderConfig) -> list[Dense]:
    """Returns the head of a model for sequence classification, if this is one."""
    if not load.has("score.weight"):
        return []
    if (labels := load.shape("score.weight")[0]) != 1:
        raise ModelError(f"this classifier has {labels} labels; only a reranker's one is supported")

    def dense(name: str, outputs: int, has_tanh: bool) -> Dense:
        weight = load.take(f"{name}.weight", outputs, config.hidden_size).floats()
        bias = load.take(f"{name}.bias", outputs).floats() if load.has(f"{name}.bias") else 0
        return Dense(weight, bias, has_tanh)

    before = [dense("pooler.dense", config.hidden_size, True)] if config.is_encoder_only else []
    return [*before, dense("score", 1, False)]


def _token_scorer(
    checkpoint: Checkpoint,
    modules: SentenceModules,
    config: DecoderConfig,
    load: WeightLoader,
    tokenizer: Tokenizer,
) -> list[Dense]:
    """Returns a layer for the logit of "yes" less that of "no", if the model answers so."""
    if words := checkpoint.config.get("classifier_from_token"):
        found = list(map(tokenizer.token_id, words))
    elif listed := modules.config("LogitScore"):
        found = [listed.get("false_token_id"), listed["true_token_id"]]
    else:
        return []
    ids = [token for token in found if token is not None]
    if not len(ids) == len(found) == 2:
        raise ModelError("a reranker needs two tokens of its vocabulary, for no and for yes")
    names = [f"{head}.weight" for head in HEAD_PREFIXES]
    if config.tied_embeddings:
        names += ["embed_tokens.weight"]
        names += [f"{prefix}.embed_tokens.weight" for prefix in DECODER_PREFIXES]
    name = next(filter(load.has, names), names[0])
    no, yes = load.peek(name, config.vocab_size, config.hidden_size).take(ids)
    return [Dense((yes - no)[None])]


def _has_sigmoid(checkpoint: Checkpoint, modules: SentenceModules) -> bool:
    """Returns whether a score goes through a sigmoid. Qwen's own code has one, whatever the files
    for sentence-transformers say.
    """
    config = checkpoint.config
    if config.get("classifier_from_token"):
        return True
    named = (
        modules.settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return not str(named).endswith("Identity")
