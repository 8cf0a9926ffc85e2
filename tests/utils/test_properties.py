"""Whatever Glisk's own parsers are given, the outcome is a result or one of Glisk's errors."""

import contextlib
import json
import struct

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.engines import runtime_of
from support.media.visual import data_url, encoded, movie, picture

from glisk import LLM, GliskError, InputError, ModelError
from glisk.api.bodies import call_endpoint
from glisk.api.dialect import GenerateWork, HttpRequest, ServedModel, TokenizeWork
from glisk.api.dialects import DIALECTS
from glisk.api.openai import protocol
from glisk.batch.manifest import read_manifest
from glisk.batch.tables import CsvFormat, OtherColumnsError
from glisk.chat.tools.json_calls import ListParser, Llama3Parser, MistralParser, NamedParser
from glisk.chat.tools.stream import CallStream
from glisk.chat.tools.tagged_calls import GemmaParser, TaggedParser
from glisk.checkpoint.gguf.checkpoint import GgufCheckpoint
from glisk.checkpoint.gguf.file import read_gguf
from glisk.cluster.routing import routing_key
from glisk.models.families import GGUF_SUPPORT
from glisk.utils import json_text

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=500,
    suppress_health_check=list(HealthCheck),
)


def texts(*pieces):
    """Strings of a format's own pieces, among which chance alone would never come."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


def json_values(leaves, keys):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=8,
    )


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
CALLS = texts(
    *"<tool_call> </tool_call> [TOOL_CALLS] [ARGS] [CALL_ID] <|python_tag|> f".split(),
    *'{}[],;"\\',
    *"<function=f> </function> <parameter=x> <parameter=y> </parameter> NaN 1e999 true".split(),
    *"<arg_key>x</arg_key> <arg_value> </arg_value>".split(),
    *'<|tool_call>call:f{ x: <|"|> <tool_call|>'.split(),
    '{"name": "f", "arguments": {"x": 1}}',
    '{"name": "f", "parameters": ',
    '{"name": ["f"], "arguments": "{"}',
    '"\\ud800"',
    "9" * 5000,
    "[" * 2000,
)
SCHEMA_KEYS = st.sampled_from(["properties", "x", "type", "anyOf", "$ref", "enum"])
SCHEMAS = json_values(SCALARS | st.sampled_from(["integer", "string", "#"]), SCHEMA_KEYS)


@pytest.mark.parametrize(
    "kind", [TaggedParser, GemmaParser, ListParser, Llama3Parser, MistralParser]
)
@seeded
@given(answer=CALLS, size=st.integers(1, 9), schema=SCHEMAS)
def test_tool_calls(kind, answer, size, schema):
    def parse(size):
        parser = kind({"f": {"properties": {"x": schema}}})
        size = max(size, len(answer) // 50)
        starts = range(0, len(answer), size)
        steps = []
        for at in starts:
            steps.append(parser.push(answer[at : at + size], at + size >= len(answer)))
            CallStream(parser).advance(size)
        calls = [(call.name, call.arguments) for _, found in steps for call in found]
        return "".join(text for text, _ in steps), calls

    text, calls = parse(size)
    assert (text, calls) == parse(len(answer) + 1)
    assert all(name == "f" and isinstance(json.loads(raw), dict) for name, raw in calls)
    if not calls and kind is not ListParser:
        assert text == answer


@seeded
@given(
    arguments=st.dictionaries(
        st.text(max_size=2),
        json_values(
            st.integers() | st.floats(-1e30, 1e30) | st.booleans() | st.text(), st.text(max_size=2)
        ),
        max_size=3,
    ),
    escapes=st.booleans(),
)
def test_streamed_arguments_add_up_to_the_whole(arguments, escapes):
    call = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=escapes, indent=1)
    parser = TaggedParser({"f": {}})
    stream = CallStream(parser)
    parts = []
    for character in f"<tool_call>{call}</tool_call>":
        parts += stream.finish(parser.push(character, False)[1]) + stream.advance(1)
    assert len({part.id for part in parts}) == 1
    assert json.loads("".join(part.arguments for part in parts)) == arguments


@seeded
@given(answer=CALLS)
def test_a_named_call_is_all_of_the_answer(answer):
    text, calls = NamedParser({"f": {}}).push(answer, True)
    assert text + "".join(call.arguments for call in calls) == answer


TABLES = texts(
    *'file prompt id answer error a.png , ; " "" | { } [ ] : 1 null "file" "body" sep=;'.split(),
    *["\n", "\r\n", "\r", "\t", "\0", "\ufeff", "file,prompt\n", '{"file": "a"}\n'],
    '"file","answer","error"\r\n',
    "9" * 5000,
    "x" * 200_000,
)


@pytest.mark.parametrize("name", ["list.csv", "list.jsonl"])
@seeded
@given(
    content=st.builds(str.encode, TABLES, st.sampled_from(["utf-8", "utf-16"])) | st.binary(),
)
def test_manifests(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with contextlib.suppress(InputError):
        for row in read_manifest(tmp_path / name):
            assert "request" in row or isinstance(row["file"], str)


@seeded
@given(text=TABLES)
def test_reading_results_back_drops_no_more_than_the_start_of_a_row(text):
    with contextlib.suppress(ValueError, OtherColumnsError):
        lines = (line.decode() for line in text.encode().splitlines(keepends=True))
        kept = "".join(stored.text for stored in CsvFormat(["file"], []).read(lines))
        assert text.startswith(kept) and text[len(kept) :][:1] in ("", '"')


@seeded
@given(value=json_values(SCALARS | texts(*'\\",[{'), texts(*'\\",[{')), part=st.integers(1, 9))
def test_json_values_are_counted_outside_strings(monkeypatch, value, part):
    def count(value):
        if not isinstance(value, list | dict):
            return 0
        entries = list(value.values()) if isinstance(value, dict) else value
        return max(1, len(entries)) + sum(map(count, entries))

    monkeypatch.setattr(json_text, "CHUNK_SIZE", part)
    text = json.dumps(value, ensure_ascii=False)
    for form in (text, text.encode(), text.encode("utf-16")):
        assert json_text.count_values(form) == count(value)


METADATA = {
    "general.architecture": "llama",
    "general.alignment": 32,
    "split.count": 1,
    "llama.embedding_length": 32,
    "llama.block_count": 1,
    "llama.attention.head_count": 1,
    "llama.rope.dimension_sections": [1, 1, 1],
    "llama.rope.scaling.type": "none",
    "general.sampling.temp": 1.0,
    "tokenizer.chat_template": "a",
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": ["a", "b"],
    "tokenizer.ggml.token_type": [1, 1],
    "tokenizer.ggml.eos_token_id": 1,
}
GGUF_SCALARS = (
    st.integers(-9, 2**31 - 1) | st.floats(width=32) | st.text(min_size=1) | st.booleans()
)


def write_gguf(path, metadata):
    writer = gguf.GGUFWriter(path, "")
    writer.kv_data[0].clear()
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("token_embd.weight", np.zeros((2, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@seeded
@given(
    changed=st.dictionaries(
        st.sampled_from(list(METADATA)),
        st.none() | GGUF_SCALARS | GGUF_SCALARS.map(lambda value: [value] * 2),
        max_size=3,
    )
)
def test_gguf_metadata_of_any_type(tmp_path, changed):
    metadata = {key: value for key, value in (METADATA | changed).items() if value is not None}
    write_gguf(tmp_path / "a.gguf", metadata)
    try:
        checkpoint = GgufCheckpoint(tmp_path / "a.gguf", None, GGUF_SUPPORT)
        assert checkpoint.tokenizer_json() and checkpoint.config["vocab_size"] == 2
    except ModelError as error:
        assert changed and "a.gguf" in str(error)


@seeded
@given(
    at=st.integers(0, 800),
    patch=st.binary(max_size=8) | st.integers(0, 2**64 - 1).map(struct.Struct("<Q").pack),
    is_cut=st.booleans(),
)
def test_gguf_headers_with_any_damage(tmp_path, at, patch, is_cut):
    path = tmp_path / "a.gguf"
    write_gguf(path, METADATA)
    whole = path.read_bytes()
    path.write_bytes(whole[:at] + patch + (b"" if is_cut else whole[at + len(patch) :]))
    try:
        assert isinstance(read_gguf(path).metadata, dict)
    except ModelError as error:
        assert "a.gguf" in str(error)


@pytest.fixture(scope="module")
def served(tiny):
    with LLM(tiny("qwen3_vl"), device="cpu") as llm:
        yield ServedModel(runtime_of(llm), ["m"])


PICTURE = data_url(encoded(picture(40, 40)))
VALID = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "a"},
                {"type": "image_url", "image_url": {"url": PICTURE, "detail": "low"}},
                {"type": "video", "video": [PICTURE] * 2, "fps": 1, "video_end": 9},
                {"type": "file", "file": {"file_data": data_url(movie(32, 32, 2, 2).content)}},
            ],
        },
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "content": "b", "tool_call_id": "c"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}],
    "mm_processor_kwargs": {"max_pixels": 4096, "size": {"shortest_edge": 1024}},
    "media_io_kwargs": {"image": {"pages": "1"}, "video": {"frames_indices": [0, 1]}},
    "chat_template_kwargs": {"a": 1},
}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]}
VALID_BODIES = {
    "/tokenize": VALID,
    "/detokenize": {"tokens": [1, 2]},
    "/v1/completions": {"prompt": ["a", [1]], "echo": True, "logit_bias": {"1": 1}, "stop": ["a"]},
    "/v1/chat/completions": VALID
    | {"tool_choice": {"function": {"name": "f"}}, "structured_outputs": {"choice": ["a"]}},
    "/v1/responses": {
        "input": [
            {"role": "user", "content": [{"type": "input_image", "image_url": PICTURE}]},
            {"type": "reasoning", "summary": [{"text": "a"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": [{"type": "input_text", "text": "b"}],
            },
        ],
        "tools": [{"type": "function", "name": "f", "parameters": PARAMETERS, "strict": True}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        "text": {"format": {"type": "text"}},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image", "title": "a", "source": {"type": "url", "url": PICTURE}}
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "a"},
                    {"type": "tool_use", "id": "c", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "is_error": True}],
            },
        ],
        "tools": [{"name": "f", "input_schema": PARAMETERS}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/api/chat": {
        "messages": [
            {"role": "user", "content": "a", "images": [PICTURE]},
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]},
            {"role": "tool", "content": "b", "tool_name": "f"},
        ],
        "tools": VALID["tools"],
        "options": {"num_predict": 1, "stop": ["a"]},
    },
    "/api/generate": {"prompt": "<|image_pad|>", "raw": True, "images": [PICTURE], "think": "low"},
}
KEYS = st.sampled_from(
    [
        *protocol.ChatBody.model_fields,
        *"type url text role content json regex grammar nframes duration video_start".split(),
        *"total_pixels resized_width sample_fps total_num_frames image video".split(),
    ]
)
ODD = st.sampled_from(["\ud800", "data:,", "file:", "video", "image", 10**30, 1e-300, 0, 1, 2])
ODD_VALUES = json_values(SCALARS | ODD, KEYS)


def places(value):
    """Yields each container in a body."""
    if isinstance(value, dict | list):
        yield value
        for entry in value.values() if isinstance(value, dict) else value:
            yield from places(entry)


def answer(served, path, body):
    http = HttpRequest("POST", path, body=bytearray(body))
    (dialect,) = (each for each in DIALECTS if ("POST", path) in each.routes)
    assert isinstance(routing_key(http), bytes)
    work = call_endpoint(dialect.routes["POST", path], served, http)
    if isinstance(work, GenerateWork):
        return [served.runtime.prepare(request) for request in work.requests]
    if isinstance(work, TokenizeWork):
        return work.reply(served.runtime.input_processor.build(work.request.given, must_fit=False))
    return work


@pytest.mark.parametrize("path", VALID_BODIES)
def test_the_bodies_that_are_changed_are_valid(served, path):
    assert answer(served, path, json.dumps(VALID_BODIES[path]).encode())


@pytest.mark.parametrize("path", VALID_BODIES)
@settings(seeded, max_examples=1000)
@given(data=st.data())
def test_request_bodies(served, path, data):
    body = json.loads(json.dumps(VALID_BODIES[path]))
    for _ in range(data.draw(st.integers(1, 2))):
        place = data.draw(st.sampled_from([found for found in places(body) if found]))
        keys = st.sampled_from(list(place) if isinstance(place, dict) else range(len(place)))
        key = data.draw(keys | KEYS if isinstance(place, dict) else keys)
        place[key] = data.draw(ODD_VALUES)
    try:
        answer(served, path, json.dumps(body).encode())
    except GliskError as error:
        assert isinstance(error, InputError) and str(error)


@seeded
@given(content=st.binary() | texts(*'{}[]",:\\0', '"messages"', "\ufeff", "1e999").map(str.encode))
def test_bodies_that_are_not_json(served, content):
    with pytest.raises(InputError):
        answer(served, "/v1/chat/completions", content)
