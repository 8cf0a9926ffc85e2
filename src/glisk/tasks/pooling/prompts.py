"""Builds the prompts of embedders and rerankers."""

import functools
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from glisk.config.params import PoolingParams
from glisk.errors import InputError, ModelError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.models.pooling import Pooling
from glisk.prompt.prompt import Prompt
from glisk.runtime.runtime import Runtime
from glisk.tasks.pooling.inputs import CONTENT, DOCUMENT, QUERY, PromptInput, paired
from glisk.tasks.pooling.truncation import Truncator, Verbatim, parts_of, texts_of
from glisk.utils.interrupts import Interrupt

MIN_PART_TOKENS = 16
PART_SLACK = 8  # A word that is cut may have more tokens than it had whole.
SPARE_CHARACTERS = 1 << 16  # For white space, which some tokenizers drop.


class PoolingPrompts:
    """Builds the prompts of one call."""

    def __init__(self, runtime: Runtime, pooling: Pooling) -> None:
        self._input_processor = runtime.input_processor
        self._tokenizer = runtime.input_processor.tokenizer
        self._retrieval = runtime.retrieval
        self._bidirectional = runtime.config.is_encoder_only
        self._pooling = pooling
        own_sizes = runtime.settings.mm_processor_kwargs
        self._sizes = None if own_sizes else runtime.retrieval.mm_processor_kwargs

    def build(self, given: PromptInput, params: PoolingParams, interrupt: Interrupt) -> Prompt:
        """Returns one input's prompt. Its URLs must have been fetched."""
        self._check_characters(len(params.instruction or ""), "the instruction has", "shorten it")
        given = self._with_own_template(given, params)
        max_length = self._input_processor.max_length
        limit = params.truncate_prompt_tokens
        if limit is None or (self._bidirectional and given.media):
            prompt = self._build(given, params, interrupt)
        else:
            max_length = max_length if limit == -1 else min(limit, max_length)
            prompt = self._truncated(given, max_length, params, interrupt)
        if prompt.pruned_length > max_length:
            advice = (
                "shorten it, or ask for truncation" if limit is None else "no text is left to cut"
            )
            raise InputError(
                f"it has {prompt.pruned_length} tokens, of at most {max_length}; {advice}"
            )
        if not len(prompt):
            raise InputError("it is empty")
        return self._padded(prompt) if self._retrieval.pads_texts and not prompt.spans else prompt

    def parts(self, text: str, params: PoolingParams, interrupt: Interrupt) -> list[Conversation]:
        """Returns a text as one input, or if it is too long, as several that overlap."""

        def as_input(part: str) -> Conversation:
            return Conversation([Turn(CONTENT, part)], PromptOptions())

        return self._fitting_parts(text, as_input, params, interrupt)

    def cut(self, given: Conversation, limit: int) -> Conversation:
        """Returns a query or a document with at most `limit` tokens of text, unless that is 0."""
        short = self._truncator.shortened(given, limit)[0] if limit else given
        assert isinstance(short, Conversation)
        return short

    def pairs(
        self,
        query: Conversation,
        document: Conversation,
        params: PoolingParams,
        interrupt: Interrupt,
    ) -> list[Conversation]:
        """Returns the query with the document, or if that is too long, with each part of it."""
        whole = paired(query, document)
        texts = texts_of(whole)
        max_length = self._input_processor.max_length
        is_short = sum(len(text.encode(errors="replace")) for text in texts) < max_length // 2
        is_raw = self._with_own_template(whole, params) is not whole
        if is_short or is_raw or document.media or params.truncate_prompt_tokens:
            return [whole]

        def pair_with(text: str) -> Conversation:
            return paired(query, replace(document, turns=[Turn(DOCUMENT, text)]))

        parts = self._fitting_parts("".join(texts_of(document)), pair_with, params, interrupt)
        return parts if len(parts) > 1 else [whole]

    def _fitting_parts(
        self,
        text: str,
        as_input: Callable[[str], Conversation],
        params: PoolingParams,
        interrupt: Interrupt,
    ) -> list[Conversation]:
        around = self._build(as_input(""), params, interrupt).pruned_length
        room = self._input_processor.max_length - around
        if room < MIN_PART_TOKENS or len(self._truncator.in_parts(text, room)) == 1:
            return [as_input(text)]
        return list(map(as_input, self._truncator.in_parts(text, room - PART_SLACK)))

    def _check_characters(self, count: int, subject: str, advice: str) -> None:
        """Refuses text that cannot possibly fit, before it is tokenized."""
        if count > SPARE_CHARACTERS and count > self._max_characters:
            raise InputError(f"{subject} {count:,} characters; {advice}")

    def _with_own_template(self, given: PromptInput, params: PoolingParams) -> PromptInput:
        """Marks a template that the caller has put around a pair, as in vLLM's examples. The query
        then opens as the model's prompt does. The document is still text, up to its ending.
        """
        template = self._retrieval.pair
        if not template or isinstance(given, RawPrompt) or given.turns[0].role != QUERY:
            return given
        query, document = (list(parts_of(turn)) for turn in given.turns)
        first = query[0] if query else None
        if not (isinstance(first, str) and first.startswith(self._pair_tokens[0])):
            return given
        if params.instruction:
            raise InputError("the query has its own template, so write the instruction into that")
        query = [Verbatim(part) if isinstance(part, str) else part for part in query]
        if document and isinstance(document[-1], str) and self._pair_tokens[1] in document[-1]:
            text, token, rest = document[-1].rpartition(self._pair_tokens[1])
            document[-1:] = [text, Verbatim(token + rest)]
        return replace(given, turns=[Turn(QUERY, query), Turn(DOCUMENT, document)])

    @functools.cached_property
    def _pair_tokens(self) -> list[str]:
        """The control tokens with which a reranker's prompt opens, and follows its document."""
        pieces = (self._retrieval.pair or "").split("{document}")
        encoded = (self._tokenizer.encode_marked(piece, (), add_bos=False) for piece in pieces)
        return [self._tokenizer.token_text(ids[0]) for ids, _ in encoded]

    @functools.cached_property
    def _truncator(self) -> Truncator:
        return Truncator(self._tokenizer, self._max_characters)

    def _truncated(
        self, given: PromptInput, max_length: int, params: PoolingParams, interrupt: Interrupt
    ) -> Prompt:
        """Cuts the ends of the caller's texts. A template's tokens and files stay whole."""
        room = max_length
        while True:
            short, kept = self._truncator.shortened(given, room)
            prompt = self._build(short, params, interrupt)
            room = kept - (prompt.pruned_length - max_length)
            if room >= kept or room < 1:
                return prompt

    @property
    def _max_characters(self) -> int:
        return (
            self._input_processor.max_length * self._tokenizer.max_token_length + SPARE_CHARACTERS
        )

    def _build(self, given: PromptInput, params: PoolingParams, interrupt: Interrupt) -> Prompt:
        characters = sum(map(len, texts_of(given)))
        self._check_characters(characters, "it has", "shorten it, or ask for truncation")
        if self._bidirectional and given.media:
            return self._pictures_prompt(given, interrupt)
        if self._bidirectional:
            return self._bidirectional_prompt(given, params)
        if not given.options.mm_processor_kwargs and self._sizes:
            given = replace(given, options=replace(given.options, mm_processor_kwargs=self._sizes))
        if isinstance(given, Conversation):
            given = self._formatted(given, params, interrupt)
        stops_early = bool(given.media) and params.truncate_prompt_tokens is None
        return self._input_processor.build(given, interrupt, must_fit=stops_early)

    def _bidirectional_prompt(self, given: PromptInput, params: PoolingParams) -> Prompt:
        if isinstance(given, Conversation):
            texts = [self._plain_text(turn, params) for turn in given.turns]
            if len(texts) > 1 and given.turns[0].role != QUERY:
                raise InputError("this model takes one text, and no conversation")
            ids, types = self._tokenizer.encode_typed(*texts)
        elif isinstance(given.content, str):
            ids, types = self._tokenizer.encode_typed(given.content)
        else:
            self._input_processor.check_token_ids(given.content, "the input")
            ids, types = list(given.content), [0] * len(given.content)
        return _whole_text(ids, types)

    def _pictures_prompt(self, given: PromptInput, interrupt: Interrupt) -> Prompt:
        """Returns a dual encoder's prompt of a token for each picture, page and frame."""
        if not (markers := self._input_processor.processor.markers):
            raise InputError("this model takes only text")
        if "".join(texts_of(given)).strip():
            raise InputError("this model embeds a text or a picture, but not both in one input")
        files = self._input_processor.pages(given.media, given.options, interrupt)
        text = "".join(markers[page.kind] for pages in files for page in pages)
        prompt = RawPrompt(text, given.options, given.media, add_special_tokens=False)
        return self._input_processor.build(prompt, interrupt, must_fit=False)

    def _padded(self, prompt: Prompt) -> Prompt:
        pad = self._tokenizer.token_id(self._input_processor.named_tokens.get("pad_token", ""))
        if pad is None:
            raise ModelError("this model's texts are padded, but its tokenizer has no pad_token")
        ids = [*prompt.token_ids, *[pad] * (self._input_processor.max_length - len(prompt))]
        return _whole_text(ids, [0] * len(ids))

    def _plain_text(self, turn: Turn, params: PoolingParams) -> str:
        text = "".join(part for part in parts_of(turn) if isinstance(part, str))
        if turn.role in (CONTENT, QUERY):
            text = (params.instruction or self._pooling.prefix) + text
        is_lowered = self._pooling.lower_case or self._retrieval.lower_case
        return self._tokenizer.escape(text.lower() if is_lowered else text)

    def _formatted(
        self, given: Conversation, params: PoolingParams, interrupt: Interrupt
    ) -> PromptInput:
        turns = list(given.turns)
        if turns[0].role == QUERY:
            return self._pair(given, params, interrupt)
        if turns[0].role == CONTENT:
            if not (self._retrieval.instruction or given.media):
                return RawPrompt(self._plain_text(turns[0], params), given.options)
            turns = [Turn("user", turns[0].content)]
        instruction = params.instruction or self._retrieval.instruction
        if instruction and turns[0].role != "system":
            turns.insert(0, Turn("system", _as_sentence(instruction)))
        adds = given.add_special_tokens
        return Conversation(
            turns, given.options, bool(self._retrieval.instruction) if adds is None else adds
        )

    def _pair(self, given: Conversation, params: PoolingParams, interrupt: Interrupt) -> RawPrompt:
        if not (template := self._retrieval.pair):
            raise InputError("the prompt of this family's rerankers is not known")
        escape = self._tokenizer.escape
        markers = self._input_processor.processor.markers
        files = iter(self._input_processor.pages(given.media, given.options, interrupt))

        def written(part: str | Media) -> str:
            if isinstance(part, str):
                return part if isinstance(part, Verbatim) else escape(part)
            return "".join(markers[page.kind] for page in next(files))

        query, document = ("".join(map(written, parts_of(turn))) for turn in given.turns)
        if any(isinstance(part, Verbatim) for part in parts_of(given.turns[0])):
            template = "{query}{document}"
        instruction = escape(params.instruction or self._retrieval.pair_instruction)
        text = template.format(instruction=instruction, query=query, document=document)
        return RawPrompt(text, given.options, given.media, bool(self._retrieval.instruction))


def _whole_text(ids: Sequence[int], types: Sequence[int]) -> Prompt:
    positions = np.array([range(len(ids)), types], np.int32)
    return Prompt(np.array(ids, np.int32), positions, len(ids), bidirectional=True)


def _as_sentence(text: str) -> str:
    text = text.strip()
    return f"{text}." if text and not unicodedata.category(text[-1]).startswith("P") else text
