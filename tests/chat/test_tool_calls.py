"""Tool calls are found in an answer however it is cut into tokens, in each format."""

import json
import shutil
from functools import partial

import pytest
from support.checkpoints.llama_cpp import SOURCE
from support.checkpoints.oracle import greedy
from support.engines import runtime_of
from support.media.visual import user

from glisk import InputError, SamplingParams, StructuredOutputsParams
from glisk.chat.tools.json_calls import ListParser, Llama3Parser, MistralParser
from glisk.chat.tools.tagged_calls import TaggedParser

CALL = '{"name": "f", "arguments": {"x": "}é"}}'
FOUND = ("f", {"x": "}é"})
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def tagged(body):
    return f"<tool_call>{body}</tool_call>"


def parse(parser, answer, size):
    steps = [
        parser.push(answer[at : at + size], at + size >= len(answer))
        for at in range(0, len(answer), size)
    ]
    calls = [(call.name, json.loads(call.arguments)) for _, found in steps for call in found]
    return "".join(shown for shown, _ in steps), calls


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("kind", "answer", "text", "calls"),
    [
        (TaggedParser, f"Sure.\n<tool_call>\n{CALL}\n</tool_call>\n{tagged(CALL)}\n", "Sure.", 2),
        (TaggedParser, f"<tool_call>{CALL}", "", 1),
        (TaggedParser, f"{tagged(CALL)} Done.", " Done.", 1),
        (TaggedParser, tagged(CALL.replace("arguments", "parameters")), "", 1),
        (TaggedParser, tagged(json.dumps({"name": "f", "arguments": '{"x": "}é"}'})), "", 1),
        (TaggedParser, tagged('{"name": "f') + tagged(CALL), tagged('{"name": "f'), 1),
        (ListParser, f"[{CALL}, {CALL}]", "", 2),
        (ListParser, f'[{CALL}, {{"name": "g', '{"name": "g', 1),
        (Llama3Parser, CALL.replace("arguments", "parameters"), "", 1),
        (Llama3Parser, f"<|python_tag|>{CALL}; {CALL}\n", "", 2),
        (Llama3Parser, f"{CALL} That is all.", "That is all.", 1),
        (MistralParser, f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        (MistralParser, "Sure." + '[TOOL_CALLS]f[ARGS]{"x": "}é"}' * 2, "Sure.", 2),
        (MistralParser, '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": "}é"}', "", 1),
    ],
)
def test_calls_are_found(kind, answer, text, calls, size):
    assert parse(kind({"f": {}}), answer, size) == (text, [FOUND] * calls)


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    ("kind", "answer"),
    [
        (TaggedParser, "a < b <tool \n"),
        (TaggedParser, tagged("{oops}") + " b"),
        (TaggedParser, 'a <tool_call>{"name": "f", "ar'),
        (TaggedParser, tagged('{"name": "g", "arguments": {}}')),
        (TaggedParser, tagged("<function=g></function>")),
        (TaggedParser, tagged("<function=f>stray</function>")),
        (TaggedParser, tagged('{"name": "f", "x": 1}')),
        (TaggedParser, tagged('{"name": "f", "arguments": [1]}')),
        (TaggedParser, tagged('{"name": "f", "arguments": {"x": NaN}}')),
        (Llama3Parser, f" Call it like {CALL}"),
        (Llama3Parser, '{"name": "Ada", "age": 36}\n'),
        (Llama3Parser, '{"name": "f", "parameters": {'),
        (MistralParser, f"[TOOL] {CALL} [TOOL_"),
        (MistralParser, "a [TOOL_CALLS]g[ARGS]{} b"),
    ],
)
def test_anything_else_stays_text(kind, answer, size):
    assert parse(kind({"f": {}}), answer, size) == (answer, [])


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    "body",
    [
        json.dumps({"name": "f", "arguments": {"x": 'a"</tool_call>b'}}),
        '<function=f><parameter=x>a"</tool_call>b</parameter></function>',
    ],
)
def test_a_closing_tag_inside_an_argument_is_text(body, size):
    expected = ("", [("f", {"x": 'a"</tool_call>b'})] * 2)
    assert parse(TaggedParser({"f": {}}), tagged(body) * 2, size) == expected


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (None, "12345", 12345),
        (None, "a\nb", "a\nb"),
        ({"type": "string"}, "12345", "12345"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "12345", "12345"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "true", "true"),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "12", 12),
        ({"oneOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"allOf": [{"$ref": "#/$defs/Zip"}]}, "12345", "12345"),
        ({"$ref": "#/properties/x"}, "12345", 12345),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"type": "number"}, "NaN", "NaN"),
    ],
)
def test_an_xml_argument_has_the_type_that_its_schema_allows(schema, text, value):
    parameters = {"properties": {"x": schema}, "$defs": {"Zip": {"type": "string"}}}
    answer = tagged(f"\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n")
    assert parse(TaggedParser({"f": parameters}), answer, 1) == ("", [("f", {"x": value})])


def forced(text):
    return SamplingParams(structured_outputs=StructuredOutputsParams(choice=[text]))


HISTORY = [
    *user("Go."),
    {
        "role": "assistant",
        "tool_calls": [{"id": "call_1", "function": {"name": "f", "arguments": '{"x": "early"}'}}],
    },
    {"role": "tool", "tool_call_id": "call_1", "content": "It is raining."},
]


@pytest.mark.parametrize(
    ("template", "shows", "answer"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "<tools>", tagged(CALL)),
        (
            "Qwen3-Coder",
            "<name>f</name>",
            tagged("<function=f><parameter=x>}é</parameter></function>"),
        ),
        ("meta-llama-Llama-3.1-8B-Instruct", "Environment: ipython", CALL),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[AVAILABLE_TOOLS]", f"[TOOL_CALLS][{CALL}]"),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            "[AVAILABLE_TOOLS]",
            '[TOOL_CALLS]f[ARGS]{"x": "}é"}',
        ),
    ],
)
def test_a_published_template_shows_the_tools_and_chooses_the_parser(load, template, shows, answer):
    path = SOURCE / "models" / "templates" / f"{template}.jinja"
    if not path.exists():
        pytest.skip("needs llama.cpp's source, which scripts/test fetches")
    llm = load("llama", chat_template=str(path))
    result = llm.chat(HISTORY, forced(answer), tools=TOOLS)[0]
    prompt = runtime_of(llm).input_processor.detokenize(result.prompt_token_ids)
    assert all(text in prompt for text in (shows, "early", "It is raining."))
    assert "These functions are available" not in prompt
    output = result.outputs[0]
    assert (output.text, output.content) == (answer, "")
    assert [(call.name, json.loads(call.arguments)) for call in output.tool_calls] == [FOUND]


@pytest.mark.parametrize(
    ("parser", "taught"),
    [(None, "<tool_call>"), ("mistral", "[TOOL_CALLS]["), ("llama3_json", '"parameters": {"x"')],
)
def test_a_template_without_tools_is_prompted_with_the_chosen_format(load, parser, taught):
    llm = load("llama", tool_call_parser=parser)
    answer = {None: tagged(CALL), "mistral": f"[TOOL_CALLS][{CALL}]"}.get(parser, CALL)
    chat = partial(llm.stream_chat, HISTORY, forced(answer))
    deltas = list(chat(tools=TOOLS))
    prompt = runtime_of(llm).input_processor.detokenize(deltas[0].prompt_token_ids)
    assert "These functions are available" in prompt and taught in prompt
    assert [call.name for delta in deltas for call in delta.outputs[0].tool_calls] == ["f"]
    assert "".join(delta.outputs[0].content for delta in chat()) == answer


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_names_and_reasoning_reach_any_template(load, tools):
    template = "{% for m in messages %}[{{ m.name }}|{{ m.reasoning_content }}]"
    llm = load("llama", chat_template=template + "{{ m.content }}{% endfor %}")
    messages = [
        {"role": "system", "name": "Rules", "content": "a"},
        {"role": "user", "name": "Ada", "content": "b"},
        {"role": "assistant", "reasoning_content": "hmm", "content": "c"},
    ]
    ids = llm.chat(messages, greedy(1), tools=tools)[0].prompt_token_ids
    prompt = runtime_of(llm).input_processor.detokenize(ids)
    assert prompt.startswith("[Rules|]a") and prompt.endswith("[Ada|]b[|hmm]c")


def test_a_marker_that_is_a_hidden_special_token_still_opens_a_call(load, tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|video_pad|>", "[TOOL_CALLS]"))
    llm = load(folder, tool_call_parser="mistral")
    marker = runtime_of(llm).input_processor.tokenizer.token_id("[TOOL_CALLS]")
    grammar = StructuredOutputsParams(grammar=f'start: <[{marker}]> "f{{}}"')
    output = llm.chat(user("Go."), SamplingParams(structured_outputs=grammar), tools=TOOLS)[0]
    (call,) = output.outputs[0].tool_calls
    assert (output.outputs[0].text, call.name, call.arguments) == ("f{}", "f", "{}")
    assert len(call.id) == 9 and call.id.isalnum()


def test_an_unknown_parser_is_named(load):
    message = "tool_call_parser must be one of gemma4, glm45, glm47, hermes"
    with pytest.raises(InputError, match=message):
        load("llama", tool_call_parser="morse")
