"""The options of an engine. `LLM(...)` and the command line take them under these names."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from glisk.backends.defaults import CPU_DEFAULTS, Defaults
from glisk.backends.names import DEVICES, DTYPES
from glisk.config import vllm_options
from glisk.config.checks import count, require_between, require_whole
from glisk.config.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from glisk.config.speculative import SpeculativeConfig
from glisk.errors import InputError
from glisk.media.limits import MediaLimits

DOCUMENT_MODEL = "ibm-granite/granite-docling-258M"
EMBEDDING_MODEL = "Qwen/Qwen3-VL-Embedding-2B"
SPEECH_MODEL = "openai/whisper-small"
PAGE_TOKENS = 8192  # The longest answer that `convert` allows a page, by default.
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
COUNTS = (
    "threads",
    "max_model_len",
    "max_num_batched_tokens",
    "max_num_seqs",
    "kv_cache_memory_bytes",
    "encoder_cache_bytes",
    "cache_dir_size",
    "max_image_tokens",
    "tensor_parallel_size",
    "pipeline_parallel_size",
)
LONGEST = -1  # As `max_model_len`: as much as the model and the memory allow.
MAPPINGS = (
    "hf_overrides",
    "override_generation_config",
    "default_chat_template_kwargs",
    "pooler_config",
)
# `glisk serve` has these too, and they mean nothing to the library.
SERVER_OPTIONS = {"host", "port", "served_model_name", "api_key", "allowed_origins", "root_path"}
RUNNERS = ("auto", "generate", "pooling")
POOLER_KEYS = {
    "pooling_type": ("CLS", "LAST", "MEAN"),
    "use_activation": (True, False),
    "normalize": (True, False),
}
CHOICES = {"device": DEVICES, "dtype": DTYPES, "runner": RUNNERS}
OPTIONAL_CHOICES = {"tool_call_parser": TOOL_CALL_PARSERS, "reasoning_parser": REASONING_PARSERS}


class Usual(int):
    """A CPU's default, which gives way to that of the back end that is chosen."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/options.md describes each."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    mmproj: str | os.PathLike[str] | None = None
    device: str = "auto"
    dtype: str = "auto"
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    enable_expert_parallel: bool = False
    distributed_timeout_seconds: float = 300
    threads: int | None = None
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int = Usual(CPU_DEFAULTS.sequences)
    enable_prefix_caching: bool = True
    kv_cache_memory_bytes: int | None = None
    encoder_cache_bytes: int = Usual(CPU_DEFAULTS.encoder_cache_bytes)
    kv_offloading_size: float | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_size: int = 10 << 30
    speculation: bool = True
    speculative_config: Mapping[str, Any] | None = None
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    max_image_tokens: int | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
    limit_mm_per_prompt: Mapping[str, int] | None = None
    video_pruning_rate: float = 0.0
    video_pruning_method: str = "evs"
    allowed_local_media_path: str | os.PathLike[str] | None = None
    allowed_media_domains: Sequence[str] | None = None
    media_limits: Mapping[str, float] | None = None
    use_tqdm_on_load: bool = True
    seed: int | None = None
    generation_config: str | os.PathLike[str] = "auto"
    override_generation_config: Mapping[str, Any] | None = None
    default_chat_template_kwargs: Mapping[str, Any] | None = None
    hf_overrides: Mapping[str, Any] | None = None
    language_model_only: bool = False
    runner: str = "auto"
    pooler_config: Mapping[str, Any] | None = None
    enable_lora: bool = False
    lora_modules: Sequence[str] | None = None
    adapter_paths: Mapping[str, str] = field(init=False)
    limits: MediaLimits = field(init=False)
    speculative: SpeculativeConfig = field(init=False)

    @classmethod
    def of(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls) if option.init]
        foreign = options.keys() & (vllm_options.NAMES | SERVER_OPTIONS)
        if unknown := options.keys() - foreign - set(known):
            raise InputError(
                f"there is no option {min(unknown)}; these exist: {', '.join(known[1:])}"
            )
        vllm_options.pass_over({name: options[name] for name in sorted(foreign)})
        own = {
            name: _as_on_the_command_line(name, options[name]) for name in options.keys() - foreign
        }
        return cls(model=os.fspath(model), **own)

    @property
    def chosen_length(self) -> int | None:
        """The context that must fit, if a number was given."""
        return None if self.max_model_len == LONGEST else self.max_model_len

    @property
    def ranks(self) -> int:
        """The number of devices that one model is spread over."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def __post_init__(self) -> None:
        for name in COUNTS:
            value = self.chosen_length if name == "max_model_len" else getattr(self, name)
            if value is not None:
                require_whole(name, value, 1, 1024 if name == "threads" else float("inf"))
        for name in MAPPINGS:
            if not isinstance(getattr(self, name), Mapping | None):
                raise InputError(f"{name} must be a mapping")
        require_whole("seed", self.seed or 0, -(2**63), 2**64 - 1)
        for name, allowed in (CHOICES | OPTIONAL_CHOICES).items():
            value = getattr(self, name)
            is_allowed = isinstance(value, str) and value in allowed
            if not is_allowed and not (value is None and name in OPTIONAL_CHOICES):
                raise InputError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        require_between("gpu_memory_utilization", self.gpu_memory_utilization, 0.01, 1)
        require_between("distributed_timeout_seconds", self.distributed_timeout_seconds, 1, 1e6)
        require_between("kv_offloading_size", self.kv_offloading_size or 0, 0, 1e6)
        if self.video_pruning_method not in ("evs", "frames"):
            raise InputError("video_pruning_method must be evs or frames")
        require_between("video_pruning_rate", self.video_pruning_rate, 0, 0.999)
        if isinstance(self.allowed_media_domains, str):
            raise InputError("allowed_media_domains must be a list of host names")
        if self.limit_mm_per_prompt:
            object.__setattr__(self, "limit_mm_per_prompt", _item_counts(self.limit_mm_per_prompt))
        object.__setattr__(self, "limits", _media_limits(self.media_limits or {}))
        for name, value in (self.pooler_config or {}).items():
            if value not in POOLER_KEYS.get(name, ()):
                raise InputError(
                    f"pooler_config cannot have {name} {value!r}; it takes {POOLER_KEYS}"
                )
        if self.lora_modules and not self.enable_lora:
            raise InputError("--lora-modules needs --enable-lora")
        object.__setattr__(self, "adapter_paths", _adapter_paths(self.lora_modules or ()))
        if self.speculative_config and not self.speculation:
            raise InputError("speculative_config has no use while speculation is off")
        object.__setattr__(self, "speculative", SpeculativeConfig.of(self.speculative_config or {}))

    def suited_to(self, defaults: Defaults) -> Self:
        """Returns these settings, with a back end's limits in place of those that nobody chose."""

        def chosen(value: int, default: int) -> int:
            return default if isinstance(value, Usual) else value

        return replace(
            self,
            max_num_batched_tokens=self.max_num_batched_tokens or defaults.step_tokens,
            max_num_seqs=chosen(self.max_num_seqs, defaults.sequences),
            encoder_cache_bytes=chosen(self.encoder_cache_bytes, defaults.encoder_cache_bytes),
        )

    def local_media_folder(self) -> Path | None:
        """Returns the folder of file: URLs, fixed so that the working folder may change later."""
        folder = self.allowed_local_media_path
        return Path(folder).absolute() if folder else None


def _as_on_the_command_line(name: str, value: Any) -> Any:
    """Reads a count like "32k", and "auto" for the context."""
    if name in COUNTS and isinstance(value, str):
        with contextlib.suppress(ValueError):
            return context_length(value) if name == "max_model_len" else count(value)
    return value


def context_length(text: str) -> int:
    return LONGEST if text in ("auto", "-1") else count(text)


def _adapter_paths(modules: Sequence[str]) -> dict[str, str]:
    """Reads NAME=PATH, or vLLM's JSON with a name and a path. A folder's becomes absolute."""
    paths = {}
    for module in modules:
        name, _, path = str(module).partition("=")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = json.loads(module)
            name, path = str(fields["name"]), str(fields["path"])
        if not (name and path) or name in paths:
            raise InputError(f"each of lora_modules is NAME=PATH, with a name of its own: {module}")
        paths[name] = str(Path(path).absolute()) if Path(path).is_dir() else path
    return paths


def _item_counts(given: Mapping[str, Any]) -> dict[str, int]:
    """Beside a count, vLLM takes sizes for its profile run. They limit nothing."""
    counts = {}
    for kind, value in given.items():
        if isinstance(value, Mapping) and "count" not in value:
            continue
        counts[kind] = value["count"] if isinstance(value, Mapping) else value
        require_whole(f"limit_mm_per_prompt.{kind}", counts[kind], 0)
    return counts


def _media_limits(given: Mapping[str, Any]) -> MediaLimits:
    known = [limit.name for limit in fields(MediaLimits)]
    for name, value in given.items():
        if name not in known:
            raise InputError(f"media_limits has no {name}; it has {', '.join(known)}")
        if name.endswith("_seconds"):
            require_between(f"media_limits.{name}", value, 0.001, 1e9)
        else:
            require_whole(f"media_limits.{name}", value, 1)
    return MediaLimits(**given)
