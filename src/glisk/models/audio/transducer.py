"""A token-and-duration transducer, which decodes a step's recordings greedily, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from glisk.backends.ops import Tensor
from glisk.backends.sources import Linear
from glisk.models.audio import lstm
from glisk.models.config import DecoderConfig, TransducerConfig
from glisk.models.loader import WeightLoader, table_source
from glisk.models.stack import Stack, StackOutput
from glisk.step import Chunk, Emission
from glisk.utils.types import Floats


@dataclass
class Hypothesis:
    """How far one recording has been decoded."""

    frames: Floats
    outputs: Floats  # Of each layer of the prediction network, after the latest token.
    cells: Floats
    prediction: Floats | None = None  # None until the network has had the latest token.
    frame: int = 0
    emissions: list[Emission] = field(default_factory=list)


class Transducer(Stack):
    """The prediction and joint networks. A chunk is all the encoder's rows for one recording."""

    def __init__(self, config: DecoderConfig, load: WeightLoader) -> None:
        super().__init__(load, config)
        assert config.transducer
        self._rules: TransducerConfig = config.transducer
        size = config.hidden_size
        table = load.take("decoder.embedding.weight", config.vocab_size, size)
        self._table = self.ops.load_table(table_source(table), None)
        own = load.under("decoder.lstm")
        self._layers = [_load_lstm_layer(own, index, size) for index in range(self._rules.layers)]
        self._projector = load.linear({"decoder.decoder_projector": size}, size, bias=True)
        outputs = config.vocab_size + len(self._rules.durations)
        self._head = load.linear({"joint.head": outputs}, size, bias=True)

    def logits(self, x: Tensor) -> Tensor:
        """Returns those of the tokens and then of the durations, for frames plus predictions."""
        return self.ops.linear(self.ops.clamp(x, 0, np.inf), self._head)

    def forward(self, chunks: Sequence[Chunk]) -> StackOutput:
        ops = self.ops
        state = np.zeros((len(self._layers), self.config.hidden_size), np.float32)
        hypotheses = [
            Hypothesis(ops.numpy(span.embeddings), state, state)
            for chunk in chunks
            for span in chunk.embedding_rows
        ]
        while running := [each for each in hypotheses if each.frame < len(each.frames)]:
            if behind := [each for each in running if each.prediction is None]:
                self._predict(behind)
            joined = np.stack([each.frames[each.frame] + each.prediction for each in running])
            logits = ops.numpy(self.logits(ops.tensor(joined)))
            for hypothesis, row in zip(running, logits, strict=True):
                self._advance(hypothesis, row)
        emissions = [hypothesis.emissions for hypothesis in hypotheses]
        return StackOutput(ops.empty(0, self.config.vocab_size), emissions=emissions)

    def _predict(self, hypotheses: Sequence[Hypothesis]) -> None:
        """Gives the prediction network each one's latest token. It begins with the blank."""
        ops = self.ops
        tokens = [h.emissions[-1].token if h.emissions else self._rules.blank for h in hypotheses]
        outputs = np.stack([each.outputs for each in hypotheses])
        cells = np.stack([each.cells for each in hypotheses])
        x = ops.numpy(ops.lookup(self._table, tokens, 1))
        for index, layer in enumerate(self._layers):
            gates = ops.numpy(ops.linear(ops.tensor(np.hstack([x, outputs[:, index]])), layer))
            x, cells[:, index] = lstm.step(gates, cells[:, index])
            outputs[:, index] = x
        predictions = ops.numpy(ops.linear(ops.tensor(x), self._projector))
        for each, *state in zip(hypotheses, outputs, cells, predictions, strict=True):
            each.outputs, each.cells, each.prediction = state

    def _advance(self, hypothesis: Hypothesis, logits: Floats) -> None:
        tokens, durations = np.split(logits, [self.config.vocab_size])
        token = int(tokens.argmax())
        duration = self._rules.durations[int(durations.argmax())]
        if token != self._rules.blank:
            logprob = -float(np.log(np.exp(tokens - tokens[token]).sum()))
            hypothesis.emissions.append(Emission(token, hypothesis.frame, duration, logprob))
            hypothesis.prediction = None
        latest = hypothesis.emissions[-self._rules.max_symbols :]
        is_stuck = sum(each.frame == hypothesis.frame for each in latest) == self._rules.max_symbols
        hypothesis.frame += max(duration, token == self._rules.blank or is_stuck)


def _load_lstm_layer(load: WeightLoader, index: int, size: int) -> Linear:
    """Loads a layer as one product of its input and its last output, side by side."""
    weights = [load.take(f"weight_{kind}_l{index}", 4 * size, size) for kind in ("ih", "hh")]
    biases = [load.take(f"bias_{kind}_l{index}", 4 * size) for kind in ("ih", "hh")]
    weight = weights[0].derived(
        (4 * size, 2 * size), lambda: np.hstack([w.floats() for w in weights])
    )
    bias = biases[0].derived((4 * size,), lambda: biases[0].floats() + biases[1].floats())
    return load.layer(f"layer {index}", [weight], [bias])
