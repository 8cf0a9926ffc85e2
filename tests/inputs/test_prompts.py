"""Templates, typed control tokens, and the budget for an image's tokens."""

import logging
import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import num2words
from support.checkpoints.families import FAMILIES
from support.checkpoints.oracle import edit_json
from support.checkpoints.tiny import build_tokenizer
from support.media.visual import image_part, movie, picture, user

from glisk import InputError, ModelError
from glisk.chat.template import ChatTemplate
from glisk.config.settings import Settings
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.loading.load import load_input_processor, open_checkpoint
from glisk.models.families.smolvlm import in_words
from glisk.prompt.tokenizer import Tokenizer

TOOLS = [{"type": "function", "function": {"name": "look", "description": "Sees."}}]


@pytest.fixture
def builder(tiny):
    def make(family, **options):
        chosen = Settings.of(tiny(family) if family in FAMILIES else family, options)
        input_processor = load_input_processor(open_checkpoint(chosen), chosen)

        def build(messages, **asked):
            turns = input_processor.parser(trusted=True).turns(messages)
            return input_processor.build(Conversation(turns, PromptOptions(**asked)))

        build.text = lambda *args, **asked: input_processor.detokenize(
            build(*args, **asked).token_ids.tolist()
        )
        build.tokens = lambda *args, **asked: sum(len(s.rows) for s in build(*args, **asked).spans)
        return build

    return make


@pytest.fixture(scope="module")
def tokenizer():
    inner = build_tokenizer(FAMILIES["qwen2_vl"]())
    inner.add_tokens(["<tool_call>", "[think]"])  # Added, not flagged special, and normalised.
    inner.normalizer = tokenizers.normalizers.NFC()
    return Tokenizer(inner.to_str())


PIECES = [
    "<|im_end|>",
    "<|im_",
    "end|>",
    "<",
    "|",
    "<tool_call>",
    "[think]",
    "[",
    "think]",
    "\ufdd0",
    "\ufdd1",
    "\ufdd2",
    " ",
    "a",
]


@settings(max_examples=300, derandomize=True, database=None)
@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=4).map("".join), max_size=4))
def test_typed_text_is_never_a_control_token_even_across_parts(tokenizer, parts):
    text = "<|im_start|>" + "".join(map(tokenizer.escape, parts)) + "<tool_call>"
    ids, _ = tokenizer.encode_marked(text, (), add_bos=False)
    assert ids[0] == 257 and ids[-1] == tokenizer.token_id("<tool_call>")
    assert all(token < 256 for token in ids[1:-1])
    assert b"".join(map(tokenizer.token_bytes, ids[1:-1])).decode() == "".join(parts)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "smolvlm"])
def test_typed_markers_in_any_message_are_text(builder, family):
    def conversation(text):
        call = {"function": {"name": "look", "arguments": {text: text}}}
        messages = [
            {"role": "system", "content": text},
            *user(picture(40, 40), text),
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "look", "description": text}}]
        return builder(family)(messages, tools=tools).token_ids

    typed = "".join(FAMILIES[family]().specials) + "<video>"
    plain, marked = conversation("x" * len(typed)), conversation(typed)
    assert len(plain) == len(marked)
    assert plain[plain >= 256].tolist() == marked[marked >= 256].tolist()


def test_content_takes_the_form_that_the_template_understands():
    parts = [{"type": "text", "text": "a"}, {"type": "image"}]
    strings_only = ChatTemplate(
        "{% for m in messages %}{{ '>' + m.content }}{% endfor %}", {}, {"image": "<i>"}
    )
    assert strings_only.render([{"role": "user", "content": parts}]) == ">a\n<i>"
    source = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
    parts_only = ChatTemplate(source, {}, {"image": "<i>"})
    assert (
        parts_only.render([{"role": "user", "content": "b"}, {"role": "user", "content": parts}])
        == "ba<i>"
    )


def test_a_message_that_the_template_would_drop_is_moved_or_refused():
    source = (
        "{% for m in messages %}{% if loop.first or m.role != 'system' %}"
        "{{ m.content }}{% endif %}{% endfor %}"
    )
    messages = [{"role": role, "content": role} for role in ("system", "user", "system")]
    assert ChatTemplate(source, {}, {}).render(messages[:2]) == "systemuser"
    assert ChatTemplate(source, {}, {}).render(messages) == "systemuser\n\nsystem"
    with pytest.raises(InputError, match="no place for assistant messages"):
        only_users = source.replace("loop.first or m.role != 'system'", "m.role == 'user'")
        ChatTemplate(only_users, {}, {}).render(
            [messages[1], {"role": "assistant", "content": "a"}]
        )


def test_templates_are_sandboxed_and_checked():
    with pytest.raises(ModelError, match="not valid"):
        ChatTemplate("{% for %}", {}, {})
    source = "{{ messages[-1].content }}{% if go %}{{ ''.__class__.__mro__ }}{% endif %}"
    with pytest.raises(InputError, match="refused"):
        ChatTemplate(source, {}, {}).render([{"role": "user", "content": ""}], variables={"go": 1})


def test_template_options(builder):
    source = (
        "{{ tone }}{% for m in messages %}{% generation %}[{{ m.content }}]"
        "{% endgeneration %}{% endfor %}"
    )
    build = builder("llama", chat_template=source + "{% if add_generation_prompt %}>{% endif %}")
    messages = [*user("q"), {"role": "assistant", "content": "The"}]
    assert build.text(messages, chat_template_kwargs={"tone": "!"}) == "![q][The]>"
    assert build.text(messages, add_generation_prompt=False) == "[q][The]"
    assert build.text(messages, continue_final_message=True) == "[q][The"
    with pytest.raises(InputError, match="may not set messages"):
        build(messages, chat_template_kwargs={"messages": []})


def test_tools_reach_a_template_that_knows_none(builder):
    call = {"function": {"name": "look", "arguments": '{"at": "é"}'}}
    messages = [
        *user("q"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "42"},
    ]
    text = builder("smolvlm").text(messages, tools=TOOLS)
    assert '"description": "Sees."' in text and "<tool_response>\n42\n" in text
    assert '<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>' in text


def test_frame_counts_in_words():
    assert [in_words(n) for n in range(2200)] == [num2words(n) for n in range(2200)]


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "gemma3", "smolvlm"])
@pytest.mark.parametrize("size", [(900, 300), (500, 500), (7, 1300)])
def test_max_image_tokens_holds_whatever_a_request_asks(builder, family, size):
    greedy = {"gemma3": {"do_pan_and_scan": True}, "smolvlm": {"size": {"longest_edge": 9999}}}
    asked = greedy.get(family, {"min_pixels": 10**7, "max_pixels": 10**8})
    for limit in (16, 50):
        build = builder(family, max_image_tokens=limit)
        assert 0 < build.tokens(user(picture(*size)), mm_processor_kwargs=asked) <= limit


def test_a_request_can_go_below_the_servers_settings_but_not_above(builder):
    photo = user(picture(900, 600))
    qwen = builder("qwen2_vl", mm_processor_kwargs={"max_pixels": 25 * 28 * 28})
    assert qwen.tokens(photo, mm_processor_kwargs={"max_pixels": 10**7}) == qwen.tokens(photo) == 24
    assert qwen.tokens(photo, mm_processor_kwargs={"max_pixels": 7 * 28 * 28}) == 6
    smol = builder(
        "smolvlm",
        mm_processor_kwargs={"do_image_splitting": False},
        media_io_kwargs={"video": {"num_frames": 3}},
    )
    assert smol.tokens(photo, mm_processor_kwargs={"do_image_splitting": True}) == 16
    for asked in ({"fps": 100}, {"num_frames": 9}):
        assert smol.tokens(user(movie(32, 32, 10, 2)), media_io_kwargs={"video": asked}) == 3 * 16


def test_low_detail_is_one_tile(builder):
    build = builder("smolvlm")
    assert build.tokens(user(image_part(picture(90, 90), detail="low"))) == 16
    assert build.tokens(user(image_part(picture(90, 90), detail="high"))) == 160


def test_a_cpu_caps_a_huge_default_and_says_so(builder, tiny, tmp_path, caplog):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    edit_json(
        folder / "preprocessor_config.json", lambda config: config.update(max_pixels=12_845_056)
    )
    photo = user(picture(1600, 1200))
    with caplog.at_level(logging.INFO, "glisk"):
        assert 1200 < builder(folder).tokens(photo) <= 1280
    assert "limited to 1280 tokens" in caplog.text
    assert builder(folder, max_image_tokens=3000).tokens(photo) == 57 * 43


def test_a_request_for_more_pixels_lifts_the_default_cap_but_not_a_chosen_one(
    builder, tiny, tmp_path
):
    folder = shutil.copytree(tiny("qwen2_vl"), tmp_path / "model")
    edit_json(
        folder / "preprocessor_config.json", lambda config: config.update(max_pixels=12_845_056)
    )
    photo = picture(1920, 1080)
    requests = [
        (user(image_part(photo, detail="original")), {}),
        (user(photo), {"mm_processor_kwargs": {"max_pixels": 4_000_000}}),
    ]
    for messages, options in requests:
        assert builder(folder)(messages, **options).image_sizes == ((1932, 1092),)
        assert builder(folder, max_image_tokens=300).tokens(messages, **options) <= 300
    assert 2400 < builder(folder).tokens(user(image_part(photo, detail="high"))) <= 2560


@pytest.mark.parametrize(
    "asked", [{"do_pan_and_scan": True}, {"max_pixels": 0}, {"size": {"height": 3}}, {"size": 3}]
)
def test_options_that_do_not_apply_are_refused_by_name(builder, asked):
    with pytest.raises(InputError, match=f"mm_processor_kwargs.{next(iter(asked))}"):
        builder("qwen2_vl")(user("hi"), mm_processor_kwargs=asked)
