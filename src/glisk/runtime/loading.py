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
from glisk.backends.ops import CPU_DEFAULTS, Defaults, Ops
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.hub import locate
from glisk.checkpoint.tensors import Tensors
from glisk.config.settings import Settings
from glisk.errors import GliskError, ModelError, one_line
from glisk.inputs.prompter import Prompter
from glisk.models.families import family_of
from glisk.models.family import Network
from glisk.models.loader import Loader
from glisk.runtime import capacity

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    network: Network
    prompter: Prompter
    fitted: capacity.Capacity


@contextlib.contextmanager
def _understanding(checkpoint: Checkpoint) -> Iterator[None]:
    """Families read configs as plain JSON. This names what a wrong one lacks."""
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
    def check(folder: Path) -> None:
        family_of(Checkpoint(folder))

    path, projector = Path(settings.model).expanduser(), None
    repo, _, tag = settings.model.partition(":")
    if tag and re.fullmatch(r"[\w.-]+/[\w.-]+", repo) and not path.exists():
        from glisk.checkpoint.gguf.hub import download

        path, projector = download(repo, tag, settings.revision)
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        from glisk.checkpoint.gguf.checkpoint import GgufCheckpoint

        given = Path(settings.mmproj).expanduser() if settings.mmproj else None
        return GgufCheckpoint(path, given or projector)
    if settings.mmproj:
        raise ModelError(f"mmproj goes with a GGUF model, and {settings.model} is not one")
    return Checkpoint(locate(settings.model, settings.revision, check, weights=weights))


def load_prompter(
    checkpoint: Checkpoint,
    settings: Settings,
    defaults: Defaults = CPU_DEFAULTS,
    max_length: int | None = None,
) -> Prompter:
    with _understanding(checkpoint):
        family = family_of(checkpoint)
        decoder = family.decoder(checkpoint.config)
        length = max_length or capacity.wanted_length(settings, decoder.max_positions, defaults)
        processor, tokens = family.processor(checkpoint), defaults.image_tokens
        return Prompter(checkpoint, processor, settings, decoder.vocabulary, length, tokens)


def choose_ops(s: Settings) -> Ops:
    return choose(s.device, s.dtype, s.threads, s.gpu_memory_utilization, s.enforce_eager)


def load(settings: Settings) -> Loaded:
    ops, checkpoint = choose_ops(settings), open_checkpoint(settings)
    with _understanding(checkpoint):
        family = family_of(checkpoint)
        decoder = family.decoder(checkpoint.config)
        tensors = checkpoint.tensors()
        room = _room_beside(settings, ops, tensors)
        fitted = capacity.fit(settings, decoder, ops, room)  # To fail before the slow part.
        prompter = load_prompter(checkpoint, settings, ops.defaults, fitted.length)
        ops.begin_loading(str(checkpoint.path.resolve()), tensors.stamp)
        with _progress(tensors.parameters, settings.use_tqdm_on_load) as tensors.on_take:
            network = family.network(checkpoint, decoder, Loader(ops, tensors))
            tensors.require_all_used()
            ops.finish_loading()
        if ops.defaults.kv_bytes is None:  # The cache takes all that is left, so measure that.
            working = ops.working_bytes(lambda: capacity.profile_run(network, prompter, settings))
            fitted = capacity.fit(settings, decoder, ops, ops.available_bytes() - working)
            if fitted.length != prompter.max_length:
                prompter = load_prompter(checkpoint, settings, ops.defaults, fitted.length)
        if fitted.length < capacity.wanted_length(settings, decoder.max_positions, ops.defaults):
            log.warning("The KV cache limits the context to %d tokens.", fitted.length)
        network.decoder.allocate(fitted.blocks, fitted.states)
    return Loaded(checkpoint, network, prompter, fitted)


def load_tower(settings: Settings) -> tuple[Checkpoint, Network]:
    """A network that can only encode."""
    ops, checkpoint = choose_ops(settings), open_checkpoint(settings)
    with _understanding(checkpoint):
        family, tensors = family_of(checkpoint), checkpoint.tensors()
        ops.begin_loading(f"{checkpoint.path.resolve()} tower", tensors.stamp)
        loader = Loader(ops, tensors, tower_only=True)
        network = family.network(checkpoint, family.decoder(checkpoint.config), loader)
        ops.finish_loading()
    if network.tower is None:
        raise ModelError(f"{settings.model} takes only text, so it has no use for encoders")
    return checkpoint, network


def _room_beside(settings: Settings, ops: Ops, tensors: Tensors) -> int:
    weights = ops.weight_bytes(tensors.parameters, tensors.four_bit_parameters)
    needed, available = weights + WORKING_BYTES, ops.available_bytes()
    if needed > available:
        raise ModelError(
            f"{settings.model} needs {needed / 1e9:.1f} GB of memory with dtype "
            f"{settings.dtype}, and {available / 1e9:.1f} GB is available"
        )
    return available - needed


@contextlib.contextmanager
def _progress(total: int, wanted: bool) -> Iterator[Callable[[int], None]]:
    if not (wanted and sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Loading weights", total=total)
        yield lambda count: bar.advance(task, count)
