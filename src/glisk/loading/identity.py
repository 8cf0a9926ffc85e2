"""Names a loaded model's arithmetic, so that processes share a result only if it is their own."""

import hashlib
import json
from importlib import metadata

from glisk.backends.ops import Backend
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.tensors import Tensors
from glisk.config.settings import Settings
from glisk.models.families import family_of
from glisk.prompt.prompt import VISION
from glisk.step import CacheKind

# Raise it with any change to the bits of an embedding, or to the layout of a block or a state. A
# change to one back end's path alone belongs in its `arithmetic`.
RECIPE_VERSION = 1


def model_fingerprint(checkpoint: Checkpoint, tensors: Tensors, ops: Backend) -> bytes:
    """Hashes all of the weights, and the settings that their results depend on. Where the files
    lie, and the number of threads, make no difference.
    """
    family = family_of(checkpoint)
    takes_images = VISION in family.encoders
    pixels = checkpoint.processor("image") if takes_images else None
    parts = [RECIPE_VERSION, metadata.version("glisk"), ops.arithmetic, checkpoint.config, pixels]
    if family.config(checkpoint.config).window:
        parts.append(CacheKind.SLIDING)  # Where they have no blocks of their own, a block has all.
    settings = json.dumps(parts, sort_keys=True).encode()
    return hashlib.sha256(tensors.digest() + settings).digest()


def parallel_fingerprint(settings: Settings) -> bytes:
    """Names how the model is divided among ranks, on which the layout of a block depends."""
    if settings.ranks == 1:
        return b""
    sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
    return json.dumps([*sizes, settings.enable_expert_parallel]).encode()
