"""The options of an engine. `LLM(...)` and the command line take them under these names."""

import contextlib
import enum
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from glisk.backends.names import DEVICES, DTYPES
from glisk.config import vllm_options
from glisk.config.checks import context_length, count, require_between, require_int
from glisk.config.defaults import AUTO_LENGTH, DEFAULT_MODEL, RUNNERS
from glisk.config.options import (
    Float,
    Int,
    ItemList,
    Kwargs,
    NonNegativeInt,
    PathText,
    PositiveInt,
    Seed,
    builtin,
    frozen_options,
    one_of,
)
from glisk.config.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS
from glisk.config.speculative import SpeculativeConfig
from glisk.errors import InputError
from glisk.media.limits import MediaLimits

T = TypeVar("T")

SINGLE_PASS_ENCODER_CACHE_BYTES = 4 << 20
# `glisk serve` has these too, and they mean nothing to the library.
SERVER_OPTIONS = {"host", "port", "served_model_name", "api_key", "allowed_origins", "root_path"}
POOLER_KEYS = {
    "pooling_type": ("CLS", "LAST", "MEAN"),
    "use_activation": (True, False),
    "normalize": (True, False),
}
COMPANION_SETTINGS = """
    device dtype threads decode_threads gpu_memory_utilization enforce_eager use_tqdm_on_load
    media_limits allowed_media_domains
""".split()
PATH_SETTINGS = ("model", "mmproj", "generation_config")  # Each may also be a name.


class Effect(enum.Enum):
    """What a setting can change. Each field of `Settings` has one."""

    RESULTS = enum.auto()
    OPERATION = enum.auto()  # Only speed, memory, or what is accepted.


AffectsResults: TypeAlias = Annotated[T, Effect.RESULTS]
AffectsOperation: TypeAlias = Annotated[T, Effect.OPERATION]


def _parse_text(parse: Callable[[str], int], value: object) -> object:
    """Parses text like "32k" as the command line does. Any other value is left to pydantic."""
    with contextlib.suppress(ValueError):
        return parse(value) if isinstance(value, str) else value
    return value


def _positive_or_auto(length: int) -> int:
    if length < 1 and length != AUTO_LENGTH:
        raise ValueError(f"must be at least 1, or auto, not {length}")
    return length


def _only_counts(limits: object) -> object:
    """Drops the sizes that vLLM takes beside a count for its profile run. They limit nothing."""
    if not isinstance(limits, Mapping):
        return limits
    counts = {
        kind: limit.get("count") if isinstance(limit, Mapping) else limit
        for kind, limit in limits.items()
    }
    return {kind: number for kind, number in counts.items() if number is not None}


Count: TypeAlias = Annotated[PositiveInt, BeforeValidator(partial(_parse_text, count))]
ParsedLength: TypeAlias = Annotated[Int, BeforeValidator(partial(_parse_text, context_length))]
Length: TypeAlias = Annotated[ParsedLength, AfterValidator(_positive_or_auto)]
ItemCounts: TypeAlias = Annotated[Mapping[str, NonNegativeInt], BeforeValidator(_only_counts)]


@frozen_options
class Settings:
    """An engine's options; see docs/options.md."""

    model: AffectsResults[PathText] = DEFAULT_MODEL
    revision: AffectsResults[str | None] = None
    mmproj: AffectsResults[PathText | None] = None
    device: AffectsResults[Annotated[str, one_of(DEVICES)]] = "auto"
    dtype: AffectsResults[Annotated[str, one_of(DTYPES)]] = "auto"
    gpu_memory_utilization: AffectsOperation[Annotated[Float, Field(ge=0.01, le=1)]] = 0.9
    enforce_eager: AffectsOperation[bool] = False
    tensor_parallel_size: AffectsOperation[Count] = 1
    pipeline_parallel_size: AffectsOperation[Count] = 1
    enable_expert_parallel: AffectsOperation[bool] = False
    distributed_timeout_seconds: AffectsOperation[Annotated[Float, Field(ge=1, le=1e6)]] = 300
    threads: AffectsOperation[Annotated[Count, Field(le=1024)] | None] = None
    decode_threads: AffectsOperation[Count | None] = None
    # The context's length cuts answers short, and decides how a video is sampled.
    max_model_len: AffectsResults[Length | None] = None
    kv_cache_memory_bytes: AffectsResults[Count | None] = None
    max_num_batched_tokens: AffectsOperation[Count | None] = None
    max_num_seqs: AffectsOperation[Count | None] = None
    enable_prefix_caching: AffectsOperation[bool | None] = None  # On, unless for a single pass.
    encoder_cache_bytes: AffectsOperation[Count | None] = None
    kv_offloading_size: AffectsOperation[Annotated[Float, Field(ge=0, le=1e6)] | None] = None
    cache_dir: AffectsOperation[PathText | None] = None
    cache_dir_size: AffectsOperation[Count] = 10 << 30
    speculation: AffectsOperation[bool] = True
    speculative_config: AffectsOperation[Kwargs | None] = None
    chat_template: AffectsResults[PathText | None] = None
    tool_call_parser: AffectsResults[Annotated[str, one_of(TOOL_CALL_PARSERS)] | None] = None
    reasoning_parser: AffectsResults[Annotated[str, one_of(REASONING_PARSERS)] | None] = None
    max_image_tokens: AffectsResults[Count | None] = None
    mm_processor_kwargs: AffectsResults[Kwargs | None] = None
    media_io_kwargs: AffectsResults[Kwargs | None] = None
    limit_mm_per_prompt: AffectsOperation[ItemCounts | None] = None
    video_pruning_rate: AffectsResults[Annotated[Float, Field(ge=0, le=0.999)]] = 0.0
    video_pruning_method: AffectsResults[Annotated[str, one_of(("evs", "frames"))]] = "evs"
    allowed_local_media_path: AffectsOperation[PathText | None] = None
    allowed_media_domains: AffectsOperation[ItemList[str] | None] = None
    media_limits: AffectsOperation[Kwargs | None] = None
    use_tqdm_on_load: AffectsOperation[bool] = True
    seed: AffectsResults[Seed | None] = None
    generation_config: AffectsResults[PathText] = "auto"
    override_generation_config: AffectsResults[Kwargs | None] = None
    default_chat_template_kwargs: AffectsResults[Kwargs | None] = None
    hf_overrides: AffectsResults[Kwargs | None] = None
    language_model_only: AffectsOperation[bool] = False
    runner: AffectsResults[Annotated[str, one_of(RUNNERS)]] = "auto"
    pooler_config: AffectsResults[Kwargs | None] = None
    enable_lora: AffectsOperation[bool] = False
    lora_modules: AffectsResults[ItemList[str] | None] = None

    def __post_init__(self) -> None:
        for name, value in (self.pooler_config or {}).items():
            if value not in POOLER_KEYS.get(name, ()):
                raise InputError(
                    f"pooler_config cannot have {name} {value!r}; it takes {POOLER_KEYS}"
                )
        if self.lora_modules and not self.enable_lora:
            raise InputError("--lora-modules needs --enable-lora")
        if self.speculative_config and not self.speculation:
            raise InputError("speculative_config has no use while speculation is off")
        _ = self.limits, self.adapter_paths, self.speculative  # Reading them checks them.

    @classmethod
    def of(cls, model: str | os.PathLike[str], options: Mapping[str, Any]) -> Self:
        """Reads the library's keyword arguments, among which may be vLLM's own."""
        known = [option.name for option in fields(cls)]
        foreign = options.keys() & (vllm_options.NAMES | SERVER_OPTIONS)
        if unknown := options.keys() - foreign - set(known):
            raise InputError(
                f"there is no option {min(unknown)}; these exist: {', '.join(known[1:])}"
            )
        vllm_options.check_vllm_options({name: options[name] for name in sorted(foreign)})
        own: dict[str, Any] = {name: options[name] for name in options.keys() - foreign}
        return cls(model=builtin(model), **own)

    @cached_property
    def limits(self) -> MediaLimits:
        return _media_limits(self.media_limits or {})

    @cached_property
    def adapter_paths(self) -> Mapping[str, str]:
        return _adapter_paths(self.lora_modules or ())

    @cached_property
    def speculative(self) -> SpeculativeConfig:
        return SpeculativeConfig.of(self.speculative_config or {})

    @property
    def chosen_length(self) -> int | None:
        """The context that must fit, if a number was given."""
        return None if self.max_model_len == AUTO_LENGTH else self.max_model_len

    @property
    def ranks(self) -> int:
        """The number of devices that one model is spread over."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def for_single_pass(
        self, encoder_cache_bytes: int | None = SINGLE_PASS_ENCODER_CACHE_BYTES
    ) -> Self:
        """Returns settings for a job that sees each input once, so that caches would only grow.

        Sizes that the user chose stay. So does the encoder cache if `encoder_cache_bytes` is None,
        or with pruning, which looks at a video's embeddings twice.
        """
        lean = replace(self, enable_prefix_caching=bool(self.enable_prefix_caching))
        if encoder_cache_bytes is None or self.video_pruning_rate:
            return lean
        return replace(lean, encoder_cache_bytes=self.encoder_cache_bytes or encoder_cache_bytes)

    def for_companion(self, model: str) -> "Settings":
        """Returns settings for a second model on the same device, such as a draft model."""
        shared = {name: getattr(self, name) for name in COMPANION_SETTINGS}
        return Settings(model=model, **shared)

    def result_key(self) -> dict[str, Any]:
        """Returns, as JSON's values, the model and each chosen setting that can change a result.

        Paths are resolved, and the chat template is its text. A setting at its default is left
        out, so a key stays the same when a later release has more settings.
        """
        key = {"model": self.model}
        for option in fields(self):
            value = getattr(self, option.name)
            if effect_of(option.name) is Effect.RESULTS and value != option.default:
                key[option.name] = value
        key |= {name: resolved(key[name]) for name in PATH_SETTINGS if name in key}
        if template := self.chat_template_text():
            key["chat_template"] = template
        return dict(json.loads(json.dumps(key, default=str)))

    def chat_template_text(self) -> str | None:
        """Returns the chat template that was given, as its text or as a file."""
        given = self.chat_template
        if given is None or "{{" in given or "{%" in given:
            return given
        try:
            return Path(given).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(
                f"chat_template is neither Jinja text nor a readable file: {given}"
            ) from error

    def local_media_folder(self) -> Path | None:
        """Returns the folder of file: URLs, fixed so that the working folder may change later."""
        folder = self.allowed_local_media_path
        return Path(folder).absolute() if folder else None


def effect_of(name: str) -> Effect:
    """Returns the mark of a field of `Settings`. Raises if it has none."""
    marks = Settings.__annotations__[name].__metadata__
    return next(mark for mark in marks if isinstance(mark, Effect))


def resolved(name: str) -> str:
    """Returns the whole path of a file or a folder. Any other name stays as it is."""
    path = os.path.expanduser(name)  # noqa: PTH111  Path's raises for an unknown user.
    return os.path.realpath(path) if os.path.exists(path) else name  # noqa: PTH110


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


def _media_limits(given: Mapping[str, Any]) -> MediaLimits:
    known = [limit.name for limit in fields(MediaLimits)]
    for name, value in given.items():
        if name not in known:
            raise InputError(f"media_limits has no {name}; it has {', '.join(known)}")
        if name.endswith("_seconds"):
            require_between(f"media_limits.{name}", value, 0.001, 1e9)
        else:
            require_int(f"media_limits.{name}", value, 1)
    return MediaLimits(**given)
