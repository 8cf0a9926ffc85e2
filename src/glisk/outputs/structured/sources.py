"""What may constrain an answer, and how each becomes a grammar. Conversion runs in a worker."""

import json
from dataclasses import dataclass, replace
from typing import NamedTuple

from glisk.chat.tools.grammars import CallGrammar
from glisk.chat.tools.lark import ANY_TEXT, JSON_OPTIONS, LarkBuilder, literal
from glisk.outputs.structured.schema import relax


class Grammar(NamedTuple):
    text: str  # As llguidance takes it.
    is_loose: bool = False  # An answer may follow it, and yet not its schema.


@dataclass(frozen=True)
class GrammarSource:
    syntax: str  # "schema", "regex", "grammar", or "choice" for a list in JSON.
    text: str

    def convert(self) -> Grammar:
        from llguidance import LLMatcher, grammar_from

        if self.syntax == "schema":
            schema = json.loads(self.text)
            is_loose = relax(schema)
            text = LLMatcher.grammar_from_json_schema(
                json.dumps(schema, ensure_ascii=False), defaults=JSON_OPTIONS
            )
            return Grammar(text, is_loose)
        if self.syntax == "regex":
            return Grammar(LLMatcher.grammar_from_regex(self.text))
        if self.syntax == "choice":
            # As one terminal, the choices are no alternatives to the parser.
            choices = " | ".join(map(literal, json.loads(self.text)))
            return Grammar(LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}"))
        return Grammar(grammar_from("grammar", self.text))


@dataclass(frozen=True)
class ToolCallSource:
    """An answer that may make calls in the model's own format. Or else it is text, or JSON."""

    text: str  # In JSON, a pair: each function's parameters, and any schema of the answer.
    opening: str
    call_grammar: CallGrammar
    special_ids: tuple[tuple[str, int], ...]  # Of the format's markers.
    reasoning_id: int | None  # With which the model may first open its reasoning.

    def spelled_out(self) -> "ToolCallSource":
        """Returns the same without token ids, so that it can be compiled with no tokenizer."""
        return replace(self, special_ids=(), reasoning_id=None)

    def convert(self) -> Grammar:
        from llguidance import LLMatcher

        functions, schema = json.loads(self.text)
        for each in (*functions.values(), schema):
            relax(each)
        lark = LarkBuilder(dict(self.special_ids))
        call = lark.rule(self.call_grammar(lark, functions))
        opened = f"{lark.marker(self.opening)} {call}" if self.opening else call
        if schema is not None:
            answer = f"{opened} (/[;\\n] ?/? {opened})* | {lark.json(schema)}"
        elif self.opening:
            answer = f"({lark.until(self.opening)} {call})* {ANY_TEXT}"
        else:
            answer = f'{call} ("; " {call})* | /[^{{](?s:.*)/'
        first = "" if self.reasoning_id is None else f"<[{self.reasoning_id}]>? "
        return Grammar(LLMatcher.grammar_from_lark(lark.text(f"{first}({answer})")), is_loose=True)
