"""References in a tool's schema, and its results in a prompt."""

import json

import pytest
from support.media.visual import user

from glisk import SamplingParams
from glisk.chat import roles
from glisk.chat.formats import HERMES
from glisk.chat.template import ChatTemplate
from glisk.chat.tools import tool_prompt
from glisk.chat.tools.schemas import resolve

OPTIONS = {"anyOf": [{"type": "string"}, {"type": "integer", "maximum": 9}]}
DEFINITIONS = {"a/b c": {"type": "string"}, "Zip": {"$anchor": "zip", "type": "string"}}


def parameters(reference):
    properties = {"a": OPTIONS, "x/y": {"$ref": reference}}
    return {"type": "object", "properties": properties, "$defs": DEFINITIONS}


@pytest.mark.parametrize(
    ("reference", "value"),
    [
        ("#/properties/a/anyOf/0", "12345"),
        ("#/properties/a/anyOf/1", 7),
        ("#/$defs/a~1b%20c", "12345"),
        ("#zip", "12345"),
    ],
)
def test_an_argument_has_the_type_that_it_refers_to(load, script, reference, value):
    llm = load("qwen3", chat_template="{{ tools }}<function=>{{ messages[0].content }}")
    for is_strict in (False, True):  # A strict tool's grammar follows the reference too.
        element = f"<parameter=x/y>\n{value}\n</parameter>"
        script.say(f"<tool_call>\n<function=f>\n{element}\n</function>\n</tool_call>")
        function = {"name": "f", "parameters": parameters(reference), "strict": is_strict}
        tools = [{"type": "function", "function": function}]
        (output,) = llm.chat(user("Go."), SamplingParams(max_tokens=200), tools=tools)
        (call,) = output.outputs[0].tool_calls
        assert json.loads(call.arguments) == {"x/y": value}


@pytest.mark.parametrize(
    "reference",
    [
        "#/properties/a/anyOf/2",
        "#/properties/a/anyOf/x",
        "#/type/a/b",
        "#no",
        "file:///a#/properties/a",
    ],
)
def test_a_reference_that_leads_out_or_nowhere_gives_nothing(reference):
    assert resolve(reference, parameters(reference)) is None


def test_an_image_in_a_tools_result_goes_where_the_template_puts_it():
    """Like Gemma 4's, this template quotes a result's text, and writes its images afterwards."""
    source = (
        "{% for m in messages %}{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments }}"
        "{% elif m.content is string %}{{ m.content }}{% else %}"
        "[{% for p in m.content if p.type == 'text' %}{{ p.text }}{% endfor %}]"
        "{% for p in m.content if p.type == 'image' and m.role != 'system' %}<image>{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    content = [{"type": "image"}, {"type": "text", "text": "seen"}]
    caller = {"id": "1", "function": {"name": "f", "arguments": {}}}
    messages = [
        {"role": "system", "content": content},
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": [caller]},
        {"role": "tool", "tool_call_id": "1", "content": content},
    ]
    rendered = ChatTemplate(source, {}, {"image": "<image>"}).render(messages)
    assert rendered == "[<image>seen]Look.{}[seen]<image>"


def test_many_calls_and_results_are_copied_a_few_times_at_most(monkeypatch):
    def counting(*contents):
        copied.append(sum(map(len, contents)))
        return roles.joined(*contents)

    copied = []
    monkeypatch.setattr(tool_prompt, "joined", counting)
    calls = [{"function": {"name": "f", "arguments": {}}}] * 200
    messages = [{"role": "assistant", "content": "", "tool_calls": calls}]
    messages += [{"role": "tool", "content": "Wet."}] * 200
    called, answered = (
        each["content"] for each in tool_prompt.tools_as_text(messages, None, HERMES)
    )
    assert answered == "\n".join(["<tool_response>\nWet.\n</tool_response>"] * 200)
    assert called.count("<tool_call>") == 200 and sum(copied) < 2 * len(called + answered)
