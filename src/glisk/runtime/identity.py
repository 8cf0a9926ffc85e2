"""Names a loaded model's arithmetic, so that processes share a result only if it is their own."""

import hashlib
import json
from importlib import metadata

from glisk.checkpoint.folder import Checkpoint
from glisk.models.family import Network

# Raise it with any change to the bits of an embedding, or to the layout of a block or a state.
RECIPE_VERSION = 1


def identity(checkpoint: Checkpoint, network: Network) -> bytes:
    """Reads all of the weights. Where they lie, and the number of threads, make no difference."""
    pixels = checkpoint.processor("image") if network.tower else None
    about = [
        RECIPE_VERSION,
        metadata.version("glisk"),
        network.ops.arithmetic,
        checkpoint.config,
        pixels,
    ]
    settings = json.dumps(about, sort_keys=True).encode()
    return hashlib.sha256(checkpoint.tensors().digest() + settings).digest()
