"""What a family of models provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from operator import methodcaller
from typing import TypeAlias

from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf.support import GgufSupport
from glisk.checkpoint.tensors import Tensors
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.encoder import Encoder
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.models.prompts import RetrievalPrompts
from glisk.models.stack import Stack
from glisk.utils.types import Json

# Where transformers' releases have put a decoder, and its head. Embedders may have it at the top.
DECODER_PREFIXES = (
    "model",
    "model.language_model",
    "language_model.model",
    "language_model",
    "model.text_model",
)
HEAD_PREFIXES = ("lm_head", "language_model.lm_head")

LoadEncoder: TypeAlias = Callable[[Checkpoint, DecoderConfig, WeightLoader], Encoder | None]


def load_decoder(config: DecoderConfig, load: WeightLoader) -> Decoder:
    """Loads the shared decoder from wherever transformers has put its tensors."""
    head = load.under_any(*HEAD_PREFIXES, having="weight")
    if not load.has("norm.weight"):
        load = load.under_any(*DECODER_PREFIXES, having="norm.weight")
    return Decoder(load, head, config)


@dataclass(frozen=True)
class Family:
    """How the models of one `model_type` differ from the others. `processor` and `config` need no
    weights, so prompts can be laid out without loading any.
    """

    processor: Callable[[Checkpoint], Processor]
    config: Callable[[Json], DecoderConfig]
    decoder: Callable[[DecoderConfig, WeightLoader], Stack] = load_decoder
    # By `Piece.encoder`. A loader returns None if this checkpoint has no such tower.
    encoders: Mapping[str, LoadEncoder] = field(default_factory=dict)
    open_tensors: Callable[[Checkpoint], Tensors] = methodcaller("tensors")
    # Regular expressions that are replaced in turn in every tensor's name. They lead from the names
    # of transformers' own modules, which it can also save, to the published ones.
    renames: Callable[[Json], Mapping[str, str]] = lambda _: {}
    unused_prefixes: tuple[str, ...] = ()  # Of tensors that have no part in inference.
    gguf: GgufSupport = field(default_factory=GgufSupport)
    retrieval: RetrievalPrompts = field(default_factory=RetrievalPrompts)

    def tensors(self, checkpoint: Checkpoint) -> Tensors:
        """Opens the checkpoint's tensors under the names that this family's loaders use."""
        tensors = self.open_tensors(checkpoint)
        tensors.rename(self.renames(checkpoint.config))
        for prefix in self.unused_prefixes:
            tensors.skip(prefix)
        return tensors

    def load_encoders(
        self, checkpoint: Checkpoint, config: DecoderConfig, load: WeightLoader
    ) -> dict[str, Encoder]:
        loaded = {
            name: loader(checkpoint, config, replace(load, encoder=name))
            for name, loader in self.encoders.items()
        }
        return {name: encoder for name, encoder in loaded.items() if encoder is not None}
