"""Conversations as clients send them, under published templates and their strict rules."""

import itertools
import json
import shutil
from dataclasses import replace

import pytest
from support.checkpoints import families
from support.checkpoints import tiny as checkpoints
from support.checkpoints.llama_cpp import SOURCE
from support.engines import runtime_of
from support.media.visual import picture, user

from glisk import EngineError, SamplingParams, StructuredOutputsParams
from glisk.chat.tools.choice import free_choice
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.runtime.request import Request

pytestmark = pytest.mark.skipif(not SOURCE.is_dir(), reason="needs llama.cpp's chat templates")

PARAMETERS = {
    "type": "object",
    "properties": {
        "place": {"type": "string"},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/Tag"}},
        "zoom": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    },
    "required": ["place"],
    "$defs": {"Tag": {"enum": ["a", "b"]}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS},
    }
]
STRICT_TOOLS = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
VALUES = {"place": '12 "Dock" Rd\n🙂 <b>', "tags": ["a", "b"], "zoom": 25}
PLACE, AS_JSON = VALUES["place"], json.dumps(VALUES, ensure_ascii=False)
ELEMENTS = {"place": PLACE, "tags": '["a", "b"]', "zoom": 25}
# By template: its markers, and a call.
FORMATS = {
    "Qwen-Qwen3-0.6B": (
        "",
        f'<tool_call>\n{{"name": "look", "arguments": {AS_JSON}}}\n</tool_call>',
    ),
    "Qwen3.5-4B": (
        "<tool_call> </tool_call>",
        "<tool_call>\n<function=look>\n"
        + "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in ELEMENTS.items())
        + "</function>\n</tool_call>",
    ),
    "GLM-4.6": (
        "<arg_key> </arg_key> <arg_value> </arg_value>",
        "<tool_call>look\n"
        + "".join(
            f"<arg_key>{k}</arg_key>\n<arg_value>{v}</arg_value>\n" for k, v in ELEMENTS.items()
        )
        + "</tool_call>",
    ),
    "google-gemma-4-31B-it": (
        '<|tool_call> <tool_call|> <|"|>',
        f'<|tool_call>call:look{{place:<|"|>{PLACE}<|"|>,tags:[<|"|>a<|"|>,<|"|>b<|"|>],zoom:25}}<tool_call|>',
    ),
    "meta-llama-Llama-3.1-8B-Instruct": (
        "<|python_tag|>",
        f'{{"name": "look", "parameters": {AS_JSON}}}',
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": (
        "[TOOL_CALLS]",
        f'[TOOL_CALLS][{{"name": "look", "arguments": {AS_JSON}}}]',
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": (
        "[TOOL_CALLS] [ARGS]",
        f"[TOOL_CALLS]look[ARGS]{AS_JSON}",
    ),
}
NO_THINKING = {"enable_thinking": False}


@pytest.fixture
def under(load, tiny, tmp_path):
    """under(template) is a vision model, with that published template and those markers."""

    def make(template, markers=""):
        folder = shutil.copytree(tiny("qwen3_5"), tmp_path / f"{template} {len(markers)}")
        family = families.qwen3_5()
        family.specials.extend(markers.split())
        checkpoints.build_tokenizer(family).save(str(folder / "tokenizer.json"))
        return load(
            folder, chat_template=str(SOURCE / "models" / "templates" / f"{template}.jinja")
        )

    return make


def prompt_of(llm, messages, **options):
    input_processor = runtime_of(llm).input_processor
    turns = input_processor.parser(trusted=True).turns(messages)
    return input_processor.build(Conversation(turns, PromptOptions(**options)), must_fit=False).text


def round_of_tools(mark):
    """Two calls, of which one was cut off, and their results."""
    arguments = [json.dumps({"place": f"{mark}a"}), f'{{"place": "{mark}b']
    calls = [
        {"id": f"{mark}{i}", "function": {"name": "look", "arguments": text}}
        for i, text in enumerate(arguments)
    ]
    results = [
        {"role": "tool", "tool_call_id": f"{mark}{i}", "content": mark + "cd"[i]} for i in range(2)
    ]
    return [{"role": "assistant", "tool_calls": calls}, *results]


@pytest.mark.parametrize("template", [*FORMATS, "google-gemma-2-2b-it"])
def test_any_order_of_roles_is_shown_whole(under, template):
    llm = under(template)
    for count in (1, 2, 3):
        for roles in itertools.product(["system", "user", "assistant", "tools"], repeat=count):
            messages, marks = [], []
            for number, role in enumerate(roles):
                mark = f"Mark{number}"
                messages += (
                    round_of_tools(mark) if role == "tools" else [{"role": role, "content": mark}]
                )
                marks += [mark + letter for letter in "abcd"] if role == "tools" else [mark]
            text = prompt_of(llm, messages, tools=TOOLS)
            assert all(mark in text for mark in marks), (roles, text)


@pytest.mark.parametrize("template", [*FORMATS, "google-gemma-2-2b-it"])
def test_images_in_and_after_results(under, template):
    messages = [*user("Look."), *round_of_tools("x"), *user(picture(32, 32), "And this?")]
    messages[3]["content"] = ["Taken.", picture(32, 32, 1)]
    assert prompt_of(under(template), messages, tools=TOOLS).count("<|image_pad|>") == 2


@pytest.mark.parametrize("content", ["<think>\nAdd.\n</think>\n\nFour.", "Add.\n</think>\n\nFour."])
def test_reasoning_in_an_earlier_answers_content(under, content):
    llm = under("Qwen3.5-4B")
    given, twin = {"content": content}, {"content": "Four.", "reasoning": "Add."}
    for later in ([], user("Why?")):
        ours, wanted = (
            prompt_of(llm, [*user("2+2?"), {"role": "assistant"} | m, *later])
            for m in (given, twin)
        )
        assert ours == wanted


@pytest.mark.parametrize("template", ["Qwen3.5-4B", "Qwen-Qwen3-0.6B"])
@pytest.mark.parametrize(
    ("begun", "rest", "reasoning", "text"),
    [
        ("<think>\nFirst, I add", " them.</think>4", " them.", "4"),
        ("<think>\nAdd.\n</think>\n\nIt is", " 4", "", " 4"),
    ],
)
def test_prefilled_reasoning(under, script, template, begun, rest, reasoning, text):
    script.say(rest)
    messages = [*user("2+2?"), {"role": "assistant", "content": begun}]
    (result,) = under(template).chat(messages, continue_final_message=True)
    assert result.prompt.endswith(f"assistant\n{begun}")
    assert result.prompt_token_ids.count(families.BYTES + 7) == 1
    assert (result.outputs[0].reasoning, result.outputs[0].text) == (reasoning, text)


@pytest.mark.parametrize(
    ("after", "calls"),
    [("", 1), ("\n</think>\n\n", 1), (" No.</think>Four.", 0), ("</think>CALL", 1)],
)
def test_a_call_within_reasoning_counts_if_no_answer_follows(under, script, after, calls):
    markers, call = FORMATS["Qwen3.5-4B"]
    script.say(f"Hm.\n{call}{after.replace('CALL', call)}")
    answer = under("Qwen3.5-4B", markers).chat(user("Go."), tools=TOOLS)[0].outputs[0]
    assert [json.loads(each.arguments) for each in answer.tool_calls] == [VALUES] * calls
    assert answer.reasoning.startswith("Hm.")
    assert (call in answer.reasoning) == bool(after.strip() not in ("", "</think>"))


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("template", FORMATS)
def test_each_format_is_read_streamed_and_enforced(under, script, template, special):
    markers, call = FORMATS[template]
    llm = under(template, markers * special)

    def parts(answer, tools, **params):
        script.say(answer)
        options = PromptOptions(tools=tools, chat_template_kwargs=NO_THINKING)
        turns = runtime_of(llm).input_processor.parser(trusted=True).turns(user("Go."))
        request = Request(Conversation(turns, options), SamplingParams(**params))
        request.tool_choice = replace(free_choice(tools), streams=True)
        with runtime_of(llm).submit(request) as handle:
            calls = [call for delta in handle for call in delta.outputs[0].tool_calls]
            return calls, handle.result().outputs[0].content

    as_json = {"structured_outputs": StructuredOutputsParams(json={"type": "integer"})}
    for tools, params in [(TOOLS, {}), (STRICT_TOOLS, {}), (TOOLS, as_json)]:
        calls, content = parts(call, tools, **params)
        assert content == "" and len({part.id for part in calls}) == 1 and len(calls) > 10
        assert "".join(part.arguments for part in calls) == AS_JSON
    assert parts("No need.", STRICT_TOOLS) == ([], "No need.")
    assert parts("7", TOOLS, **as_json) == ([], "7")
    for right, wrong in [("25", "2.5"), ("look", "see"), ("zoom", "size"), ("place", "tags")]:
        with pytest.raises(EngineError, match="no finite logit"):
            parts(call.replace(right, wrong), STRICT_TOOLS)


def test_a_budget_ends_the_reasoning(under):
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, thinking_token_budget=5)
    answer = under("Qwen3.5-4B").chat(user("Why?"), params)[0].outputs[0]
    assert answer.token_ids[5] == families.BYTES + 8 and answer.reasoning_tokens == 6
