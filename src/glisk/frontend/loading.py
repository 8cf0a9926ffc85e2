"""Opens a checkpoint, and fits its weights and a KV cache into memory."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from glisk.backends.cpu.ops import CpuOps
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.hub import locate
from glisk.checkpoint.tensors import Tensors
from glisk.errors import GliskError, ModelError, one_line
from glisk.frontend.prompter import Prompter
from glisk.frontend.settings import Settings
from glisk.models.families import family_of
from glisk.models.family import Network
from glisk.models.loader import Loader

log = logging.getLogger(__name__)

WORKING_BYTES = 128 << 20  # Activations and pictures.
KV_BYTES = 1 << 30  # By default, unless one sequence of the longest length needs more.
DEFAULT_LENGTH = 32_768  # Prefilling more on a CPU takes hours, so that has to be asked for.


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    network: Network
    prompter: Prompter
    blocks: int


@contextlib.contextmanager
def _understanding(checkpoint: Checkpoint) -> Iterator[None]:
    """Families read configs as plain JSON. This names what a wrong one lacks."""
    try:
        yield
    except GliskError:
        raise
    except MemoryError as error:
        raise ModelError(f"{checkpoint.folder} does not fit in memory") from error
    except OSError as error:
        raise ModelError(f"cannot load {checkpoint.folder}: {one_line(error)}") from error
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise ModelError(
            f"the configuration in {checkpoint.folder} is not usable: {cause}"
        ) from error


def open_checkpoint(settings: Settings, *, weights: bool = True) -> Checkpoint:
    def check(folder: Path) -> None:
        family_of(Checkpoint(folder))

    return Checkpoint(locate(settings.model, settings.revision, check, weights=weights))


def load_prompter(
    checkpoint: Checkpoint, settings: Settings, max_length: int | None = None
) -> Prompter:
    with _understanding(checkpoint):
        family = family_of(checkpoint)
        decoder = family.decoder(checkpoint.config)
        length = max_length or _wanted_length(settings, decoder.max_positions)
        processor, tokens = family.processor(checkpoint), CpuOps.default_image_tokens
        return Prompter(checkpoint, processor, settings, decoder.vocabulary, length, tokens)


def load(settings: Settings) -> Loaded:
    checkpoint = open_checkpoint(settings)
    with _understanding(checkpoint):
        family = family_of(checkpoint)
        decoder = family.decoder(checkpoint.config)
        ops = CpuOps(settings.dtype == "float32", settings.threads)
        tensors = Tensors(checkpoint.folder)
        needed, available = (
            tensors.parameters * ops.weight_bytes + WORKING_BYTES,
            ops.available_bytes(),
        )
        if needed > available:
            raise ModelError(
                f"{settings.model} needs {needed / 1e9:.1f} GB of memory with dtype "
                f"{settings.dtype}, and {available / 1e9:.1f} GB is available"
            )
        block_bytes = len(decoder.layers) * ops.kv_block_bytes(decoder.kv_heads, decoder.head_size)
        wanted = _wanted_length(settings, decoder.max_positions)
        blocks = _kv_blocks(settings, wanted, block_bytes, ops.block_size, available - needed)
        prompter = load_prompter(checkpoint, settings, min(wanted, blocks * ops.block_size))
        ops.keep_packed(str(checkpoint.folder.resolve()), tensors.stamp)
        with _progress(tensors.parameters, settings.use_tqdm_on_load) as tensors.on_take:
            network = family.network(checkpoint, decoder, Loader(ops, tensors))
            tensors.require_all_used()
            ops.finish_loading()
        network.decoder.allocate(blocks)
    return Loaded(checkpoint, network, prompter, blocks)


def _wanted_length(settings: Settings, trained: int) -> int:
    if (settings.max_model_len or 0) > trained:
        raise ModelError(
            f"max_model_len is {settings.max_model_len}, but the model's limit is {trained}"
        )
    return settings.max_model_len or min(trained, DEFAULT_LENGTH)


def _kv_blocks(
    settings: Settings, length: int, block_bytes: int, block_size: int, room: int
) -> int:
    """Blocks cost memory only once they are used, but in time the prefix cache uses them all."""
    for_one = -(-length // block_size)
    size = settings.kv_cache_memory_bytes or min(
        max(KV_BYTES, for_one * block_bytes), room * 3 // 4
    )
    if size > room:
        raise ModelError(
            f"kv_cache_memory_bytes is {size:,}, but only {room:,} bytes are available"
        )
    blocks = size // block_bytes
    if blocks < (for_one if settings.max_model_len else 1):
        raise ModelError(
            f"{length} tokens need {for_one * block_bytes:,} bytes of KV cache, and there is room "
            f"for {size:,}; lower max_model_len or raise kv_cache_memory_bytes"
        )
    if blocks < for_one:
        log.warning("The KV cache limits the context to %d tokens.", blocks * block_size)
    return blocks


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
