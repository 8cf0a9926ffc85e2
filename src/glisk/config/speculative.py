"""vLLM's `speculative_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from glisk.config.checks import require_int
from glisk.errors import InputError

METHODS = ("ngram", "draft_model", "mtp")
MAX_SPECULATIVE_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """How draft tokens are proposed. docs/speculation.md describes each field."""

    method: str = "ngram"
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int = 17
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 6

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Fills in what vLLM would infer: the method from the model, and the other n-gram bound."""
        known = [option.name for option in fields(cls)]
        if unknown := set(given) - set(known):
            raise InputError(
                f"speculative_config has no {min(map(str, unknown))}; it has {', '.join(known)}"
            )
        chosen = {name: value for name, value in given.items() if value is not None}
        if chosen.get("model") in ("ngram", "[ngram]"):
            del chosen["model"]
        if str(chosen.get("method")).endswith("_mtp"):  # vLLM has such a name for each family.
            chosen["method"] = "mtp"
        if "model" in chosen:
            chosen.setdefault("method", "draft_model")
        for name in ("prompt_lookup_min", "prompt_lookup_max"):
            if name in given and name in chosen:
                chosen.setdefault("prompt_lookup_min", chosen[name])
                chosen.setdefault("prompt_lookup_max", chosen[name])
        return cls(**chosen)

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(
                f"speculative_config.method must be ngram, draft_model or mtp, not {self.method!r}"
            )
        if self.method == "draft_model" and not isinstance(self.model, str):
            raise InputError("speculative_config.model must name the draft model")
        if self.method != "draft_model" and self.model is not None:
            raise InputError("speculative_config.model goes with the method draft_model")
        minimums = {
            "num_speculative_tokens": 1,
            "prompt_lookup_min": 1,
            "prompt_lookup_max": self.prompt_lookup_min,
        }
        for name, minimum in minimums.items():
            value = getattr(self, name)
            require_int(f"speculative_config.{name}", value, minimum, MAX_SPECULATIVE_TOKENS)
