"""How to sample where a request does not say: by the checkpoint, or by the engine's options."""

from pathlib import Path

from glisk.checkpoint.folder import Checkpoint, Json, read_json
from glisk.config.checks import require_whole
from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.errors import InputError, naming
from glisk.prompt.tokenizer import Tokenizer

FILE = "generation_config.json"
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
CHOSEN_KEYS = (*SAMPLING_KEYS, "presence_penalty", "frequency_penalty", "max_new_tokens")
# A model that has one of these writes its answers in special tokens.
MARKUP_TOKENS = ("<doctag>", "<fcel>")


def generation_settings(checkpoint: Checkpoint, settings: Settings) -> Json:
    """A checkpoint's own `max_new_tokens` is only an example's, so it does not count."""
    overrides = dict(settings.override_generation_config or {})
    if unknown := overrides.keys() - set(CHOSEN_KEYS):
        known = ", ".join(CHOSEN_KEYS)
        raise InputError(f"override_generation_config has no {min(unknown)}; it has {known}")
    found: Json = {}
    if settings.generation_config == "auto":
        found = _only(checkpoint.json(FILE), SAMPLING_KEYS)
    elif settings.generation_config != "vllm":
        found = _only(read_json(Path(settings.generation_config) / FILE), CHOSEN_KEYS)
    with naming("the generation config"):
        SamplingParams(**_only(overrides, CHOSEN_KEYS[:-1]))
        require_whole("max_new_tokens", (found | overrides).get("max_new_tokens") or 1, 1)
    return _only(found | overrides, CHOSEN_KEYS)


def sampling_defaults(generation: Json, tokenizer: Tokenizer) -> Json:
    """Returns fields of `SamplingParams`."""
    defaults = {key: value for key, value in generation.items() if key != "max_new_tokens"}
    if tokenizer.special_ids & set(map(tokenizer.token_id, MARKUP_TOKENS)):
        defaults["skip_special_tokens"] = False
    return defaults


def _only(config: Json, keys: tuple[str, ...]) -> Json:
    return {key: config[key] for key in keys if config.get(key) is not None}
