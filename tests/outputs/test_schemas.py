"""Schemas as pydantic and zod write them."""

import json
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest
from support.media.visual import user

from glisk import EngineError, SamplingParams, StructuredOutputsParams
from glisk.errors import InvalidAnswerError, LimitError


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def of(kind):
    return pydantic.TypeAdapter(kind).json_schema()


def keys(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}} | more


EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[a-z]{2,}$"
)
# As pydantic 2.12 writes decimals.
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
THREE_DIGITS = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,4}0*$)\d{0,3}\.\d{0,3}0*$)"
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
EXTENDED = {"allOf": [{"$ref": "#/$defs/a"}, keys("b")], "$defs": {"a": keys("a")}}


@pytest.fixture
def answer(load, script):
    llm = load("llama")

    def say(schema, value):
        script.say(json.dumps(value))
        params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
        return json.loads(llm.chat(user("Go."), params)[0].outputs[0].text)

    return say


# Each has a valid value, one that cannot be written, and one that is found out afterwards.
@pytest.mark.parametrize(
    ("schema", "valid", "unwritable", "invalid"),
    [
        (of(Decimal), "-1.50", True, None),
        ({"type": "string", "pattern": DECIMAL}, "-1.50", "", None),
        ({"type": "string", "pattern": THREE_DIGITS}, "1.5", ".", "12.345"),
        (of(Path), "a/b", 1, None),
        (of(uuid.UUID), str(uuid.UUID(int=1)), "a", None),
        (of(pydantic.AnyUrl), "https://example.com/", 1, None),
        (of(set[int]), [1, 2], ["a"], [1, 1]),
        (of(tuple[int, str]), [1, "a"], [1, "a", 2], None),
        (of(dict[Literal["a", "b"], int]), {"a": 1}, {"a": "x"}, {"c": 1}),
        (of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), {"barks": True}, {}, None),
        (of(Tree), {"children": [{"children": []}]}, {"children": [], "x": 1}, None),
        ({"type": "string", "pattern": EMAIL} | DRAFT_7, "a.b@c.de", "a", "a..b@c.de"),
        ({"type": "string", "pattern": r"^(.)\1$"}, "aa", 1, "ab"),
        ({"type": "string", "pattern": r"^(?=.)\p{Lu}+$"}, "AB", "ab", None),
        ({"type": "integer", "not": {"const": 1}}, 2, "a", 1),
        ({"oneOf": [{"type": "integer"}, {"minimum": 5, "type": "number"}]}, 1, "a", 7),
        (keys("a", "b", "c", minProperties=2), {"a": 1, "c": 2}, {"d": 1}, {"a": 1}),
        (keys("a", required=["a"]), {"a": 1}, {"a": 1, "b": 2}, None),
        (keys("a", required=["b"]), {"a": 1, "b": "x"}, {"b": 1, "c": 2}, None),
        (keys("a", additionalProperties=True), {"a": 1, "b": 2}, {"a": "x"}, None),
        ({"type": "object"}, {"any": 1}, 1, None),
        (EXTENDED, {"a": 1, "b": 2}, {"a": 1, "c": 3}, None),
        (
            {"type": "object", "properties": {"not": {"const": {"if": 1}}}},
            {"not": {"if": 1}},
            {"not": {}},
            None,
        ),
    ],
)
def test_what_can_be_enforced_is_and_the_rest_is_checked(
    answer, schema, valid, unwritable, invalid
):
    assert answer(schema, valid) == valid
    with pytest.raises(EngineError, match="no finite logit"):
        answer(schema, unwritable)
    if invalid is not None:
        with pytest.raises(InvalidAnswerError, match="does not follow its schema") as failure:
            answer(schema, invalid)
        assert str(failure.value).endswith(json.dumps(invalid))


def test_a_pattern_that_takes_for_ever_to_check_fails_its_own_request(answer, monkeypatch):
    monkeypatch.setattr("glisk.outputs.structured.validation.MAX_SECONDS", 0.5)
    with pytest.raises(LimitError, match=r"over the limit of 0\.5 s"):
        answer({"type": "string", "pattern": "^(?=(a+)+b)a+$"}, "a" * 50)
    assert answer(of(set[int]), [1]) == [1]
