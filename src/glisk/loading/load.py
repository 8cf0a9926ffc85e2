"""Opens a checkpoint, and fits its weights and a KV cache into memory."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from glisk.backends.cpu.machine import WORKING_BYTES
from glisk.backends.defaults import CPU_DEFAULTS, BackendDefaults
from glisk.backends.ops import Backend
from glisk.backends.selector import create_backend
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.sentence_modules import SentenceModules, read_modules
from glisk.checkpoint.tensors import Tensors
from glisk.config.settings import Settings
from glisk.errors import GliskError, InputError, ModelError, one_line
from glisk.inputs.processor import InputProcessor
from glisk.loading.description import Description
from glisk.loading.distributed.peers import (
    NO_PEERS,
    Peers,
    require_divisible_model,
    require_divisible_settings,
)
from glisk.loading.dummy_steps import profile_run
from glisk.loading.memory import Capacity, encoder_cache_bytes, fit_caches, wanted_length
from glisk.loading.resolve import find_checkpoint
from glisk.loading.tasks import Task, require_task, supported_tasks
from glisk.models.adapters import LoraTargets
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.encoder import Encoder
from glisk.models.families import family_of
from glisk.models.family import HEAD_PREFIXES, Family
from glisk.models.loader import WeightLoader
from glisk.models.mtp_head import PREFIX, MtpHead, head_spec
from glisk.models.pooling import Pooling, is_reranker, load_pooling
from glisk.models.runner import LocalModelRunner
from glisk.utils.progress import progress
from glisk.utils.types import Footprint

log = logging.getLogger(__name__)

PROCESS_BYTES = 128 << 20  # Python, the libraries and a tokenizer.


class OpenModel(NamedTuple):
    """A checkpoint whose weights have yet to be read, and the back end that is to take them."""

    ops: Backend
    checkpoint: Checkpoint
    family: Family
    config: DecoderConfig
    tensors: Tensors


@dataclass(frozen=True)
class LoadedModel:
    settings: Settings
    checkpoint: Checkpoint
    family: Family
    tensors: Tensors
    runner: LocalModelRunner
    input_processor: InputProcessor
    capacity: Capacity
    mtp_head: LocalModelRunner | None = None
    pooling: Pooling | None = None
    lora_targets: LoraTargets = field(default_factory=LoraTargets)  # Empty without --enable-lora.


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
        message = f"the configuration in {checkpoint.path} is not usable: {cause}"
        raise ModelError(message) from error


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
    """Loads only what builds prompts, and fetches no weights."""
    checkpoint = open_checkpoint(settings, weights=False)
    input_processor = load_input_processor(checkpoint, settings)
    config = family_of(checkpoint).config(checkpoint.config)
    require_task(supported_tasks(config, input_processor, None), Task.GENERATE)
    return input_processor


def choose_backend(settings: Settings) -> Backend:
    memory = settings.gpu_memory_utilization
    return create_backend(
        settings.device,
        settings.dtype,
        settings.threads,
        memory,
        settings.enforce_eager,
        settings.decode_threads,
    )


@contextlib.contextmanager
def open_model(settings: Settings, *, checks_room: bool = True) -> Iterator[OpenModel]:
    """Opens a checkpoint, and a back end whose type can hold its activations. The block runs on
    that device, and its errors become `ModelError`.
    """
    ops = choose_backend(settings)
    checkpoint = open_checkpoint(settings, ops if checks_room else None)
    with _model_errors(checkpoint):
        family = family_of(checkpoint)
        config = family.config(checkpoint.config)
        is_float16 = settings.dtype in ("float16", "half") and ops.value_bytes == 2
        if is_float16 and config.exceeds_float16:
            log.warning("%s overflows float16, so it runs in bfloat16.", settings.model)
            ops = choose_backend(replace(settings, dtype="bfloat16"))
        with ops.on_device():
            yield OpenModel(ops, checkpoint, family, config, family.tensors(checkpoint))


@contextlib.contextmanager
def _reading_weights(model: OpenModel, *parts: str) -> Iterator[None]:
    """Brackets the reading of weights. `parts` tell their packed file from others of the model."""
    name = " ".join([str(model.checkpoint.path.resolve()), *parts])
    model.ops.begin_loading(name, model.tensors.stamp)
    yield
    model.tensors.require_unchanged()
    model.ops.finish_loading()


def load(
    settings: Settings, peers: Peers = NO_PEERS, only_texts: Sequence[str] = ()
) -> LoadedModel:
    """Loads a model, or this rank's share of it. Any `only_texts` are all that it will be given."""
    require_divisible_settings(settings)
    with open_model(settings) as opened:
        ops, checkpoint, _, _, tensors = opened
        settings, config, modules = _for_its_runner(settings, opened)
        require_divisible_model(settings, config)
        if only_texts and config.is_dual_encoder:  # Any other model has a template's text too.
            checkpoint.limit_vocabulary(only_texts)
        config = replace(config, shard=peers.join(settings, ops))
        has_head = settings.speculative.method == "mtp"
        cached = _with_draft_layer(settings, config, tensors) if has_head else config
        # These come before the weights, so that they fail before the slow part.
        room = peers.all_min(_room_beside_weights(settings, ops, tensors.footprint()))
        capacity = fit_caches(settings, cached, ops, room)
        inputs = load_input_processor(checkpoint, settings, ops.defaults, capacity.max_length)
        model = _read_model(settings, opened._replace(config=config), inputs, capacity, modules)
        if ops.defaults.profiles_memory and config.layers:  # Its caches take all that is left.
            model = _with_profiled_capacity(model, cached, peers)
        capacity = model.capacity
        if capacity.max_length < wanted_length(settings, config.max_positions, ops.defaults):
            log.warning("The KV cache limits the context to %d tokens.", capacity.max_length)
        for runner in filter(None, (model.runner, model.mtp_head)):
            runner.decoder.allocate(capacity.cache_sizes)
    return replace(model, runner=peers.runner(model.runner))


def describe(settings: Settings) -> Description:
    """Tells what a model would be if there were room for it. It reads no weights."""
    with open_model(settings) as opened:
        ops, checkpoint, family, _, tensors = opened
        settings, config, modules = _for_its_runner(settings, opened)
        capacity = fit_caches(settings, config, ops, sys.maxsize)
        inputs = load_input_processor(checkpoint, settings, ops.defaults, capacity.max_length)
        pooling = None
        if modules:
            pooling = Pooling("cls", is_reranker=is_reranker(checkpoint, modules, tensors))
        tasks = supported_tasks(config, inputs, pooling)
        size = ops.weight_bytes(tensors.footprint()) + PROCESS_BYTES + WORKING_BYTES
        size += sum(config.block_bytes(kind, ops) * n for kind, n in capacity.cache_sizes.items())
        size += encoder_cache_bytes(settings, config, ops) if family.encoders else 0
        described = Description.of(settings, checkpoint, tensors, inputs, tasks)
        return replace(described, memory_bytes=size, spare_bytes=ops.available_bytes())


def _for_its_runner(
    settings: Settings, opened: OpenModel
) -> tuple[Settings, DecoderConfig, SentenceModules | None]:
    """Returns the settings and the config with which a model runs, and how it pools if it does."""
    ops, checkpoint, family, config, tensors = opened
    if modules := _pooling_modules(settings, checkpoint, family, config):
        config = _for_pooling(settings, config, tensors)
        settings = _with_trained_length(settings, config, modules)
    if config.is_encoder_only and not family.encoders:
        settings = _with_large_steps(settings, ops.defaults)
    return settings, config, modules


def _read_model(
    settings: Settings,
    opened: OpenModel,
    inputs: InputProcessor,
    capacity: Capacity,
    modules: SentenceModules | None,
) -> LoadedModel:
    """Reads the weights of the encoders, the decoder, and any MTP head or pooling."""
    ops, checkpoint, family, config, tensors = opened
    parts = ["text"] * settings.language_model_only + ["pooling"] * (not config.generates)
    total = tensors.footprint().parameters
    with (
        progress("Loading weights", total, settings.use_tqdm_on_load, unit=None) as advance,
        _reading_weights(opened, *parts),
    ):
        tensors.on_take = advance
        loader = WeightLoader(ops, tensors, lora_targets=[] if settings.enable_lora else None)
        encoders: dict[str, Encoder] = {}
        if not settings.language_model_only:
            encoders = family.load_encoders(checkpoint, config, loader)
        decoder = family.decoder(config, loader)
        head = pooling = None
        if settings.speculative.method == "mtp":
            assert isinstance(decoder, Decoder)
            head = LocalModelRunner(MtpHead(loader, decoder), {})
        if modules:
            chosen = settings.pooler_config or {}
            pooling = load_pooling(checkpoint, modules, config, loader, inputs.tokenizer, chosen)
        if encoders or not family.encoders:
            tensors.require_all_used()
    runner = LocalModelRunner(decoder, encoders)
    targets = LoraTargets(loader.lora_targets or (), tensors.skipped)
    return LoadedModel(
        settings, checkpoint, family, tensors, runner, inputs, capacity, head, pooling, targets
    )


def _with_profiled_capacity(model: LoadedModel, cached: DecoderConfig, peers: Peers) -> LoadedModel:
    """Sizes the caches by what the fullest step leaves of the device's memory."""
    settings = model.settings
    ops = model.runner.ops
    peers.all_min(0)  # The profile run's collectives must not wait for a rank that loads.
    run = partial(profile_run, model.runner, model.input_processor, settings)
    working_bytes = ops.working_bytes(run)
    room = peers.all_min(ops.available_bytes() - working_bytes)
    capacity = fit_caches(settings, cached, ops, room)
    inputs = model.input_processor
    if capacity.max_length != inputs.max_length:
        inputs = load_input_processor(model.checkpoint, settings, ops.defaults, capacity.max_length)
    return replace(model, capacity=capacity, input_processor=inputs)


def _with_draft_layer(settings: Settings, config: DecoderConfig, tensors: Tensors) -> DecoderConfig:
    if f"{PREFIX}.fc.weight" not in tensors:
        raise ModelError(f"{settings.model} has no head for multi-token prediction (method mtp)")
    return replace(config, layers=[*config.layers, head_spec(config)])


def load_decoder(settings: Settings) -> LoadedModel:
    """Loads a model without its encoders, and with a cache of `kv_cache_memory_bytes`."""
    with open_model(settings) as opened:
        ops, checkpoint, family, config, tensors = opened
        room = _room_beside_weights(settings, ops, tensors.footprint())
        capacity = fit_caches(settings, config, ops, room, slides=False)
        inputs = load_input_processor(checkpoint, settings, ops.defaults, capacity.max_length)
        with _reading_weights(opened, "decoder"):
            decoder = family.decoder(config, WeightLoader(ops, tensors))
        decoder.allocate(capacity.cache_sizes)
    runner = LocalModelRunner(decoder, {})
    return LoadedModel(settings, checkpoint, family, tensors, runner, inputs, capacity)


def load_encoders(settings: Settings) -> LoadedEncoders:
    """Loads a model's encoders without its decoder."""
    with open_model(settings, checks_room=False) as opened:
        ops, checkpoint, family, config, tensors = opened
        if not family.encoders:
            raise ModelError(f"{settings.model} takes only text, so it has no use for encoders")
        with _reading_weights(opened, "tower"):
            encoders = family.load_encoders(checkpoint, config, WeightLoader(ops, tensors))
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
    for dtype in ("auto", "int6", "int4"):
        with contextlib.suppress(InputError):  # A GPU has neither integer type.
            other = choose_backend(replace(settings, dtype=dtype))
            needed = other.weight_bytes(footprint) // settings.ranks
            if needed <= room and other.defaults == ops.defaults:
                return f"with --dtype {dtype} it needs {(needed + WORKING_BYTES) / 1e9:.1f} GB"
    billion = 10**9
    room *= settings.ranks
    plain, four_bit = (room / ops.weight_bytes(Footprint(billion, n)) for n in (0, billion))
    count = footprint.parameters / billion
    advice = f"it has {count:.1f} billion parameters, and {plain:.1f} would fit"
    return advice + (f", or {four_bit:.1f} in 4 bits" if four_bit > plain else "")


def _pooling_modules(
    settings: Settings, checkpoint: Checkpoint, family: Family, config: DecoderConfig
) -> SentenceModules | None:
    """Returns how the model pools, or None if it does not. Marks a Qwen reranker by its name."""
    if settings.runner == "generate" and config.is_encoder_only:
        raise ModelError(f"{settings.model} cannot generate; leave out --runner generate")
    if settings.runner == "pooling" and config.only_transcribes:
        raise ModelError(f"{settings.model} only transcribes; leave out --runner pooling")
    if settings.runner == "generate" or config.only_transcribes:
        return None
    if family.retrieval.pair and "rerank" in settings.model.rstrip("/").rpartition("/")[2].lower():
        checkpoint.config.setdefault("classifier_from_token", ["no", "yes"])
    is_marked = checkpoint.text("modules.json") or checkpoint.config.get("classifier_from_token")
    is_made_for_it = config.is_encoder_only or is_marked
    return read_modules(checkpoint) if is_made_for_it or settings.runner == "pooling" else None


def _for_pooling(settings: Settings, config: DecoderConfig, tensors: Tensors) -> DecoderConfig:
    """Leaves the head out, unless the runner is free to choose and the checkpoint has one."""
    has_head = config.tied_embeddings or any(f"{head}.weight" in tensors for head in HEAD_PREFIXES)
    return replace(config, generates=config.generates and has_head and settings.runner == "auto")


def _with_trained_length(
    settings: Settings, config: DecoderConfig, modules: SentenceModules
) -> Settings:
    """Limits a BERT embedder to its trained length, which may be under its positions."""
    length = modules.settings.get("max_seq_length")
    if not (length and config.is_encoder_only) or settings.max_model_len is not None:
        return settings
    return replace(settings, max_model_len=min(length, config.max_positions))


def _with_large_steps(settings: Settings, defaults: BackendDefaults) -> Settings:
    """A BERT has no stream to keep smooth, and its layers are so small that Python's share of a
    usual step is a third.
    """
    return replace(
        settings,
        max_num_batched_tokens=settings.max_num_batched_tokens or max(1024, defaults.step_tokens),
        max_num_seqs=settings.max_num_seqs or max(128, defaults.sequences),
    )
