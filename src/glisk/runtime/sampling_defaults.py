"""How to sample where a request does not say: by the checkpoint, or by the engine's options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from glisk.checkpoint.folder import Checkpoint, read_json
from glisk.config.checks import require_int
from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.utils.types import Json

FILE = "generation_config.json"
# A checkpoint's own `max_new_tokens` is only an example's, so it does not count.
CHECKPOINT_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
USER_KEYS = (*CHECKPOINT_KEYS, "presence_penalty", "frequency_penalty", "max_new_tokens")
# Fields that mean something only when sampling, with the values at which they ask for nothing.
NEUTRAL = {"n": (1,), "top_p": (1,), "top_k": (0, -1), "min_p": (0,)}


@dataclass(frozen=True)
class SamplingDefaults:
    """A model's generation settings, under any that the engine's options give."""

    fields: Json  # Of `SamplingParams`.
    do_sample: bool
    max_new_tokens: int | None
    suppressed_ids: Sequence[int]  # The checkpoint's `suppress_tokens`, which are never sampled.

    @classmethod
    def of(cls, checkpoint: Checkpoint, settings: Settings) -> Self:
        chosen = dict(settings.override_generation_config or {})
        if unknown := chosen.keys() - set(USER_KEYS):
            known = ", ".join(USER_KEYS)
            raise InputError(f"override_generation_config has no {min(unknown)}; it has {known}")
        if settings.generation_config == "auto":
            config = _only(checkpoint.json(FILE), CHECKPOINT_KEYS)
        elif settings.generation_config == "vllm":
            config = {"do_sample": True}
        else:
            config = _user_config(read_json(Path(settings.generation_config) / FILE))
        config |= _user_config(chosen)
        do_sample = bool(config.pop("do_sample", False))
        max_new_tokens = config.pop("max_new_tokens", None)
        with error_context("the generation config"):
            SamplingParams(**{key: chosen[key] for key in config.keys() & chosen.keys()})
            require_int("max_new_tokens", max_new_tokens or 1, 1)
        suppressed_ids = checkpoint.json(FILE).get("suppress_tokens") or ()
        return cls(config, do_sample, max_new_tokens, suppressed_ids)

    def params(self, given: Mapping[str, Any]) -> SamplingParams:
        """Lays a request's fields over the defaults. With no temperature among them the answer is
        greedy, as in transformers, unless the defaults or those fields ask for sampling.
        """
        is_greedy = not (self.do_sample or _asks_for_sampling(given))
        greedy = {"temperature": 0} if is_greedy else {}
        return SamplingParams(**{**self.fields, **greedy, **given})


def _asks_for_sampling(fields: Mapping[str, Any]) -> bool:
    return any(name in fields and fields[name] not in idle for name, idle in NEUTRAL.items())


def _user_config(config: Json) -> Json:
    """Returns settings that a user wrote. As in vLLM, they need no `do_sample` to take effect."""
    chosen = _only(config, USER_KEYS)
    if "temperature" in chosen or _asks_for_sampling(chosen):
        return {"do_sample": True} | chosen
    return chosen


def _only(config: Json, keys: tuple[str, ...]) -> Json:
    return {key: config[key] for key in keys if config.get(key) is not None}
