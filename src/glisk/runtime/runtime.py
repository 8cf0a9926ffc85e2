"""A loaded model with its engine running. The library and the server are thin layers over it."""

import os
import queue
import random
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import TypeVar

from glisk.chat.formats import PLAIN_TEXT
from glisk.chat.tools.choice import ToolChoice, free_choice
from glisk.checkpoint.folder import Checkpoint
from glisk.config.params import SamplingParams
from glisk.config.settings import Settings
from glisk.engine.engine import Engine
from glisk.engine.offload.store import TierStore
from glisk.engine.sequence import Sequence
from glisk.errors import EngineError
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.processor import InputProcessor
from glisk.loading.description import Description
from glisk.loading.distributed.group import RankGroup
from glisk.loading.distributed.launch import Launcher, LocalLauncher
from glisk.loading.distributed.leader import load_with_ranks
from glisk.loading.draft import load_draft, speculator_for
from glisk.loading.engine import EncoderWorkers, open_stores, start_engine
from glisk.loading.load import LoadedModel, load
from glisk.loading.memory import max_num_seqs
from glisk.loading.tasks import Task, require_task, supported_tasks
from glisk.models.runner import LocalModelRunner
from glisk.outputs.bans import TokenBans
from glisk.outputs.generation import Event, Generation, GenerationRules, Vocabulary
from glisk.outputs.prompt_logprobs import PromptLogprobs
from glisk.outputs.structured.grammar import GrammarCompiler, GrammarMatcher
from glisk.prompt.tokenizer import Tokenizer
from glisk.runtime.drafters import drafters_for
from glisk.runtime.handles import RequestHandle, SequenceHandle
from glisk.runtime.lora import LoraManager
from glisk.runtime.request import PreparedRequest, Request, RunningRequest
from glisk.runtime.sampling_defaults import SamplingDefaults
from glisk.utils.interrupts import Interrupt, never_interrupt

Result = TypeVar("Result")

TEXT_LAYER_CHARACTERS = 200_000
GENERATION_FILE = "generation_config.json"
# A model that has one of these writes its answers in special tokens.
MARKUP_TOKENS = ("<doctag>", "<fcel>")


class Runtime:
    """A loaded model and its engine's thread. Any number of threads may submit work to it."""

    def __init__(
        self,
        settings: Settings,
        workers: EncoderWorkers | None = None,
        launcher: Launcher | None = None,
        only_texts: tuple[str, ...] = (),
    ) -> None:
        """Loads the model. Any other ranks are started by `launcher`, or else on this machine.

        A caller that knows all the texts which it will embed may give them, for a quicker start.
        """
        stores = open_stores(settings)
        draft = load_draft(settings)
        if settings.ranks == 1:
            self._start(load(settings, only_texts=only_texts), draft, stores, workers)
            return
        rank_group = RankGroup()
        try:
            model = load_with_ranks(settings, launcher or LocalLauncher(), rank_group)
            self._start(model, draft, stores, workers)
        except BaseException:
            rank_group.end("the engine did not start")
            raise
        rank_group.timeout = settings.distributed_timeout_seconds
        rank_group.on_failure(self._thread.abort)

    def _start(
        self,
        model: LoadedModel,
        draft: LoadedModel | None,
        stores: list[TierStore],
        workers: EncoderWorkers | None,
    ) -> None:
        settings = model.settings
        self.settings = settings
        self._process_id = os.getpid()
        self.model_settings = model.checkpoint.config | model.checkpoint.json(GENERATION_FILE)
        self.input_processor = model.input_processor
        self.config = model.runner.decoder.config
        self.pooling = model.pooling
        self.tasks = supported_tasks(self.config, self.input_processor, self.pooling)
        self.retrieval = model.family.retrieval
        renames = model.family.renames(model.checkpoint.config)
        self._adapters: LoraManager | None = LoraManager(
            settings, model.lora_targets, renames, model.runner.ops
        )
        self.max_num_seqs = max_num_seqs(settings, model.runner.ops)
        self.max_sequences = model.capacity.max_sequences
        tokenizer = self.input_processor.tokenizer
        self.sampling_defaults = SamplingDefaults.of(model.checkpoint, settings)
        self._max_tokens = self.sampling_defaults.max_new_tokens or self.input_processor.max_length
        self._seeds = None if settings.seed is None else random.Random(settings.seed)
        self.description = Description.of(
            settings, model.checkpoint, model.tensors, self.input_processor, self.tasks
        )
        size = self.config.vocab_size
        end_ids = _end_ids(model.checkpoint, tokenizer, size)
        self.vocabulary = Vocabulary(
            tokenizer, size, end_ids, _skipped_ids(self.input_processor, end_ids)
        )
        self._grammars = GrammarCompiler(tokenizer, size, self.vocabulary.end_ids)
        self._runner: LocalModelRunner | None = model.runner
        speculator = speculator_for(settings, model, draft)
        self._thread = start_engine(settings, model, speculator, stores, workers)
        self._stop_engine = weakref.finalize(self, self._thread.close)  # It also runs at exit.

    @property
    def stopped(self) -> EngineError | None:
        """Why the engine takes no more requests, if it does not."""
        return self._thread.stopped

    @property
    def engine(self) -> Engine:
        """The engine, of which other threads may only read the counters."""
        return self._thread.engine

    @property
    def runner(self) -> LocalModelRunner:
        """The model, which only the engine's thread may run."""
        if self._runner is None:
            raise EngineError("the engine was closed")
        return self._runner

    @property
    def adapters(self) -> LoraManager:
        if self._adapters is None:
            raise EngineError("the engine was closed")
        return self._adapters

    def close(self) -> None:
        """Stops the engine, and frees the weights and the caches."""
        self._stop_engine()
        ops = self._runner.ops if self._runner else None
        self._runner = None
        self._adapters = None
        if ops:
            ops.release_memory()

    def require_own_process(self) -> None:
        """Raises in a child of `fork`, which has none of the threads and would wait for ever."""
        if os.getpid() != self._process_id:
            raise EngineError(
                "this model was loaded before the process forked; load it in the child, or share "
                "it between threads"
            )

    def check(
        self, params: SamplingParams, options: PromptOptions, tools: ToolChoice | None = None
    ) -> GrammarMatcher | None:
        """Raises if these do not suit the model, whatever the prompt. Returns any constraint."""
        require_task(self.tasks, Task.GENERATE)
        self.input_processor.check_token_ids(list(params.logit_bias or ()), "logit_bias")
        self.input_processor.check_token_ids(params.stop_token_ids or (), "stop_token_ids")
        self.input_processor.check_token_ids(params.allowed_token_ids or (), "allowed_token_ids")
        self.input_processor.pages((), options)
        chat_format = self.input_processor.renderer.format
        return self._grammars.compile(params.structured_outputs, tools or ToolChoice(), chat_format)

    def submit(self, request: Request, interrupt: Interrupt = never_interrupt) -> RequestHandle:
        """Prepares a request and hands it to the engine. Links must have been fetched."""
        return self.submit_prepared(self.prepare(request, interrupt), interrupt)

    def submit_prepared(self, prepared: PreparedRequest, interrupt: Interrupt) -> RequestHandle:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        return RequestHandle(self.start(prepared, events.put), events, interrupt)

    def submit_sequences(
        self,
        sequences: list[Sequence],
        futures: list[Future[Result]],
        interrupt: Interrupt = never_interrupt,
    ) -> SequenceHandle[Result]:
        """Hands the engine sequences that have listeners of their own, which set the futures."""
        self._thread.add(sequences)
        return SequenceHandle(sequences, futures, self._thread, interrupt)

    def prepare(self, request: Request, interrupt: Interrupt = never_interrupt) -> PreparedRequest:
        """Checks a request and builds its prompt, which may take long. Links must be fetched."""
        self.require_own_process()
        began = time.perf_counter()
        params = self._seeded(request.params)
        tools = request.tool_choice or free_choice(request.given.options.tools)
        constraint = self.check(params, request.given.options, tools)
        prompt = self.input_processor.build(
            request.given, interrupt, keep=self._tokens_to_keep(params)
        )
        prediction = self._tokenize_prediction(self._expected_text(request, interrupt))
        room = min(self._max_tokens, self.input_processor.max_length - prompt.pruned_length)
        is_chat = isinstance(request.given, Conversation)
        suppressed_ids = self.sampling_defaults.suppressed_ids
        rules = GenerationRules(
            params=params,
            max_tokens=min(room, params.max_tokens or room),
            constraint=constraint,
            chat_format=self.input_processor.renderer.format if is_chat else PLAIN_TEXT,
            tools=tools,
            bans=TokenBans(
                params, self.input_processor.tokenizer, self.vocabulary.size, suppressed_ids
            ),
        )
        request.metrics.media_seconds += time.perf_counter() - began
        scores = None
        if (alternatives := params.prompt_logprobs) is not None:
            scores = PromptLogprobs(
                prompt.pruned_length, alternatives, self.input_processor.tokenizer
            )
        return PreparedRequest(request, prompt.adapted(request.adapter), rules, prediction, scores)

    def _seeded(self, params: SamplingParams) -> SamplingParams:
        """Returns a copy of the parameters, with the engine's next seed if they have none."""
        if params.seed is None and self._seeds:
            return replace(params, seed=self._seeds.getrandbits(63))
        return replace(params)

    def _tokens_to_keep(self, params: SamplingParams) -> int | None:
        if params.truncate_prompt_tokens == -1:
            return max(1, self.input_processor.max_length - (params.max_tokens or 1))
        return params.truncate_prompt_tokens

    def _expected_text(self, request: Request, interrupt: Interrupt) -> str | None:
        """Returns the prediction, or else what PDFs say, which an answer may well copy."""
        if request.params.prediction or not (self.settings.speculation and request.given.media):
            return request.params.prediction
        return self.input_processor.text_layers(request.given, TEXT_LAYER_CHARACTERS, interrupt)

    def _tokenize_prediction(self, text: str | None) -> list[int]:
        """Returns a prediction's ids, with control tokens, since a model may write those."""
        if not text:
            return []
        token_ids, _ = self.input_processor.tokenizer.encode_marked(text, (), add_bos=False)
        return [token for token in token_ids if token < self.vocabulary.size]

    def start(self, prepared: PreparedRequest, emit: Callable[[Event], None]) -> RunningRequest:
        """Hands a request to the engine. `emit` is called on its thread, and must be quick."""
        request = prepared.request
        rules = prepared.rules
        generations = [Generation(i, rules, self.vocabulary, emit) for i in range(rules.params.n)]
        sequences = [
            Sequence(
                prepared.prompt,
                generation,
                request.priority,
                drafters=drafters_for(self.settings, generation, prepared.prediction),
                max_tokens=rules.max_tokens,
                group=request.group,
                prompt_reader=prepared.prompt_scores,
            )
            for generation in generations
        ]
        return RunningRequest(prepared, generations, sequences, self._thread)


def _end_ids(checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> frozenset[int]:
    """Returns the tokens that end an answer, by the tokenizer's settings or by the model's."""
    ends = [
        *checkpoint.end_ids(),
        tokenizer.token_id(checkpoint.named_tokens().get("eos_token", "")),
    ]
    return frozenset(token for token in ends if token is not None and 0 <= token < vocab_size)


def _skipped_ids(input_processor: InputProcessor, end_ids: frozenset[int]) -> frozenset[int]:
    """Returns the tokens that `skip_special_tokens` hides. A model's markup is not among them."""
    tokenizer = input_processor.tokenizer
    if tokenizer.special_ids.isdisjoint(map(tokenizer.token_id, MARKUP_TOKENS)):
        return tokenizer.special_ids
    control = [
        *input_processor.named_tokens.values(),
        *input_processor.processor.placeholders.values(),
    ]
    return tokenizer.special_ids & {*end_ids, *map(tokenizer.token_id, control)}
