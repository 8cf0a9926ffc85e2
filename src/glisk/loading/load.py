"""Opens a checkpoint, and fits its weights and a KV cache into memory."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from glisk.backends.cpu.machine import WORKING_BYTES
from glisk.backends.defaults import CPU_DEFAULTS, BackendDefaults
from glisk.backends.ops import Backend
from glisk.backends.selector import create_backend
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.tensors import Tensors
from glisk.config.settings import Settings
from glisk.errors import GliskError, InputError, ModelError, one_line
from glisk.inputs.processor import InputProcessor
from glisk.loading.distributed.peers import (
    NO_PEERS,
    Peers,
    require_divisible_model,
    require_divisible_settings,
)
from glisk.loading.memory import Capacity, fit_caches, profile_run, wanted_length
from glisk.loading.pooling import for_pooling, pooling_modules, with_trained_length
from glisk.loading.resolve import find_checkpoint
from glisk.models.adapters import LoraTargets
from glisk.models.config import DecoderConfig
from glisk.models.draft_head import PREFIX, DraftHead, head_spec
from glisk.models.encoder import Encoder
from glisk.models.families import family_of
from glisk.models.family import Family
from glisk.models.loader import WeightLoader
from glisk.models.pooling import Pooling, load_pooling
from glisk.models.runner import LocalModelRunner
from glisk.utils.progress import progress
from glisk.utils.types import Footprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings  # With the back end's defaults.
    checkpoint: Checkpoint
    family: Family
    tensors: Tensors
    network: LocalModelRunner
    input_processor: InputProcessor
    capacity: Capacity
    draft_head: LocalModelRunner | None = None
    pooling: Pooling | None = None
    sites: LoraTargets = field(default_factory=LoraTargets)  # For adapters, if they are enabled.


@dataclass(frozen=True)
class LoadedEncoders:
    checkpoint: Checkpoint
    tensors: Tensors
    ops: Backend
    encoders: dict[str, Encoder]


@contextlib.contextmanager
def _model_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns errors of loading into `ModelError`. Families read configs as plain JSON, so a wrong
    one raises KeyError and the like.
    """
    try:
        yield
    except GliskError:
        raise
    except MemoryError as error:
        raise ModelError(f"{checkpoint.path} does not fit in memory") from error
    except OSError as error:
        raise ModelError(f"cannot load {checkpoint.path}: {one_line(error)}") from error
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise ModelError(
            f"the configuration in {checkpoint.path} is not usable: {cause}"
        ) from error


def open_checkpoint(
    settings: Settings, ops: Backend | None = None, *, weights: bool = True
) -> Checkpoint:
    """Finds or downloads the model's files. Weights that could not be used, or would not fit on any
    `ops`, are refused first. Without `weights`, a hub folder's are not fetched.
    """
    checkpoint = find_checkpoint(
        settings,
        lambda checkpoint: load_input_processor(checkpoint, settings),
        lambda footprint: ops and _room_beside_weights(settings, ops, footprint),
        weights=weights,
    )
    checkpoint.override(settings.hf_overrides or {})
    return checkpoint


def load_input_processor(
    checkpoint: Checkpoint,
    settings: Settings,
    defaults: BackendDefaults = CPU_DEFAULTS,
    max_length: int | None = None,
) -> InputProcessor:
    with _model_errors(checkpoint):
        family = family_of(checkpoint)
        config = family.config(checkpoint.config)
        length = max_length or wanted_length(settings, config.max_positions, defaults)
        processor = family.processor(checkpoint)
        return InputProcessor(
            checkpoint, processor, settings, config.vocab_size, length, defaults.image_tokens
        )


def load_input_processor_alone(settings: Settings) -> InputProcessor:
    """Fetches no weights. It is for the commands that look at a prompt."""
    checkpoint = open_checkpoint(settings, weights=False)
    input_processor = load_input_processor(checkpoint, settings)
    config = family_of(checkpoint).config(checkpoint.config)
    if config.source_tokens or config.bidirectional:
        work = "transcribes" if config.source_tokens else "embeds or scores"
        raise InputError(f"{settings.model} only {work}, and takes no prompt of this kind")
    return input_processor


def choose_backend(settings: Settings) -> Backend:
    return create_backend(
        settings.device,
        settings.dtype,
        settings.threads,
        settings.gpu_memory_utilization,
        settings.enforce_eager,
    )


def open_model(settings: Settings, *, checks_room: bool = True) -> tuple[Backend, Checkpoint]:
    """Opens a checkpoint, and a back end whose type can hold its activations."""
    ops = choose_backend(settings)
    checkpoint = open_checkpoint(settings, ops if checks_room else None)
    with _model_errors(checkpoint):
        overflows = family_of(checkpoint).config(checkpoint.config).exceeds_float16
    if overflows and settings.dtype in ("float16", "half") and ops.value_bytes == 2:
        log.warning("%s overflows float16, so it runs in bfloat16.", settings.model)
        ops = choose_backend(replace(settings, dtype="bfloat16"))
    return ops, checkpoint


def load(settings: Settings, peers: Peers = NO_PEERS) -> LoadedModel:
    """Loads a model, or this rank's share of it."""
    require_divisible_settings(settings)
    ops, checkpoint = open_model(settings)
    with ops.on_device(), _model_errors(checkpoint):
        family = family_of(checkpoint)
        config = family.config(checkpoint.config)
        tensors = family.tensors(checkpoint)
        if modules := pooling_modules(settings, checkpoint, family, config):
            config = for_pooling(settings, config, tensors)
            settings = with_trained_length(settings, config, modules)
        require_divisible_model(settings, config)
        config = replace(config, shard=peers.join(settings, ops))
        footprint = tensors.footprint()
        has_head = settings.speculative.method == "mtp"
        cached = _with_draft_layer(settings, config, tensors) if has_head else config
        # These two come first, so that they fail before the slow part.
        room = peers.all_min(_room_beside_weights(settings, ops, footprint))
        capacity = fit_caches(settings, cached, ops, room)
        input_processor = load_input_processor(
            checkpoint, settings, ops.defaults, capacity.max_length
        )
        name = str(checkpoint.path.resolve())
        name += " text" if settings.language_model_only else ""
        ops.begin_loading(name if config.generates else f"{name} pooling", tensors.stamp)
        with progress(
            "Loading weights", footprint.parameters, settings.use_tqdm_on_load, unit=None
        ) as advance:
            tensors.on_take = advance
            loader = WeightLoader(ops, tensors, sites=[] if settings.enable_lora else None)
            encoders: dict[str, Encoder] = {}
            if not settings.language_model_only:
                encoders = family.load_encoders(checkpoint, config, loader)
            decoder = family.decoder(config, loader)
            network = LocalModelRunner(decoder, encoders)
            head = LocalModelRunner(DraftHead(loader, decoder), {}) if has_head else None
            pooling = None
            if modules:
                chosen = settings.pooler_config or {}
                pooling = load_pooling(
                    checkpoint, modules, config, loader, input_processor.tokenizer, chosen
                )
            if encoders or not family.encoders:
                tensors.require_all_used()
            tensors.require_unchanged()
            ops.finish_loading()
        if ops.defaults.kv_bytes is None:  # The cache takes all that is left, so measure that.
            peers.all_min(0)  # The profile run's collectives must not wait for a rank that loads.
            working = ops.working_bytes(lambda: profile_run(network, input_processor, settings))
            capacity = fit_caches(
                settings, cached, ops, peers.all_min(ops.available_bytes() - working)
            )
            if capacity.max_length != input_processor.max_length:
                input_processor = load_input_processor(
                    checkpoint, settings, ops.defaults, capacity.max_length
                )
        if capacity.max_length < wanted_length(settings, config.max_positions, ops.defaults):
            log.warning("The KV cache limits the context to %d tokens.", capacity.max_length)
        decoder.allocate(capacity.cache_sizes)
        if head:
            head.decoder.allocate(capacity.cache_sizes)
    return LoadedModel(
        settings,
        checkpoint,
        family,
        tensors,
        peers.runner(network),
        input_processor,
        capacity,
        head,
        pooling,
        LoraTargets(loader.sites or (), tensors.skipped),
    )


def _with_draft_layer(settings: Settings, config: DecoderConfig, tensors: Tensors) -> DecoderConfig:
    if f"{PREFIX}.fc.weight" not in tensors:
        raise ModelError(f"{settings.model} has no head for multi-token prediction (method mtp)")
    return replace(config, layers=[*config.layers, head_spec(config)])


def load_decoder(settings: Settings) -> LoadedModel:
    """Loads a model without its encoders, and with a cache of `kv_cache_memory_bytes`."""
    ops, checkpoint = open_model(settings)
    with ops.on_device(), _model_errors(checkpoint):
        family = family_of(checkpoint)
        config = family.config(checkpoint.config)
        tensors = family.tensors(checkpoint)
        room = _room_beside_weights(settings, ops, tensors.footprint())
        capacity = fit_caches(settings, config, ops, room, slides=False)
        input_processor = load_input_processor(
            checkpoint, settings, ops.defaults, capacity.max_length
        )
        ops.begin_loading(f"{checkpoint.path.resolve()} decoder", tensors.stamp)
        decoder = family.decoder(config, WeightLoader(ops, tensors))
        tensors.require_unchanged()
        ops.finish_loading()
        decoder.allocate(capacity.cache_sizes)
    return LoadedModel(
        settings,
        checkpoint,
        family,
        tensors,
        LocalModelRunner(decoder, {}),
        input_processor,
        capacity,
    )


def load_encoders(settings: Settings) -> LoadedEncoders:
    """Loads a model's encoders without its decoder."""
    ops, checkpoint = open_model(settings, checks_room=False)
    with ops.on_device(), _model_errors(checkpoint):
        family = family_of(checkpoint)
        if not family.encoders:
            raise ModelError(f"{settings.model} takes only text, so it has no use for encoders")
        config = family.config(checkpoint.config)
        tensors = family.tensors(checkpoint)
        ops.begin_loading(f"{checkpoint.path.resolve()} tower", tensors.stamp)
        encoders = family.load_encoders(checkpoint, config, WeightLoader(ops, tensors))
        tensors.require_unchanged()
        ops.finish_loading()
    return LoadedEncoders(checkpoint, tensors, ops, encoders)


def _room_beside_weights(settings: Settings, ops: Backend, footprint: Footprint) -> int:
    """Returns the bytes that will be left for the caches. Raises if the weights do not fit."""
    needed = ops.weight_bytes(footprint) // settings.ranks + WORKING_BYTES
    available = ops.available_bytes()
    if needed > available:
        raise ModelError(
            f"{settings.model} needs {needed / 1e9:.1f} GB of memory with dtype "
            f"{settings.dtype}, and {available / 1e9:.1f} GB is available; "
            + _what_would_fit(settings, ops, footprint)
        )
    return available - needed


def _what_would_fit(settings: Settings, ops: Backend, footprint: Footprint) -> str:
    room = max(0, ops.available_bytes() - WORKING_BYTES)
    for dtype in ("auto", "int4"):
        with contextlib.suppress(InputError):  # A GPU has no int4.
            other = choose_backend(replace(settings, dtype=dtype))
            needed = other.weight_bytes(footprint) // settings.ranks
            if needed <= room and other.defaults == ops.defaults:
                return f"with --dtype {dtype} it needs {(needed + WORKING_BYTES) / 1e9:.1f} GB"
    billion = 10**9
    room *= settings.ranks
    plain, four_bit = (room / ops.weight_bytes(Footprint(billion, n)) for n in (0, billion))
    advice = (
        f"it has {footprint.parameters / billion:.1f} billion parameters, and {plain:.1f} would fit"
    )
    return advice + (f", or {four_bit:.1f} in 4 bits" if four_bit > plain else "")
