"""Opens a checkpoint, and fits its weights and a KV cache into memory."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from glisk.backends.choice import choose
from glisk.backends.cpu.machine import WORKING_BYTES
from glisk.backends.ops import CPU_DEFAULTS, Backend, Defaults
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.hub import locate
from glisk.checkpoint.tensors import Tensors
from glisk.config.settings import Settings
from glisk.errors import GliskError, ModelError, one_line
from glisk.inputs.prompter import Prompter
from glisk.models.families import GGUF_SUPPORT, family_of
from glisk.models.family import Encoder
from glisk.models.loader import Loader
from glisk.models.network import Network
from glisk.runtime.capacity import Capacity, fit, profile_run, wanted_length

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    checkpoint: Checkpoint
    tensors: Tensors
    network: Network
    prompter: Prompter
    capacity: Capacity


@dataclass(frozen=True)
class LoadedEncoders:
    checkpoint: Checkpoint
    tensors: Tensors
    ops: Backend
    encoders: dict[str, Encoder]


@contextlib.contextmanager
def _explaining_errors(checkpoint: Checkpoint) -> Iterator[None]:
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


def open_checkpoint(settings: Settings, *, weights: bool = True) -> Checkpoint:
    """Finds or downloads the model's files. Without `weights`, a hub folder's are not fetched."""

    def require_supported(folder: Path) -> None:
        family_of(Checkpoint(folder))

    path = Path(settings.model).expanduser()
    projector = None
    repo, _, tag = settings.model.partition(":")
    if tag and re.fullmatch(r"[\w.-]+/[\w.-]+", repo) and not path.exists():
        from glisk.checkpoint.gguf.hub import download

        path, projector = download(repo, tag, settings.revision)
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        from glisk.checkpoint.gguf.checkpoint import GgufCheckpoint

        if settings.mmproj:
            projector = Path(settings.mmproj).expanduser()
        return GgufCheckpoint(path, projector, GGUF_SUPPORT)
    if settings.mmproj:
        raise ModelError(f"mmproj goes with a GGUF model, and {settings.model} is not one")
    return Checkpoint(locate(settings.model, settings.revision, require_supported, weights=weights))


def load_prompter(
    checkpoint: Checkpoint,
    settings: Settings,
    defaults: Defaults = CPU_DEFAULTS,
    max_length: int | None = None,
) -> Prompter:
    with _explaining_errors(checkpoint):
        family = family_of(checkpoint)
        config = family.config(checkpoint.config)
        length = max_length or wanted_length(settings, config.max_positions, defaults)
        processor = family.processor(checkpoint)
        return Prompter(
            checkpoint, processor, settings, config.vocab_size, length, defaults.image_tokens
        )


def choose_backend(settings: Settings) -> Backend:
    return choose(
        settings.device,
        settings.dtype,
        settings.threads,
        settings.gpu_memory_utilization,
        settings.enforce_eager,
    )


def load(settings: Settings) -> LoadedModel:
    ops = choose_backend(settings)
    checkpoint = open_checkpoint(settings)
    with _explaining_errors(checkpoint):
        family = family_of(checkpoint)
        config = family.config(checkpoint.config)
        tensors = family.tensors(checkpoint)
        # These two come first, so that they fail before the slow part.
        capacity = fit(settings, config, ops, _room_beside_weights(settings, ops, tensors))
        prompter = load_prompter(checkpoint, settings, ops.defaults, capacity.max_length)
        ops.begin_loading(str(checkpoint.path.resolve()), tensors.stamp)
        with _progress(tensors.parameters, settings.use_tqdm_on_load) as advance:
            tensors.on_take = advance
            loader = Loader(ops, tensors)
            encoders = family.load_encoders(checkpoint, config, loader)
            network = Network(family.decoder(config, loader), encoders)
            tensors.require_all_used()
            tensors.require_unchanged()
            ops.finish_loading()
        if ops.defaults.kv_bytes is None:  # The cache takes all that is left, so measure that.
            working = ops.working_bytes(lambda: profile_run(network, prompter, settings))
            capacity = fit(settings, config, ops, ops.available_bytes() - working)
            if capacity.max_length != prompter.max_length:
                prompter = load_prompter(checkpoint, settings, ops.defaults, capacity.max_length)
        if capacity.max_length < wanted_length(settings, config.max_positions, ops.defaults):
            log.warning("The KV cache limits the context to %d tokens.", capacity.max_length)
        network.decoder.allocate(capacity.cache_sizes)
    return LoadedModel(checkpoint, tensors, network, prompter, capacity)


def load_decoder(settings: Settings) -> LoadedModel:
    """Loads a model without its encoders, and with a cache of `kv_cache_memory_bytes`."""
    ops = choose_backend(settings)
    checkpoint = open_checkpoint(settings)
    with _explaining_errors(checkpoint):
        family = family_of(checkpoint)
        config = family.config(checkpoint.config)
        tensors = family.tensors(checkpoint)
        capacity = fit(settings, config, ops, _room_beside_weights(settings, ops, tensors))
        prompter = load_prompter(checkpoint, settings, ops.defaults, capacity.max_length)
        ops.begin_loading(f"{checkpoint.path.resolve()} decoder", tensors.stamp)
        decoder = family.decoder(config, Loader(ops, tensors))
        tensors.require_unchanged()
        ops.finish_loading()
        decoder.allocate(capacity.cache_sizes)
    return LoadedModel(checkpoint, tensors, Network(decoder, {}), prompter, capacity)


def load_encoders(settings: Settings) -> LoadedEncoders:
    """Loads a model's encoders without its decoder."""
    ops = choose_backend(settings)
    checkpoint = open_checkpoint(settings)
    with _explaining_errors(checkpoint):
        family = family_of(checkpoint)
        if not family.encoders:
            raise ModelError(f"{settings.model} takes only text, so it has no use for encoders")
        config = family.config(checkpoint.config)
        tensors = family.tensors(checkpoint)
        ops.begin_loading(f"{checkpoint.path.resolve()} tower", tensors.stamp)
        encoders = family.load_encoders(checkpoint, config, Loader(ops, tensors))
        tensors.require_unchanged()
        ops.finish_loading()
    return LoadedEncoders(checkpoint, tensors, ops, encoders)


def _room_beside_weights(settings: Settings, ops: Backend, tensors: Tensors) -> int:
    """Returns the bytes that will be left for the caches. Raises if the weights do not fit."""
    needed = ops.weight_bytes(tensors.parameters, tensors.four_bit_parameters) + WORKING_BYTES
    available = ops.available_bytes()
    if needed > available:
        raise ModelError(
            f"{settings.model} needs {needed / 1e9:.1f} GB of memory with dtype "
            f"{settings.dtype}, and {available / 1e9:.1f} GB is available"
        )
    return available - needed


@contextlib.contextmanager
def _progress(total: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a bar, which is shown only on a terminal."""
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Loading weights", total=total)
        yield lambda count: bar.advance(task, count)
