"""Structured outputs, through llguidance."""

import functools
import json
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from glisk.chat.formats import ChatFormat
from glisk.chat.reasoning import supported_tags
from glisk.chat.tools.choice import ToolChoice
from glisk.config.checks import require_max_depth
from glisk.config.params import StructuredOutputsParams
from glisk.errors import InputError
from glisk.outputs.structured.precompile import SUBJECT, grammar_error, parser_limits, precompile
from glisk.outputs.structured.sources import GrammarSource, ToolCallSource
from glisk.outputs.structured.validation import OutputValidator
from glisk.prompt.tokenizer import Tokenizer
from glisk.utils import json_text
from glisk.utils.workers.stacks import on_deep_stack

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SCHEMA_DEPTH = 48


class GrammarMatcher:
    """Follows one answer through a grammar. `last_check` is for what that cannot enforce."""

    def __init__(self, matcher: "LLMatcher", last_check: OutputValidator | None = None) -> None:
        self.last_check = last_check
        self._matcher = matcher
        self._check()

    def copy(self) -> "GrammarMatcher":
        return GrammarMatcher(self._matcher.deep_copy())

    def allowed(self) -> NDArray[np.uint8]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return bits

    def forced_tokens(self) -> list[int]:
        """Returns the tokens of the text that has to come next."""
        return self._matcher.compute_ff_tokens()

    def accept(self, token: int) -> bool:
        """Takes the next token. Returns whether the answer may go on."""
        self._matcher.consume_token(token)
        self._check()
        return not self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise grammar_error(self._matcher.get_error())


class TokenizerAdapter:
    """The tokenizer as llguidance is to see it. Given tokenizer.json, it would spell a control
    token's text in a schema as that token, and so end the answer or hide part of it.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_id: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end_id
        self.tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self.special_token_ids = sorted(token for token in tokenizer.special_ids if token < size)

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # This is how llguidance learns not to pass bytes.
            raise TypeError("text is needed")
        ids, _ = self._tokenizer.encode_marked(self._tokenizer.escape(text), (), add_bos=False)
        return ids


class GrammarCompiler:
    """Compiles a request's schema, pattern, grammar or tools for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, size: int, end_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self._end_ids = end_ids

    @functools.cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._end_ids:
            raise InputError("structured outputs need a model that has an end-of-sequence token")
        ends = sorted(self._end_ids)
        view = TokenizerAdapter(self._tokenizer, self._size, ends[0])
        return LLTokenizer(TokenizerWrapper(view), eos_token=ends)

    def compile(
        self, wanted: StructuredOutputsParams | None, tools: ToolChoice, chat_format: ChatFormat
    ) -> GrammarMatcher | None:
        """Returns the matcher for a request, if it has a constraint. Where the model may choose to
        call a tool, a schema is for the answer that it gives instead.
        """
        schema = (
            _schema(wanted) if wanted and (wanted.json is not None or wanted.json_object) else None
        )
        source: GrammarSource | ToolCallSource
        if tools.is_open and (schema is not None or (tools.strict and not wanted)):
            source = self._calls(tools, schema, chat_format)
            check = OutputValidator(schema, tools.functions)
        elif wanted:
            source = _source(wanted) if schema is None else GrammarSource("schema", _dumped(schema))
            check = OutputValidator(schema)
        else:
            return None
        grammar = precompile(source)
        return on_deep_stack(
            lambda: self._constraint(grammar.text, check if grammar.is_loose else None)
        )

    def _calls(self, tools: ToolChoice, schema: object, chat_format: ChatFormat) -> ToolCallSource:
        tokenizer = self._tokenizer
        parser = chat_format.tool_parser
        require_max_depth(list(tools.functions.values()), MAX_SCHEMA_DEPTH + 1, "a tool's schema")
        ids = {text: tokenizer.token_id(text) or -1 for text in parser.control_tokens}
        tags = supported_tags(tokenizer, chat_format.reasoning_tags)
        return ToolCallSource(
            _dumped([tools.functions, schema]),
            parser.opening,
            chat_format.call_grammar,
            tuple(pair for pair in ids.items() if pair[1] in tokenizer.special_ids),
            tokenizer.token_id(tags.open) if tags else None,
        )

    def _constraint(self, grammar: str, last_check: OutputValidator | None) -> GrammarMatcher:
        from llguidance import LLMatcher

        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=parser_limits())
        constraint = GrammarMatcher(matcher, last_check)
        constraint.copy().allowed()  # Some faults show only now.
        return constraint


def _source(wanted: StructuredOutputsParams) -> GrammarSource:
    """Returns the source of a constraint other than a JSON schema."""
    if wanted.regex is not None:
        return GrammarSource("regex", wanted.regex)
    if wanted.grammar is not None:
        return GrammarSource("grammar", wanted.grammar)
    return GrammarSource("choice", _dumped(list(wanted.choice or ())))


def _schema(wanted: StructuredOutputsParams) -> Any:
    given = {"type": "object"} if wanted.json is None else wanted.json
    schema = json_text.parse(given, SUBJECT) if isinstance(given, str) else given
    require_max_depth(schema, MAX_SCHEMA_DEPTH, "the schema")
    if not isinstance(schema, dict | bool):
        raise InputError(f"{SUBJECT} is not valid: a schema is a JSON object")
    return {} if schema is True else schema


def _dumped(value: object) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InputError(f"{SUBJECT} is not valid: {error}") from error
