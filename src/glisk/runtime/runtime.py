"""A loaded model with its engine running. The library and the server are thin layers over it."""

import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from glisk.chat.tool_choice import ToolChoice, offered_functions
from glisk.checkpoint.folder import Checkpoint
from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.engine.sequence import Sequence
from glisk.errors import EngineError
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.interrupts import Interrupt, never
from glisk.models.network import Network
from glisk.outputs.generation import AnswerRules, Event, Generation, Vocabulary
from glisk.outputs.grammar import Constraint, Grammars
from glisk.prompt.tokenizer import Tokenizer
from glisk.runtime.drafting import drafters_for, load_draft, speculator_for
from glisk.runtime.loading import load
from glisk.runtime.requests import PreparedRequest, Request, RunningRequest
from glisk.runtime.startup import start_engine
from glisk.runtime.tiering import EncoderWorkers, open_stores

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# A model that has one of these writes its answers in special tokens.
MARKUP_TOKENS = ("<doctag>", "<fcel>")
TEXT_LAYER_CHARACTERS = 200_000


class Runtime:
    """Thread-safe."""

    def __init__(self, settings: Settings, workers: EncoderWorkers | None = None) -> None:
        stores = open_stores(settings)
        draft = load_draft(settings)
        model = load(settings)
        self.settings = settings
        self._process_id = os.getpid()
        self.prompter = model.prompter
        tokenizer = self.prompter.tokenizer
        self.sampling_defaults = _sampling_defaults(model.checkpoint, tokenizer)
        size = model.network.decoder.config.vocab_size
        self.vocabulary = Vocabulary(tokenizer, size, _end_ids(model.checkpoint, tokenizer, size))
        self._grammars = Grammars(tokenizer, size, self.vocabulary.end_ids)
        self._network: Network | None = model.network
        speculator = speculator_for(settings, model, draft)
        self.thread = start_engine(settings, model, speculator, stores, workers)
        self._stop_engine = weakref.finalize(self, self.thread.close)  # It also runs at exit.

    @property
    def network(self) -> Network:
        """Only the engine's thread may run it."""
        if self._network is None:
            raise EngineError("the engine was closed")
        return self._network

    def close(self) -> None:
        """Stops the engine, and frees the weights and the caches."""
        self._stop_engine()
        self._network = None

    def require_own_process(self) -> None:
        """Raises in a child of `fork`, which has none of the threads and would wait for ever."""
        if os.getpid() != self._process_id:
            raise EngineError(
                "this model was loaded before the process forked; load it in the child, or share "
                "it between threads"
            )

    def check(self, params: SamplingParams, options: PromptOptions) -> Constraint | None:
        """Raises if these do not suit the model, whatever the prompt. Returns any constraint."""
        self.prompter.check_token_ids(list(params.logit_bias or ()), "logit_bias")
        self.prompter.check_token_ids(params.stop_token_ids or (), "stop_token_ids")
        self.prompter.pages((), options)
        wanted = params.structured_outputs
        return self._grammars.compile(wanted) if wanted else None

    def prepare(self, request: Request, interrupt: Interrupt = never) -> PreparedRequest:
        """Checks a request and builds its prompt, which may take long. Links must be fetched."""
        self.require_own_process()
        began = time.perf_counter()
        constraint = self.check(request.params, request.given.options)
        prompt = self.prompter.build(request.given, interrupt)
        prediction = self._tokenize_prediction(self._expected_text(request, interrupt))
        request.metrics.media_seconds += time.perf_counter() - began
        return PreparedRequest(request, prompt, constraint, prediction)

    def _expected_text(self, request: Request, interrupt: Interrupt) -> str | None:
        """Returns the prediction, or else what PDFs say, which an answer may well copy."""
        if request.params.prediction or not (self.settings.speculation and request.given.media):
            return request.params.prediction
        return self.prompter.text_layers(request.given, TEXT_LAYER_CHARACTERS, interrupt)

    def _tokenize_prediction(self, text: str | None) -> list[int]:
        """Control tokens count as such: a model may write them, and no answer depends on this."""
        if not text:
            return []
        token_ids, _ = self.prompter.tokenizer.encode_marked(text, (), add_bos=False)
        return [token for token in token_ids if token < self.vocabulary.size]

    def start(self, prepared: PreparedRequest, emit: Callable[[Event], None]) -> RunningRequest:
        """Hands a request to the engine. `emit` is called on its thread, and must be quick."""
        request = prepared.request
        room = self.prompter.max_length - prepared.prompt.pruned_length
        is_chat = isinstance(request.given, Conversation)
        rules = AnswerRules(
            params=request.params,
            max_tokens=min(room, request.params.max_tokens or room),
            constraint=prepared.constraint,
            chat_format=self.prompter.renderer.format if is_chat else None,
            tools=request.tool_choice or ToolChoice(offered_functions(request.given.options.tools)),
        )
        generations = [Generation(i, rules, self.vocabulary, emit) for i in range(request.params.n)]
        sequences = [
            Sequence(
                prepared.prompt,
                generation,
                request.priority,
                drafters=drafters_for(self.settings, generation, prepared.prediction),
                max_tokens=rules.max_tokens,
                group=request.group,
            )
            for generation in generations
        ]
        return RunningRequest(prepared, generations, sequences, self.thread)


def _sampling_defaults(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, Any]:
    config = checkpoint.json("generation_config.json")
    defaults = {name: config[name] for name in SAMPLING_DEFAULTS if config.get(name) is not None}
    if tokenizer.special_ids & set(map(tokenizer.token_id, MARKUP_TOKENS)):
        defaults["skip_special_tokens"] = False
    return defaults


def _end_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    """Returns the tokens that end an answer, by the tokenizer's settings or by the model's."""
    ends = [
        *checkpoint.end_ids(),
        tokenizer.token_id(checkpoint.named_tokens().get("eos_token", "")),
    ]
    return frozenset(token for token in ends if token is not None and 0 <= token < vocab_size)
