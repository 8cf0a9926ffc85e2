"""Parakeet TDT: a conformer, and a transducer that gives each token a duration."""

from collections.abc import Generator, Sequence
from itertools import accumulate, pairwise

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation
from glisk.checkpoint.folder import Checkpoint
from glisk.errors import ModelError
from glisk.models.audio.conformer import Conformer, rows_for
from glisk.models.audio.transducer import Transducer
from glisk.models.config import DecoderConfig, TransducerConfig
from glisk.models.family import Family
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.prompt.prompt import AUDIO
from glisk.utils.types import Floats, Json

SUBSAMPLING = {
    "subsampling_factor": 8,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}


class ParakeetEncoder:
    """The `Encoder` of recordings' features. Its rows are as the joint network takes them."""

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, load: WeightLoader) -> None:
        own = checkpoint.config["encoder_config"]
        self._ops = load.ops
        self._conformer = Conformer(load.under("encoder"), own)
        parts = {"encoder_projector": config.hidden_size}
        self._projector = load.linear(parts, own["hidden_size"], bias=True)

    def encode(self, pieces: Sequence[Floats]) -> Generator[None, None, list[Tensor]]:
        x = self._ops.linear((yield from self._conformer.run(pieces)), self._projector)
        edges = accumulate((rows_for(len(features)) for features in pieces), initial=0)
        return [self._ops.take(x, range(*rows)) for rows in pairwise(edges)]


def decoder_config(config: Json) -> DecoderConfig:
    encoder = config["encoder_config"]
    for name, value in SUBSAMPLING.items():
        if encoder.get(name, value) != value:
            raise ModelError(f"Parakeet is supported only with a {name} of {value}")
    if config.get("hidden_act", "relu") != "relu":
        raise ModelError("Parakeet is supported only with relu in its joint network")
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["decoder_hidden_size"],
        intermediate_size=0,
        layers=[],
        max_positions=encoder["max_position_embeddings"],
        eps=0,
        activation=Activation.IDENTITY,
        tied_embeddings=False,
        generates=False,
        transducer=TransducerConfig(
            layers=config["num_decoder_layers"],
            blank=config["blank_token_id"],
            durations=config["durations"],
            max_symbols=config["max_symbols_per_step"],
        ),
    )


FAMILY = Family(Processor, decoder_config, Transducer, encoders={AUDIO: ParakeetEncoder})
